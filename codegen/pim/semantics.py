"""The semantics of each instruction, including the rounding and overflow that the ISA leaves unspecified."""

from collections.abc import Callable

import numpy as np
import numpy.typing as npt

from texpr.codegen.accelerator.isa import Effect
from texpr.codegen.accelerator.memory import READ, WRITE, Fault
from texpr.codegen.accelerator.patterns import Array
from texpr.codegen.pim.core_state import CoreState, ElementType, GlobalAccess, Message, Signal, Wait

type Semantics = Callable[[CoreState], Effect | None]
_BYTE = np.dtype(np.uint8)


def _widen_values(values: Array) -> Array:
    return values.astype(np.float64 if values.dtype.kind == "f" else np.int64)


def _store_values(destination: Array, values: npt.ArrayLike) -> None:
    """Store `values` in `destination`.

    Integers wrap. Float-to-integer conversion truncates, saturates and maps NaN to 0.
    """
    values = np.asarray(values)
    if values.dtype.kind == "f" and destination.dtype.kind != "f":
        dtype_limits, widened_values = np.iinfo(destination.dtype), np.nan_to_num(_widen_values(values))
        np.copyto(destination, widened_values.clip(dtype_limits.min, np.nextafter(dtype_limits.max + 1.0, 0)), "unsafe")
        # float64 cannot represent the maximum 64-bit integer.
        destination[widened_values >= dtype_limits.max + 1.0] = dtype_limits.max
    else:
        np.copyto(destination, values, "unsafe")


def _copy_values(destination: Array, source_values: Array) -> None:
    _check_disjoint(destination, source_values)
    destination[:] = source_values


def _check_disjoint(destination: Array, source_values: Array) -> None:
    if np.shares_memory(destination, source_values):
        raise Fault("the source at rs1 and the destination at rd overlap, so the result is undefined")


def _read_source(state: CoreState, register_field: str = "rs1", stride: int = 1) -> Array:
    return state.read_local(register_field, state.fields["len"], state.input_dtype, stride)


def execute_sldi(state: CoreState) -> None:
    state.set_register("rd", state.fields["imm"])


def execute_sld(state: CoreState) -> Effect:
    word = np.zeros(4, _BYTE)
    state.request = GlobalAccess(state.get_global_address("rs1"), word, READ)
    return lambda: state.set_register("rd", int.from_bytes(word.tobytes(), "little"))


def create_scalar_semantics(operation: Callable[[int, int], int]) -> Semantics:
    def execute_instruction(state: CoreState) -> None:
        right_operand = state.fields["imm"] if "imm" in state.fields else state.get_register("rs2")
        state.set_register("rd", operation(state.get_register("rs1"), right_operand))

    return execute_instruction


def execute_setbw(state: CoreState) -> None:
    state.set_widths(state.fields["ibiw"], state.fields["obiw"])


def execute_mvmul(state: CoreState) -> None:
    group_index, weight_bits = state.fields["group"], state.fields["mbiw"]
    if group_index >= len(state.array_groups):
        raise Fault(
            f"there is no array group {group_index}: the array group count of the core is {len(state.array_groups)}"
        )
    crossbar_count, matrix = state.array_groups[group_index]
    if weight_bits != 8 * matrix.itemsize:
        raise Fault(f"mbiw is {weight_bits}, but the weights of group {group_index} are {matrix.dtype}")
    max_row_count, max_column_count = (
        state.machine.rows,
        crossbar_count * state.machine.count_weight_columns(weight_bits),
    )
    if len(matrix) > max_row_count or matrix.shape[1] > max_column_count:
        raise Fault(
            f"group {group_index} has capacity for {max_row_count} x {max_column_count} weights, but its matrix has"
            f" shape {matrix.shape}"
        )
    sums = _widen_values(state.read_local("rs1", len(matrix), state.input_dtype)) @ _widen_values(matrix)
    destination = state.write_local("rd", len(sums), state.output_dtype)
    _store_values(destination, sums)
    if state.fields["relu"]:
        np.maximum(destination, 0, out=destination)


def create_elementwise_semantics(
    operation: Callable[..., Array], source_count: int, preserves_width: bool
) -> Semantics:
    def execute_instruction(state: CoreState) -> None:
        values = operation(*(_read_source(state, register_field) for register_field in ("rs1", "rs2")[:source_count]))
        _store_values(
            state.write_local("rd", len(values), state.input_dtype if preserves_width else state.output_dtype), values
        )

    return execute_instruction


def compute_product(a: Array, b: Array) -> Array:
    values: Array = _widen_values(a) * _widen_values(b)
    return values


def compute_relu(values: Array) -> Array:
    clamped_values: Array = np.maximum(values, 0)
    return clamped_values


def compute_tanh(values: Array) -> Array:
    results: Array = np.tanh(values.astype(np.float64))
    return results


def compute_sigmoid(values: Array) -> Array:
    results: Array = 1 / (1 + np.exp(-values.astype(np.float64)))
    return results


def create_shift_semantics(operation: Callable[[Array, Array], Array]) -> Semantics:
    def shift_values(values: Array, shift_amounts: Array) -> Array:
        if values.dtype.kind == "f":
            raise Fault(f"a shift requires integers, but the program's format for this width is {values.dtype}")
        wide_dtype = np.uint64 if values.dtype.kind == "u" else np.int64
        return operation(values.astype(wide_dtype), shift_amounts.astype(wide_dtype))

    return create_elementwise_semantics(shift_values, 2, preserves_width=False)


def execute_vvdmul(state: CoreState) -> None:
    dot_product = compute_product(_read_source(state), _read_source(state, "rs2")).sum()
    _store_values(state.write_local("rd", 1, state.output_dtype, applies_offset=False), dot_product)


def execute_vavg(state: CoreState) -> None:
    values = _read_source(state, stride=state.get_register("rs2"))
    if "f" in (state.input_dtype.kind, state.output_dtype.kind):
        mean: float = values.mean(dtype=np.float64)
    else:
        element_sum, element_count = sum(values.tolist()), len(values)
        mean = (2 * abs(element_sum) + element_count) // (2 * element_count) * (-1 if element_sum < 0 else 1)
    _store_values(state.write_local("rd", 1, state.output_dtype, applies_offset=False), mean)


def execute_vmv(state: CoreState) -> None:
    values = _read_source(state, stride=state.get_register("rs2"))
    _copy_values(state.write_local("rd", len(values), state.input_dtype), values)


def encode_clamp_bound(clamp_bound: float, dtype: ElementType) -> int:
    """Return the register value with which `vrsu` and `vrsl` clamp elements of `dtype` at `clamp_bound`."""
    return int(np.float32(clamp_bound).view(np.int32)) if dtype.kind == "f" else int(clamp_bound)


def create_resize_semantics(clamp: Callable[[Array, np.generic], Array]) -> Semantics:
    def execute_instruction(state: CoreState) -> None:
        values, bound_bits = _read_source(state), np.int32(state.get_register("rs2"))
        destination = state.write_local("rd", len(values), state.output_dtype)
        if destination.itemsize > values.itemsize:
            _check_disjoint(destination, values)
        _store_values(destination, clamp(values, bound_bits.view(f"{values.dtype.kind}4")))

    return execute_instruction


def _read_source_bytes(state: CoreState) -> Array:
    return state.read_local("rs1", state.fields["size"], _BYTE)


def _get_destination_bytes(state: CoreState) -> Array:
    return state.write_local("rd", state.fields["size"], _BYTE)


def execute_ld(state: CoreState) -> None:
    state.request = GlobalAccess(state.get_global_address("rs1"), _get_destination_bytes(state), READ)


def execute_st(state: CoreState) -> None:
    state.request = GlobalAccess(state.get_global_address("rd"), _read_source_bytes(state), WRITE)


def execute_lldi(state: CoreState) -> None:
    _get_destination_bytes(state).fill(state.fields["imm"] % 256)


def execute_lmv(state: CoreState) -> None:
    values = _read_source_bytes(state)
    _copy_values(_get_destination_bytes(state), values)


def execute_send(state: CoreState) -> None:
    state.request = Message(state.fields["core"], _read_source_bytes(state), is_send=True)


def execute_recv(state: CoreState) -> None:
    state.request = Message(state.fields["core"], _get_destination_bytes(state), is_send=False)


def execute_wait(state: CoreState) -> None:
    state.request = Wait(state.fields["event_register"], state.fields["wait_value"])


def execute_sync(state: CoreState) -> None:
    state.request = Signal(state.fields["event_register"], state.fields["core"])
