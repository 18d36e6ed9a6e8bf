"""Storage lowering: map each stage's region to a buffer, with storage folding and the scheduled layout."""

from collections.abc import Sequence

from texpr.ir.builder import BlockBuilder
from texpr.ir.dtypes import INT64
from texpr.ir.expr import ZERO, Buffer, Node, create_const, create_select
from texpr.ir.statements import Allocate, Block, replace_buffers
from texpr.schedule.lower.nest import Nest
from texpr.schedule.primitives.placement import apply_layout


def compute_storage_layout(nest: Nest, index: Sequence[Node]) -> tuple[list[Node], tuple[Node, ...]]:
    """Return the storage index of the element of `nest` at `index`, and the storage shape."""
    offsets = [coordinate - interval.base for coordinate, interval in zip(index, nest.region)]
    extents = [interval.extent for interval in nest.region]
    if nest.sliding_window is not None and nest.region[dim := nest.sliding_window.dim].base is not ZERO:
        if nest.is_vector_read and dim == len(index) - 1:
            # Folding `dim` would convert each dense vector load to a gather.
            offsets[dim], extents[dim] = index[dim], nest.stage_schedule.stage.axes[dim].extent
        else:
            window_extent = extents[dim]
            extents[dim] = (
                create_const(1 << (window_extent.integer_value - 1).bit_length())
                if window_extent.is_const
                else window_extent
            )
            offsets[dim] = index[dim] % extents[dim]
    storage_index, shape = apply_layout(nest.stage_schedule, offsets, extents)
    return storage_index, tuple(shape)


def compute_storage_shape(nest: Nest) -> tuple[Node, ...]:
    return compute_storage_layout(nest, nest.stage_schedule.stage.axes)[1]


def lower_storage(body: Block, nests: Sequence[Nest]) -> Block:
    """Replace the temporary tensors of `nests` in `body` by their storage buffers."""
    nests_by_buffer = {out: nest for nest in nests for out in get_temporaries(nest)}
    storage_buffers = {}
    for out, nest in nests_by_buffer.items():
        suffix = f".v{nest.stage_schedule.stage.outputs.index(out)}" if len(nest.outputs) > 1 else ""
        storage_buffers[out] = Buffer(
            nest.stage_schedule.name + suffix,
            compute_storage_shape(nest),
            out.dtype,
            scope=nest.stage_schedule.scope,
            is_double_buffered=nest.stage_schedule.is_double_buffered,
        )
    return replace_buffers(
        body, storage_buffers, lambda load: compute_storage_layout(nests_by_buffer[load.buffer], load.args)[0]
    )


def get_temporaries(nest: Nest) -> list[Buffer]:
    return [out for out in nest.outputs if out not in nest.graph.outputs]


def emit_storage_setup(nest: Nest) -> tuple[Block, Block]:
    """Return the statements to emit at the storage level of `nest`, and those to emit before each computation of it."""
    allocations = tuple(map(Allocate, get_temporaries(nest)))
    if nest.sliding_window is None:
        return (), allocations
    # Track the valid range at run time, which remains correct when guards skip iterations.
    interval, first_uncomputed_index = nest.region[nest.sliding_window.dim], nest.sliding_window.first_uncomputed_index
    setup_builder, prologue_builder = BlockBuilder(), BlockBuilder()
    valid_range = setup_builder.allocate_array(f"{nest.stage_schedule.name}.valid_range", INT64, 2)
    setup_builder.emit_tuple_assign([valid_range[0], valid_range[1]], [ZERO, ZERO])
    prologue_builder.emit_statements(Allocate(first_uncomputed_index))
    is_contiguous = (valid_range[0] <= interval.first_index) & (interval.first_index <= valid_range[1])
    start = create_select(is_contiguous, valid_range[1], interval.first_index)
    prologue_builder.emit_tuple_assign(
        [first_uncomputed_index[()], valid_range[0], valid_range[1]],
        [start, interval.first_index, interval.last_index + 1],
    )
    return allocations + setup_builder.get_block(), prologue_builder.get_block()
