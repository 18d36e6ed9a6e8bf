"""Stage features for the automatic scheduler, with inlined stages expanded and symbolic sizes estimated."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from texpr.ir.affine import get_affine_form
from texpr.ir.constant_folding import fold_at_point
from texpr.ir.dtypes import BOOL, FLOAT32
from texpr.ir.expr import Buffer, Load, Node, Var, collect_loads, create_const, is_size, iterate_postorder
from texpr.ir.layout import StridedLayout, compute_row_major_offset, estimate_stride
from texpr.ir.op_table import is_math_function
from texpr.ir.reduction import Reduction
from texpr.ir.simplify import simplify_node
from texpr.ir.stage import SliceStage, Sort, Stage
from texpr.schedule.analysis.dependence import get_untileable_dimensions
from texpr.schedule.analysis.inlining import expand_inlined_loads
from texpr.schedule.explain import count_arithmetic_ops
from texpr.schedule.machine import CostParameters
from texpr.schedule.primitives.placement import apply_layout, get_storage_axes
from texpr.schedule.state.stage_graph import StageGraph
from texpr.schedule.state.stage_schedule import StageSchedule

TYPICAL_SIZE = 512
"""The value assumed for a symbolic size."""
_TYPICAL_STRIDE = 2**30
"""The value assumed for a symbolic stride. It is no likely extent, so the axes do not appear contiguous."""


def estimate_size(extent: Node) -> int:
    return max(fold_at_point(extent, dict.fromkeys(extent.free_variables, TYPICAL_SIZE)) or 0, 0)


def estimate_extent(var: Var) -> int:
    return estimate_size(var.extent)


def has_static_extent(var: Var) -> bool:
    return bool(var.extent.is_const)


def get_axis_names(variables: Iterable[Var]) -> list[str]:
    return [var.name for var in variables]


def estimate_operation_count(roots: Iterable[Node], costs: CostParameters) -> int:
    """Return the approximate number of vector instructions in one evaluation of `roots`."""
    roots = list(roots)
    math_function_count = sum(is_math_function(node.op) for node in iterate_postorder(roots))
    division_count = sum(node.op in ("div", "sqrt") for node in iterate_postorder(roots, lambda node: node.has_load))
    return (
        count_arithmetic_ops(roots)
        + math_function_count * costs.math_function_cost
        + division_count * costs.division_cost
    )


def is_identity_access(load: Load, reader: Stage) -> bool:
    return load.args == tuple(map(simplify_node, reader.axes))


def get_storage_order(stage_schedule: StageSchedule) -> list[Var]:
    """Return the stage's axes, outermost in memory first. An axis that is split or skewed in storage sorts first."""
    storage_names = get_storage_axes(stage_schedule)
    return sorted(
        stage_schedule.stage.axes, key=lambda var: storage_names.index(var.name) if var.name in storage_names else -1
    )


@dataclass(frozen=True, eq=False)
class StridedAccess:
    buffer: Buffer
    strides: dict[Var, int | None]  # the element stride of each index variable, or None if data-dependent
    is_affine: bool = True  # if False, the strides hold only for most iterations

    @staticmethod
    def create_from_load(graph: StageGraph, load: Load) -> StridedAccess:
        form = get_affine_form(_estimate_offset(graph, load))
        strides = {
            var: estimate_stride(form, var, _create_interior_point) for var in load.free_variables if not is_size(var)
        }
        return StridedAccess(load.buffer, strides, all(isinstance(atom, Var) for atom in form.terms))

    def get_stride(self, var: Var) -> int | None:
        return self.strides.get(var, 0)

    def sort_axes_by_stride(self, axes: Iterable[Var]) -> list[Var]:
        """Return `axes` by decreasing stride, starting with those that the access does not depend on."""
        return sorted(axes, key=lambda var: -abs(self.get_stride(var) or math.inf))


def _estimate_offset(graph: StageGraph, load: Load) -> Node:
    """Return the offset of `load` in its buffer's storage, with typical values for symbolic sizes and strides."""
    buffer, writer = load.buffer, graph.get_writer(load.buffer)
    if buffer.strides is not None:
        strides = [
            stride if stride.is_const else _TYPICAL_STRIDE + len(buffer.shape) - dim
            for dim, stride in enumerate(buffer.strides)
        ]
        return simplify_node(StridedLayout(strides).compute_offset(load.args))
    indices, shape = (
        apply_layout(writer, load.args, buffer.shape) if writer and writer.layout else (load.args, buffer.shape)
    )
    return compute_row_major_offset(indices, [create_const(estimate_size(extent)) for extent in shape])


def _create_interior_point(variables: Iterable[Var]) -> dict[Var, int]:
    """Return values of `variables` at which clamping and wraparound are unlikely to affect an index."""
    return {
        var: TYPICAL_SIZE if is_size(var) else estimate_extent(var) // 3 for var in variables if var.role != "value"
    }


@dataclass(frozen=True, eq=False)
class BaseStageFeatures(ABC):
    """The features that every scheduler uses. They describe the stage `name` at the time of construction."""

    graph: StageGraph
    name: str
    stage_schedule: StageSchedule = field(init=False)
    is_output: bool = field(init=False)
    body: tuple[Node, ...] = field(init=False)
    """The stage's body, with inlined stages expanded."""

    def __post_init__(self) -> None:
        stage_schedule = self.graph[self.name]
        object.__setattr__(self, "stage_schedule", stage_schedule)
        object.__setattr__(self, "is_output", self.graph.is_output(stage_schedule))
        object.__setattr__(self, "body", expand_inlined_loads(self.graph, self.name, stage_schedule.stage.body))

    @abstractmethod
    def get_extent(self, var: Var) -> int:
        """Return the extent that the scheduler assumes for the axis `var`."""

    @property
    @abstractmethod
    def reduction_axes(self) -> Sequence[Var]: ...

    @property
    def stage(self) -> Stage:
        return self.stage_schedule.stage

    @cached_property
    def loads(self) -> list[Load]:
        return collect_loads(self.body)

    @property
    def memory_accesses(self) -> list[Load]:
        """The stage's loads, followed by one access to each output."""
        return [*self.loads, *(out[self.stage.axes] for out in self.stage.outputs)]

    @cached_property
    def untileable_axes(self) -> list[Var]:
        return [self.stage.axes[dim] for dim in sorted(get_untileable_dimensions(self.stage))]

    @cached_property
    def element_count(self) -> int:
        """The number of results, or of slices for a sort or a scatter."""
        return math.prod(self.get_extent(var) for var in self.stage.axes if var in self.stage.loop_axes)

    @cached_property
    def term_count(self) -> int:
        """The number of terms per result or slice."""
        axes = [self.stage.slice_axis] if isinstance(self.stage, SliceStage) else self.reduction_axes
        return math.prod(map(self.get_extent, axes))


@dataclass(frozen=True, eq=False)
class StageFeatures(BaseStageFeatures):
    """The features of a stage on a vector machine. Axes of extent 1 need no scheduling and are omitted."""

    costs: CostParameters
    column_axis: Var | None = field(init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "column_axis", self._find_column_axis())

    def get_extent(self, var: Var) -> int:
        return self._extents[var] if var in self._extents else max(estimate_extent(var), 1)

    @cached_property
    def _extents(self) -> dict[Var, int]:
        return {var: max(estimate_extent(var), 1) for var in self.stage.loop_axes}

    @cached_property
    def _storage_axes(self) -> list[Var]:
        storage_order = get_storage_order(self.stage_schedule)
        return [var for var in storage_order if var in self.stage.loop_axes and estimate_extent(var) != 1]

    @cached_property
    def spatial_axes(self) -> list[Var]:
        """The spatial axes in storage order, with the column axis last."""
        return sorted(self._storage_axes, key=lambda var: var is self.column_axis)

    @cached_property
    def reduction_axes(self) -> list[Var]:
        return [var for var in self.stage.loop_axes if var not in self.stage.axes and estimate_extent(var) != 1]

    @property
    def reduction(self) -> Reduction | None:
        return self.stage.reduction

    @cached_property
    def is_pointwise(self) -> bool:
        """Whether each element is an independent expression that contains no reduction."""
        return not self.untileable_axes and not any(node.op == "reduce" for node in iterate_postorder(self.body))

    @property
    def algorithm(self) -> str:
        return self.stage_schedule.algorithm[0]

    @property
    def has_vector_algorithm(self) -> bool:
        """Whether the stage's algorithm vectorizes each slice, so that no loop around it can be vectorized."""
        is_vector_sort = isinstance(self.stage, Sort) and self.algorithm != "network"
        return is_vector_sort or "lanes" in self.stage_schedule.algorithm[1]

    @property
    def has_layout(self) -> bool:
        return bool(self.stage_schedule.layout)

    def _find_column_axis(self) -> Var | None:
        """Return the short unit-stride axis of a table that is reduced over its rows, such as N x 3 points, or None.

        This axis is never tiled.
        """
        short_axes = [
            var
            for var in self._storage_axes
            if has_static_extent(var) and estimate_extent(var) < self.costs.column_count_limit
        ]
        if (
            not short_axes
            or self.term_count < self.costs.min_table_rows
            or self.reduction is None
            or not self.reduction.is_reorderable
        ):
            return None
        table_accesses = (
            access
            for access in self.accesses[: len(self.loads)]
            if access.strides.keys() >= {*self._storage_axes, *self.reduction_axes}
        )
        row_axis = self.reduction_axes[-1]
        return next(
            (
                var
                for access in table_accesses
                for var in short_axes
                if access.get_stride(var) == 1 and access.get_stride(row_axis) == estimate_extent(var)
            ),
            None,
        )

    @cached_property
    def accesses(self) -> list[StridedAccess]:
        return [StridedAccess.create_from_load(self.graph, access) for access in self.memory_accesses]

    @cached_property
    def operation_count(self) -> int:
        accumulation_cost = (
            self.costs.arg_reduction_step_cost
            if self.is_arg_reduction
            else len(self.stage.outputs)
            if self.reduction
            else 0
        )
        return estimate_operation_count(self.body, self.costs) + accumulation_cost

    @cached_property
    def element_bytes(self) -> int:
        dtypes = [load.dtype for load in self.loads if not load.free_variables.isdisjoint(self._extents)] or [
            self.stage.outputs[0].dtype
        ]
        return min((dtype.arithmetic_dtype.size_bytes for dtype in dtypes if dtype is not BOOL), default=1)

    @cached_property
    def guarded_axes(self) -> frozenset[Var]:
        """The axes that occur outside load indices, such as in guards."""
        nodes = iterate_postorder(self.body, lambda node: not isinstance(node, Load) and not self._is_index_term(node))
        return frozenset(node for node in nodes if isinstance(node, Var))

    def _is_index_term(self, node: Node) -> bool:
        return self.reduction is not None and self.is_arg_reduction and node is self.reduction.terms[1]

    @property
    def is_arg_reduction(self) -> bool:
        return self.reduction is not None and self.reduction.reducer.is_arg_reduction

    @property
    def tileable_axes(self) -> list[Var]:
        """The spatial axes that may be tiled."""
        return [var for var in self.spatial_axes if var not in self.untileable_axes and var is not self.column_axis]

    @property
    def iteration_count(self) -> int:
        """The iteration count for the whole tensor, regardless of tiling."""
        return math.prod(map(estimate_extent, self.spatial_axes)) * self.term_count

    @property
    def is_float32_sum(self) -> bool:
        reduction = self.reduction
        return reduction is not None and reduction.reducer.kind == "sum" and reduction.terms[0].dtype is FLOAT32

    @property
    def has_float_extrema(self) -> bool:
        if self.reduction is not None and self.is_arg_reduction:
            return self.reduction.terms[0].dtype.is_float
        return any(
            node.op in ("min", "max") and node.dtype.is_float and not any(arg.is_const for arg in node.args)
            for node in iterate_postorder(self.body)
        )
