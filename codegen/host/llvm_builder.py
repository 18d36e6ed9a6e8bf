"""A builder for LLVM IR text. It is several times faster than constructing IR objects and printing them."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from texpr.ir.dtypes import FLOAT32, FLOAT64, DType

_MAX_BLOCK_INSTRUCTIONS = 1500


class Value(NamedTuple):
    element_type: str
    lane_count: int  # a scalar has a count of 1 and is uniform across lanes
    name: str
    constant_lanes: Sequence[int] | None = None  # the value of each lane, for an integer constant

    @property
    def type(self) -> str:
        return format_vector_type(self.element_type, self.lane_count)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def format_vector_type(element_type: str, lane_count: int) -> str:
    return element_type if lane_count == 1 else f"<{lane_count} x {element_type}>"


def get_element_type(dtype: DType) -> str:
    """Return the LLVM type of `dtype`. A 16-bit float is an `i16`, so LLVM emits no library call to convert it."""
    return "float" if dtype is FLOAT32 else "double" if dtype is FLOAT64 else f"i{dtype.bits}"


def create_integer_constant(element_type: str, values: Sequence[int]) -> Value:
    if len(values) == 1:
        return Value(element_type, 1, str(int(values[0])), values)
    return Value(
        element_type, len(values), "<" + ", ".join(f"{element_type} {int(value)}" for value in values) + ">", values
    )


def create_i64(value: int) -> Value:
    return create_integer_constant("i64", [value])


def create_i32(value: int) -> Value:
    return create_integer_constant("i32", [value])


def create_float_constant(element_type: str, value: float) -> Value:
    return Value(element_type, 1, "0x" + struct.pack(">d", value).hex())


def create_pointer(name: str) -> Value:
    return Value("ptr", 1, name)


def create_zeros(element_type: str, lane_count: int) -> Value:
    return Value(element_type, lane_count, "zeroinitializer")


NULL = create_pointer("null")


class FunctionBuilder:
    """Builds one LLVM function. Most `emit_` methods append instructions and return the resulting value."""

    def __init__(self, header: str) -> None:
        self.header = header
        self.allocas: list[str] = []
        self.lines: list[str] = []
        self.current_label, self._block_start = "entry", 0
        self._name_count = 0
        self._scratch_slots: dict[str, Value] = {}

    def __str__(self) -> str:
        return "\n".join([f"define {self.header} {{", "entry:", *self.allocas, *self.lines, "}", ""])

    def create_unique_name(self, prefix: str) -> str:
        self._name_count += 1
        return f"{prefix}{self._name_count}"

    def emit_instruction(self, instruction: str) -> None:
        self.lines.append("  " + instruction)

    def emit_value(self, element_type: str, lane_count: int, instruction: str) -> Value:
        name = self.create_unique_name("%t")
        self.lines.append(f"  {name} = {instruction}")
        return Value(element_type, lane_count, name)

    def start_block(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.current_label, self._block_start = label, len(self.lines)

    def split_long_block(self, last_value: Value) -> None:
        """Split a basic block longer than `_MAX_BLOCK_INSTRUCTIONS` with a never-taken branch that uses `last_value`.

        LLVM's instruction selection takes time quadratic in the length of a block.
        """
        if len(self.lines) - self._block_start > _MAX_BLOCK_INSTRUCTIONS:
            with self.emit_if(self.emit_binary_op("icmp ne", self.emit_opaque_value(create_i32(0)), 0)):
                self.emit_instruction(f"store volatile {last_value}, {self.emit_alloca(last_value.type)}, align 1")

    def emit_alloca(self, value_type: str, alignment: int = 8) -> Value:
        name = self.create_unique_name("%a")
        self.allocas.append(f"  {name} = alloca {value_type}, align {alignment}")
        return create_pointer(name)

    def get_scratch_slot(self, value_type: str) -> Value:
        """Return the shared stack slot for `value_type`. Its contents are valid only until its next use."""
        if value_type not in self._scratch_slots:
            self._scratch_slots[value_type] = self.emit_alloca(value_type)
        return self._scratch_slots[value_type]

    def emit_splat(self, value: Value, lane_count: int) -> Value:
        if value.lane_count == lane_count:
            return value
        if not value.name.startswith("%"):
            return Value(
                value.element_type,
                lane_count,
                f"splat ({value})",
                value.constant_lanes and [value.constant_lanes[0]] * lane_count,
            )
        vector_type = format_vector_type(value.element_type, lane_count)
        first_lane_vector = self.emit_value(
            value.element_type, lane_count, f"insertelement {vector_type} poison, {value}, i64 0"
        )
        return self.emit_value(
            value.element_type,
            lane_count,
            f"shufflevector {first_lane_vector}, {vector_type} poison, <{lane_count} x i32> zeroinitializer",
        )

    def broadcast_operands(self, *values: Value) -> list[Value]:
        lane_count = max(value.lane_count for value in values)
        return [self.emit_splat(value, lane_count) for value in values]

    def emit_binary_op(self, op: str, a: Value, b: Value | int) -> Value:
        a, b = self.broadcast_operands(a, create_integer_constant(a.element_type, [b]) if isinstance(b, int) else b)
        return self.emit_value("i1" if op[1:4] == "cmp" else a.element_type, a.lane_count, f"{op} {a}, {b.name}")

    def emit_select(self, cond: Value, a: Value, b: Value, is_unpredictable: bool = False) -> Value:
        _, a, b = self.broadcast_operands(cond, a, b) if cond.lane_count > 1 else (cond, *self.broadcast_operands(a, b))
        return self.emit_value(
            a.element_type, a.lane_count, f"select {cond}, {a}, {b}" + ", !unpredictable !{}" * is_unpredictable
        )

    def emit_cast(self, op: str, value: Value, element_type: str) -> Value:
        if element_type == value.element_type:
            return value
        return self.emit_value(
            element_type, value.lane_count, f"{op} {value} to {format_vector_type(element_type, value.lane_count)}"
        )

    def emit_shuffle(self, a: Value, b: Value | None, lane_indices: Sequence[int | None]) -> Value:
        """Select `lane_indices` from the concatenation of `a` and `b`. An index of None produces a poison lane."""
        if len(lane_indices) == 1:
            return self.emit_value(a.element_type, 1, f"extractelement {a}, i64 {lane_indices[0]}")
        mask = ", ".join("i32 poison" if lane_index is None else f"i32 {lane_index}" for lane_index in lane_indices)
        second_operand = b or f"{a.type} zeroinitializer"
        return self.emit_value(
            a.element_type,
            len(lane_indices),
            f"shufflevector {a}, {second_operand}, <{len(lane_indices)} x i32> <{mask}>",
        )

    def emit_bitmask(self, mask: Value) -> Value:
        """Convert `mask` to an integer with one bit for each lane."""
        return (
            mask
            if mask.lane_count == 1
            else self.emit_value(f"i{mask.lane_count}", 1, f"bitcast {mask} to i{mask.lane_count}")
        )

    def emit_any_lane_test(self, mask: Value) -> Value:
        return self.emit_binary_op("icmp ne", self.emit_bitmask(mask), 0)

    def emit_call(self, result_type: str, callee: str, *args: Value | str, lane_count: int = 1) -> Value:
        instruction = f"call {format_vector_type(result_type, lane_count)} {callee}({', '.join(map(str, args))})"
        if result_type == "void":
            self.emit_instruction(instruction)
            return NULL
        return self.emit_value(result_type, lane_count, instruction)

    def emit_intrinsic(self, name: str, *args: Value) -> Value:
        """Emit a call of the intrinsic `name`, whose operands and result all have the same type."""
        first_arg, *other_args = self.broadcast_operands(*args)
        return self.emit_call(
            first_arg.element_type, f"@llvm.{name}", first_arg, *other_args, lane_count=first_arg.lane_count
        )

    def emit_opaque_value(self, value: Value) -> Value:
        """Emit an optimization barrier: empty inline assembly that returns `value` and generates no instruction.

        `value` must be an integer, a pointer or one x86 vector register.
        """
        call = f'call {value.type} asm "", "={"r" if value.lane_count == 1 else "v"},0"({value})'
        return self.emit_value(value.element_type, value.lane_count, f"{call} memory(none) nounwind willreturn")

    def emit_per_register_op(
        self, register_lane_count: int, emit_operation: Callable[..., Value], *operands: Value
    ) -> Value:
        """Apply `emit_operation`, which supports only `register_lane_count` lanes, to `operands` of any length."""
        operand_lane_count, results = operands[0].lane_count, []
        for first_lane in range(0, operand_lane_count, register_lane_count):
            lane_indices = [
                min(lane, operand_lane_count - 1) for lane in range(first_lane, first_lane + register_lane_count)
            ]
            results.append(
                emit_operation(
                    *(
                        self.emit_splat(operand, register_lane_count)
                        if operand_lane_count == 1
                        else self.emit_shuffle(operand, None, lane_indices)
                        for operand in operands
                    )
                )
            )
        return self.emit_shuffle(self.emit_concatenation(results), None, range(operand_lane_count))

    def emit_concatenation(self, vectors: Sequence[Value]) -> Value:
        """Concatenate `vectors`. They must have the same type, and their count must be a power of two."""
        while len(vectors) > 1:
            vectors = [self.emit_shuffle(a, b, range(2 * a.lane_count)) for a, b in zip(vectors[::2], vectors[1::2])]
        return vectors[0]

    def emit_opaque_vector(self, value: Value, register_bytes: int) -> Value:
        """Apply `emit_opaque_value` to each register of `value`, an x86 vector of any length."""
        element_bytes = {"float": 4, "double": 8}.get(value.element_type) or int(value.element_type[1:]) // 8
        return self.emit_per_register_op(
            min(max(value.lane_count, 16 // element_bytes), register_bytes // element_bytes),
            self.emit_opaque_value,
            value,
        )

    def emit_gep(self, base: Value, element_type: str, index: Value | int) -> Value:
        """Emit a `getelementptr`. It is never `inbounds`, since a masked access may start outside its buffer."""
        index = create_i64(index) if isinstance(index, int) else index
        return self.emit_value("ptr", index.lane_count, f"getelementptr {element_type}, {base}, {index}")

    def emit_load(self, element_type: str, address: Value, index: Value | int = 0) -> Value:
        return self.emit_value(element_type, 1, f"load {element_type}, {self.emit_gep(address, element_type, index)}")

    def emit_store(self, value: Value, address: Value, index: Value | int = 0) -> None:
        self.emit_instruction(f"store {value}, {self.emit_gep(address, value.element_type, index)}")

    def emit_jump(self, label: str) -> None:
        self.emit_instruction(f"br label %{label}")

    def emit_branch(self, cond: Value, true_label: str, false_label: str) -> None:
        self.emit_instruction(f"br {cond}, label %{true_label}, label %{false_label}")

    def emit_jump_if(self, cond: Value, label: str) -> None:
        fallthrough_label = self.create_unique_name("fallthrough")
        self.emit_branch(cond, label, fallthrough_label)
        self.start_block(fallthrough_label)

    @contextmanager
    def emit_if(self, cond: Value) -> Iterator[None]:
        exit_label = self.create_unique_name("end")
        self.emit_jump_if(self.emit_binary_op("xor", cond, 1), exit_label)
        yield
        self.emit_jump(exit_label)
        self.start_block(exit_label)

    @contextmanager
    def emit_infinite_loop(self) -> Iterator[str]:
        """Emit an infinite loop around the `with` body, and yield the label of its exit block."""
        header_label, exit_label = self.create_unique_name("loop"), self.create_unique_name("end")
        self.emit_jump(header_label)
        self.start_block(header_label)
        yield exit_label
        self.emit_jump(header_label)
        self.start_block(exit_label)

    @contextmanager
    def emit_counted_loop(self, start: Value, stop: Value) -> Iterator[Value]:
        header_label, latch_label, exit_label, next_index = (
            self.create_unique_name(prefix) for prefix in ("for", "next", "end", "%i")
        )
        preheader_label = self.current_label
        self.emit_branch(self.emit_binary_op("icmp slt", start, stop), header_label, exit_label)
        self.start_block(header_label)
        index = self.emit_value("i64", 1, f"phi i64 [{start.name}, %{preheader_label}], [{next_index}, %{latch_label}]")
        yield index
        self.emit_jump(latch_label)
        self.start_block(latch_label)
        self.emit_instruction(f"{next_index} = add nsw {index}, 1")
        self.emit_branch(self.emit_binary_op("icmp slt", Value("i64", 1, next_index), stop), header_label, exit_label)
        self.start_block(exit_label)
