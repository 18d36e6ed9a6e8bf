"""Supports outputs of an exported kernel that overlap its other arrays. The kernel body assumes no aliasing."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from texpr.codegen.host.llvm_builder import NULL, FunctionBuilder, Value, create_i64
from texpr.codegen.host.status import OUT_OF_MEMORY, StatusField


def _emit_overlap_check(
    builder: FunctionBuilder, arrays: Value, byte_counts: Value, input_count: int, array_count: int
) -> Value:
    has_overlap = builder.emit_alloca("i1")
    builder.emit_store(Value("i1", 1, "false"), has_overlap)

    def emit_end_after_start_test(array_index: Value, other_array_index: Value) -> Value:
        end_address = builder.emit_gep(
            builder.emit_load("ptr", arrays, array_index), "i8", builder.emit_load("i64", byte_counts, array_index)
        )
        return builder.emit_binary_op("icmp ugt", end_address, builder.emit_load("ptr", arrays, other_array_index))

    with (
        builder.emit_counted_loop(create_i64(input_count), create_i64(array_count)) as output_index,
        builder.emit_counted_loop(create_i64(0), output_index) as other_index,
    ):
        is_pair_overlapping = builder.emit_binary_op(
            "and",
            emit_end_after_start_test(output_index, other_index),
            emit_end_after_start_test(other_index, output_index),
        )
        builder.emit_store(
            builder.emit_binary_op("or", builder.emit_load("i1", has_overlap), is_pair_overlapping), has_overlap
        )
    return builder.emit_load("i1", has_overlap)


@contextmanager
def redirect_overlapping_outputs(
    builder: FunctionBuilder, arrays: Value, byte_counts: Sequence[Value], input_count: int, status_block: Value
) -> Iterator[None]:
    """Redirect the outputs in the pointer table `arrays` to temporaries during the `with` body, if any overlaps.

    The temporaries are copied to the original outputs afterwards.
    """
    output_range = create_i64(input_count), create_i64(len(byte_counts))
    byte_count_table, original_pointers = (builder.emit_alloca(f"[{len(byte_counts)} x i64]") for _ in range(2))
    for array_index, byte_count in enumerate(byte_counts):
        builder.emit_store(byte_count, byte_count_table, array_index)
    has_overlap = _emit_overlap_check(builder, arrays, byte_count_table, input_count, len(byte_counts))
    with builder.emit_if(has_overlap), builder.emit_counted_loop(*output_range) as index:
        temporary_buffer = builder.emit_call(
            "ptr",
            "@malloc",
            builder.emit_intrinsic("umax", builder.emit_load("i64", byte_count_table, index), create_i64(1)),
        )
        builder.emit_store(builder.emit_load("ptr", arrays, index), original_pointers, index)
        builder.emit_store(temporary_buffer, arrays, index)
        with builder.emit_if(builder.emit_binary_op("icmp eq", temporary_buffer, NULL)):
            builder.emit_store(create_i64(OUT_OF_MEMORY), status_block, StatusField.FAULT_CODE)
    with builder.emit_if(
        builder.emit_binary_op("icmp eq", builder.emit_load("i64", status_block, StatusField.FAULT_CODE), 0)
    ):
        yield
    with builder.emit_if(has_overlap), builder.emit_counted_loop(*output_range) as index:
        temporary_buffer, output_bytes = (
            builder.emit_load("ptr", arrays, index),
            builder.emit_load("i64", byte_count_table, index),
        )
        with builder.emit_if(
            builder.emit_binary_op("icmp eq", builder.emit_load("i64", status_block, StatusField.FAULT_CODE), 0)
        ):
            builder.emit_call(
                "void",
                "@llvm.memcpy",
                builder.emit_load("ptr", original_pointers, index),
                temporary_buffer,
                output_bytes,
                "i1 false",
            )
        builder.emit_call("void", "@free", temporary_buffer)
