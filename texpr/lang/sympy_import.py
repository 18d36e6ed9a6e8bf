"""Converts SymPy formulas to expressions."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache, reduce
from typing import overload

from texpr.errors import DefinitionError
from texpr.ir.expr import Node
from texpr.lang import functions
from texpr.lang.dispatch import register_operator
from texpr.lang.scalar import Expr, Scalar, ScalarLike, as_expr, convert_to_float, create_index_expr
from texpr.lang.size_algebra import fold_coefficients
from texpr.lang.size_sympy import SympyObject, convert_from_sympy, is_sympy
from texpr.lang.tensor import Tensor, TensorLike, apply_elementwise


@overload
def from_sympy(formula: ScalarLike, bindings: Mapping[SympyObject, ScalarLike]) -> Expr: ...  # type: ignore[overload-overlap]
@overload
def from_sympy(formula: ScalarLike, bindings: Mapping[SympyObject, TensorLike]) -> Tensor: ...
@register_operator
def from_sympy(formula: ScalarLike, bindings: Mapping[SympyObject, TensorLike]) -> Tensor | Expr:
    """Convert the SymPy `formula` to an expression or tensor, with each symbol replaced by its value in `bindings`.

    A key of `bindings` is a symbol or its name, and a value is an expression or a tensor. Symbols from `tx.size` need
    no binding.
    """
    import sympy

    if not is_sympy(formula) and not isinstance(formula, int | float | Scalar):
        raise DefinitionError(f"from_sympy: formula must be a SymPy expression, got {type(formula).__name__}")

    keys = [sympy.sympify(key) if isinstance(key, Scalar) else key for key in bindings]

    def compute_element(*values: Expr) -> Expr:
        return _translate_formula(sympy.sympify(formula), dict(zip(keys, values)))

    return apply_elementwise("formula", compute_element, *bindings.values())


def _translate_formula(formula: SympyObject, bindings: Mapping[SympyObject, Expr]) -> Expr:
    @cache
    def translate_subexpression(subexpression: SympyObject) -> Expr:
        if subexpression in bindings or (subexpression.is_Symbol and subexpression.name in bindings):
            return bindings[subexpression if subexpression in bindings else subexpression.name]
        if subexpression.is_Boolean and not subexpression.args and not subexpression.is_Symbol:
            return as_expr(bool(subexpression))
        if subexpression.is_number:
            return as_expr(_convert_scalar(subexpression))
        if (node := _convert_size_expression(subexpression, bindings)) is not None:
            return create_index_expr(node)
        if subexpression.is_Symbol:
            raise DefinitionError(f"the symbol {subexpression} has no binding, and does not come from tx.size")
        if subexpression.is_Piecewise:
            cases = [
                (translate_subexpression(cond), translate_subexpression(value)) for value, cond in subexpression.args
            ]
            default_value = cases.pop()[1] if not subexpression.args[-1].cond.free_symbols else as_expr(float("nan"))
            return reduce(
                lambda else_value, case: functions.where(case[0], case[1], else_value), reversed(cases), default_value
            )
        if subexpression.is_Mul:
            first_factor, *other_factors = _order_factors(subexpression.args)
            return reduce(multiply_factor, other_factors, translate_subexpression(first_factor))
        if _is_reciprocal(subexpression):
            return multiply_factor(as_expr(1), subexpression)
        if subexpression.func.__name__ not in _FUNCTIONS_BY_SYMPY_NAME:
            supported_names = ", ".join(sorted([*_FUNCTIONS_BY_SYMPY_NAME, "Mul", "Piecewise"]))
            raise DefinitionError(
                f"unsupported function {subexpression.func.__name__} in {subexpression};"
                f" the supported functions are {supported_names}"
            )
        return _FUNCTIONS_BY_SYMPY_NAME[subexpression.func.__name__](*map(translate_subexpression, subexpression.args))

    def multiply_factor(product: Expr, factor: SympyObject) -> Expr:
        """Return `product * factor`, as a division if `factor` is a reciprocal, which rounds once instead of twice."""
        if _is_reciprocal(factor) and factor not in bindings:
            return product / convert_to_float(translate_subexpression(factor.base)) ** _convert_scalar(-factor.exp)
        if _is_float32_fraction(factor):
            quotient = product / int(factor.q)
            return quotient if factor.p == 1 else quotient * int(factor.p)
        return product * translate_subexpression(factor)

    return as_expr(translate_subexpression(formula))


def _is_reciprocal(subexpression: SympyObject) -> bool:
    return bool(
        subexpression.is_Pow
        and not subexpression.is_number
        and subexpression.exp.is_number
        and subexpression.exp.is_negative
    )


def _is_float32_fraction(subexpression: SympyObject) -> bool:
    """Return whether `subexpression` is a fraction whose numerator and denominator are exact in float32."""
    return bool(
        subexpression.is_Rational
        and not subexpression.is_Integer
        and max(abs(subexpression.p), subexpression.q) <= 2**24
    )


def _order_factors(factors: Sequence[SympyObject]) -> Sequence[SympyObject]:
    """Swap the first two factors if the first is a division. The association of the product is unchanged."""
    is_division = _is_reciprocal(factors[0]) or _is_float32_fraction(factors[0])
    return (factors[1], factors[0], *factors[2:]) if is_division else factors


def _convert_scalar(subexpression: SympyObject) -> int | float:
    if subexpression.is_extended_real is False:
        raise DefinitionError(f"{subexpression} is not a real number")
    return int(subexpression) if subexpression.is_Integer else float(subexpression)


def _convert_size_expression(subexpression: SympyObject, bindings: Mapping[SympyObject, Expr]) -> Node | None:
    if any(symbol in bindings or symbol.name in bindings for symbol in subexpression.free_symbols):
        return None
    node = convert_from_sympy(subexpression) if subexpression.free_symbols else None
    return None if node is None else fold_coefficients(node)


def _create_variadic_function(binary_function: Callable[[Expr, Expr], Expr]) -> Callable[..., Expr]:
    return lambda *operands: reduce(binary_function, operands)


_FUNCTIONS_BY_SYMPY_NAME: dict[str, Callable[..., Expr]] = {
    **{"Add": _create_variadic_function(operator.add), "Pow": operator.pow, "Mod": operator.mod},
    "Min": _create_variadic_function(functions.minimum),
    "Max": _create_variadic_function(functions.maximum),
    "Abs": functions.abs,
    "floor": functions.floor,
    "ceiling": functions.ceil,
    "And": _create_variadic_function(operator.and_),
    "Or": _create_variadic_function(operator.or_),
    "Xor": _create_variadic_function(operator.xor),
    **{"Not": operator.invert, "ITE": functions.where, "Equality": operator.eq, "Unequality": operator.ne},
    **{"StrictLessThan": operator.lt, "LessThan": operator.le},
    **{"StrictGreaterThan": operator.gt, "GreaterThan": operator.ge},
    **{
        "exp": functions.exp,
        "log": functions.log,
        "tanh": functions.tanh,
        "erf": functions.erf,
        "sin": functions.sin,
        "cos": functions.cos,
    },
    "tan": lambda x: functions.sin(x) / functions.cos(x),
    "sign": lambda x: functions.where(x > 0, 1, functions.where(x < 0, -1, x)),
    "Heaviside": lambda x, value_at_zero: functions.where(x > 0, 1, functions.where(x < 0, 0, value_at_zero + x * 0)),
}
