"""The public scheduling primitives. Each resolves its arguments to names, checks legality and records a step."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral, Real
from typing import SupportsIndex, Unpack

from texpr.errors import DefinitionError, ScheduleError
from texpr.ir.dtypes import as_dtype
from texpr.ir.expr import Buffer, Var, collect_loads
from texpr.ir.statements import LoopKind
from texpr.lang import DTypeLike
from texpr.lang.scalar import Expr
from texpr.lang.sizes import Extent, to_extent
from texpr.lang.tensor import Tensor
from texpr.schedule.analysis.inlining import expand_inlined_loads
from texpr.schedule.primitives import (
    algorithms,
    caches,
    factoring,
    invariants,
    loops,
    placement,
    ranks,
    rfactor,
    symmetry,
    windows,
)
from texpr.schedule.primitives.legality import check_legality
from texpr.schedule.primitives.loops import check_integer
from texpr.schedule.state.schedule_state import ScheduleState
from texpr.schedule.state.stage_graph import StageGraph
from texpr.schedule.state.stage_schedule import ROOT, LoopLevel, StageSchedule
from texpr.schedule.target import get_intrinsic, list_intrinsic_names

PRIMITIVES = (
    *("split", "tile", "fuse", "reorder", "skew", "vectorize", "unroll", "parallel", "prefetch", "speculate"),
    "tensorize",
    *("compute_at", "compute_root", "compute_inline", "compute_with", "store_at", "store_root"),
    *("buffer", "cache_read", "cache_write", "regroup", "hoist", "reorder_storage", "split_storage", "skew_storage"),
    *("rfactor", "tree", "separate", "algorithm", "select_ranks", "factor", "mirror"),
)


@dataclass(frozen=True)
class Axis:
    """One loop of a stage. `extent` is its trip count when the entire tensor is computed."""

    name: str
    extent: Extent = field(compare=False)
    is_reduction: bool = field(compare=False)

    def __repr__(self) -> str:
        return self.name


AxisLike = Axis | Expr | str


@dataclass(frozen=True)
class Stage:
    """One stage of a schedule. An illegal call raises `ScheduleError` and leaves the schedule unchanged."""

    schedule: ScheduleState
    name: str

    def __repr__(self) -> str:
        return self.stage_schedule.script_reference

    @property
    def stage_schedule(self) -> StageSchedule:
        """The internal record of this stage's definition, loops and placement."""
        return self.schedule.graph[self.name]

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The loops, outermost first."""
        return self._create_axes([loop.name for loop in self.stage_schedule.loops])

    def _create_axes(self, names: Sequence[str]) -> tuple[Axis, ...]:
        stage_schedule = self.stage_schedule
        return tuple(
            Axis(name, to_extent(stage_schedule.full_extents[name]), stage_schedule.get_loop(name).is_reduction)
            for name in names
        )

    def _resolve_axis_name(self, axis: object) -> str:
        if isinstance(axis, Expr) and isinstance(axis.node, Var):
            matching_names = (
                name for name, var in self.stage_schedule.root_axes.items() if axis.node in (var, var.origin)
            )
            return next(matching_names, axis.name)
        if not isinstance(axis, Axis | str):
            raise ScheduleError(f"an axis of {self.name} must be specified as an axis object or a name, not {axis!r}")
        return axis if isinstance(axis, str) else axis.name

    def _resolve_loop_name(self, axis: AxisLike) -> str:
        return self.stage_schedule.get_loop(self._resolve_axis_name(axis)).name

    def _resolve_loop_level(self, stage: Stage | Tensor | str, axis: AxisLike) -> LoopLevel:
        parent_stage = get_stage(self.schedule, stage)
        return LoopLevel(parent_stage.name, parent_stage._resolve_loop_name(axis))

    def _resolve_input(self, tensor: Stage | Tensor | str, include_inlined: bool = False) -> tuple[Buffer, str]:
        """Return the input buffer of this stage that `tensor` refers to, and its name in scripts."""
        graph = self.schedule.graph
        stage = self.stage_schedule.stage
        inlined_inputs = collect_loads(expand_inlined_loads(graph, self.name, stage.body)) if include_inlined else []
        buffers = [*stage.inputs, *(load.buffer for load in inlined_inputs if load.buffer not in stage.outputs)]
        names = {buffer: graph.get_buffer_name(buffer) for buffer in buffers}
        requested_input = (
            tensor.name if isinstance(tensor, Stage) else tensor.buffer if isinstance(tensor, Tensor) else tensor
        )
        for buffer, name in names.items():
            if requested_input in (buffer, name, graph.writers.get(buffer)):
                return buffer, name
        input_names = ", ".join(names.values()) or "no tensors"
        raise ScheduleError(f"{self.name} does not read {getattr(tensor, 'name', tensor)}\n  It reads: {input_names}.")

    def _apply_step(
        self,
        primitive: str,
        args: Sequence[object],
        transform: Callable[[StageGraph], StageSchedule],
        **options: object,
    ) -> StageSchedule:
        with self.schedule.record_step(self.name, primitive, *args, **options) as graph:
            return graph.set_stage(transform(graph))

    def _apply_loop_step(
        self, primitive: str, args: Sequence[object], stage_schedule: StageSchedule, action: str
    ) -> None:
        check_legality(stage_schedule, action)
        self._apply_step(primitive, args, lambda _: stage_schedule)

    def _apply_stage_creating_step(
        self,
        primitive: str,
        args: Sequence[object],
        transform: Callable[[StageGraph], StageSchedule],
        **options: object,
    ) -> Stage:
        explicit_options = {name: value for name, value in options.items() if value is not None}
        return Stage(self.schedule, self._apply_step(primitive, args, transform, **explicit_options).name)

    def _annotate_loop(self, primitive: str, axis: AxisLike, **annotations: Unpack[loops.LoopAnnotations]) -> None:
        name = self._resolve_loop_name(axis)
        verb = {"parallel": "parallelize", "tree": "tree-reduce"}.get(primitive, primitive)
        self._apply_loop_step(
            primitive,
            [name],
            loops.annotate_loop(self.stage_schedule, name, **annotations),
            f"{verb} axis {name} of {self.name}",
        )

    def split(self, axis: AxisLike, factor: SupportsIndex) -> tuple[Axis, ...]:
        """Split `axis` into (outer, inner), where inner has extent `factor`. `factor` need not divide the extent."""
        name, factor = self._resolve_loop_name(axis), check_integer(factor, "split factor")
        stage_schedule = self._apply_step(
            "split", [name, factor], lambda _: loops.split_loop(self.stage_schedule, name, factor)
        )
        return self._create_axes(stage_schedule.relations[-1].derived_axes)

    def tile(self, a: AxisLike, b: AxisLike, fa: SupportsIndex, fb: SupportsIndex) -> tuple[Axis, ...]:
        """Split `a` by `fa` and `b` by `fb`, and order the loops as returned: (a.outer, b.outer, a.inner, b.inner)."""
        a, b = self._resolve_loop_name(a), self._resolve_loop_name(b)
        fa, fb = check_integer(fa, "tile factor"), check_integer(fb, "tile factor")
        stage_schedule = loops.split_loop(loops.split_loop(self.stage_schedule, a, fa), b, fb)
        loop_order = [
            name
            for axis_pair in zip(stage_schedule.relations[-2].derived_axes, stage_schedule.relations[-1].derived_axes)
            for name in axis_pair
        ]
        self._apply_loop_step(
            "tile",
            [a, b, fa, fb],
            loops.reorder_loops(stage_schedule, loop_order),
            f"tile axes {a} and {b} of {self.name}",
        )
        return self._create_axes(loop_order)

    def fuse(self, *axes: AxisLike) -> Axis:
        """Fuse `axes` into one loop, which iterates over them in the specified order."""
        names, stage_schedule = [self._resolve_loop_name(axis) for axis in axes], self.stage_schedule
        if not names:
            raise ScheduleError(f"fuse requires at least one axis of {self.name}, got axes=()")
        fused_name = names[0]
        for name in names[1:]:
            stage_schedule = loops.fuse_loops(stage_schedule, fused_name, name)
            (fused_name,) = stage_schedule.relations[-1].derived_axes
        self._apply_loop_step("fuse", names, stage_schedule, f"fuse axes {', '.join(names)} of {self.name}")
        return self._create_axes([fused_name])[0]

    def reorder(self, *axes: AxisLike) -> None:
        """Permute `axes` into the specified order. All other loops keep their depths."""
        names = [self._resolve_loop_name(axis) for axis in axes]
        self._apply_loop_step(
            "reorder",
            names,
            loops.reorder_loops(self.stage_schedule, names),
            f"reorder {self.name} as {', '.join(names)}",
        )

    def skew(self, outer: AxisLike, inner: AxisLike, factor: int = 1) -> Axis:
        """Replace `inner` by the axis `inner + factor * outer`."""
        outer, inner = self._resolve_loop_name(outer), self._resolve_loop_name(inner)
        factor = check_integer(factor, "skew factor", -1024, 1024)
        stage_schedule = loops.skew_loop(self.stage_schedule, outer, inner, factor)
        self._apply_loop_step("skew", [outer, inner, factor], stage_schedule, f"skew axis {inner} of {self.name}")
        return self._create_axes(stage_schedule.relations[-1].derived_axes)[0]

    def vectorize(self, axis: AxisLike) -> None:
        """Execute the iterations of `axis` as vector lanes."""
        self._annotate_loop("vectorize", axis, kind="vectorized")

    def unroll(self, axis: AxisLike) -> None:
        """Unroll `axis` fully."""
        self._annotate_loop("unroll", axis, kind="unrolled")

    def parallel(self, axis: AxisLike) -> None:
        """Distribute the iterations of `axis` across threads."""
        self._annotate_loop("parallel", axis, kind="parallel")

    def speculate(self, axis: AxisLike) -> None:
        """Execute each iteration of `axis` without NaN handling, and re-execute it exactly if a NaN occurs."""
        self._annotate_loop("speculate", axis, speculate=True)

    def tree(self, axis: AxisLike) -> None:
        """Keep one partial result per index of the reduction axis `axis`, then combine them in a pairwise tree."""
        rfactor.get_associative_reduction(
            self.stage_schedule, self._resolve_loop_name(axis), "tree-reduce", may_reorder=False
        )
        self._annotate_loop("tree", axis, is_tree_reduction=True)

    def prefetch(
        self, tensor: Stage | Tensor | str, axis: AxisLike, distance: int = 1, along: AxisLike | None = None
    ) -> None:
        """Prefetch, in each iteration of `axis`, the elements of `tensor` that are read `distance` iterations later.

        The iterations are those of the outer loop `along`, if it is given.
        """
        buffer, source_name = self._resolve_input(tensor, include_inlined=True)
        name, distance = self._resolve_loop_name(axis), check_integer(distance, "prefetch distance", 0, 2**20)
        options = {} if along is None else {"along": self._resolve_loop_name(along)}
        prefetches = (*self.stage_schedule.prefetches, (buffer, name, distance, options.get("along", name)))
        self._apply_step(
            "prefetch",
            [source_name, name, distance],
            lambda _: replace(self.stage_schedule, prefetches=prefetches),
            **options,
        )

    def tensorize(self, axis: AxisLike, name: str) -> None:
        """Map the loop nest rooted at `axis` to the accelerator instruction `name`. `build` reports any mismatch."""
        loop_name = self._resolve_loop_name(axis)
        action = f"tensorize axis {loop_name} of {self.name}"
        if name not in (intrinsic_names := list_intrinsic_names(is_sort=False)):
            raise ScheduleError(
                f"cannot {action}\n  No target has the instruction {name!r}.\n"
                f"  Legal instead: one of {', '.join(intrinsic_names)},"
                f" or {self.stage_schedule.script_reference}.vectorize(...)."
            )
        kind: LoopKind = "vectorized" if get_intrinsic(name).is_concurrent else "serial"
        self._apply_loop_step(
            "tensorize",
            [loop_name, name],
            loops.annotate_loop(self.stage_schedule, loop_name, kind=kind, instruction=name),
            action,
        )

    def compute_at(self, stage: Stage | Tensor | str, axis: AxisLike) -> None:
        """Compute this stage inside loop `axis` of `stage`, over only the region that each iteration requires."""
        loop_level = self._resolve_loop_level(stage, axis)
        self._apply_step(
            "compute_at",
            [loop_level.stage, loop_level.loop],
            lambda graph: placement.compute_at(graph, self.stage_schedule, loop_level),
        )

    def compute_root(self) -> None:
        """Compute this stage outside all loops, before its consumers."""
        self._apply_step("compute_root", [], lambda _: placement.compute_root(self.stage_schedule))

    def compute_inline(self) -> None:
        """Substitute this stage's expression for every load of it, and allocate no storage."""
        self._apply_step("compute_inline", [], lambda graph: placement.compute_inline(graph, self.stage_schedule))

    def compute_with(self, stage: Stage | Tensor | str, axis: AxisLike) -> None:
        """Fuse this stage's loops with those of the sibling `stage`, from the outermost loop down to `axis`."""
        loop_level = self._resolve_loop_level(stage, axis)
        self._apply_step(
            "compute_with",
            [loop_level.stage, loop_level.loop],
            lambda graph: placement.compute_with(graph, self.stage_schedule, loop_level),
        )

    def store_at(self, stage: Stage | Tensor | str, axis: AxisLike) -> None:
        """Allocate this stage inside loop `axis` of `stage`.

        Values are reused across the loops between that level and the `compute_at` level, as a sliding window in folded
        storage.
        """
        loop_level = self._resolve_loop_level(stage, axis)
        self._apply_step(
            "store_at",
            [loop_level.stage, loop_level.loop],
            lambda graph: placement.store_at(graph, self.stage_schedule, loop_level),
        )

    def store_root(self) -> None:
        """Allocate this stage outside all loops, with the same reuse as `store_at`."""
        self._apply_step("store_root", [], lambda graph: placement.store_at(graph, self.stage_schedule, ROOT))

    def buffer(self, scope: str, double: bool = False) -> None:
        """Set the memory `scope` of this stage; `double` enables double buffering.

        On a CPU, only the size determines whether the buffer is on the stack or the heap.
        """
        options = {"double": True} if double else {}
        self._apply_step(
            "buffer",
            [scope],
            lambda graph: placement.set_buffer_scope(graph, self.stage_schedule, scope, bool(double)),
            **options,
        )

    def cache_read(
        self,
        tensor: Stage | Tensor | str,
        scope: str = "local",
        axes: Sequence[AxisLike] | None = None,
        fill: float | str | None = None,
        widen: bool = False,
    ) -> Stage:
        """Return a new stage that copies `tensor` into `scope`, and make this stage read the copy.

        `axes` sets the copy's layout, and `fill` is its value where a guard is false. With `widen`, a copy of 16-bit
        floats is stored as float32, so that each element is converted only once.
        """
        (buffer, source_name), scope = self._resolve_input(tensor), placement.check_scope(scope)
        axis_names = None if axes is None else [self._resolve_axis_name(axis) for axis in _convert_to_list(axes)]
        for name in axis_names or ():
            if name not in self.stage_schedule.full_extents:
                self.stage_schedule.get_loop_depth(name)
        fill_value = _parse_fill(fill)
        return self._apply_stage_creating_step(
            "cache_read",
            [source_name, scope],
            lambda graph: caches.cache_read(graph, self.stage_schedule, buffer, scope, axis_names, fill_value, widen),
            axes=axis_names,
            fill=fill_value if fill_value is None or math.isfinite(fill_value) else str(fill_value),
            widen=bool(widen) or None,
        )

    def cache_write(self, scope: str = "local", for_readers: bool = False) -> Stage:
        """Move the computation to a new stage in `scope` with the same axes, and return it. This stage becomes a copy.

        With `for_readers`, the consumers of this output read the new stage, so that they can be fused with it.
        """
        transform = partial(
            caches.cache_write,
            stage_schedule=self.stage_schedule,
            scope=placement.check_scope(scope),
            for_readers=for_readers,
        )
        return self._apply_stage_creating_step("cache_write", [scope], transform, for_readers=bool(for_readers) or None)

    def regroup(self, axis: AxisLike, size: SupportsIndex) -> Stage:
        """Move the computation to a new stage, as `cache_write` does, and return it.

        In the new stage, `axis` becomes two axes: the index of a group of `size` elements, and the index within the
        group.
        """
        name, size = self._resolve_axis_name(axis), check_integer(size, "group size")
        return self._apply_stage_creating_step(
            "regroup", [name, size], lambda graph: caches.regroup_axis(graph, self.stage_schedule, name, size)
        )

    def hoist(self, axis: AxisLike) -> Stage:
        """Return a new stage, without `axis`, that computes the float arithmetic that is invariant in `axis`."""
        name = self._resolve_axis_name(axis)
        return self._apply_stage_creating_step(
            "hoist", [name], lambda graph: invariants.hoist_invariants(graph, self.stage_schedule, name)
        )

    def _resolve_storage_axis(self, dim: AxisLike | int) -> str:
        return placement.resolve_storage_axis(
            self.stage_schedule, dim if isinstance(dim, int) else self._resolve_axis_name(dim)
        )

    def reorder_storage(self, *dims: AxisLike | int) -> None:
        """Store the axes `dims` in the specified order, outermost first. An axis may be specified by its index."""
        axis_names = [self._resolve_storage_axis(dim) for dim in dims]
        self._apply_step(
            "reorder_storage",
            axis_names,
            lambda graph: placement.reorder_storage(graph, self.stage_schedule, axis_names),
        )

    def split_storage(self, dim: AxisLike | int, factor: SupportsIndex) -> tuple[str, ...]:
        """Split the storage axis `dim` by `factor`, and return the (outer, inner) names for `reorder_storage`."""
        name, factor = self._resolve_storage_axis(dim), check_integer(factor, "split factor")
        stage_schedule = self._apply_step(
            "split_storage",
            [name, factor],
            lambda graph: placement.split_storage(graph, self.stage_schedule, name, factor),
        )
        return tuple(
            name
            for name in placement.get_storage_axes(stage_schedule)
            if name in getattr(stage_schedule.layout[-1], "derived_axes", ())
        )

    def skew_storage(self, outer: AxisLike | int, inner: AxisLike | int, factor: int = 1) -> str:
        """Replace the storage axis `inner` by `inner + factor * outer`, and return the new axis name.

        This allows diagonals to be contiguous.
        """
        axis_names = self._resolve_storage_axis(outer), self._resolve_storage_axis(inner)
        factor = check_integer(factor, "skew factor", -1024, 1024)
        stage_schedule = self._apply_step(
            "skew_storage",
            [*axis_names, factor],
            lambda graph: placement.skew_storage(graph, self.stage_schedule, *axis_names, factor),
        )
        return next(
            name
            for name in placement.get_storage_axes(stage_schedule)
            if name in getattr(stage_schedule.layout[-1], "derived_axes", ())
        )

    def rfactor(self, axis: AxisLike, dtype: DTypeLike | None = None) -> Stage:
        """Return a new stage of partial results, with `axis` as its last axis. This stage then combines them."""
        name = self._resolve_loop_name(axis)
        try:
            partial_dtype = None if dtype is None else as_dtype(dtype)
        except DefinitionError as error:
            raise ScheduleError(str(error)) from None
        transform = partial(rfactor.apply_rfactor, stage_schedule=self.stage_schedule, name=name, dtype=partial_dtype)
        return self._apply_stage_creating_step("rfactor", [name], transform, dtype=partial_dtype and partial_dtype.name)

    def separate(self, axis: AxisLike, method: str = "direct") -> Stage:
        """Return a new stage that reduces only the window axis `axis`, so that adjacent windows share its results."""
        name = self._resolve_loop_name(axis)
        return self._apply_stage_creating_step(
            "separate",
            [name, method],
            lambda graph: windows.separate_window_axis(graph, self.stage_schedule, name, method),
        )

    def factor(self, *axes: AxisLike | Sequence[AxisLike]) -> None:
        """Compute this sum of products as a chain of sums, one for each of `axes`, which is an axis or a list of axes.

        Each sum includes only the factors that depend on its axes. A result that is not finite is computed again in the
        defined order.
        """
        axis_groups = [[self._resolve_axis_name(axis) for axis in _convert_to_list(group)] for group in axes]
        self._apply_step(
            "factor", axis_groups, lambda graph: factoring.factor_sum(graph, self.stage_schedule, axis_groups)
        )

    def mirror(self, a: AxisLike, b: AxisLike) -> Stage:
        """Return a new stage that computes this symmetric reduction where `a <= b`, and mirror its results."""
        names = self._resolve_axis_name(a), self._resolve_axis_name(b)
        return self._apply_stage_creating_step(
            "mirror", names, lambda graph: symmetry.mirror_triangle(graph, self.stage_schedule, *names)
        )

    def select_ranks(self) -> None:
        """Make this sort compute only the few ranks that its consumers read, such as a median or some percentiles."""
        self._apply_step("select_ranks", [], lambda graph: ranks.select_ranks(graph, self.stage_schedule))

    def algorithm(self, name: str, **options: object) -> None:
        """Select the algorithm `name` for a sort, scatter, recurrence, arg-reduction or sum of integer products.

        The error for an unknown `name` lists the valid algorithm names.
        """
        options = {key: int(value) if isinstance(value, Integral) else value for key, value in options.items()}
        with self.schedule.record_step(self.name, "algorithm", name, **options) as graph:
            algorithms.set_algorithm(graph, self.stage_schedule, name, options)


def get_stage(schedule: ScheduleState, key: Stage | Tensor | str) -> Stage:
    """Return the stage of `schedule` that `key` refers to."""
    if isinstance(key, Tensor):
        if key.buffer not in schedule.graph.writers:
            is_input = key.buffer in schedule.graph.sources.values()
            kind = "an input, which has no loops" if is_input else "not a stage of this schedule"
            raise ScheduleError(f"{key.name} is {kind}")
        key = schedule.graph.writers[key.buffer]
    elif not isinstance(key, Stage | str):
        raise ScheduleError(f"a stage must be specified as a Stage, a Tensor or a name, not {key!r}")
    return Stage(schedule, schedule.graph[key.name if isinstance(key, Stage) else key].name)


def _convert_to_list(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _parse_fill(fill: object) -> float | None:
    """Return `fill` as a scalar or None. Scripts and JSON encode non-finite values as strings."""
    if fill is None or isinstance(fill, Integral):
        return fill if fill is None else int(fill)
    if not isinstance(fill, Real) and fill not in ("inf", "-inf", "nan"):
        raise ScheduleError(f"fill must be a real scalar, not {fill!r}")
    return float(fill)
