"""Copies to and from L1 and L0C, whose buffers are laid out in fractals."""

from collections import Counter
from collections.abc import Sequence

from texpr.codegen.accelerator.rounding import round_up
from texpr.codegen.davinci.instruction_selection.context import EvaluationContext, SelectionContext
from texpr.codegen.davinci.instruction_selection.dims import StridedLoop
from texpr.codegen.davinci.instruction_selection.dma import copy_rows
from texpr.codegen.davinci.instruction_selection.iteration_domain import IterationDomain, restrict_domain
from texpr.codegen.davinci.machine import FRACTAL_ROWS, SCOPES
from texpr.codegen.davinci.machine_ir import MachineIRBuilder, get_flat_buffer, get_stride, is_multiple
from texpr.codegen.davinci.storage import FractalLayout, get_static_shape
from texpr.errors import ScheduleError
from texpr.ir import expr
from texpr.ir.affine import get_affine_form
from texpr.ir.dtypes import FLOAT16, FLOAT32, DType
from texpr.ir.expr import (
    TRUE,
    ZERO,
    Load,
    Node,
    Var,
    collect_loads,
    create_axis,
    create_const,
    iterate_postorder,
    split_conjuncts,
)
from texpr.ir.simplify import create_ceil_div, simplify_node, substitute_variables
from texpr.ir.statements import TileAssign
from texpr.schedule.analysis.footprint import compute_bounding_interval

_CUBE_SCOPES = ("l1", "l0c")


def check_scalar_stores(targets: Sequence[Load]) -> None:
    for target in targets:
        if target.buffer.scope in _CUBE_SCOPES:
            raise _create_store_error(target)


def _create_store_error(target: Load) -> ScheduleError:
    name, label = target.buffer.name, SCOPES[target.buffer.scope].label
    return ScheduleError(
        f"cannot keep {name} in {label}\n  {label} is written in whole blocks, but the loops of {name} do not"
        f' iterate over contiguous rows.\n  Legal instead: use the default loops, or use buffer("ub").'
    )


def emit_l1_store(selector: SelectionContext, tile: TileAssign) -> None:
    """Compute `tile` in UB, then copy it to L1 one column of blocks at a time."""
    builder, target, layout = (
        selector.builder,
        tile.targets[0],
        selector.storage.fractal_layouts[tile.targets[0].buffer],
    )
    domain = IterationDomain.from_axes(var for var in tile.axes if var.hi)
    column = target.args[layout.column_dim] if target.args else ZERO
    row = simplify_node(layout.compute_row_index(target.args))
    lane = next((var for var in domain if get_affine_form(column).terms.get(var) == 1), create_axis("column", 1))
    first_column = simplify_node(column - lane if lane in domain else column)
    if (
        len(tile.targets) > 1
        or domain.get_dependent_variables(first_column)
        or lane in row.free_variables
        or not is_multiple(first_column, layout.fractal_width)
        or domain.get_nonaffine_variables(layout.flat_buffer[row])
    ):
        raise _create_store_error(target)
    cond, value = selector.storage.flatten_loads([tile.cond, tile.values[0]])
    with restrict_domain(builder, domain.add_axes(lane), split_conjuncts(cond), lane) as domain:
        if lane not in domain:
            raise _create_store_error(target)
        view = _create_block_aligned_source(
            selector.create_evaluator(target), value, domain, lane, layout.fractal_width
        )
        _copy_columns(builder, layout, row, first_column, view, domain, lane)


def _create_block_aligned_source(
    evaluator: EvaluationContext, value: Node, domain: IterationDomain, lane: Var, fractal_width: int
) -> Load:
    """Return a block-aligned copy source for `value`. One-block rows in global memory are not staged in UB."""
    start, stop = domain[lane]
    is_block_aligned = start is ZERO and is_multiple(stop, fractal_width)
    is_one_block = is_block_aligned and stop.hi <= fractal_width
    if (
        is_one_block
        and isinstance(value, Load)
        and get_stride(value, lane) == 1
        and value.buffer.scope == "global"
        and not domain.get_nonaffine_variables(value)
    ):
        return value
    view = (
        evaluator.emit_vector(value, domain, lane)
        if lane in value.free_variables
        else evaluator.emit_copy(value, domain, lane)
    )
    get_flat_buffer(view).root.is_zero_initialized |= not is_block_aligned
    return view


def _copy_columns(
    builder: MachineIRBuilder,
    layout: FractalLayout,
    row: Node,
    first_column: Node,
    view: Load,
    domain: IterationDomain,
    lane: Var,
) -> None:
    """Copy `view` to the L1 buffer of `layout`, with lane 0 at `first_column`."""
    (start, stop), fractal_width, strides = domain[lane], layout.fractal_width, get_affine_form(row).terms
    aligned_start = start // fractal_width * fractal_width
    dims = [
        StridedLoop(
            simplify_node(create_ceil_div(stop - aligned_start, fractal_width)),
            (layout.row_count * fractal_width, fractal_width),
        )
    ]
    dims += [
        StridedLoop(domain.get_extent(var), (strides.get(var, 0) * fractal_width, get_stride(view, var)))
        for var in domain
        if var is not lane
    ]
    dst = layout.get_element(domain.substitute_starts(row), first_column + aligned_start)
    src = substitute_variables([domain.substitute_starts(view, excluded_variable=lane)], {lane: aligned_start})[0]
    copy_rows(builder, domain.nonempty_cond, dst, src, create_const(fractal_width), _merge_dims(dims))


def _merge_dims(dims: Sequence[StridedLoop]) -> list[StridedLoop]:
    merged_dims: list[StridedLoop] = []
    for dim in sorted(dims, key=lambda dim: dim.strides[0]):
        if merged_dims and (merged_dim := merged_dims[-1].merge_outer_loop(dim)):
            merged_dims[-1] = merged_dim
        else:
            merged_dims.append(dim)
    return merged_dims


def copy_cube_loads_to_ub(selector: SelectionContext, roots: Sequence[Node], axes: Sequence[Var]) -> tuple[Node, ...]:
    """Return `roots` with loads from L1 and L0C replaced by UB copies. A copy from L0C can also round to float16."""
    cube_loads = [load for load in collect_loads(roots) if load.buffer.scope in _CUBE_SCOPES]
    if not cube_loads:
        return tuple(roots)
    fixed_variables = frozenset().union(*(root.free_variables for root in roots)) - set(axes)
    nodes = list(iterate_postorder(roots))
    use_counts, copies_by_node = Counter(arg for node in nodes for arg in node.args), {}
    for load in cube_loads:
        node: Node = load
        conversion_mode = "CRMODE_NONE"
        if load.buffer.scope == "l0c" and load.dtype is FLOAT32:
            rounded_load = load.cast(FLOAT16)
            for candidate, candidate_mode in (
                (rounded_load, "CRMODE_F32toF16_NONE"),
                (rounded_load.max(0), "CRMODE_F32toF16_RELU"),
            ):
                if use_counts[node] == 1 and node not in roots and candidate in nodes and node in candidate.args:
                    node, conversion_mode = candidate, candidate_mode
        copies_by_node[node] = _copy_to_ub(selector, load, fixed_variables, node.dtype, conversion_mode)
    return tuple(map(simplify_node, expr.replace_nodes(roots, copies_by_node)))


def _compute_aligned_range(start: Node, length: int, alignment: int, extent: int) -> tuple[Node, int]:
    """Return the start and length of an aligned range in [0, `extent`) that covers `length` elements at `start`."""
    is_aligned_start = is_multiple(start, alignment)
    aligned_length = min(
        round_up(length + (0 if is_aligned_start else simplify_node(start % alignment).hi), alignment), extent
    )
    return simplify_node(
        (start // alignment).max(0).min((extent - aligned_length) // alignment) * alignment
    ), aligned_length


def _copy_to_ub(
    selector: SelectionContext, load: Load, fixed_variables: frozenset[Var], dtype: DType, conversion_mode: str
) -> Node:
    builder, layout = selector.builder, selector.storage.fractal_layouts[load.buffer]
    index, is_l0c = load.args or (ZERO,), load.buffer.scope == "l0c"
    intervals = [
        compute_bounding_interval([coordinate], fixed_variables, create_const(length))
        for coordinate, length in zip(index, get_static_shape(load.buffer) or [1])
    ]
    row_extent = (
        sum(stride * (max(interval.extent.hi, 1) - 1) for stride, interval in zip(layout.row_strides, intervals)) + 1
    )
    first_row, row_count = _compute_aligned_range(
        simplify_node(layout.compute_row_index([interval.base for interval in intervals])),
        row_extent,
        FRACTAL_ROWS if is_l0c else 1,
        layout.row_count,
    )
    column_interval = intervals[layout.column_dim]
    first_column, column_count = _compute_aligned_range(
        column_interval.base, max(column_interval.extent.hi, 1), layout.fractal_width, layout.column_count
    )
    fractal_copy = builder.allocate_scratch_buffer(load.buffer.name, dtype, row_count * column_count)
    if is_l0c:
        _copy_matrix(
            builder,
            fractal_copy[0],
            layout.get_element(first_row, first_column),
            column_count // layout.fractal_width,
            row_count,
            layout,
            conversion_mode,
        )
    else:
        layout.flat_buffer.is_zero_initialized = True
        dim = StridedLoop(
            create_const(column_count // layout.fractal_width),
            (row_count * layout.fractal_width, layout.row_count * layout.fractal_width),
        )
        copy_rows(
            builder,
            TRUE,
            fractal_copy[0],
            layout.get_element(first_row, first_column),
            create_const(row_count * layout.fractal_width),
            [dim],
        )
    row_major_copy = fractal_copy
    if column_count > layout.fractal_width:
        row_major_copy = builder.allocate_scratch_buffer(load.buffer.name, dtype, row_count * column_count)
        row = create_axis("row", row_count)
        block = create_axis("block", column_count // layout.fractal_width)
        lane = create_axis("lane", layout.fractal_width)
        target = row_major_copy[row * column_count + block * layout.fractal_width + lane]
        source_element = fractal_copy[(block * row_count + row) * layout.fractal_width + lane]
        selector.emit_assign([row, block, lane], target, source_element)
    return simplify_node(
        row_major_copy[
            (layout.compute_row_index(index) - first_row) * column_count + index[layout.column_dim] - first_column
        ]
    )


def _copy_matrix(
    builder: MachineIRBuilder,
    dst: Load,
    src: Load,
    burst_count: int,
    row_count: int,
    layout: FractalLayout,
    conversion_mode: str,
) -> None:
    fractal_count = row_count // FRACTAL_ROWS
    with builder.emit_issue_group(TRUE, "dma_copy", Compute_type="copy_matrix_cc_to_ubuf"):
        builder.emit_call(
            "copy_matrix_cc_to_ubuf",
            dst,
            src,
            0,
            burst_count,
            fractal_count,
            layout.row_count // FRACTAL_ROWS - fractal_count,
            0,
            conversion_mode,
        )
