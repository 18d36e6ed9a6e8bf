"""Decides whether a condition on symbolic sizes has the same value for all sizes."""

import math
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache, reduce

from texpr.analysis.isl import IntegerSet, IslBudgetError
from texpr.ir.affine import MAX_AFFINE_TERMS, AffineForm, get_affine_form
from texpr.ir.constant_folding import fold_at_point
from texpr.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64
from texpr.ir.expr import (
    ONE,
    ZERO,
    Constant,
    Node,
    RangeAssumption,
    create_node,
    is_size,
    iterate_postorder,
    rebuild_node,
    rewrite_nodes,
)
from texpr.ir.simplify import simplify_node
from texpr.lang.size_algebra import multiply_sizes, normalize_size, split_product

_COMPARISONS = ("lt", "le", "eq", "ne")


def has_only_sizes(node: Node) -> bool:
    """Return whether the value of `node` depends only on sizes."""
    return not node.has_load and all(map(is_size, node.free_variables))


@lru_cache(maxsize=1024)
def decide_condition(condition: Node) -> bool | None:
    """Return the value that `condition` has for all sizes, or None if that is not proved."""
    if (simplified_condition := simplify_node(condition)).is_const:
        return bool(simplified_condition.integer_value)
    sample_results = {
        fold_at_point(simplified_condition, dict.fromkeys(simplified_condition.free_variables, value))
        for value in (1, 2, 7)
    }
    if {0, 1} <= sample_results:
        return None
    condition = simplify_node(rewrite_nodes([normalize_size(condition)], _normalize_comparison)[0])
    constraints = list(_generate_nonlinear_constraints(condition))
    try:
        if IntegerSet([*constraints, condition]).find_point() is None:
            return False
        return True if IntegerSet([*constraints, ~condition]).find_point() is None else None
    except IslBudgetError:
        return None


def _normalize_comparison(node: Node, args: tuple[Node, ...]) -> Node:
    """Rewrite a comparison as the sign of an expanded polynomial, in which equal terms cancel."""
    if node.op not in _COMPARISONS:
        return rebuild_node(node, args)
    # Rounding an integer to float32 preserves its order relative to a constant below 2**24.
    has_threshold = any(isinstance(arg, Constant) and not 2**24 <= abs(arg.value) < math.inf for arg in args)
    can_strip_cast = [
        has_threshold and arg.op == "cast" and (arg.dtype, arg.args[0].dtype) == (FLOAT32, INT64) for arg in args
    ]
    lhs_ratio, rhs_ratio = (
        _extract_ratio(arg.args[0] if can_strip else arg) for arg, can_strip in zip(args, can_strip_cast)
    )
    if lhs_ratio is None or rhs_ratio is None:
        return rebuild_node(node, args)
    common_denominator = math.lcm(lhs_ratio[1].denominator, rhs_ratio[1].denominator)
    difference = _expand_products(lhs_ratio[0]) * int(lhs_ratio[1] * common_denominator) - _expand_products(
        rhs_ratio[0]
    ) * int(rhs_ratio[1] * common_denominator)
    # If all terms have the same sign, that sign determines the result even where their sum may overflow int64.
    lower_bound, upper_bound = difference.compute_bounds()
    if lower_bound > 0 or upper_bound < 0 or (node.op, lower_bound) == ("lt", 0) or (node.op, upper_bound) == ("le", 0):
        return create_node(node.op, BOOL, (ONE, ZERO) if lower_bound >= 0 < upper_bound else (-ONE, ZERO))
    difference = difference // (math.gcd(difference.compute_gcd(), difference.offset) or 1)
    return (
        create_node(node.op, BOOL, (difference.to_node(), ZERO)) if difference.is_exact() else rebuild_node(node, args)
    )


def _extract_ratio(node: Node) -> tuple[Node, Fraction] | None:
    """Return `node` as an integer times a constant, if rounding cannot change the result of comparing it."""
    match node.op, node.args:
        case _ if node.dtype is INT64:
            return simplify_node(node), Fraction(1)
        case _ if isinstance(node, Constant) and node.dtype.is_float and not math.isnan(node.value):
            return ONE, Fraction(min(max(node.value, -(2**64)), 2**64))
        case "cast", (integer_operand,) if integer_operand.dtype is INT64 and node.dtype is FLOAT64:
            return simplify_node(integer_operand), Fraction(1)
        case "div" | "mul", (a, b) if node.dtype is FLOAT64:
            scaled_operand, factor = (b, a) if node.op == "mul" and a.is_const else (a, b)
            # Only a power of two scales without rounding.
            if (
                isinstance(factor, Constant)
                and abs(math.frexp(factor.value)[0]) == 0.5
                and (ratio := _extract_ratio(scaled_operand))
            ):
                return ratio[0], ratio[1] * Fraction(factor.value) ** (-1 if node.op == "div" else 1)
    return None


def _expand_products(node: Node) -> AffineForm:
    """Return `node` with its products distributed over sums, up to `MAX_AFFINE_TERMS` terms for each."""
    form = get_affine_form(node)
    expanded_form = AffineForm({}, form.offset)
    for atom, coefficient in form.terms.items():
        factors = [get_affine_form(factor) for factor in split_product(atom)[1]]
        is_within_term_limit = (
            math.prod(len(factor.terms) + bool(factor.offset) for factor in factors) <= MAX_AFFINE_TERMS
        )
        expanded_form += (
            reduce(_multiply_sums, factors) if is_within_term_limit else get_affine_form(atom)
        ) * coefficient
    return expanded_form


def _multiply_sums(a: AffineForm, b: AffineForm) -> AffineForm:
    products = (get_affine_form(multiply_sizes(x, y)) * (c * d) for x, c in a.terms.items() for y, d in b.terms.items())
    return sum(products, a * b.offset + AffineForm(b.terms) * a.offset)


def _generate_nonlinear_constraints(condition: Node) -> Iterator[Node]:
    """Yield linear bounds on the products, quotients and remainders that isl treats as unknowns."""
    for node in iterate_postorder([condition]):
        operation = node.args[0] if isinstance(node, RangeAssumption) else node
        if operation.op not in ("mul", "floordiv", "mod") or node.dtype is not INT64:
            continue
        a, b = operation.args
        if min(a.lo, b.lo) < 0 or b.is_const:
            continue
        if operation.op != "mul":
            yield node <= a
        elif isinstance(node, RangeAssumption):
            yield ((a.eq(0) | b.eq(0)) & node.eq(0)) | ((a > 0) & (b > 0) & (node >= a + b - 1))
