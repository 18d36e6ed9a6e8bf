"""Symbolic sizes: integers whose values are bound at call time."""

import operator
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Self, TypeGuard, overload

import numpy as np

from texpr.errors import DefinitionError
from texpr.ir import expr
from texpr.ir.dtypes import INT64
from texpr.ir.expr import ZERO, Buffer, Node, create_const
from texpr.ir.serialization import DefinitionEncoding, EncodedRow, decode_definition
from texpr.ir.simplify import simplify_node
from texpr.lang import size_algebra as algebra
from texpr.lang.scalar import Expr, OperatorMixin, Scalar, ScalarLike, as_expr, create_index_expr
from texpr.lang.size_conditions import decide_condition
from texpr.lang.size_format import format_size
from texpr.lang.size_sympy import convert_from_sympy, is_sympy

type Extent = int | Size

_SIZE_OPERATIONS: Mapping[str, Callable[..., Node]] = {
    **algebra.OPERATIONS,
    "pow": algebra.compute_power,
    "abs": lambda a: algebra.compute_extremum("max", a, algebra.subtract_sizes(ZERO, a)),
    "not": lambda a: algebra.subtract_sizes(create_const(-1), a),
    "shl": lambda a, b: algebra.multiply_sizes(a, algebra.compute_power(create_const(2), b)),
    "shr": lambda a, b: algebra.floor_divide_sizes(a, algebra.compute_power(create_const(2), b)),
    "and": lambda a, b: simplify_node(a & b),
    "or": lambda a, b: simplify_node(a | b),
    "xor": lambda a, b: simplify_node(a ^ b),
    "round": lambda a: a,
}


class Size(Scalar):
    """An integer expression of the symbols from `tx.size`, with the arithmetic of Python's integers.

    A comparison returns a condition. Its `bool()` raises `DefinitionError` unless it is the same for all sizes.
    """

    def __init__(self, node_or_name: Node | str) -> None:
        self._node_or_name = node_or_name

    @property
    def node(self) -> Node:
        """The normal form. A symbol's node is created lazily, since definition keys depend on creation order."""
        return expr.get_size_variable(self._node_or_name) if isinstance(self._node_or_name, str) else self._node_or_name

    @property
    def name(self) -> str:
        """A symbol's name, or the text of an expression."""
        return repr(self)

    def __repr__(self) -> str:
        return format_size(self.node)

    def __hash__(self) -> int:
        return hash(self.node)

    def __eq__(self, other: object) -> Expr:  # type: ignore[override]  # The result is symbolic.
        return super().__eq__(other) if _is_operand(other) else NotImplemented

    def __ne__(self, other: object) -> Expr:  # type: ignore[override]  # The result is symbolic.
        return super().__ne__(other) if _is_operand(other) else NotImplemented

    if TYPE_CHECKING:  # These overloads declare that integer arithmetic on sizes returns a `Size`.

        @overload
        def __add__(self, other: int | np.integer | Size) -> Size: ...  # type: ignore[overload-overlap]
        @overload
        def __add__(self, other: ScalarLike) -> Expr: ...
        def __add__(self, other: ScalarLike) -> Scalar: ...

        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = __rpow__ = __add__
        __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __lshift__ = __rlshift__ = __rshift__ = __add__
        __rrshift__ = __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __add__
    else:

        def __pow__(self, exponent: object, modulus: object = None) -> object:
            power = super().__pow__(exponent)
            return power if modulus is None else power % modulus

    def __floor__(self) -> Self:
        return self

    __ceil__ = __trunc__ = __floor__

    def __reduce__(self) -> tuple[object, ...]:
        return _decode_size, (DefinitionEncoding([Buffer("size", (self.node,), INT64)]).rows,)

    def __array__(self, *args: object, **kwargs: object) -> np.ndarray:
        """Return a 0-d object array, so that `np.prod(x.shape)` works."""
        array = np.empty((), object)
        array[()] = self
        return array

    def _get_element(self) -> Expr:
        return create_index_expr(algebra.fold_coefficients(self.node))

    def _apply_operator(self, name: str, function: Callable[..., Expr], *operands: object) -> object:
        if any(isinstance(value, OperatorMixin) and not isinstance(value, Size) for value in operands):
            return NotImplemented
        nodes = [node for node in map(_get_integer_node, operands) if node is not None]
        has_integer_operands = len(nodes) == len(operands)
        if name == "pow" and _is_negative(exponent := operands[1]):
            return 1 / operator.pow(operands[0], -exponent)
        if has_integer_operands and name in _SIZE_OPERATIONS:
            return _wrap_node(_SIZE_OPERATIONS[name](*nodes))
        if not has_integer_operands and name not in ("eq", "ne") and any(map(is_sympy, operands)):
            return NotImplemented  # Python then calls SymPy's operator, which keeps rationals exact.
        if name in ("add", "mul") and isinstance(operands[1], float):
            operands = operands[::-1]  # Stored definition keys have the float operand first.
        return super()._apply_operator(name, function, *operands)


def _is_operand(value: object) -> bool:
    return isinstance(value, int | float | np.generic | np.ndarray | OperatorMixin) or is_sympy(value)


def _is_negative(exponent: object) -> TypeGuard[Size | float | np.integer]:
    if isinstance(exponent, Size):
        return exponent.node.hi <= 0
    return isinstance(exponent, int | float | np.integer) and bool(exponent < 0)


def _get_integer_node(value: object) -> Node | None:
    if isinstance(value, Size):
        return value.node
    if is_sympy(value):
        return convert_from_sympy(value)
    return algebra.create_constant(operator.index(value)) if isinstance(value, Integral) else None


def _wrap_node(node: Node) -> Extent:
    return node.integer_value if node.is_const else Size(node)


def _decode_size(rows: Sequence[EncodedRow]) -> Extent:
    return to_extent(decode_definition(rows, [])[0].shape[0])


def size(name: str) -> Size:
    """Return the symbolic size `name`, whose value is bound at call time. Sizes with equal names are identical."""
    if not isinstance(name, str) or not name.isidentifier() or name == "out":
        raise DefinitionError(f"size: name must be a Python identifier other than 'out', got {name!r}")
    return Size(name)


def to_extent(node: Node) -> Extent:
    """Return an expression of sizes as an int if it is constant, and otherwise as a `Size`."""
    return node.integer_value if node.is_const else _wrap_node(algebra.normalize_size(node))


def is_same_extent(a: ScalarLike, b: ScalarLike) -> bool:
    """Return whether two extents are equal for all sizes. Unlike `bool(a == b)`, this never raises."""
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    return decide_condition((as_expr(a) == b).node) is True


def is_same_shape(a: Sequence[ScalarLike], b: Sequence[ScalarLike]) -> bool:
    """Return whether two shapes are equal for all sizes."""
    return len(a) == len(b) and all(map(is_same_extent, a, b))
