"""Conversion between expressions of sizes and SymPy formulas. SymPy is imported on first use."""

import operator
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any, Protocol, TypeGuard

from texpr.ir import expr
from texpr.ir.dtypes import BOOL, INT64
from texpr.ir.expr import ZERO, Constant, Node, Var, iterate_postorder
from texpr.lang import size_algebra as algebra

type SympyObject = Any
"""A SymPy expression, symbol or function class. SymPy is untyped."""


class SympyFormula(Protocol):
    """A SymPy expression. It is a protocol because SymPy is imported on first use."""

    @property
    def free_symbols(self) -> Iterable[object]: ...


def is_sympy(value: object) -> TypeGuard[SympyFormula]:
    return type(value).__module__.startswith("sympy.")


def is_size_symbol(symbol: SympyObject) -> bool:
    return bool(symbol.is_integer and symbol.is_nonnegative)


def convert_from_sympy(formula: SympyObject) -> Node | None:
    """Return `formula` in the normal form of `size_algebra`, or None if it is not an integer expression of sizes."""
    import sympy

    if formula.is_Integer:
        return algebra.create_constant(int(formula))
    if formula.is_Symbol:
        return expr.get_size_variable(formula.name) if is_size_symbol(formula) else None
    operations: dict[SympyObject, Callable[..., Node]] = {
        sympy.Add: lambda *terms: reduce(algebra.add_sizes, terms),
        sympy.Mul: algebra.multiply_sizes,
        sympy.Mod: algebra.compute_remainder,
        sympy.Min: partial(algebra.compute_extremum, "min"),
        sympy.Max: partial(algebra.compute_extremum, "max"),
        sympy.floor: algebra.floor_divide_sizes,
        sympy.ceiling: _divide_ceil,
    }
    if formula.is_Pow and formula.exp.is_nonnegative:
        operations[sympy.Pow] = algebra.compute_power
    if formula.func not in operations:
        return None
    is_floor_or_ceiling = formula.func in (sympy.floor, sympy.ceiling)
    operands = sympy.together(formula.args[0]).as_numer_denom() if is_floor_or_ceiling else formula.args
    nodes = [node for node in map(convert_from_sympy, operands) if node is not None]
    return operations[formula.func](*nodes) if len(nodes) == len(operands) else None


def _divide_ceil(a: Node, b: Node) -> Node:
    return algebra.subtract_sizes(ZERO, algebra.floor_divide_sizes(algebra.subtract_sizes(ZERO, a), b))


def convert_to_sympy(root: Node) -> SympyObject:
    """Return an expression of sizes as a SymPy formula, or None if SymPy lacks one of its operations."""
    import sympy

    def compute_remainder(a: SympyObject, b: SympyObject) -> SympyObject:
        # SymPy 1.14 evaluates Mod(3 * Mod(n, 4), 5) and Mod(-2 * n, 6 * n) to formulas with other values.
        return sympy.Mod(a, b) if b.is_Integer and not a.has(sympy.Mod) else a - b * sympy.floor(a / b)

    common_ops = {
        **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "neg", "abs", "pow")},
        **{name: getattr(sympy, name) for name in ("floor", "sqrt", "exp", "log", "tanh", "erf", "sin", "cos")},
        **{"div": operator.truediv, "mod": compute_remainder, "ceil": sympy.ceiling, "within": operator.pos},
        **{"lt": sympy.Lt, "le": sympy.Le, "eq": sympy.Eq, "ne": sympy.Ne, "min": sympy.Min, "max": sympy.Max},
        "select": lambda condition, a, b: sympy.Piecewise((a, condition), (b, True)),
    }
    logical_ops = {
        **common_ops,
        "and": sympy.And,
        "or": sympy.Or,
        "xor": sympy.Xor,
        "not": sympy.Not,
        "select": sympy.ITE,
    }
    numeric_ops = {**common_ops, "shl": lambda a, b: a * 2**b, "shr": lambda a, b: a // 2**b}
    formulas: dict[Node, SympyObject] = {}
    for node in iterate_postorder([root]):
        operands = [formulas[arg] for arg in node.args]
        functions = logical_ops if node.dtype is BOOL else numeric_ops
        if isinstance(node, Constant):
            is_integral = node.dtype.is_float and node.value.is_integer()
            formulas[node] = sympy.sympify(int(node.value) if is_integral else node.value)
        elif isinstance(node, Var):
            formulas[node] = sympy.Symbol(node.name, integer=True, nonnegative=True)
        elif node.op == "cast" and node.dtype is not BOOL and node.args[0].dtype is BOOL:
            formulas[node] = numeric_ops["select"](operands[0], 1, 0)
        elif node.op == "cast" and node.dtype.is_float and node.args[0].dtype is INT64:
            formulas[node] = operands[0]
        elif node.op in functions:
            formulas[node] = functions[node.op](*operands)
        else:
            return None
    return formulas[root]
