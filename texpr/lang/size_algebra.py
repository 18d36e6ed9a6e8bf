"""Integer arithmetic on sizes, in a normal form: a simplified sum whose products are flattened and sorted.

Every function takes and returns nodes in that form, except `normalize_size` and `fold_coefficients`, which convert.
The order of operands is SymPy's. It is an input of the definition key, so it must not change.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, partial, reduce

from texpr.errors import DefinitionError
from texpr.ir.affine import AffineForm, get_affine_form
from texpr.ir.dtypes import INT64
from texpr.ir.expr import (
    ONE,
    ZERO,
    Node,
    RangeAssumption,
    as_index,
    assume_range,
    create_const,
    create_select,
    iterate_postorder,
    rebuild_node,
    rewrite_nodes,
)
from texpr.ir.printer import format_expression
from texpr.ir.simplify import simplify_node
from texpr.limits import MAX_ELEMENTS

_FACTOR_ORDER = ("const", "var", "power", "mul", "add", "max", "min", "mod", "floordiv")
_EXPONENT_BITS = 6
_MAX_TERM_MAGNITUDE = 2**62
_MIN_CHECKED_COEFFICIENT = 2**31
"""The minimum coefficient that needs a range check. A smaller one overflows int64 only for a size above 2**32."""


def create_constant(value: int) -> Node:
    if not INT64.limits[0] <= value <= INT64.limits[1]:
        raise DefinitionError(f"the constant {value} in an expression of sizes does not fit in int64")
    return create_const(value)


def _create_sum(form: AffineForm) -> Node:
    if not form.terms:
        return create_constant(form.offset)
    if abs(max_constant := max(form.offset, *form.terms.values(), key=abs)) > _MAX_TERM_MAGNITUDE:
        raise DefinitionError(f"the constant {max_constant} in an expression of sizes exceeds the limit of 2**62")
    return simplify_node(form.to_node())


def add_sizes(a: Node, b: Node) -> Node:
    return _create_sum(get_affine_form(a) + get_affine_form(b))


def subtract_sizes(a: Node, b: Node) -> Node:
    return _create_sum(get_affine_form(a) - get_affine_form(b))


def _is_product(node: Node) -> bool:
    return isinstance(node, RangeAssumption) and node.args[0].op == "mul" and node.bounds[1] == MAX_ELEMENTS


def split_product(node: Node) -> tuple[int, list[Node]]:
    """Return the constant coefficient of `node` and its other factors. A sum is one factor."""
    form = get_affine_form(node)
    if not form.terms:
        return form.offset, []
    if form.offset or len(form.terms) > 1:
        return 1, [node]
    ((atom, coefficient),) = form.terms.items()
    if not _is_product(atom):
        return coefficient, [atom]
    factorizations = [split_product(operand) for operand in atom.args[0].args]
    return coefficient * math.prod(operand_coefficient for operand_coefficient, _ in factorizations), [
        factor for _, factors in factorizations for factor in factors
    ]


def _multiply_with_range_check(a: Node, b: Node) -> Node:
    """Return `a * b` with a range assumption, which each call checks, so that the product can be an extent."""
    if a.is_const or b.is_const:
        return a * b
    return assume_range(a * b, 0 if a.lo >= 0 and b.lo >= 0 else -MAX_ELEMENTS, MAX_ELEMENTS)


def _get_sort_key(node: Node, exponent: int = 1) -> tuple[int, str]:
    kind = {"sub": "add", "neg": "mul", "within": "mul"}.get(node.op, node.op) if exponent == 1 else "power"
    return _FACTOR_ORDER.index(kind) if kind in _FACTOR_ORDER else len(_FACTOR_ORDER), format_expression(node)


def _multiply_factors(factors: Iterable[Node], coefficient: int = 1) -> Node:
    powers = sorted(Counter(factors).items(), key=lambda power: _get_sort_key(*power))
    operands = (reduce(_multiply_with_range_check, [base] * exponent) for base, exponent in powers)
    return simplify_node(reduce(_multiply_with_range_check, operands, as_index(coefficient)))


def multiply_sizes(*operands: Node) -> Node:
    factorizations = [split_product(operand) for operand in operands]
    product = _multiply_factors(factor for _, factors in factorizations for factor in factors)
    return _create_sum(get_affine_form(product) * math.prod(coefficient for coefficient, _ in factorizations))


def _cancel_common_factors(a: Node, b: Node) -> tuple[Node, Node]:
    if b is ZERO:
        raise DefinitionError(f"the size {format_expression(a)} is divided by zero")
    (a_coefficient, a_factors), (b_coefficient, b_factors) = split_product(a), split_product(b)
    dividend = get_affine_form(_multiply_factors((Counter(a_factors) - Counter(b_factors)).elements())) * a_coefficient
    divisor = get_affine_form(_multiply_factors((Counter(b_factors) - Counter(a_factors)).elements())) * b_coefficient
    common_divisor = math.gcd(dividend.compute_gcd(), dividend.offset, divisor.compute_gcd(), divisor.offset)
    return _create_sum(dividend // common_divisor), _create_sum(divisor // common_divisor)


def floor_divide_sizes(a: Node, b: Node) -> Node:
    a, b = _cancel_common_factors(a, b)
    if b.is_const and b.integer_value < 0:
        a, b = subtract_sizes(ZERO, a), subtract_sizes(ZERO, b)
    return a if b is ONE else simplify_node(a // b)


def compute_remainder(a: Node, b: Node) -> Node:
    return ZERO if _cancel_common_factors(a, b)[1] is ONE else simplify_node(a % b)


def compute_extremum(op: str, *operands: Node) -> Node:
    """Return the "min" or "max" of `operands`."""
    nested_extrema = [node for node in iterate_postorder(operands, lambda node: node.op == op) if node.op == op]
    leaves = {leaf for leaf in (*operands, *(arg for node in nested_extrema for arg in node.args)) if leaf.op != op}
    for quotient in [leaf for leaf in leaves if leaf.op == "floordiv" and leaf.args[0] in leaves]:
        if quotient.args[0].lo >= 0 and quotient.args[1].lo > 0:  # The quotient is at most its dividend.
            leaves.discard(quotient.args[0] if op == "min" else quotient)
    sorted_leaves = sorted(leaves, key=lambda leaf: (sum(1 for _ in iterate_postorder([leaf])), _get_sort_key(leaf)))
    return simplify_node(reduce(lambda a, b: a.apply_binary(op, b), sorted_leaves))


def compute_power(base: Node, exponent: Node) -> Node:
    """Return `base ** exponent`. Each call checks that a symbolic exponent is at least 0 and the result is in range."""
    if exponent.is_const:
        if not 0 <= exponent.integer_value < INT64.bits:
            raise DefinitionError(
                f"the exponent {exponent.integer_value} of the size {format_expression(base)} must be in [0, 63]"
            )
        return multiply_sizes(*[base] * exponent.integer_value)
    if base.is_const and abs(base.integer_value) <= 1:
        return simplify_node(create_select(exponent.eq(0) if base is ZERO else (exponent % 2).eq(0), ONE, base))
    if base is create_const(2):
        return simplify_node(ONE << assume_range(exponent, 0, MAX_ELEMENTS.bit_length() - 1))
    exponent = assume_range(exponent, 0, 2**_EXPONENT_BITS - 1)
    factors = (
        simplify_node(create_select((exponent >> bit_index & 1).ne(0), base, 1)) for bit_index in range(_EXPONENT_BITS)
    )
    return _multiply_factors(factor for bit_index, factor in enumerate(factors) for _ in range(2**bit_index))


OPERATIONS: Mapping[str, Callable[..., Node]] = {
    **{"add": add_sizes, "sub": subtract_sizes, "mul": multiply_sizes, "neg": partial(subtract_sizes, ZERO)},
    **{"min": partial(compute_extremum, "min"), "max": partial(compute_extremum, "max")},
    **{"floordiv": floor_divide_sizes, "mod": compute_remainder},
}


@lru_cache(maxsize=1024)
def normalize_size(root: Node) -> Node:
    """Return the normal form of any expression of sizes."""

    def normalize_node(node: Node, args: tuple[Node, ...]) -> Node:
        if isinstance(node, RangeAssumption) and node.bounds[1] >= MAX_ELEMENTS:
            return args[0]  # `multiply_sizes` recreates this range assumption.
        is_zero_division = node.op in ("floordiv", "mod") and args[1] is ZERO
        if node.dtype is INT64 and node.op in OPERATIONS and not is_zero_division:
            return OPERATIONS[node.op](*args)
        return simplify_node(rebuild_node(node, args))

    return rewrite_nodes([root], normalize_node)[0]


@lru_cache(maxsize=1024)
def fold_coefficients(root: Node) -> Node:
    """Return `root` for use in a definition, with each product's coefficient inside its range assumption."""

    def fold_node(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op == "mul" and _is_product(node.args[0]) and node.args[1].is_const:
            coefficient, factors = split_product(node.args[0])
            return _multiply_factors(map(fold_coefficients, factors), coefficient * node.args[1].integer_value)
        if node.op == "mul" and node.args[1].is_const and abs(node.args[1].integer_value) >= _MIN_CHECKED_COEFFICIENT:
            return assume_range(rebuild_node(node, args), -_MAX_TERM_MAGNITUDE, _MAX_TERM_MAGNITUDE)
        return rebuild_node(node, args)

    return simplify_node(rewrite_nodes([root], fold_node)[0])
