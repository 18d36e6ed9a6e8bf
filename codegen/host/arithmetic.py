"""Emits the LLVM instructions for one IR operation, on scalar or vector operands."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from texpr.codegen.host.legalization import legalize_op
from texpr.codegen.host.llvm_builder import (
    FunctionBuilder,
    Value,
    create_float_constant,
    create_integer_constant,
    create_zeros,
    format_vector_type,
    get_element_type,
)
from texpr.codegen.host.target import Host
from texpr.codegen.math_functions import MAX_REDUCED_ANGLE
from texpr.errors import create_unsupported_op_error
from texpr.ir.dtypes import BOOL, FLOAT16, INT32, INT64, DType
from texpr.ir.expr import DOT_PRODUCT_LENGTHS, Constant, Load, Node, RangeAssumption, iterate_postorder

_FLOAT_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "fmod": "frem"}
_FLOAT_INSTRUCTIONS |= {"lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq", "ne": "fcmp une"}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "round": "rint"}
_INTRINSICS |= {"fma": "fmuladd", "copysign": "copysign"}
_PMADDWD_INTRINSICS = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}
LIBM_FUNCTIONS = ("sin", "cos", "pow")
_NARROWABLE_OPS = frozenset({"add", "sub", "mul", "floordiv", "mod", "min", "max", "lt", "le", "eq", "ne"})


def can_fit_int32(node: Node) -> bool:
    return INT32.limits[0] < node.lo and node.hi <= INT32.limits[1]


def create_constant(node: Constant) -> Value:
    element_type = get_element_type(node.dtype)
    if not node.dtype.is_float:
        return create_integer_constant(element_type, [node.integer_value])
    if node.dtype.bits == 16:
        return create_integer_constant(element_type, [int(np.array(node.value, node.dtype.numpy).view(np.uint16))])
    return create_float_constant(element_type, node.value)


class ArithmeticEmitter:
    def __init__(self, builder: FunctionBuilder, host: Host) -> None:
        self.builder, self.host = builder, host

    def emit_op(self, node: Node, args: Sequence[Value]) -> Value:
        op = node.op
        if isinstance(node, Constant):
            return create_constant(node)
        if isinstance(node, RangeAssumption):
            return args[0]
        if op == "select":
            return self.builder.emit_select(args[0], args[1], args[2], is_unpredictable=node.args[0].has_load)
        if op == "bitcast":
            return self.builder.emit_cast("bitcast", args[0], get_element_type(node.dtype))
        operand_types = tuple(arg.dtype for arg in node.args)
        if formula := legalize_op(op, node.dtype, operand_types, self.host):
            result = self._emit_formula(*formula, args)
            return self._emit_large_angle_fallback(op, args[0], result) if op in ("sin", "cos") else result
        if op in DOT_PRODUCT_LENGTHS:
            return self._emit_dot_product(op, *args)
        if op in ("cast", "truncate"):
            return self._emit_cast(node.args[0], args[0], node.dtype)
        return self._emit_float_op(node, args) if operand_types[0].is_float else self._emit_integer_op(node, args)

    def _emit_formula(self, parameters: Sequence[Node], result: Node, args: Sequence[Value]) -> Value:
        values = dict(zip(parameters, args))
        for node in iterate_postorder([result], lambda node: node not in values):
            values[node] = self.emit_op(node, [values[arg] for arg in node.args])
        return values[result]

    def _emit_slow_path(self, needs_slow_path: Value, emit_slow_value: Callable[[], Value], fast_value: Value) -> Value:
        """Select `emit_slow_value()` where `needs_slow_path` is set, and `fast_value` in the other lanes.

        A branch skips the slow path if no lane needs it.
        """
        builder, result_slot = self.builder, self.builder.emit_alloca(fast_value.type, alignment=64)
        builder.emit_instruction(f"store {fast_value}, {result_slot}, align 4")
        with builder.emit_if(builder.emit_any_lane_test(needs_slow_path)):
            builder.emit_instruction(
                f"store {builder.emit_select(needs_slow_path, emit_slow_value(), fast_value)}, {result_slot}, align 4"
            )
        return builder.emit_value(
            fast_value.element_type, fast_value.lane_count, f"load {fast_value.type}, {result_slot}, align 4"
        )

    def _emit_large_angle_fallback(self, op: str, angle: Value, result: Value) -> Value:
        magnitude = self.builder.emit_intrinsic("fabs", angle)
        is_large_angle = self.builder.emit_binary_op(
            "fcmp ogt", magnitude, create_float_constant(angle.element_type, MAX_REDUCED_ANGLE)
        )
        return self._emit_slow_path(is_large_angle, lambda: self._emit_libm_calls(op, [angle]), result)

    def _emit_fmod(self, a: Value, b: Value) -> Value:
        """Emit C's `fmod(a, b)`.

        If the rounded `a / b` has a fraction bit, `quotient` exceeds the true quotient by at most 1, and the fast
        path is exact.
        """
        builder, create_float = self.builder, partial(create_float_constant, a.element_type)
        dividend, divisor = (builder.emit_intrinsic("fabs", value) for value in builder.broadcast_operands(a, b))
        quotient = builder.emit_intrinsic("floor", builder.emit_binary_op("fdiv", dividend, divisor))
        remainder = builder.emit_intrinsic(
            "fma", builder.emit_binary_op("fmul", quotient, create_float(-1)), divisor, dividend
        )
        remainder = builder.emit_select(
            builder.emit_binary_op("fcmp olt", remainder, create_float(0)),
            builder.emit_binary_op("fadd", remainder, divisor),
            remainder,
        )
        is_large_quotient = builder.emit_binary_op(
            "fcmp uge", quotient, create_float(2.0 ** (23 if a.element_type == "float" else 52))
        )
        needs_slow_path = builder.emit_binary_op(
            "or", is_large_quotient, builder.emit_binary_op("fcmp uno", remainder, remainder)
        )
        return self._emit_slow_path(
            needs_slow_path,
            lambda: builder.emit_binary_op("frem", a, b),
            builder.emit_intrinsic("copysign", remainder, a),
        )

    def _emit_scalef(self, x: Value, exponent: Value) -> Value:
        """Emit `x * 2**exponent` with the AVX-512 instruction `vscalef`."""
        builder, (suffix, register_lane_count) = self.builder, ("ps", 16) if x.element_type == "float" else ("pd", 8)

        def emit_register_op(a: Value, b: Value) -> Value:
            name = f"@llvm.x86.avx512.mask.scalef.{suffix}.512"
            return builder.emit_call(
                x.element_type, name, a, b, a, f"i{register_lane_count} -1", "i32 4", lane_count=register_lane_count
            )

        return builder.emit_per_register_op(
            register_lane_count, emit_register_op, *builder.broadcast_operands(x, exponent)
        )

    def emit_variable_shuffle(self, value: Value, source_lanes: Value) -> Value:
        """Emit a shuffle of `value` by `source_lanes`, which are int64 values that are known only at run time."""
        builder, lane_count = self.builder, source_lanes.lane_count
        value = builder.emit_splat(value, lane_count)
        if self.host.isa_level >= 2 and value.type in ("<8 x i32>", "<4 x i64>"):
            # `vpermd` moves 32-bit words, so the lane index i of a 64-bit value becomes the pair (2 * i, 2 * i + 1).
            if lane_count == 4:
                shifted_lanes = (builder.emit_binary_op("shl", source_lanes, shift) for shift in (1, 33))
                source_lanes = builder.emit_binary_op("or", builder.emit_binary_op("or", *shifted_lanes), 1 << 32)
            else:
                source_lanes = builder.emit_cast("trunc", source_lanes, "i32")
            operands = (builder.emit_value("i32", 8, f"bitcast {x} to <8 x i32>") for x in (value, source_lanes))
            words = builder.emit_call("i32", "@llvm.x86.avx2.permd", *operands, lane_count=8)
            return builder.emit_value(value.element_type, lane_count, f"bitcast {words} to {value.type}")
        result = create_zeros(value.element_type, lane_count)
        for lane in range(lane_count):
            source_lane = builder.emit_shuffle(source_lanes, None, [lane])
            element = builder.emit_value(value.element_type, 1, f"extractelement {value}, {source_lane}")
            result = builder.emit_value(
                value.element_type, lane_count, f"insertelement {result}, {element}, i64 {lane}"
            )
        return result

    def _emit_dot_product(self, op: str, *operands: Value) -> Value:
        builder, register_bits = self.builder, 8 * self.host.machine.vector_bytes
        register_lane_count = register_bits // 32
        term_type, term_count = f"i{32 // DOT_PRODUCT_LENGTHS[op]}", register_lane_count * DOT_PRODUCT_LENGTHS[op]

        def emit_register_op(a: Value, b: Value, accumulator: Value) -> Value:
            unpacked_operands = [
                builder.emit_value(
                    term_type, term_count, f"bitcast {operand} to {format_vector_type(term_type, term_count)}"
                )
                for operand in (a, b)
            ]
            if op == "dot4":
                return builder.emit_call(
                    "i32",
                    f"@llvm.x86.avx512.vpdpbusd.{register_bits}",
                    accumulator,
                    *unpacked_operands,
                    lane_count=register_lane_count,
                )
            return builder.emit_binary_op(
                "add",
                accumulator,
                builder.emit_call(
                    "i32",
                    f"@llvm.x86.{_PMADDWD_INTRINSICS[register_bits]}",
                    *unpacked_operands,
                    lane_count=register_lane_count,
                ),
            )

        return builder.emit_per_register_op(
            register_lane_count, emit_register_op, *builder.broadcast_operands(*operands)
        )

    def _emit_cast(self, operand_node: Node, value: Value, target_dtype: DType) -> Value:
        builder, source_dtype, element_type = self.builder, operand_node.dtype, get_element_type(target_dtype)
        if source_dtype is FLOAT16:
            return builder.emit_cast("fpext", builder.emit_cast("bitcast", value, "half"), element_type)
        if target_dtype is FLOAT16:
            return builder.emit_cast("bitcast", builder.emit_cast("fptrunc", value, "half"), element_type)
        if source_dtype.is_float and target_dtype.is_float:
            return builder.emit_cast(
                "fpext" if target_dtype.bits > source_dtype.bits else "fptrunc", value, element_type
            )
        if source_dtype.is_float:
            integer_value = builder.emit_cast("fptosi" if target_dtype.kind == "int" else "fptoui", value, element_type)
            return builder.emit_value(element_type, value.lane_count, f"freeze {integer_value}")
        if target_dtype.is_float:
            if source_dtype.bits == 64 and can_fit_int32(operand_node):
                return builder.emit_cast("sitofp", builder.emit_cast("trunc", value, "i32"), element_type)
            return builder.emit_cast("sitofp" if source_dtype.kind == "int" else "uitofp", value, element_type)
        is_computed_from_load = value.lane_count > 1 and operand_node.has_load and not isinstance(operand_node, Load)
        if is_computed_from_load and target_dtype.bits > source_dtype.bits >= 32 and 0 <= self.host.isa_level < 3:
            # Without this barrier, LLVM widens a chain of selects, such as that of an argmax, which doubles the
            # registers that each select needs.
            value = builder.emit_opaque_vector(value, self.host.machine.vector_bytes)
        return builder.emit_cast(
            "trunc" if target_dtype.bits < source_dtype.bits else "sext" if source_dtype.kind == "int" else "zext",
            value,
            element_type,
        )

    def _emit_float_op(self, node: Node, args: Sequence[Value]) -> Value:
        builder, op = self.builder, node.op
        if op == "fmod" and self.host.has_fma:
            return self._emit_fmod(*args)
        if op in _FLOAT_INSTRUCTIONS:
            return builder.emit_binary_op(_FLOAT_INSTRUCTIONS[op], *args)
        if op in _INTRINSICS:
            return builder.emit_intrinsic(_INTRINSICS[op], *args)
        if op == "scale":
            return self._emit_scalef(*args)
        if op == "neg":
            return builder.emit_value(args[0].element_type, args[0].lane_count, f"fneg {args[0]}")
        if op in LIBM_FUNCTIONS:
            return self._emit_libm_calls(op, builder.broadcast_operands(*args))
        if op in ("min", "max", "fast_min", "fast_max"):
            return self._emit_float_min_max(node, args)
        raise create_unsupported_op_error("the host back end", op, node.args[0].dtype.name)

    def _emit_float_min_max(self, node: Node, args: Sequence[Value]) -> Value:
        builder, op = self.builder, node.op
        if self.host.is_arm:
            return self._emit_native_min_max(op, *args)
        # The x86 min and max instructions return the second operand if either operand is NaN. Testing `candidate` for
        # NaN, rather than `accumulator`, excludes the test from a reduction's dependence chain.
        (accumulator, candidate), is_non_nan_constant = (
            args,
            [isinstance(arg, Constant) and arg.value == arg.value for arg in node.args],
        )
        if is_non_nan_constant[0]:
            accumulator, candidate = candidate, accumulator
        native_result = self._emit_native_min_max(op, accumulator, candidate)
        if op.startswith("fast") or any(is_non_nan_constant):
            return native_result
        if self.host.isa_level == 3 or candidate.lane_count == 1:
            return builder.emit_select(
                builder.emit_binary_op("fcmp ord", candidate, candidate), native_result, candidate
            )
        return self._emit_nan_where_unordered(native_result, candidate, candidate)

    def _emit_nan_where_unordered(self, value: Value, a: Value, b: Value) -> Value:
        """Emit `value`, or NaN where `a` or `b` is NaN. A float with all bits set is a NaN, so no blend is needed."""
        builder, integer_type = self.builder, "i32" if value.element_type == "float" else "i64"
        nan_mask = builder.emit_cast("sext", builder.emit_binary_op("fcmp uno", a, b), integer_type)
        bits = builder.emit_binary_op("or", builder.emit_cast("bitcast", value, integer_type), nan_mask)
        return builder.emit_cast("bitcast", bits, value.element_type)

    def emit_min_max_of_three(self, op: str, accumulator: Value, a: Value, b: Value) -> Value:
        """Emit the x86 float minimum or maximum of three values. One comparison tests both `a` and `b` for NaN."""
        extremum = self._emit_native_min_max(op, accumulator, self._emit_native_min_max(op, a, b))
        return self._emit_nan_where_unordered(extremum, a, b)

    def _emit_native_min_max(self, op: str, accumulator: Value, candidate: Value) -> Value:
        """Emit the CPU's native floating-point min or max, with its native NaN behavior."""
        builder = self.builder
        if self.host.is_arm:
            return builder.emit_intrinsic(f"{op[-3:]}imum", accumulator, candidate)
        return builder.emit_select(
            builder.emit_binary_op("fcmp ogt" if op.endswith("max") else "fcmp olt", candidate, accumulator),
            candidate,
            accumulator,
        )

    def _emit_libm_calls(self, op: str, args: Sequence[Value]) -> Value:
        """Emit one call of the libm function `op` for each lane of `args`."""
        builder, element_type, lane_count = self.builder, args[0].element_type, args[0].lane_count
        function_name = f"@{op}{'f' * (element_type == 'float')}"
        if lane_count == 1:
            return builder.emit_call(element_type, function_name, *args)
        result = create_zeros(element_type, lane_count)
        for lane in range(lane_count):
            lane_result = builder.emit_call(
                element_type, function_name, *(builder.emit_shuffle(arg, None, [lane]) for arg in args)
            )
            result = builder.emit_value(element_type, lane_count, f"insertelement {result}, {lane_result}, i64 {lane}")
        return result

    def _emit_integer_op(self, node: Node, args: Sequence[Value]) -> Value:
        """Emit the integer operation `node`, with int64 vectors narrowed to 32 bits if the value ranges allow it.

        Narrowing halves the number of registers, and allows vector division.
        """
        builder = self.builder
        is_vector = any(arg.lane_count > 1 for arg in args)
        if (
            is_vector
            and node.args[0].dtype is INT64
            and node.op in _NARROWABLE_OPS
            and all(map(can_fit_int32, (node, *node.args)))
        ):
            result = self._emit_integer_instruction(node, [builder.emit_cast("trunc", arg, "i32") for arg in args])
            return result if node.dtype is BOOL else builder.emit_cast("sext", result, "i64")
        return self._emit_integer_instruction(node, args)

    def _emit_integer_instruction(self, node: Node, args: Sequence[Value]) -> Value:
        builder, op, a = self.builder, node.op, args[0]
        signedness_prefix = "s" if node.args[0].dtype.kind == "int" else "u"
        match op:
            case "add" | "sub" | "mul":
                has_no_signed_wrap = (
                    signedness_prefix == "s" and not node.has_load and (node.lo, node.hi) != node.dtype.limits
                )
                return builder.emit_binary_op(op + " nsw" * has_no_signed_wrap, *args)
            case "and" | "or" | "xor":
                return builder.emit_binary_op(op, *args)
            case "lt" | "le" | "eq" | "ne":
                return builder.emit_binary_op(f"icmp {signedness_prefix * (op[0] == 'l')}{op}", *args)
            case "min" | "max":
                return self._emit_integer_min_max(node, signedness_prefix, *builder.broadcast_operands(*args))
            case "not":
                return builder.emit_binary_op("xor", a, -1)
            case "neg":
                return builder.emit_binary_op("sub", create_integer_constant(a.element_type, [0]), a)
            case "abs" if signedness_prefix == "u":
                return a
            case "abs" | "ctz":
                return builder.emit_call(
                    a.element_type, "@llvm.abs" if op == "abs" else "@llvm.cttz", a, "i1 false", lane_count=a.lane_count
                )
            case "popcount":
                return builder.emit_intrinsic("ctpop", a)
            case "shl" | "shr":
                return self._emit_shift(node, *args)
            case "floordiv" | "mod":
                return self._emit_floor_division(node, *args)
        raise create_unsupported_op_error("the host back end", op, node.args[0].dtype.name)

    def _emit_integer_min_max(self, node: Node, signedness_prefix: str, a: Value, b: Value) -> Value:
        """Emit the integer min or max of `a` and `b`.

        Only AVX-512 has 64-bit vector integer min and max. Other CPUs use the float64 instructions if both operands
        are bit patterns of positive normal floats, which have the same order as integers and as floats.
        """
        builder = self.builder
        if (
            a.lane_count == 1
            or self.host.isa_level == 3
            or not all(x.lo >= 2**52 and x.hi < 2047 << 52 for x in node.args)
        ):
            return builder.emit_intrinsic(signedness_prefix + node.op, a, b)
        a, b = (builder.emit_cast("bitcast", value, "double") for value in (a, b))
        result = self._emit_native_min_max(node.op, a, b)
        if not self.host.is_arm:  # without the barrier, LLVM merges a blend of a min and a max into one slow select
            result = builder.emit_opaque_vector(result, self.host.machine.vector_bytes)
        return builder.emit_cast("bitcast", result, "i64")

    def _emit_shift(self, node: Node, value: Value, shift_amount: Value) -> Value:
        """Emit a shift of `value`. A `shift_amount` of at least the bit width shifts out all bits."""
        builder, max_shift_amount = self.builder, node.dtype.bits - 1
        op = "shl" if node.op == "shl" else "ashr" if node.dtype.kind == "int" else "lshr"
        if node.args[1].lo >= 0 and node.args[1].hi <= max_shift_amount:
            return builder.emit_binary_op(op, value, shift_amount)
        shifted_value = builder.emit_binary_op(
            op,
            value,
            builder.emit_intrinsic(
                "umin", shift_amount, create_integer_constant(shift_amount.element_type, [max_shift_amount])
            ),
        )
        if op == "ashr":
            return shifted_value
        return builder.emit_select(
            builder.emit_binary_op("icmp ule", shift_amount, max_shift_amount),
            shifted_value,
            create_integer_constant(value.element_type, [0]),
        )

    def _emit_floor_division(self, node: Node, a: Value, b: Value) -> Value:
        """Emit the floor division or modulo of `a` by `b`. It returns 0 for a zero divisor, and never traps."""
        builder, (dividend_node, divisor_node), is_mod = self.builder, node.args, node.op == "mod"
        zero, one = create_integer_constant(a.element_type, [0]), create_integer_constant(a.element_type, [1])
        if divisor_node.is_const and divisor_node.integer_value > 0 and divisor_node.integer_value.bit_count() == 1:
            shift_op = "ashr" if node.dtype.kind == "int" else "lshr"
            return (
                builder.emit_binary_op("and", a, divisor_node.integer_value - 1)
                if is_mod
                else builder.emit_binary_op(shift_op, a, divisor_node.integer_value.bit_length() - 1)
            )
        divisor = b
        if not divisor_node.is_const or divisor_node.integer_value in (0, -1):
            # The divisors 0 and -1 can trap, so replace them by 1, which gives the required remainder of 0. Inactive
            # lanes may contain any divisor.
            is_signed = node.dtype.kind == "int"
            is_special_divisor = builder.emit_binary_op(
                "icmp ule", builder.emit_binary_op("add", b, int(is_signed)), int(is_signed)
            )
            divisor = builder.emit_select(is_special_divisor, one, b)
        if dividend_node.lo >= 0 and divisor_node.lo >= 0:
            result = self._emit_truncating_division("u", a, divisor)[is_mod]
        else:
            quotient, remainder = self._emit_truncating_division("s", a, divisor)
            has_sign_mismatch = builder.emit_binary_op("icmp slt", builder.emit_binary_op("xor", remainder, divisor), 0)
            needs_adjustment = builder.emit_binary_op(
                "and", builder.emit_binary_op("icmp ne", remainder, 0), has_sign_mismatch
            )
            if is_mod:
                return builder.emit_binary_op("add", remainder, builder.emit_select(needs_adjustment, divisor, zero))
            result = builder.emit_binary_op("sub", quotient, builder.emit_select(needs_adjustment, one, zero))
        if is_mod or divisor is b:
            return result
        return builder.emit_select(is_special_divisor, builder.emit_binary_op("mul", a, b), result)

    def _emit_truncating_division(self, signedness_prefix: str, a: Value, b: Value) -> tuple[Value, Value]:
        """Emit the quotient and remainder of `a / b`, rounded toward zero as in C.

        There is no vector instruction for integer division, but division in a wider float type is exact.
        """
        builder = self.builder
        if a.element_type == "i64" or b.constant_lanes is not None or a.lane_count == b.lane_count == 1:
            return builder.emit_binary_op(f"{signedness_prefix}div", a, b), builder.emit_binary_op(
                f"{signedness_prefix}rem", a, b
            )
        float_operands = (
            builder.emit_cast(f"{signedness_prefix}itofp", x, "double" if a.element_type == "i32" else "float")
            for x in (a, b)
        )
        quotient = builder.emit_cast(
            f"fpto{signedness_prefix}i", builder.emit_binary_op("fdiv", *float_operands), a.element_type
        )
        return quotient, builder.emit_binary_op("sub", a, builder.emit_binary_op("mul", quotient, b))
