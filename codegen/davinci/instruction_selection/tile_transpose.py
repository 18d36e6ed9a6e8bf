"""Transpose 16 x 16 tiles of 16-bit elements within UB."""

from texpr.codegen.davinci.instruction_selection.iteration_domain import IterationDomain, emit_serial_loops
from texpr.codegen.davinci.instruction_selection.views import substitute_point
from texpr.codegen.davinci.instructions import INSTRUCTIONS
from texpr.codegen.davinci.machine import FRACTAL_ROWS, REPEAT_BLOCKS
from texpr.codegen.davinci.machine_ir import AddressList, MachineIRBuilder, estimate_value, get_stride, is_multiple
from texpr.ir.expr import ONE, ZERO, Load, Node, Var, create_axis
from texpr.ir.simplify import create_ceil_div, simplify_node

TRANSPOSE_TILE_SIZE = FRACTAL_ROWS
_TRANSPOSE_INSTRUCTION = "scatter_vnchwconv_b16"


def transpose_tiles(
    builder: MachineIRBuilder, dst: Load, src: Load, domain: IterationDomain, lane: Var, run_axis: Var
) -> None:
    """Transpose `src`, which is contiguous along `run_axis`, into `dst`, which is contiguous along `lane`.

    The axis with the most tiles is mapped to the repeat field.
    """
    (start, stop), tile_sizes = (
        domain[lane],
        {var: TRANSPOSE_TILE_SIZE if var in (lane, run_axis) else 1 for var in domain},
    )
    is_tile_aligned = is_multiple(start, TRANSPOSE_TILE_SIZE) and is_multiple(stop, TRANSPOSE_TILE_SIZE)
    tile_ranges = {var: _compute_tile_range(domain, var, tile_size) for var, tile_size in tile_sizes.items()}
    pitches = {
        var: [_compute_pitch(view, var, tile_size) for view in (dst, src)] for var, tile_size in tile_sizes.items()
    }
    affine_axes = [
        var
        for var in domain
        if var not in (lane, run_axis, *domain.get_nonaffine_variables(src), *domain.get_nonaffine_variables(dst))
    ]
    repeatable_axes = [var for var in (*[lane] * is_tile_aligned, *affine_axes) if _has_encodable_pitches(pitches[var])]
    repeat_axis = max(
        [run_axis, *repeatable_axes], key=lambda var: estimate_value(tile_ranges[var][1], domain.sample_point)
    )
    variables_by_tile_axis = {create_axis("i", tile_ranges[var][1].hi): var for var in domain if var is not repeat_axis}
    loop_domain = IterationDomain(
        {tile_axis: (ZERO, tile_ranges[var][1]) for tile_axis, var in variables_by_tile_axis.items()}
    )
    with (
        builder.emit_issue_group(domain.nonempty_cond, "scatter", Compute_type="transpose"),
        emit_serial_loops(builder, loop_domain, [tile_axis for tile_axis in loop_domain if tile_axis.hi > 0]),
        builder.emit_chunk_loop(
            tile_ranges[repeat_axis][1], INSTRUCTIONS[_TRANSPOSE_INSTRUCTION].get_field_limit("repeat")
        ) as (chunk_start, repeat_count),
    ):
        tile_indices = {
            repeat_axis: chunk_start,
            **{var: tile_axis for tile_axis, var in variables_by_tile_axis.items()},
        }
        tile_origin = {
            var: simplify_node(tile_ranges[var][0] + tile_sizes[var] * tile_index)
            for var, tile_index in tile_indices.items()
        }
        if (
            is_tile_aligned
            and repeat_count is ONE
            and get_stride(dst, run_axis) == get_stride(src, lane) == TRANSPOSE_TILE_SIZE
            and not domain.get_nonaffine_variables(src)
        ):
            builder.emit_call("vtranspose", substitute_point(dst, tile_origin), substitute_point(src, tile_origin))
            return
        for half_index in range(2):
            row = create_axis("row", REPEAT_BLOCKS)
            offset = row + half_index * REPEAT_BLOCKS
            # Clamp `source_lane` to [`start`, `stop`), because only the rows of those lanes are initialized.
            source_lane = (
                tile_origin[lane] + offset if is_tile_aligned else (tile_origin[lane] + offset).max(start).min(stop - 1)
            )
            dst_element = substitute_point(dst, {**tile_origin, run_axis: tile_origin[run_axis] + offset})
            src_element = substitute_point(src, {**tile_origin, lane: source_lane})
            builder.emit_call("set_va_reg_sb", f"VA{half_index}", AddressList((dst_element,), True, row))
            builder.emit_call("set_va_reg_sb", f"VA{2 + half_index}", AddressList((src_element,), False, row))
        builder.emit_call(
            _TRANSPOSE_INSTRUCTION,
            "VA0",
            "VA2",
            repeat_count,
            *(pitch // TRANSPOSE_TILE_SIZE for pitch in pitches[repeat_axis]),
        )


def _compute_tile_range(domain: IterationDomain, var: Var, tile_size: int) -> tuple[Node, Node]:
    """Return the start of the first tile along `var`, and the number of tiles."""
    start, stop = domain[var]
    return simplify_node(start // tile_size * tile_size), simplify_node(
        create_ceil_div(stop, tile_size) - start // tile_size
    )


def _compute_pitch(view: Load, var: Var, increment_count: int) -> int:
    """Return the offset in elements of `view` at `var = increment_count` from `var = 0`, or 0 if not constant."""
    offset_difference = simplify_node(
        substitute_point(view, {var: increment_count}).args[0] - substitute_point(view, {var: 0}).args[0]
    )
    return offset_difference.integer_value if offset_difference.is_const else 0


def _has_encodable_pitches(pitches: list[int]) -> bool:
    return all(pitch > 0 and pitch % TRANSPOSE_TILE_SIZE == 0 for pitch in pitches)
