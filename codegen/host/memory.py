"""Emits vector loads and stores: dense, masked, gather and scatter."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from texpr.codegen.host.address import Address
from texpr.codegen.host.arithmetic import can_fit_int32
from texpr.codegen.host.llvm_builder import (
    FunctionBuilder,
    Value,
    create_i32,
    create_i64,
    create_integer_constant,
    create_pointer,
    create_zeros,
    format_vector_type,
    get_element_type,
)
from texpr.codegen.host.target import Host
from texpr.ir.affine import AffineForm, get_affine_form
from texpr.ir.dtypes import BOOL
from texpr.ir.expr import Buffer, Node, iterate_postorder
from texpr.ir.layout import compute_storage_length

PADDING_BYTES = 256
"""The readable padding after each temporary, so that a load that extends past its end needs no mask."""
_MIN_LANES_PER_LOAD = 4
"""The minimum lane count per dense load. With fewer lanes per load, a gather is equally fast."""
Mask = Value | None


@dataclass(frozen=True)
class Storage:
    base_address: Value
    is_temporary: bool = False
    is_private: bool = False  # whether the buffer is on this function's stack, inaccessible to other threads
    is_spilled: bool = False  # whether stores are volatile, so that LLVM does not keep the buffer in registers
    mask: Mask = None  # the lanes that were active when the buffer was allocated


def get_storage_type(buffer: Buffer) -> str:
    return "i8" if buffer.dtype is BOOL else get_element_type(buffer.dtype)


def _get_static_length(buffer: Buffer) -> int:
    """Return the storage length of `buffer` in elements, or 0 if it is symbolic."""
    if buffer.strides is None:
        return buffer.element_count or 0
    return length.integer_value if (length := compute_storage_length(buffer)).is_const else 0


def intersect_masks(builder: FunctionBuilder, a: Mask, b: Mask) -> Mask:
    if a is None or b is None:
        return a or b
    a, b = builder.broadcast_operands(a, b)
    if a.constant_lanes is not None and b.constant_lanes is not None:
        return create_integer_constant("i1", [x and y for x, y in zip(a.constant_lanes, b.constant_lanes)])
    return builder.emit_binary_op("and", a, b)


def _compute_window_starts(lane_offsets: Sequence[int]) -> list[int]:
    """Return the start offsets of the minimum number of dense vectors that cover `lane_offsets`."""
    window_starts: list[int] = []
    for offset in sorted(lane_offsets):
        window_starts += [offset] if not window_starts or offset - window_starts[-1] >= len(lane_offsets) else []
    return window_starts


class MemoryEmitter:
    def __init__(self, builder: FunctionBuilder, host: Host, emit_expression: Callable[[Node], Value]) -> None:
        self.builder, self.host, self.emit_expression = builder, host, emit_expression
        self.storage: dict[Buffer, Storage] = {}
        self._scalar_offsets: dict[tuple[str, str], list[Value]] = {}  # keyed by vector name and basic block

    def _emit_address(self, buffer: Buffer, offset: AffineForm) -> Value:
        """Emit the address of `buffer[offset]`. The constant term is added last, so adjacent accesses share a base."""
        builder, element_type = self.builder, get_storage_type(buffer)
        variable_offset = AffineForm(offset.terms).to_node()
        index = self.emit_expression(variable_offset)
        if variable_offset.has_load and any(
            node.op in ("and", "cast") for node in iterate_postorder([variable_offset])
        ):
            # LLVM 22 can lose the zero extension of masked data when it folds the extension into an x86 address.
            index = builder.emit_opaque_value(index)
        base_address = builder.emit_gep(self.storage[buffer].base_address, element_type, index)
        return builder.emit_gep(base_address, element_type, offset.offset) if offset.offset else base_address

    def is_in_bounds(
        self, buffer: Buffer, start_offset: AffineForm, element_count: int, allow_padding: bool = True
    ) -> bool:
        """Return whether `element_count` elements of `buffer` from `start_offset` are always readable."""
        has_padding = allow_padding and self.storage[buffer].is_temporary
        readable_count = _get_static_length(buffer) + (PADDING_BYTES // buffer.dtype.size_bytes if has_padding else 0)
        lo, hi = start_offset.compute_bounds()
        return lo >= 0 and hi + element_count <= readable_count

    def emit_element_mask(self, mask: Mask, element_lanes: Sequence[int | None]) -> Mask:
        """Convert the lane mask `mask` to a mask over memory elements.

        `element_lanes` specifies the lane that accesses each element, or None if no lane does.
        """
        if mask is None or mask.lane_count == 1:
            is_accessed = [lane is not None for lane in element_lanes]
            return intersect_masks(
                self.builder, mask, None if all(is_accessed) else create_integer_constant("i1", is_accessed)
            )
        if mask.constant_lanes is not None:
            return create_integer_constant(
                "i1", [lane is not None and mask.constant_lanes[lane] for lane in element_lanes]
            )
        # LLVM 22 aborts if it matches a long mask interleaved with zeros as a zero extension.
        inactive_lanes = (
            self.builder.emit_splat(self._emit_opaque_bit(0), mask.lane_count) if mask.lane_count >= 64 else None
        )
        return self.builder.emit_shuffle(
            mask, inactive_lanes, [mask.lane_count if lane is None else lane for lane in element_lanes]
        )

    def _emit_opaque_bit(self, bit: int) -> Value:
        return self.builder.emit_cast("trunc", self.builder.emit_opaque_value(create_i32(bit)), "i1")

    def _has_masked_access(self, buffer: Buffer) -> bool:
        return self.host.isa_level == 3 or (self.host.isa_level == 2 and buffer.dtype.size_bytes >= 4)

    def _find_active_range(self, buffer: Buffer, mask: Value, is_store: bool) -> range | None:
        """Return the range of active lanes, if `mask` is constant and a narrower access is faster than a masked one."""
        is_masked_access_fast = self._has_masked_access(buffer) and (self.host.isa_level == 3 or not is_store)
        if mask.constant_lanes is None or is_masked_access_fast:
            return None
        active_lanes = [lane for lane, is_active in enumerate(mask.constant_lanes) if is_active]
        active_range = range(active_lanes[0], active_lanes[-1] + 1)
        return active_range if len(active_range) == len(active_lanes) or not is_store else None

    def _emit_unmasked_load(self, buffer: Buffer, address: Value, lane_count: int) -> Value:
        element_type = get_storage_type(buffer)
        return self.builder.emit_value(
            element_type,
            lane_count,
            f"load {format_vector_type(element_type, lane_count)}, {address}, align {buffer.dtype.size_bytes}",
        )

    def emit_dense_load(self, buffer: Buffer, start_offset: AffineForm, lane_count: int, mask: Mask) -> Value:
        builder, element_type, alignment = self.builder, get_storage_type(buffer), buffer.dtype.size_bytes
        if mask is None or all(mask.constant_lanes or [False]) or self.is_in_bounds(buffer, start_offset, lane_count):
            return self._emit_unmasked_load(buffer, self._emit_address(buffer, start_offset), lane_count)
        if mask.constant_lanes is not None and not any(mask.constant_lanes):
            return create_zeros(element_type, lane_count)
        if mask.lane_count == 1:
            return self._emit_unmasked_load(
                buffer,
                builder.emit_select(mask, self._emit_address(buffer, start_offset), create_pointer("@texpr.zeros")),
                lane_count,
            )
        if active_range := self._find_active_range(buffer, mask, is_store=False):
            active_values = self.emit_dense_load(buffer, start_offset + active_range.start, len(active_range), None)
            lane_indices = [
                lane - active_range.start if lane in active_range else len(active_range) for lane in range(lane_count)
            ]
            return (
                builder.emit_splat(active_values, lane_count)
                if len(active_range) == 1
                else builder.emit_shuffle(active_values, None, lane_indices)
            )
        if not self._has_masked_access(buffer):
            return self._emit_clipped_load(buffer, start_offset, lane_count)
        address = f"ptr align {alignment} {self._emit_address(buffer, start_offset).name}"
        active_mask = self._emit_opaque_mask(mask, buffer, is_store=False)
        return builder.emit_call(
            element_type,
            "@llvm.masked.load",
            address,
            active_mask,
            create_zeros(element_type, lane_count),
            lane_count=lane_count,
        )

    def _emit_clipped_load(self, buffer: Buffer, start_offset: AffineForm, lane_count: int) -> Value:
        """Load every lane that is inside `buffer`. The other lanes have unspecified values.

        LLVM would expand a masked load into one branch for each lane, which is slow to compile and to run. This code
        has a single branch, which copies through the stack if the vector crosses an end of the buffer.
        """
        builder, element_type, address = (
            self.builder,
            get_storage_type(buffer),
            self._emit_address(buffer, start_offset),
        )
        offset, element_count = (
            self.emit_expression(start_offset.to_node()),
            self.emit_expression(compute_storage_length(buffer)),
        )
        remaining_count = builder.emit_binary_op("sub", element_count, offset)
        is_clipped = builder.emit_binary_op(
            "or",
            builder.emit_binary_op("icmp slt", offset, 0),
            builder.emit_binary_op("icmp slt", remaining_count, lane_count),
        )
        scratch_slot = builder.get_scratch_slot(format_vector_type(element_type, lane_count))
        with builder.emit_if(builder.emit_intrinsic("expect", is_clipped, create_integer_constant("i1", [0]))):
            start_lane = builder.emit_intrinsic(
                "smax", builder.emit_binary_op("sub", create_i64(0), offset), create_i64(0)
            )
            stop_lane = builder.emit_intrinsic(
                "smax", builder.emit_intrinsic("smin", remaining_count, create_i64(lane_count)), start_lane
            )
            byte_count = builder.emit_binary_op(
                "mul", builder.emit_binary_op("sub", stop_lane, start_lane), buffer.dtype.size_bytes
            )
            copy_addresses = (builder.emit_gep(base, element_type, start_lane) for base in (scratch_slot, address))
            builder.emit_call("void", "@llvm.memcpy", *copy_addresses, byte_count, "i1 false")
        return self._emit_unmasked_load(buffer, builder.emit_select(is_clipped, scratch_slot, address), lane_count)

    def emit_dense_store(self, buffer: Buffer, start_offset: AffineForm, value: Value, mask: Mask) -> None:
        builder, alignment = self.builder, buffer.dtype.size_bytes
        if mask is None or all(mask.constant_lanes or [False]):
            opcode = "store volatile" if self.storage[buffer].is_spilled else "store"
            builder.emit_instruction(f"{opcode} {value}, {self._emit_address(buffer, start_offset)}, align {alignment}")
        elif mask.constant_lanes is not None and not any(mask.constant_lanes):
            return
        elif (
            self.storage[buffer].is_private
            and not start_offset.terms
            and self.is_in_bounds(buffer, start_offset, value.lane_count, False)
        ):
            # A blend, unlike a masked store, lets LLVM promote the buffer to registers.
            stored_value = self.emit_dense_load(buffer, start_offset, value.lane_count, None)
            self.emit_dense_store(buffer, start_offset, builder.emit_select(mask, value, stored_value), None)
        elif active_range := self._find_active_range(buffer, mask, is_store=True):
            self.emit_dense_store(
                buffer, start_offset + active_range.start, builder.emit_shuffle(value, None, active_range), None
            )
        else:
            address = f"ptr align {alignment} {self._emit_address(buffer, start_offset).name}"
            active_mask = self._emit_opaque_mask(builder.emit_splat(mask, value.lane_count), buffer, is_store=True)
            builder.emit_call("void", "@llvm.masked.store", value, address, active_mask)

    def _emit_opaque_mask(self, mask: Value, buffer: Buffer, is_store: bool) -> Value:
        """Return `mask` behind an optimization barrier that avoids miscompilations in LLVM 22.

        On AVX-512, LLVM converts a truncating store of one known lane into a scalar store that is too wide. It also
        folds a load into an operation with the same mask, and then unfolds it without the mask. On AVX2, it can treat
        lanes that it has proved inactive as active, and load them.
        """
        builder, isa_level = self.builder, self.host.isa_level
        if isa_level == 3 and (not is_store or get_storage_type(buffer) in ("i8", "i16", "i32")):
            return builder.emit_binary_op("and", mask, self._emit_opaque_bit(1))
        if isa_level in (-1, 3) or mask.constant_lanes is not None:
            return mask
        if isa_level == 2 and buffer.dtype.size_bytes >= 4:
            # Apply the barrier to the sign-extended mask that the instruction takes. Otherwise LLVM narrows the mask
            # and widens it again.
            sign_extended_mask = builder.emit_opaque_vector(
                builder.emit_cast("sext", mask, f"i{buffer.dtype.bits}"), 32
            )
            return builder.emit_binary_op("icmp slt", sign_extended_mask, 0)
        return builder.emit_binary_op("xor", mask, self._emit_opaque_bit(0))

    def _emit_lane_pointers(self, address: Address, lane_count: int, mask: Mask = None) -> str:
        """Emit a vector with one pointer for each lane. The inactive lanes of `mask` point to readable memory."""
        builder, buffer = self.builder, address.buffer
        offsets = builder.emit_splat(self.emit_expression(address.offset), lane_count)
        if can_fit_int32(address.offset) or 0 < _get_static_length(buffer) < 2**31:
            offsets = builder.emit_cast("trunc", offsets, "i32")
        base_address = self.storage[buffer].base_address
        if mask is not None:
            offsets = builder.emit_select(mask, offsets, create_zeros(offsets.element_type, lane_count))
            # The buffer may be empty, but then no lane is active.
            base_address = (
                base_address
                if buffer.element_count
                else builder.emit_select(builder.emit_any_lane_test(mask), base_address, create_pointer("@texpr.zeros"))
            )
        pointers = builder.emit_gep(base_address, get_storage_type(buffer), offsets)
        return f"{pointers.type} align {buffer.dtype.size_bytes} {pointers.name}"

    def emit_load(self, address: Address, lane_count: int, mask: Mask) -> Value:
        buffer, lane_offsets = address.buffer, address.lane_offsets
        if address.stride in (0, 1):
            return self.emit_dense_load(buffer, address.base, lane_count if address.stride else 1, mask)
        is_mask_convertible = (
            mask is None or mask.lane_count == 1 or mask.constant_lanes or len(set(lane_offsets or ())) == lane_count
        )
        if (
            lane_offsets is not None
            and is_mask_convertible
            and len(window_starts := _compute_window_starts(lane_offsets)) <= max(lane_count // _MIN_LANES_PER_LOAD, 1)
        ):
            return self._emit_window_loads(address, window_starts, mask)
        return self._emit_gather(address, lane_count, mask)

    def _emit_gather(self, address: Address, lane_count: int, mask: Mask) -> Value:
        """Emit a gather from `address`.

        Without a gather instruction, LLVM branches on each lane of a variable mask, which is slow to compile and to
        run. In that case the gather is unmasked, and inactive lanes read the first element of the buffer.
        """
        builder, buffer = self.builder, address.buffer
        has_gather_instruction = self.host.isa_level == 3 and buffer.dtype.size_bytes >= 4
        has_int32_offsets = 0 < _get_static_length(buffer) < 2**31 - abs(get_affine_form(address.offset).offset)
        if mask is None and not has_gather_instruction and address.offset.has_load and has_int32_offsets:
            return self._emit_scalar_loads(address, lane_count)
        element_type, all_lanes_mask = (
            get_storage_type(buffer),
            builder.emit_splat(create_integer_constant("i1", [1]), lane_count),
        )
        active_mask = all_lanes_mask if mask is None else builder.emit_splat(mask, lane_count)
        is_redirected = not has_gather_instruction and mask is not None and mask.constant_lanes is None
        pointers = self._emit_lane_pointers(address, lane_count, active_mask if is_redirected else None)
        zero_vector = create_zeros(element_type, lane_count)
        value = builder.emit_call(
            element_type,
            "@llvm.masked.gather",
            pointers,
            all_lanes_mask if is_redirected else active_mask,
            zero_vector,
            lane_count=lane_count,
        )
        return builder.emit_select(active_mask, value, zero_vector) if is_redirected else value

    def _emit_scalar_loads(self, address: Address, lane_count: int) -> Value:
        """Emit a gather as one load for each lane.

        The indices pass through memory, since loading a scalar is faster than extracting it from a vector. Gathers
        whose offsets differ by a constant share them.
        """
        builder, form, element_type = self.builder, get_affine_form(address.offset), get_storage_type(address.buffer)
        offsets = builder.emit_splat(self.emit_expression(AffineForm(form.terms).to_node()), lane_count)
        if (key := (offsets.name, builder.current_label)) not in self._scalar_offsets:
            narrow_offsets = builder.emit_cast("trunc", offsets, "i32")
            slot = builder.emit_opaque_value(builder.emit_alloca(narrow_offsets.type, alignment=64))
            builder.emit_instruction(f"store {narrow_offsets}, {slot}, align 4")
            self._scalar_offsets[key] = [
                builder.emit_value("i32", 1, f"load volatile i32, {builder.emit_gep(slot, 'i32', lane)}")
                for lane in range(lane_count)
            ]
        base_address = builder.emit_gep(self.storage[address.buffer].base_address, element_type, form.offset)
        result = create_zeros(element_type, lane_count)
        for lane, offset in enumerate(self._scalar_offsets[key]):
            element = builder.emit_load(element_type, base_address, offset)
            result = builder.emit_value(element_type, lane_count, f"insertelement {result}, {element}, i64 {lane}")
        return result

    def _emit_window_loads(self, address: Address, window_starts: Sequence[int], mask: Mask) -> Value:
        """Load reversed, repeated or interleaved elements, with a dense load and shuffle at each of `window_starts`."""
        builder, lane_offsets, result = self.builder, address.lane_offsets or (), None
        lane_count, constant_mask = (
            len(lane_offsets),
            mask.constant_lanes if mask is not None and mask.lane_count > 1 else None,
        )
        for start_offset in window_starts:
            element_lanes = {
                offset - start_offset: lane
                for lane, offset in enumerate(lane_offsets)
                if constant_mask is None or constant_mask[lane]
            }
            window_mask = self.emit_element_mask(mask, [element_lanes.get(offset) for offset in range(lane_count)])
            window = self.emit_dense_load(address.buffer, address.base + start_offset, lane_count, window_mask)
            lane_indices = [
                offset - start_offset if 0 <= offset - start_offset < lane_count else lane_count + lane
                for lane, offset in enumerate(lane_offsets)
            ]
            result = builder.emit_shuffle(window, result, lane_indices)
        assert result is not None
        return self.emit_shuffle_barrier(result) if len(set(lane_offsets)) < lane_count else result

    def emit_shuffle_barrier(self, value: Value) -> Value:
        """Return `value`, behind an optimization barrier if it is a byte vector on AVX-512.

        LLVM 22 can enter an infinite loop that splits and merges a byte shuffle and the adjacent arithmetic.
        """
        needs_barrier = self.host.isa_level == 3 and value.element_type == "i8" and value.lane_count >= 16
        return self.builder.emit_opaque_vector(value, 64) if needs_barrier else value

    def emit_blend_barrier(self, address: Address, value: Value) -> Value:
        """Return `value`, which may equal the contents of `address`, behind an optimization barrier on AVX2.

        LLVM would otherwise convert the blend and the store into a masked store, which is slow on AMD CPUs.
        """
        is_register_buffer = self.storage[address.buffer].is_private and not address.base.terms
        needs_barrier = self.host.isa_level == 2 and value.lane_count > 1 and not is_register_buffer
        return self.builder.emit_opaque_vector(value, 32) if needs_barrier else value

    def emit_store(self, address: Address, value: Value, lane_count: int, mask: Mask) -> None:
        builder = self.builder
        if address.stride == 1:
            self.emit_dense_store(address.buffer, address.base, builder.emit_splat(value, lane_count), mask)
        elif address.stride == 0 and value.lane_count == 1:
            with builder.emit_if(builder.emit_any_lane_test(mask)) if mask is not None else nullcontext():
                self.emit_dense_store(address.buffer, address.base, value, None)
        else:
            active_mask = builder.emit_splat(mask or create_integer_constant("i1", [1]), lane_count)
            builder.emit_call(
                "void",
                "@llvm.masked.scatter",
                builder.emit_splat(value, lane_count),
                self._emit_lane_pointers(address, lane_count),
                active_mask,
            )
