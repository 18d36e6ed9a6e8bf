"""Convert loads to views, the aligned and contiguous operands that vector instructions require."""

from collections.abc import Sequence

from texpr.codegen.davinci.instruction_selection.dims import compute_row_dims
from texpr.codegen.davinci.instruction_selection.dma import copy_from_global_memory, copy_rows
from texpr.codegen.davinci.instruction_selection.iteration_domain import IterationDomain, emit_serial_loops
from texpr.codegen.davinci.instruction_selection.packing import emit_cheapest_load, load_rows
from texpr.codegen.davinci.instruction_selection.transposes import (
    MIN_COPY_ELEMENTS,
    load_shuffled_view,
    load_transposed_view,
    merge_axes_into_run,
)
from texpr.codegen.davinci.instruction_selection.vector import emit_elementwise_op
from texpr.codegen.davinci.instruction_selection.views import allocate_view, emit_scalar_copy, is_view
from texpr.codegen.davinci.machine_ir import (
    MachineIRBuilder,
    estimate_value,
    get_block_lane_count,
    get_flat_buffer,
    get_stride,
    is_multiple,
    offset_address,
    reinterpret_address,
)
from texpr.ir.dtypes import FLOAT16, UNSIGNED_DTYPES
from texpr.ir.expr import ZERO, Load, Node, Var, create_axis
from texpr.ir.simplify import substitute_variables


def emit_bitwise_op(
    builder: MachineIRBuilder, instruction_name: str, domain: IterationDomain, lane: Var, views: Sequence[Load]
) -> None:
    """Emit the bitwise `instruction_name`. Its lanes are 16 bits wide, so a wider element spans several lanes."""
    halfword_count = views[0].dtype.size_bytes // 2
    halfword_axis = create_axis("half", (lane.hi + 1) * halfword_count)
    halfword_views = [
        offset_address(
            reinterpret_address(substitute_variables([view], {lane: ZERO})[0], UNSIGNED_DTYPES[16]),
            halfword_axis * get_stride(view, lane),
        )
        for view in views
    ]
    start, stop = domain[lane]
    emit_elementwise_op(
        builder,
        instruction_name,
        domain.drop_axes(lane).set_range(halfword_axis, start * halfword_count, stop * halfword_count),
        halfword_axis,
        halfword_views,
    )


def copy_view(builder: MachineIRBuilder, dst: Load, src: Load, domain: IterationDomain, lane: Var) -> None:
    """Copy the view `src` to `dst` bit for bit. Adding zero would not preserve -0 or NaN payloads."""
    (start, stop), lane_count = domain[lane], get_block_lane_count(src.dtype)
    is_block_aligned = get_stride(src, lane) == 1 and is_multiple(start, lane_count) and is_multiple(stop, lane_count)
    dims = compute_row_dims(domain, lane, [dst, src])
    if is_block_aligned and (
        src.dtype.size_bytes == 1 or (len(dims) <= 1 and all(min(dim.strides) >= estimate_value(stop) for dim in dims))
    ):
        copy_rows(
            builder,
            domain.nonempty_cond,
            domain.substitute_starts(dst),
            domain.substitute_starts(src),
            domain.get_extent(lane),
            dims,
        )
    elif src.dtype.size_bytes > 1:
        emit_bitwise_op(builder, "vor", domain, lane, [dst, src, src])
    elif get_stride(src, lane) == 1:
        # No masked instruction supports 8-bit elements, but float16 represents all their values exactly.
        float16_view = allocate_view(builder, "halves", FLOAT16, domain, lane)
        emit_elementwise_op(
            builder, "vconv_u82f16", domain, lane, [float16_view, reinterpret_address(src, UNSIGNED_DTYPES[8])]
        )
        emit_elementwise_op(
            builder, "vconv_f162u8", domain, lane, [reinterpret_address(dst, UNSIGNED_DTYPES[8]), float16_view]
        )
    else:
        emit_scalar_copy(builder, dst, src, domain)


def materialize_load(
    builder: MachineIRBuilder,
    load: Load,
    domain: IterationDomain,
    lane: Var,
    destination: Load | None = None,
    may_overwrite_tail: bool = False,
) -> Load:
    """Return a view of `load`, stored in `destination` if that is given.

    `may_overwrite_tail` states that the rows of `destination` hold no data after the end of `domain`.
    """
    if is_view(load, domain, lane) or (
        get_flat_buffer(load).root.is_block_broadcast and lane not in load.free_variables
    ):
        view = load
    elif (
        lane in (nonaffine_variables := domain.get_nonaffine_variables(load))
        or load.args[0].has_load
        or lane not in load.free_variables
    ):
        return _load_by_scalar_loop(builder, load, domain, lane, destination)
    elif nonaffine_variables:
        destination = (
            destination
            if destination is not None
            else allocate_view(builder, load.buffer.name, load.dtype, domain, lane)
        )
        with emit_serial_loops(builder, domain, nonaffine_variables) as inner_domain:
            return materialize_load(builder, load, inner_domain, lane, destination, may_overwrite_tail)
    elif load.buffer.scope == "global" and get_stride(load, lane) == 1:
        view = _load_from_global_memory(builder, load, domain, lane, destination, may_overwrite_tail)
    elif (
        transposed_view := _load_by_transposes(builder, load, domain.keep_axes(load.free_variables), lane)
    ) is not None:
        view = transposed_view
    else:
        return _load_by_scalar_loop(builder, load, domain, lane, destination)
    if destination is not None and view is not destination:
        copy_view(builder, destination, view, domain, lane)
    return view if destination is None else destination


def _load_from_global_memory(
    builder: MachineIRBuilder,
    load: Load,
    domain: IterationDomain,
    lane: Var,
    destination: Load | None,
    may_overwrite_tail: bool,
) -> Load:
    """Copy `load` to UB. DMA writes whole blocks, so it targets `destination` only if that overwrites no data."""
    start, stop = domain[lane]
    lane_count = get_block_lane_count(load.dtype)
    load_domain = domain.keep_axes(load.free_variables).order_by_strides(load)
    if (
        destination is None
        or not is_multiple(start, lane_count)
        or not (may_overwrite_tail or is_multiple(stop, lane_count))
    ):
        return _load_cached_view(builder, load, load_domain, lane)

    def copy_to_destination() -> Load:
        copy_from_global_memory(builder, destination, load, domain, lane)
        return destination

    return emit_cheapest_load(builder, copy_to_destination, load, load_domain, lane)


def _load_cached_view(builder: MachineIRBuilder, load: Load, domain: IterationDomain, lane: Var) -> Load:
    """Copy `load` to UB, reusing an earlier copy if stages of one tile read the same region of an input."""
    cache_key = (
        substitute_variables([load], dict.fromkeys(domain, ZERO))[0],
        domain.cond,
        *((get_stride(load, var), *domain[var]) for var in domain),
    )
    if cache_key in builder.load_cache and get_flat_buffer(load).is_read_only:
        view, variables = builder.load_cache[cache_key]
        return substitute_variables([view], dict[Var, Node](zip(variables, domain)))[0]
    view = load_rows(builder, load, domain, lane)
    builder.load_cache[cache_key] = view, list(domain)
    return view


def _load_by_transposes(builder: MachineIRBuilder, load: Load, domain: IterationDomain, lane: Var) -> Load | None:
    if get_stride(load, lane) != 1 and (view := load_transposed_view(builder, load, domain, lane)) is not None:
        return view
    return load_shuffled_view(builder, load, domain, lane)


def _load_by_scalar_loop(
    builder: MachineIRBuilder, load: Load, domain: IterationDomain, lane: Var, destination: Load | None
) -> Load:
    destination = (
        destination if destination is not None else allocate_view(builder, load.buffer.name, load.dtype, domain, lane)
    )
    emit_scalar_copy(builder, destination, stage_load_for_scalar_reads(builder, load, domain), domain)
    return destination


def stage_load_for_scalar_reads(builder: MachineIRBuilder, load: Load, domain: IterationDomain) -> Load:
    """Return `load`, or a copy of it in UB, where scalar reads are much cheaper than in global memory."""
    domain = domain.keep_axes(load.free_variables)
    if not load.args or load.buffer.scope != "global" or load.args[0].has_load or domain.get_nonaffine_variables(load):
        return load
    run_axis, domain, run_element, run_index = merge_axes_into_run(load, domain, None)
    if len(domain.get_value_range(run_axis)) < MIN_COPY_ELEMENTS or get_flat_buffer(load).root.is_contended:
        return load
    return substitute_variables([materialize_load(builder, run_element, domain, run_axis)], {run_axis: run_index})[0]
