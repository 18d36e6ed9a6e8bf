"""User-facing scalar expressions: IR nodes with the type promotion rules of the language."""

import math
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self

import numpy as np

from texpr.errors import DefinitionError
from texpr.ir.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    SIGNED_DTYPES,
    UINT64,
    DType,
    as_dtype,
    promote_to_float,
    promote_types,
)
from texpr.ir.expr import (
    Constant,
    Node,
    Var,
    create_const,
    create_node,
    create_select,
    iterate_postorder,
    rewrite_nodes,
)
from texpr.ir.printer import format_expression
from texpr.lang.dispatch import call_operator
from texpr.lang.masked import check_not_masked
from texpr.lang.size_conditions import decide_condition, has_only_sizes
from texpr.lang.size_sympy import SympyFormula, convert_to_sympy, is_size_symbol, is_sympy
from texpr.lang.weak_floats import needs_float64

type WeakKind = Literal["", "literal", "index"]

type DTypeLike = str | np.dtype | type[np.generic | int | float]
"""An element type: a name such as `"float32"`, a NumPy dtype, or a scalar type."""

type ScalarLike = Scalar | float | np.generic | SympyFormula
"""An `Expr`, a `Size`, a Python or NumPy scalar, or a SymPy formula of sizes."""

_NUMPY_OPERATORS = {
    **{"add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv", "floor_divide": "floordiv"},
    **{"remainder": "mod", "power": "pow", "matmul": "matmul", "left_shift": "lshift", "right_shift": "rshift"},
    **{"bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor", "equal": "eq", "not_equal": "ne"},
    **{"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge"},
}
_REFLECTED_COMPARISONS = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}


def _create_operator[Operand, Result](
    op: str, is_reflected: bool = False
) -> Callable[[OperatorMixin[Operand, Result], Operand], Result]:
    def apply_operator(self: OperatorMixin[Operand, Result], other: Operand) -> Result:
        return self._apply_binary_operator(op, *((other, self) if is_reflected else (self, other)))

    return apply_operator


class OperatorMixin[Operand, Result]:
    """Python's operators, shared by expressions, sizes and tensors. They take an `Operand` and return a `Result`."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: object, **options: object) -> object:
        """Dispatch an operator such as `array + tensor`, and reject every other NumPy ufunc."""
        name = _NUMPY_OPERATORS.get(ufunc.__name__)
        if name is not None and "out" in options:
            raise DefinitionError(
                f"an in-place operator or out= cannot store a result that depends on {self} in a NumPy array;"
                " write `a = a + b` instead of `a += b`"
            )
        if name is None or method != "__call__" or options:
            self._reject_numpy_call(ufunc.__name__)
        if operands[0] is self:
            return getattr(self, f"__{name}__")(operands[1])
        return getattr(self, f"__{_REFLECTED_COMPARISONS.get(name, f'r{name}')}__")(operands[0])

    def __array_function__(self, function: Callable[..., object], *call_arguments: object) -> object:
        """Support only `np.ndim` and `np.shape`. By default `np.sum` would call `sum` with unsupported keywords."""
        name = function.__name__
        if name in ("ndim", "shape") and hasattr(self, name):
            return getattr(self, name)
        self._reject_numpy_call(name)

    def _reject_numpy_call(self, name: str) -> NoReturn:
        raise DefinitionError(
            f"np.{name} does not support {self}, which has no values until the kernel runs;"
            " use texpr's functions, such as tx.exp and tx.ops.sum"
        )

    if not TYPE_CHECKING:  # With `__array__`, a type checker would accept a tensor as a NumPy array.

        def __array__(self, *args: object, **kwargs: object) -> NoReturn:
            raise DefinitionError(
                f"{self} has no values until the kernel runs, so NumPy cannot use it; use texpr's functions on it,"
                " and wrap an array in tx.constant to index it"
            )

    def _apply_operator(self, name: str, function: Callable[..., Expr], *operands: object) -> Any:
        """Apply `function` to the elements of `operands`, or return `NotImplemented`.

        The result is `Any` because its class depends on the values of `operands`, as in `n - n`, which is an int.
        Each operator declares its own result type.
        """
        raise NotImplementedError

    def _apply_binary_operator(self, op: str, a: object, b: object) -> Result:
        result: Result = self._apply_operator(op, partial(apply_binary_op, op), a, b)
        return result

    def _apply_unary_operator(self, op: str) -> Self:
        result: Self = self._apply_operator(op, partial(apply_unary_op, op), self)
        return result

    def _get_element(self) -> Expr:
        """Return this value as a single expression."""
        raise NotImplementedError

    __add__, __radd__ = _create_operator("add"), _create_operator("add", True)
    __sub__, __rsub__ = _create_operator("sub"), _create_operator("sub", True)
    __mul__, __rmul__ = _create_operator("mul"), _create_operator("mul", True)
    __truediv__, __rtruediv__ = _create_operator("div"), _create_operator("div", True)
    __floordiv__, __rfloordiv__ = _create_operator("floordiv"), _create_operator("floordiv", True)
    __mod__, __rmod__ = _create_operator("mod"), _create_operator("mod", True)
    __pow__, __rpow__ = _create_operator("pow"), _create_operator("pow", True)
    __and__, __rand__ = _create_operator("and"), _create_operator("and", True)
    __or__, __ror__ = _create_operator("or"), _create_operator("or", True)
    __xor__, __rxor__ = _create_operator("xor"), _create_operator("xor", True)
    __lshift__, __rlshift__ = _create_operator("shl"), _create_operator("shl", True)
    __rshift__, __rrshift__ = _create_operator("shr"), _create_operator("shr", True)
    __lt__, __gt__ = _create_operator("lt"), _create_operator("lt", True)
    __le__, __ge__ = _create_operator("le"), _create_operator("le", True)

    def __eq__(self, other: object) -> Result:  # type: ignore[override]  # The result is symbolic.
        if other is None or isinstance(other, str):
            return NotImplemented
        return self._apply_binary_operator("eq", self, other)

    def __ne__(self, other: object) -> Result:  # type: ignore[override]  # The result is symbolic.
        if other is None or isinstance(other, str):
            return NotImplemented
        return self._apply_binary_operator("ne", self, other)

    def __hash__(self) -> int:
        return id(self)

    def __neg__(self) -> Self:
        return self._apply_unary_operator("neg")

    def __pos__(self) -> Self:
        return self

    def __abs__(self) -> Self:
        return self._apply_unary_operator("abs")

    def __invert__(self) -> Self:
        return self._apply_unary_operator("not")

    def astype(self, dtype: DTypeLike) -> Result:
        """Convert to `dtype`. A float-to-integer conversion truncates and saturates, and maps NaN to 0."""
        result: Result = self._apply_operator("astype", partial(cast_expr, dtype=as_dtype(dtype)), self)
        return result

    def __round__(self) -> Self:
        return self._apply_unary_operator("round")

    def __divmod__(self, other: Operand) -> tuple[Result, Result]:
        return self // other, self % other

    def __rdivmod__(self, other: Operand) -> tuple[Result, Result]:
        return self.__rfloordiv__(other), self.__rmod__(other)

    def __bool__(self) -> bool:
        raise DefinitionError(
            f"{self} has no truth value until the kernel runs, so Python's if, and, or, not, min, max and"
            " chained comparisons cannot use it\n  Use tx.where(cond, a, b) for a conditional; &, | and ~ for"
            " logical operations; and tx.minimum or tx.maximum for min and max."
        )


class Scalar(OperatorMixin[ScalarLike, "Expr"]):
    """The base class of expressions and sizes, which implements conversion to Python and SymPy values."""

    def _apply_operator(self, name: str, function: Callable[..., Expr], *operands: object) -> object:
        if any(isinstance(value, OperatorMixin) and not isinstance(value, Scalar) for value in operands):
            return NotImplemented
        symbols = (symbol for value in operands if is_sympy(value) for symbol in value.free_symbols)
        if not all(map(is_size_symbol, symbols)) and has_only_sizes(self._get_element().node):
            return NotImplemented  # SymPy builds a formula, whose symbols `from_sympy` binds.
        return function(*map(as_expr, operands))

    def __bool__(self) -> bool:
        value = self._get_element()
        if not has_only_sizes(value.node):
            return super().__bool__()
        cond = value.node if value.ir_dtype is BOOL else value.node.ne(0)
        if (truth_value := decide_condition(cond)) is None:
            raise DefinitionError(
                f"the condition {format_expression(cond)} depends on sizes, which are known only at call time,"
                f" so Python's if, and,"
                " or, not, in, min and max cannot use it\n  Use tx.where(cond, a, b) for a conditional; &, | and ~ for"
                " logical operations; tx.minimum or tx.maximum for min and max; and requires= for a call-time check."
            )
        return truth_value

    def _sympy_(self) -> object:
        """Return this value as a SymPy formula. SymPy calls this to convert an operand."""
        node = self._get_element().node
        formula = convert_to_sympy(node) if has_only_sizes(node) else None
        return self._reject_scalar_conversion() if formula is None else formula

    def _reject_scalar_conversion(self) -> NoReturn:
        raise _get_conversion_error_class("sympy" in sys.modules)(
            f"{self} is not a Python scalar, since it has no value until the kernel runs\n"
            "  Use texpr's functions (tx.exp, tx.maximum, .astype, tx.from_sympy), and index data only through"
            " tx.placeholder or tx.constant."
        )

    __float__ = __int__ = __index__ = _reject_scalar_conversion


class Expr(Scalar):
    """A scalar expression: arithmetic on indices, literals and tensor elements.

    `node` represents a 16-bit float as float32, and a weak float as float64 until its type is resolved.
    """

    def __init__(self, node: Node, ir_dtype: DType | None = None, weak_kind: WeakKind = "") -> None:
        self.node = node
        self.weak_kind = weak_kind
        self.ir_dtype = FLOAT32 if weak_kind and node.dtype.is_float else ir_dtype or node.dtype

    @property
    def dtype(self) -> np.dtype:
        """The NumPy dtype in which the value would be stored."""
        return self.ir_dtype.numpy

    @property
    def name(self) -> str:
        """The name of an axis, or the text of any other expression."""
        return self.node.name if isinstance(self.node, Var) else format_expression(self.node)

    @property
    def extent(self) -> Expr:
        """The number of values that an axis ranges over."""
        if not isinstance(self.node, Var) or self.node.optional_extent is None:
            raise DefinitionError(f"{self} is not an axis, so it has no extent")
        return create_index_expr(self.node.extent)

    def __repr__(self) -> str:
        return format_expression(self.node)

    def _get_element(self) -> Expr:
        return self


@cache
def _get_conversion_error_class(is_sympy_loaded: bool) -> type[DefinitionError]:
    """Return a `DefinitionError` subclass for failed conversions to a Python scalar.

    It is also a `TypeError`, as Python expects, and a `SympifyError`, which makes SymPy defer `n - i` to the reflected
    operator.
    """
    base_classes = (TypeError, sys.modules["sympy"].SympifyError) if is_sympy_loaded else (TypeError,)
    return type("DefinitionError", (DefinitionError, *base_classes), {"__str__": lambda error: error.args[0]})


def as_expr(value: object) -> Expr:
    if isinstance(value, OperatorMixin):
        return value._get_element()
    if isinstance(value, np.ndarray):
        check_not_masked(value, "an operand")
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.ndim == 0):
        dtype = as_dtype(value.dtype)
        return Expr(create_const(value.item(), dtype.arithmetic_dtype), dtype)
    if isinstance(value, bool | float):
        return Expr(create_const(value, BOOL if isinstance(value, bool) else FLOAT64), weak_kind="literal")
    if isinstance(value, int):
        if not INT64.limits[0] <= value <= UINT64.limits[1]:
            raise DefinitionError(f"the literal {value} does not fit in 64 bits; write it as a float")
        return Expr(create_const(value, INT64 if value <= INT64.limits[1] else UINT64), weak_kind="literal")
    if is_sympy(value):
        return call_operator("from_sympy", Expr, value, {})
    hint = "; wrap it in tx.constant and index it" if isinstance(value, np.ndarray | list) else ""
    raise DefinitionError(f"expected an expression or a scalar, got {type(value).__name__}{hint}")


def is_axis(value: Expr) -> bool:
    """Return whether `value` is a single variable, as opposed to a computed index."""
    return isinstance(value.node, Var)


def get_literal_value(value: Expr) -> float | None:
    """Return the Python scalar that `value` equals, or None if it is not a constant."""
    return value.node.value if isinstance(value.node, Constant) else None


def infer_common_type(values: Sequence[Expr]) -> tuple[DType, WeakKind]:
    """Return the promoted type of `values`, and its weak kind, which is "" unless all of them are weak."""
    weak_dtypes = [value.ir_dtype for value in values if value.weak_kind]
    has_float = any(weak_dtype.is_float for weak_dtype in weak_dtypes)
    has_integer = any(weak_dtype.is_integer for weak_dtype in weak_dtypes)
    has_index = any(value.weak_kind == "index" and value.ir_dtype.is_integer for value in values)
    if len(weak_dtypes) == len(values):
        integer_dtype = UINT64 if UINT64 in weak_dtypes and not has_index else INT64
        return FLOAT64 if has_float else integer_dtype if has_integer else BOOL, "index" if has_index else "literal"
    strong_dtypes = [value.ir_dtype for value in values if not value.weak_kind]
    dtype = reduce(promote_types, strong_dtypes)
    if dtype.is_float:
        return dtype, ""
    if has_float:  # Promote each operand separately: int8 and uint16 fit in float32, but their common int32 does not.
        return reduce(promote_types, map(promote_to_float, strong_dtypes)), ""
    is_widened = (has_index and dtype is not UINT64) or (has_integer and dtype is BOOL)
    return INT64 if is_widened else dtype, ""


def coerce_to_dtype(value: Expr, dtype: DType) -> Node:
    """Return the node of `value` in the arithmetic type of `dtype`. Raise if a literal is out of range."""
    target_dtype, node = dtype.arithmetic_dtype, value.node
    if not value.weak_kind or node.dtype is target_dtype:
        return node.cast(target_dtype)
    for literal in iterate_postorder(
        [node], lambda operand: operand.dtype is node.dtype and operand.op in ("select", "const")
    ):
        if isinstance(literal, Constant) and not _is_in_range(literal.value, target_dtype):
            raise DefinitionError(
                f"the literal {literal.value} does not fit in {dtype}; convert the other operand with .astype"
            )
    if isinstance(node, Constant):
        return create_const(node.value, target_dtype)
    is_narrowed = node.dtype.is_float and not needs_float64(node)
    return (_narrow_weak_float(node) if is_narrowed else node).cast(target_dtype)


def _is_in_range(literal: float, dtype: DType) -> bool:
    if dtype.is_float:
        return bool(np.isfinite(create_const(literal, dtype).value) or not np.isfinite(float(literal)))
    return dtype.limits[0] <= literal <= dtype.limits[1]


def _narrow_weak_float(root: Node) -> Node:
    def narrow_node(node: Node, args: tuple[Node, ...]) -> Node:
        return (
            coerce_to_dtype(as_expr(node.value), FLOAT32)
            if isinstance(node, Constant)
            else create_node(node.op, FLOAT32, args)
        )

    return rewrite_nodes([root], narrow_node, lambda node: node.dtype is FLOAT64)[0]


def resolve_weak_type(value: Expr) -> Expr:
    """Return `value` with a weak type resolved to the type in which it would be stored."""
    return Expr(coerce_to_dtype(value, value.ir_dtype), value.ir_dtype) if value.weak_kind else value


def cast_expr(value: Expr, dtype: DType) -> Expr:
    is_weak_float = value.weak_kind and value.ir_dtype.is_float
    node = value.node
    if is_weak_float and not (dtype is FLOAT64 or node.is_const or needs_float64(node, dtype.is_integer)):
        node = coerce_to_dtype(value, FLOAT32)
    if is_weak_float and isinstance(node, Constant) and dtype.is_float:
        return Expr(create_const(create_const(node.value, dtype).value, dtype.arithmetic_dtype), dtype)
    return Expr(node.cast(dtype).cast(dtype.arithmetic_dtype), dtype)


def _get_float_type(*values: Expr) -> DType:
    """Return the type of a float operation on `values`. A weak integer does not widen it."""
    return infer_common_type((*values, as_expr(1.0)))[0]


def convert_to_float(value: Expr) -> Expr:
    """Return `value` converted to the result type of a float function of it."""
    dtype = _get_float_type(value)
    return Expr(coerce_to_dtype(value, dtype), dtype, value.weak_kind)


def apply_binary_op(op: str, a: Expr, b: Expr) -> Expr:
    dtype, weak_kind = infer_common_type((a, b))
    if op in ("lt", "le", "eq", "ne"):
        if weak_kind and dtype.is_float:
            nonconstant_nodes = (coerce_to_dtype(value, FLOAT64) for value in (a, b) if not value.node.is_const)
            dtype = FLOAT64 if any(needs_float64(node, is_discretized=True) for node in nonconstant_nodes) else FLOAT32
        return Expr(_create_comparison(op, a, b, dtype), weak_kind=weak_kind)
    if op == "div":
        dtype = _get_float_type(a, b)
    elif dtype.is_float and op in ("and", "or", "xor", "shl", "shr"):
        if not (a.ir_dtype.is_float or b.ir_dtype.is_float):
            raise DefinitionError(
                f"{a.ir_dtype} and {b.ir_dtype} have no common integer type; convert {a} or {b} with .astype"
            )
        raise DefinitionError(
            f"&, |, ^, << and >> require bool or integer operands, but {a} is {a.ir_dtype} and {b} is {b.ir_dtype}\n"
            "  They have higher precedence than comparisons, so use parentheses, as in (x > 0) & (y > 0)."
        )
    elif dtype is BOOL:
        if op == "sub":
            raise DefinitionError(f"cannot subtract the bools {a} and {b}; use ^, or convert with .astype")
        op = {"add": "or", "max": "or", "mul": "and", "min": "and"}.get(op, op)
        dtype = BOOL if op in ("and", "or", "xor") else INT64 if weak_kind else SIGNED_DTYPES[8]
    x, y = coerce_to_dtype(a, dtype), coerce_to_dtype(b, dtype)
    if dtype is UINT64 and op in ("floordiv", "mod", "min", "max") and min(a.node.lo, b.node.lo) < 0:
        return Expr(_apply_mixed_sign_op(op, a.node, b.node), dtype, weak_kind)
    return Expr(_create_power(x, y) if op == "pow" else x.apply_binary(op, y), dtype, weak_kind)


def _apply_mixed_sign_op(op: str, a: Node, b: Node) -> Node:
    """Return the exact result of `op` on a uint64 and a possibly negative index, wrapped to uint64."""
    x, y = a.cast(UINT64), b.cast(UINT64)
    is_negative = (b if a.dtype is UINT64 else a) < 0
    if op in ("min", "max"):
        return create_select(is_negative, x if (op == "max") == (a.dtype is UINT64) else y, x.apply_binary(op, y))
    dividend, divisor = (value if value.dtype is UINT64 else value.apply_unary("abs").cast(UINT64) for value in (a, b))
    quotient, remainder = dividend // divisor, dividend % divisor
    is_rounded_down = is_negative & remainder.ne(0)
    if op == "floordiv":
        return create_select(is_negative, -quotient, quotient) - is_rounded_down.cast(UINT64)
    remainder = create_select(is_rounded_down, divisor - remainder, remainder)
    return create_select(is_negative, -remainder, remainder) if a.dtype is UINT64 else remainder


def _create_comparison(op: str, a: Expr, b: Expr, dtype: DType) -> Node:
    operand_dtypes = [value.ir_dtype for value in (a, b) if value.weak_kind != "literal"]
    if UINT64 in operand_dtypes and any(operand_dtype.kind == "int" for operand_dtype in operand_dtypes):
        # No integer type represents both operands, so a negative signed operand determines the result.
        signed_operand = a.node if b.ir_dtype is UINT64 else b.node
        result_if_negative = op == "ne" or (op != "eq" and signed_operand is a.node)
        return create_select(
            signed_operand < 0, result_if_negative, create_node(op, BOOL, (a.node.cast(UINT64), b.node.cast(UINT64)))
        )
    if dtype is FLOAT64 and (_is_float32_threshold(a, b) or _is_float32_threshold(b, a)):
        dtype = FLOAT32
    return create_node(op, BOOL, (_coerce_comparison_operand(a, dtype), _coerce_comparison_operand(b, dtype)))


def _is_float32_threshold(literal: Expr, other_operand: Expr) -> bool:
    """Return whether the integer `other_operand` compares exactly with `literal` in float32, which all targets have."""
    if not (literal.weak_kind and isinstance(literal.node, Constant) and other_operand.ir_dtype.is_integer):
        return False
    value, rounded_value = literal.node.value, create_const(literal.node.value, FLOAT32).value
    return not math.isfinite(value) or (
        abs(value) < 2**24 - 1 and (rounded_value == value or not rounded_value.is_integer())
    )


def _coerce_comparison_operand(value: Expr, dtype: DType) -> Node:
    """Return `value` as a comparison operand of type `dtype`.

    A literal is rounded to `dtype` even for a 16-bit float, as in NumPy, so that `x == 0.1` can be true.
    """
    node = coerce_to_dtype(value, dtype)
    if value.weak_kind and isinstance(node, Constant) and dtype.is_float and _is_in_range(node.value, dtype):
        return node.coerce_operand(create_const(node.value, dtype).value)
    return node


def _create_power(base: Node, exponent: Node) -> Node:
    if base.dtype.is_float:
        if isinstance(exponent, Constant) and exponent.value in (0.5, -1):
            return base.apply_unary("sqrt") if exponent.value > 0 else 1 / base
        if not isinstance(exponent, Constant) or exponent.value not in (1, 2, 3, 4):
            return base.apply_binary("pow", exponent)
    if isinstance(exponent, Constant) and exponent.value < 0:
        raise DefinitionError(
            f"an integer base requires an exponent >= 0, got {exponent.value}; convert the base to a float with .astype"
        )
    result, base_power = None, base
    for bit_index in range(int(exponent.value if isinstance(exponent, Constant) else max(exponent.hi, 1)).bit_length()):
        if not isinstance(exponent, Constant):
            factor = create_select((exponent >> bit_index & 1).ne(0), base_power, 1)
            result = factor if result is None else result * factor
        elif int(exponent.value) >> bit_index & 1:
            result = base_power if result is None else result * base_power
        base_power = base_power * base_power
    if result is None:
        return base.coerce_operand(1)
    # For an exponent that is negative at run time, the result is truncated toward zero.
    return create_select((exponent < 0) & base.ne(1) & base.ne(-1), 0, result) if exponent.lo < 0 else result


def apply_unary_op(op: str, a: Expr) -> Expr:
    dtype, weak_kind = infer_common_type((a,))
    if op in ("floor", "ceil", "round") and not dtype.is_float:
        return a
    if op not in ("neg", "abs", "not"):
        dtype = _get_float_type(a)
    elif dtype is BOOL and op == "abs":
        return a
    elif (dtype is BOOL and op == "neg") or (dtype.is_float and op == "not"):
        raise DefinitionError(f"cannot apply {'-' if op == 'neg' else '~'} to {a}, which is {a.ir_dtype}")
    return Expr(coerce_to_dtype(a, dtype).apply_unary(op), dtype, weak_kind)


def convert_to_condition(value: object) -> Node:
    """Return `value` as a bool node. A nonzero value is true."""
    return resolve_weak_type(as_expr(value)).node.cast(BOOL)


def select_expr(cond: Expr, a: Expr, b: Expr) -> Expr:
    dtype, weak_kind = infer_common_type((a, b))
    return Expr(
        create_select(convert_to_condition(cond), coerce_to_dtype(a, dtype), coerce_to_dtype(b, dtype)),
        dtype,
        weak_kind,
    )


def create_index_expr(node: Node) -> Expr:
    return Expr(node, weak_kind="index")
