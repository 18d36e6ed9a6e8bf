"""Use 16 x 16 transposes for loads that are not contiguous and aligned along the vector axis."""

from texpr.codegen.davinci.instruction_selection.iteration_domain import IterationDomain
from texpr.codegen.davinci.instruction_selection.packing import load_rows
from texpr.codegen.davinci.instruction_selection.tile_transpose import TRANSPOSE_TILE_SIZE, transpose_tiles
from texpr.codegen.davinci.instruction_selection.vector import emit_elementwise_op
from texpr.codegen.davinci.instruction_selection.views import allocate_view, is_aligned_load, substitute_point
from texpr.codegen.davinci.machine import BLOCK_BYTES
from texpr.codegen.davinci.machine_ir import (
    MachineIRBuilder,
    get_block_lane_count,
    get_flat_buffer,
    get_stride,
    is_multiple,
    offset_address,
    reinterpret_address,
)
from texpr.ir.affine import AffineForm, get_affine_form
from texpr.ir.dtypes import UINT64, UNSIGNED_DTYPES
from texpr.ir.expr import FALSE, ZERO, Load, Node, Var, create_axis, create_const
from texpr.ir.simplify import simplify_node, substitute_variables

_ODD_LANE_MASK = create_const(int("10" * 32, 2), UINT64)
MIN_COPY_ELEMENTS = 3
"""The minimum element count at which a DMA copy or a transpose is cheaper than scalar accesses."""


def merge_axes_into_run(
    load: Load, domain: IterationDomain, excluded_variable: Var | None, alignment: int = 1
) -> tuple[Var, IterationDomain, Load, Node]:
    """Merge the variables of `domain`, except `excluded_variable`, along which `load` accesses one contiguous run.

    Return the run's axis, the domain and the load in terms of that axis, and its value at each original point.
    """
    form, run_strides, run_extent = get_affine_form(load.args[0]), dict[Var, int](), 1
    for var in sorted(
        (v for v in domain if v is not excluded_variable and v in form.terms), key=lambda var: abs(form.terms[var])
    ):
        if abs(form.terms[var]) >= run_extent + get_block_lane_count(load.dtype):
            break
        run_strides[var] = form.terms[var]
        run_extent += abs(form.terms[var]) * (len(domain.get_value_range(var)) - 1)
    run_form = AffineForm(dict(run_strides.items()))
    offset_bounds = [
        sum(
            (
                stride * (domain[v][1] - 1 if (stride > 0) == is_upper_bound else domain[v][0])
                for v, stride in run_strides.items()
            ),
            ZERO,
        )
        for is_upper_bound in (False, True)
    ]
    base_offset = (form - run_form).to_node()
    misalignment = simplify_node((base_offset + offset_bounds[0]) % alignment)
    run_axis = create_axis("run", max(run_extent + misalignment.hi, 2))  # A unit axis would fold to 0.
    run_domain = domain.drop_axes(*run_strides).set_range(
        run_axis, 0, offset_bounds[1] - offset_bounds[0] + misalignment + 1
    )
    start = (
        simplify_node(base_offset + offset_bounds[0])
        if misalignment is ZERO
        else simplify_node((base_offset + offset_bounds[0]) // alignment * alignment)
    )
    return (
        run_axis,
        run_domain,
        simplify_node(load.buffer[start + run_axis]),
        simplify_node(run_form.to_node() - offset_bounds[0] + misalignment),
    )


def _load_runs(
    builder: MachineIRBuilder, load: Load, domain: IterationDomain, row_axis: Var
) -> tuple[Var, IterationDomain, Load, Node] | None:
    """Return the result of `merge_axes_into_run`, with the load as a view of one run for each value of `row_axis`."""
    is_global = load.buffer.scope == "global"
    if (
        len(domain.get_value_range(row_axis)) < MIN_COPY_ELEMENTS
        or domain.nonempty_cond is FALSE
        or get_flat_buffer(load).root.is_contended
    ):
        return None
    run_axis, run_domain, row_view, run_index = merge_axes_into_run(
        load, domain, row_axis, 1 if is_global else get_block_lane_count(load.dtype)
    )
    if is_global:
        return (
            run_axis,
            run_domain,
            load_rows(builder, row_view, run_domain.order_by_strides(row_view), run_axis),
            run_index,
        )
    if not is_aligned_load(row_view, run_domain, run_axis) or any(
        get_stride(load, var) % get_block_lane_count(load.dtype) for var in run_domain
    ):
        return None
    # Transposes read whole blocks, even those that the data only partly fills. A run over several variables also spans
    # the gaps that a partial tile leaves after its inner variables.
    run_variables = sorted((var for var in domain if var not in run_domain), key=lambda var: abs(get_stride(load, var)))
    has_gaps = not all(bound.is_const for var in run_variables[:-1] for bound in domain[var])
    get_flat_buffer(row_view).root.is_zero_initialized |= has_gaps or not _is_full_block_access(load, domain, row_axis)
    return run_axis, run_domain, row_view, run_index


def load_transposed_view(builder: MachineIRBuilder, load: Load, domain: IterationDomain, lane: Var) -> Load | None:
    """Return a view of `load`, whose lanes are in different rows or repeat one element, or None if unsupported."""
    if load.dtype.size_bytes not in (2, 4) or (runs := _load_runs(builder, load, domain, lane)) is None:
        return None
    run_axis, run_domain, row_view, run_index = runs
    if load.dtype.size_bytes == 4:
        return substitute_point(
            _transpose_32bit_view(builder, row_view, run_domain, lane, run_axis), {run_axis: run_index}
        )
    transposed_view = allocate_view(
        builder, "transposed", load.dtype, run_domain, lane, {run_axis: TRANSPOSE_TILE_SIZE}
    )
    transpose_tiles(builder, transposed_view, row_view, run_domain, lane, run_axis)
    return substitute_point(transposed_view, {run_axis: run_index})


def _transpose_32bit_view(
    builder: MachineIRBuilder, row_view: Load, domain: IterationDomain, lane: Var, run_axis: Var
) -> Load:
    """Transpose the 32-bit `row_view`: duplicate each row into two 16-bit lanes, then interleave the halfwords."""
    halfword_run, halfword_lane = create_axis("run", (run_axis.hi + 1) * 2), create_axis("lane", (lane.hi + 1) * 2)
    word_domain = domain.drop_axes(lane).set_range(halfword_lane, *(bound * 2 for bound in domain[lane]))
    halfword_domain = word_domain.drop_axes(run_axis).set_range(
        halfword_run, *(bound * 2 for bound in domain[run_axis])
    )
    allocated_domain = halfword_domain.set_range(
        halfword_lane, domain.get_value_range(lane).start // BLOCK_BYTES * BLOCK_BYTES * 2, domain[lane][1] * 2
    )
    transposed_view = allocate_view(
        builder, "transposed", UNSIGNED_DTYPES[16], allocated_domain, halfword_lane, {halfword_run: TRANSPOSE_TILE_SIZE}
    )
    transpose_tiles(
        builder,
        transposed_view,
        substitute_point(_reinterpret_as_halfwords(row_view, run_axis, halfword_run), {lane: halfword_lane // 2}),
        halfword_domain,
        halfword_lane,
        halfword_run,
    )
    low_halfwords, high_halfwords = (
        substitute_point(transposed_view, {halfword_run: run_axis * 2 + halfword_index}) for halfword_index in range(2)
    )
    emit_elementwise_op(
        builder,
        "vor",
        word_domain,
        halfword_lane,
        [low_halfwords, high_halfwords, high_halfwords],
        lane_mask=_ODD_LANE_MASK,
    )
    return simplify_node(
        get_flat_buffer(low_halfwords).get_alias(row_view.dtype)[
            substitute_point(low_halfwords, {halfword_lane: 0}).args[0] // 2 + lane
        ]
    )


def load_shuffled_view(builder: MachineIRBuilder, load: Load, domain: IterationDomain, lane: Var) -> Load | None:
    """Return a view of `load`, whose lanes are shifted, strided or reversed within a row, or None if unsupported.

    One transpose makes each element of a row a whole block, and a second gathers the blocks in any order. Elements
    wider than 16 bits are moved as halfwords.
    """
    halfword_count = load.dtype.size_bytes // 2
    strides = {var: abs(get_stride(load, var)) for var in domain if var is not lane}
    run_extent = abs(get_stride(load, lane)) * len(domain.get_value_range(lane))
    row_axis = max(
        (var for var, stride in strides.items() if stride >= run_extent),
        key=lambda var: len(domain.get_value_range(var)),
        default=None,
    )
    if not halfword_count or row_axis is None or abs(get_stride(load, lane)) > get_block_lane_count(load.dtype):
        return None
    if (runs := _load_runs(builder, load, domain, row_axis)) is None:
        return None
    run_axis, run_domain, row_view, run_index = runs
    get_flat_buffer(row_view).root.is_zero_initialized |= halfword_count > 1
    halfword_run = create_axis("run", (run_axis.hi + 1) * halfword_count)
    halfword_lane = create_axis("lane", (lane.hi + 1) * halfword_count)
    run_domain = run_domain.drop_axes(run_axis).set_range(halfword_run, 0, run_domain[run_axis][1] * halfword_count)
    transposed_view = allocate_view(
        builder, "transposed", UNSIGNED_DTYPES[16], run_domain, row_axis, {halfword_run: TRANSPOSE_TILE_SIZE}
    )
    transpose_tiles(
        builder,
        transposed_view,
        _reinterpret_as_halfwords(row_view, run_axis, halfword_run),
        run_domain,
        row_axis,
        halfword_run,
    )
    result_domain = domain.drop_axes(lane).set_range(
        halfword_lane, domain[lane][0] * halfword_count, domain[lane][1] * halfword_count
    )
    source_index = (
        substitute_variables([run_index], {lane: halfword_lane // halfword_count})[0] * halfword_count
        + halfword_lane % halfword_count
    )
    result_view = allocate_view(
        builder,
        "shuffled",
        load.dtype,
        domain,
        lane,
        {row_axis: TRANSPOSE_TILE_SIZE, lane: max(TRANSPOSE_TILE_SIZE // halfword_count, 1)},
    )
    transpose_tiles(
        builder,
        _reinterpret_as_halfwords(result_view, lane, halfword_lane),
        substitute_variables([transposed_view], {halfword_run: source_index})[0],
        result_domain,
        halfword_lane,
        row_axis,
    )
    return result_view


def _reinterpret_as_halfwords(view: Load, var: Var, halfword_index: Node) -> Load:
    return offset_address(
        reinterpret_address(substitute_variables([view], {var: ZERO})[0], UNSIGNED_DTYPES[16]), halfword_index
    )


def _is_full_block_access(load: Load, domain: IterationDomain, row_axis: Var) -> bool:
    """Return whether `load` reads, over `domain`, every element of each block that it accesses."""
    dense_axes = [var for var in domain if var is not row_axis and get_stride(load, var) == 1]
    lane_count = get_block_lane_count(load.dtype)
    return (
        bool(dense_axes)
        and is_aligned_load(load, domain, dense_axes[0])
        and all(is_multiple(bound, lane_count) for bound in domain[dense_axes[0]])
    )
