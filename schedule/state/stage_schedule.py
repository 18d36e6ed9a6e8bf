"""The schedule of one stage: its loops, axis relations, placement and storage layout."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from texpr.errors import ScheduleError
from texpr.ir.expr import TRUE, Buffer, Node, Var, assume_range, create_axis, create_const
from texpr.ir.simplify import create_ceil_div, simplify_node
from texpr.ir.stage import Stage
from texpr.ir.statements import LoopKind
from texpr.limits import MAX_ELEMENTS, MAX_VECTORIZED_EXTENT
from texpr.schedule.target import IntrinsicKind, get_intrinsic, list_intrinsic_names

type AxisValues = dict[str, Node]


@dataclass(frozen=True)
class Loop:
    name: str
    is_reduction: bool
    kind: LoopKind = "serial"
    speculate: bool = False
    is_tree_reduction: bool = False
    instruction: str = ""  # the instruction that `tensorize` maps the nest rooted at this loop to

    @property
    def intrinsic_kind(self) -> IntrinsicKind | None:
        return get_intrinsic(self.instruction).kind if self.instruction else None


@dataclass(frozen=True)
class Split:
    """The axis relation `parent_axis = outer_axis * factor + inner_axis`."""

    parent_axis: str
    outer_axis: str
    inner_axis: str
    factor: int

    @property
    def source_axes(self) -> tuple[str, ...]:
        return (self.parent_axis,)

    @property
    def derived_axes(self) -> tuple[str, ...]:
        return self.outer_axis, self.inner_axis

    def compute_extents(self, extents: AxisValues) -> AxisValues:
        parent_extent = extents[self.parent_axis]
        # A constant inner extent allows vectorization and unrolling. If the factor is too large for either, clamp the
        # inner extent to the symbolic parent extent.
        has_constant_inner_extent = parent_extent.is_const or self.factor <= MAX_VECTORIZED_EXTENT
        inner_extent = (
            create_const(min(self.factor, max(parent_extent.hi, 1)))
            if has_constant_inner_extent
            else parent_extent.min(self.factor)
        )
        outer_extent = (
            create_const(1)
            if not has_constant_inner_extent and parent_extent.hi <= self.factor
            else create_ceil_div(parent_extent, self.factor)
        )
        return {self.outer_axis: outer_extent, self.inner_axis: inner_extent}

    def map_axes_forward(self, values: AxisValues, extents: AxisValues) -> AxisValues:
        return {
            self.outer_axis: values[self.parent_axis] // self.factor,
            self.inner_axis: values[self.parent_axis] % self.factor,
        }

    def map_axes_backward(self, values: Mapping[str, Node], extents: AxisValues) -> AxisValues:
        return {self.parent_axis: values[self.outer_axis] * self.factor + values[self.inner_axis]}


@dataclass(frozen=True)
class Fuse:
    """The axis relation `fused_axis = outer_axis * extent(inner_axis) + inner_axis`."""

    outer_axis: str
    inner_axis: str
    fused_axis: str

    @property
    def source_axes(self) -> tuple[str, ...]:
        return self.outer_axis, self.inner_axis

    @property
    def derived_axes(self) -> tuple[str, ...]:
        return (self.fused_axis,)

    def compute_extents(self, extents: AxisValues) -> AxisValues:
        product = simplify_node(extents[self.outer_axis] * extents[self.inner_axis])
        return {self.fused_axis: product if product.hi <= MAX_ELEMENTS else assume_range(product, 0, MAX_ELEMENTS)}

    def map_axes_forward(self, values: AxisValues, extents: AxisValues) -> AxisValues:
        return {self.fused_axis: values[self.outer_axis] * extents[self.inner_axis] + values[self.inner_axis]}

    def map_axes_backward(self, values: Mapping[str, Node], extents: AxisValues) -> AxisValues:
        fused_index, inner_extent = values[self.fused_axis], extents[self.inner_axis]
        return {self.outer_axis: fused_index // inner_extent, self.inner_axis: fused_index % inner_extent}


@dataclass(frozen=True)
class Skew:
    """The axis relation `skewed_axis = inner_axis + factor * outer_axis`, offset to start at 0."""

    outer_axis: str
    inner_axis: str
    skewed_axis: str
    factor: int

    @property
    def source_axes(self) -> tuple[str, ...]:
        return (self.inner_axis,)

    @property
    def derived_axes(self) -> tuple[str, ...]:
        return (self.skewed_axis,)

    def _compute_skew_offset(self, values: Mapping[str, Node], extents: AxisValues) -> Node:
        outer_index = values[self.outer_axis]
        return (outer_index if self.factor >= 0 else extents[self.outer_axis] - 1 - outer_index) * abs(self.factor)

    def compute_extents(self, extents: AxisValues) -> AxisValues:
        inner_extent = extents[self.inner_axis]
        return {
            self.skewed_axis: inner_extent + (extents[self.outer_axis] - 1).max(0) * abs(self.factor)
            if inner_extent.hi > 0
            else inner_extent
        }

    def map_axes_forward(self, values: AxisValues, extents: AxisValues) -> AxisValues:
        return {self.skewed_axis: values[self.inner_axis] + self._compute_skew_offset(values, extents)}

    def map_axes_backward(self, values: Mapping[str, Node], extents: AxisValues) -> AxisValues:
        return (
            {self.inner_axis: values[self.skewed_axis] - self._compute_skew_offset(values, extents)}
            if self.outer_axis in values
            else {}
        )


type Relation = Split | Fuse | Skew


@dataclass(frozen=True)
class LoopLevel:
    """A position in the loop nest: the body of `loop` in `stage`."""

    stage: str
    loop: str


ROOT = LoopLevel("", "")


@dataclass(frozen=True, eq=False)
class StageSchedule:
    stage: Stage
    loops: tuple[Loop, ...]
    relations: tuple[Relation, ...] = ()
    is_inlined: bool = False
    compute_level: LoopLevel = ROOT
    compute_with_level: LoopLevel | None = None
    store_level: LoopLevel | None = None  # if None, the storage is allocated at `compute_level`
    scope: str = "global"
    is_double_buffered: bool = False
    # Each entry of `layout` permutes the storage axes, or splits or skews one.
    layout: tuple[tuple[str, ...] | Split | Skew, ...] = ()
    prefetches: tuple[tuple[Buffer, str, int, str], ...] = ()  # each is (buffer, loop, distance, advanced loop)
    algorithm: tuple[str, Mapping[str, int]] = ("merge", {})  # the algorithm of a sort, scatter or scan, with options
    required_cond: Node = TRUE  # an affine condition on the axes; an element for which it is false is never used

    @staticmethod
    def create_default_schedule(stage: Stage) -> StageSchedule:
        reduction_axes = stage.reduction.axes if stage.reduction else ()
        return StageSchedule(stage, tuple(Loop(var.name, var in reduction_axes) for var in stage.loop_axes))

    @property
    def name(self) -> str:
        return self.stage.name

    @property
    def has_sort_intrinsic(self) -> bool:
        return self.algorithm[0] in list_intrinsic_names(is_sort=True)

    @property
    def script_reference(self) -> str:
        """The expression that refers to this stage in a script."""
        return f"s[{quote_name(self.name)}]"

    @cached_property
    def root_axes(self) -> dict[str, Var]:
        """The axes of the stage's definition, keyed by name."""
        return {var.name: var for var in self.stage.loop_axes}

    @cached_property
    def full_extents(self) -> AxisValues:
        """The extents of all root, intermediate and leaf axes when the entire tensor is computed."""
        return self.compute_extents({name: var.extent for name, var in self.root_axes.items()})

    def compute_extents(self, root_extents: AxisValues) -> AxisValues:
        extents = {name: simplify_node(extent) for name, extent in root_extents.items()}
        for relation in self.relations:
            extents.update({name: simplify_node(extent) for name, extent in relation.compute_extents(extents).items()})
        return extents

    def map_axes_forward(self) -> AxisValues:
        """Return the value of every axis in terms of the root axes."""
        values: AxisValues = dict(self.root_axes)
        for relation in self.relations:
            values.update(relation.map_axes_forward(values, self.full_extents))
        return values

    def map_axes_backward(self, loop_values: Mapping[str, Node], extents: AxisValues) -> tuple[AxisValues, list[Node]]:
        """Return the value of every axis that `loop_values` determines, and guards that keep each within `extents`."""
        values, guards = dict(loop_values), []
        for relation in reversed(self.relations):
            if not all(name in values for name in relation.derived_axes):
                continue
            for name, value in relation.map_axes_backward(values, extents).items():
                if name not in values:
                    values[name] = value = simplify_node(value)
                    guards += [] if isinstance(relation, Fuse) else [value >= 0, value < extents[name]]
        return values, [guard for guard in map(simplify_node, guards) if guard is not TRUE]

    def create_loop_variables(self, extents: AxisValues) -> AxisValues:
        """Return a new variable for each loop, with its extent from `extents`."""
        return {loop.name: create_axis(loop.name, extents[loop.name]) for loop in self.loops}

    def get_loop_depth(self, name: str) -> int:
        """Return the depth of the loop `name`."""
        for loop_depth, loop in enumerate(self.loops):
            if loop.name == name:
                return loop_depth
        derived_axes = next(
            (relation.derived_axes for relation in self.relations if name in relation.source_axes), None
        )
        message = f"axis {name} of {self.name} was replaced by {' and '.join(derived_axes)}" if derived_axes else None
        raise ScheduleError(
            f"{message or f'{self.name} has no axis {name}'}\n"
            f"  Its axes are: {', '.join(loop.name for loop in self.loops) or 'none'}."
        )

    def get_loop(self, name: str) -> Loop:
        return self.loops[self.get_loop_depth(name)]

    def find_derived_loop_depth(self, name: str) -> int:
        """Return the depth of the loop `name`, or of the innermost loop derived from that axis."""
        for relation in self.relations:
            if name in relation.source_axes:
                name = relation.derived_axes[-1]
        return self.get_loop_depth(name)

    def replace_loop(self, loop_depth: int, *loops: Loop) -> StageSchedule:
        """Return a copy with the loop at `loop_depth` replaced by `loops`."""
        return replace(self, loops=(*self.loops[:loop_depth], *loops, *self.loops[loop_depth + 1 :]))

    def filter_loops(self, is_reduction: bool) -> tuple[tuple[Loop, ...], tuple[Relation, ...]]:
        """Return the loops and relations of the reduction axes if `is_reduction`, or else of the spatial axes."""
        reduction_axes = self.stage.reduction.axes if self.stage.reduction else ()
        names = {name for name, var in self.root_axes.items() if (var in reduction_axes) == is_reduction}
        relations = []
        for relation in self.relations:
            if relation.source_axes[0] in names:
                names.update(relation.derived_axes)
                relations.append(relation)
        return tuple(loop for loop in self.loops if loop.name in names), tuple(relations)


def is_row_major_order(axes: Sequence[Var], loops: Sequence[Loop], relations: Sequence[Relation]) -> bool:
    """Return whether `loops` and `relations` trivially iterate over `axes` in row-major order."""
    axis_order = [var.name for var in axes]
    for relation in relations:
        index = axis_order.index(relation.source_axes[0])
        if tuple(axis_order[index : index + len(relation.source_axes)]) != relation.source_axes:
            return False
        if isinstance(relation, Skew) and relation.outer_axis not in axis_order[:index]:
            return False
        axis_order[index : index + len(relation.source_axes)] = relation.derived_axes
    return axis_order == [loop.name for loop in loops]


def quote_name(name: str) -> str:
    """Return `name` as a Python string literal."""
    return f'"{name}"' if repr(name) == f"'{name}'" and '"' not in name else repr(name)


def create_unique_name(base_name: str, used_names: Container[str], suffix: int = 0) -> str:
    name = f"{base_name}_{suffix}" if suffix else base_name
    while name in used_names:
        suffix += 1
        name = f"{base_name}_{suffix}"
    return name
