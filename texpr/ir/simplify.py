"""The algebraic simplifier. It preserves every value exactly, so it does not rewrite float arithmetic."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import overload

from texpr.ir.affine import MAX_AFFINE_TERMS, AffineForm, extract_affine_constraint, get_affine_form
from texpr.ir.constant_folding import fold_constants
from texpr.ir.dtypes import BOOL, INT64, DType
from texpr.ir.expr import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Constant,
    Load,
    Node,
    Operand,
    RangeAssumption,
    Var,
    as_index,
    as_load,
    create_const,
    create_node,
    iterate_postorder,
    rebuild_node,
    rewrite_nodes,
    sort_nodes,
)


@overload
def simplify_node(root: Load) -> Load: ...
@overload
def simplify_node(root: Operand) -> Node: ...
def simplify_node(root: Operand) -> Node:
    root = as_index(root)
    if root.cached_simplification is None:
        for node in iterate_postorder([root], lambda node: node.cached_simplification is None):
            result = _simplify_with_args(node, tuple([_get_simplified_node(arg) for arg in node.args]))
            node.cached_simplification = True if result is node else result
    return _get_simplified_node(root)


def _get_simplified_node(node: Node) -> Node:
    return node.cached_simplification if isinstance(node.cached_simplification, Node) else node


def create_simplified_node(op: str, dtype: DType, args: tuple[Node, ...]) -> Node:
    """Return the simplified equivalent of `create_node(op, dtype, args)`. `args` must be simplified."""
    result = _apply_rules(op, dtype, args)
    if result is None:
        result = _fold_single_value_range(create_node(op, dtype, args))
    result.cached_simplification = True
    return result


def _simplify_with_args(node: Node, args: tuple[Node, ...]) -> Node:
    """Return the simplified equivalent of `rebuild_node(node, args)`. `args` must be simplified."""
    result = _apply_rules(node.op, node.dtype, args) if args and not isinstance(node, Load) else None
    if result is None:
        result = _fold_single_value_range(rebuild_node(node, args))
    result.cached_simplification = True
    return result


def _apply_rules(op: str, dtype: DType, args: tuple[Node, ...]) -> Node | None:
    """Return the result of constant folding or of the simplification rule for `op`, or None if neither applies."""
    if args[0].is_const:
        values = [arg.value for arg in args if isinstance(arg, Constant)]
        if len(values) == len(args) and (value := fold_constants(op, dtype, values)) is not None:
            return create_const(value, dtype)
    return _SIMPLIFICATION_RULES[op](op, dtype, *args) if op in _SIMPLIFICATION_RULES else None


def _fold_single_value_range(node: Node) -> Node:
    is_single_value = node.lo == node.hi and node.dtype.is_integer and not node.has_load
    return create_const(node.lo, node.dtype) if is_single_value else node


def rebuild_simplified_node(node: Node, args: tuple[Node, ...]) -> Node:
    if args == node.args and node.cached_simplification is not None:
        return _get_simplified_node(node)
    return _simplify_with_args(node, tuple(map(simplify_node, args)))


@overload
def substitute_variables(roots: Sequence[Load], values: Mapping[Var, Node]) -> tuple[Load, ...]: ...
@overload
def substitute_variables[K: Node](roots: Sequence[Node], values: Mapping[K, Node]) -> tuple[Node, ...]: ...
def substitute_variables[K: Node](roots: Sequence[Node], values: Mapping[K, Node]) -> tuple[Node, ...]:
    """Return `roots`, simplified, with each key of `values` replaced. A key is a variable or contains one."""
    replacements = dict[Node, Node](values.items())
    replaced_variables = frozenset().union(*(key.free_variables for key in values))
    results = rewrite_nodes(
        roots,
        lambda node, args: (
            simplify_node(replacements[node]) if node in replacements else rebuild_simplified_node(node, args)
        ),
        lambda node: not replaced_variables.isdisjoint(node.free_variables),
    )
    return tuple(map(simplify_node, results))


def map_loads(roots: Sequence[Node], rewrite_load: Callable[[Load], Node]) -> tuple[Node, ...]:
    """Return `roots`, simplified, with `rewrite_load` applied to each load, innermost first."""

    def rewrite_node(node: Node, args: tuple[Node, ...]) -> Node:
        rebuilt_node = rebuild_simplified_node(node, args)
        return simplify_node(rewrite_load(as_load(rebuilt_node))) if isinstance(node, Load) else rebuilt_node

    return tuple(map(simplify_node, rewrite_nodes(roots, rewrite_node, lambda node: node.has_load)))


class ConstraintSet:
    """Simplified conditions that are assumed to hold, used to fold conditions with the same affine terms."""

    def __init__(self, conds: Iterable[Node]) -> None:
        self.truth_values: dict[Node, Node] = {}
        self.min_offsets: dict[frozenset[tuple[Node, int]], int] = {}
        for cond in conds:
            self.truth_values[cond], self.truth_values[create_simplified_node("not", BOOL, (cond,))] = TRUE, FALSE
            if (form := extract_affine_constraint(cond)) is not None:
                key = frozenset(form.terms.items())
                self.min_offsets[key] = min(form.offset, self.min_offsets.get(key, form.offset))

    def _is_nonnegative(self, form: AffineForm) -> bool:
        form = _eliminate_floordiv(form)
        divisor = form.compute_gcd() or 1
        form = form // divisor
        return self.min_offsets.get(frozenset(form.terms.items()), math.inf) <= form.offset

    def _simplify_node(self, node: Node, args: tuple[Node, ...]) -> Node:
        node = rebuild_simplified_node(node, args)
        if node in self.truth_values:
            return self.truth_values[node]
        if (form := extract_affine_constraint(node)) is not None:
            return TRUE if self._is_nonnegative(form) else FALSE if self._is_nonnegative(-form - 1) else node
        if node.op in ("min", "max") and (difference := _compute_difference(*node.args)) is not None:
            a, b = node.args
            if self._is_nonnegative(difference):
                return a if node.op == "max" else b
            if self._is_nonnegative(-difference):
                return b if node.op == "max" else a
        return node

    def simplify_nodes(self, roots: Sequence[Node]) -> tuple[Node, ...]:
        return rewrite_nodes(roots, self._simplify_node) if self.truth_values else tuple(roots)


def _compute_difference(a: Node, b: Node) -> AffineForm | None:
    """Return the affine form of `a - b`, or None unless both are int64 and the difference cannot overflow."""
    if a.dtype is INT64 and get_affine_form(a).is_exact() and get_affine_form(b).is_exact():
        return get_affine_form(a) - get_affine_form(b)
    return None


def _compute_lower_bound(form: AffineForm) -> int:
    """Return a lower bound on `form`, using `axis < extent` for axes with a symbolic extent."""
    lower_bound = form.compute_bounds()[0]
    for atom in reversed(sort_nodes(form.terms)):
        extent = _infer_extent(atom) if form.terms[atom] < 0 else None
        if extent is not None and not extent.is_const:
            return max(
                lower_bound,
                _compute_lower_bound(
                    form + (get_affine_form(simplify_node(extent)) - get_affine_form(atom) - 1) * form.terms[atom]
                ),
            )
    return lower_bound


def _infer_extent(index: Node) -> Node | None:
    """Return the extent of `index`, or None if it is unknown.

    It is known for an axis, and for the quotient or remainder of an axis by a factor of its extent. Such a factor is
    nonzero wherever the axis has a value.
    """
    if index.op not in ("floordiv", "mod"):
        return index.optional_extent if isinstance(index, Var) else None
    dividend_extent, divisor = _infer_extent(index.args[0]), index.args[1]
    if (
        dividend_extent is None
        or divisor.is_const
        or divisor.lo < 0
        or not _collect_factors(divisor) <= _collect_factors(dividend_extent)
    ):
        return None
    return (
        divisor
        if index.op == "mod"
        else math.prod((_collect_factors(dividend_extent) - _collect_factors(divisor)).elements(), start=ONE)
    )


def _collect_factors(product: Node) -> Counter[Node]:
    if isinstance(product, RangeAssumption):
        return _collect_factors(product.args[0])
    return sum(map(_collect_factors, product.args), Counter()) if product.op == "mul" else Counter([product])


def _simplify_arithmetic(op: str, dtype: DType, a: Node, b: Node | None = None) -> Node | None:
    """Simplify an add, sub, mul or neg."""
    if dtype is not INT64:
        identity = 1 if op == "mul" else 0
        is_identity = (
            b is not None and isinstance(b, Constant) and b.value == identity and (op == "mul" or dtype.is_integer)
        )
        return a if is_identity else None
    if b is None:
        form = -get_affine_form(a)
    elif op != "mul":
        form = get_affine_form(a) + get_affine_form(b) if op == "add" else get_affine_form(a) - get_affine_form(b)
    elif a.is_const or b.is_const:
        form = get_affine_form(b) * a.integer_value if a.is_const else get_affine_form(a) * b.integer_value
    else:
        return create_node(op, dtype, tuple(sort_nodes((a, b))))
    return _merge_div_mod(form).to_node() if len(form.terms) <= MAX_AFFINE_TERMS else None


def _merge_div_mod(form: AffineForm) -> AffineForm:
    """Rewrite `(x // k) * k + x % k` in `form` as `x`, which makes the accesses of a fused loop contiguous again."""
    for atom, coefficient in form.terms.items():
        if atom.op == "mod" and atom.args[1].is_const and atom.args[1].integer_value > 0:
            x, k = atom.args
            quotient = get_affine_form(create_simplified_node("floordiv", INT64, (x, k)))
            divisions = [term for term in quotient.terms if term.op == "floordiv"]
            if divisions and all(
                form.terms.get(division) == quotient.terms[division] * coefficient * k.integer_value
                for division in divisions
            ):
                merged_form: AffineForm = (
                    form + (get_affine_form(x) - quotient * k.integer_value - get_affine_form(atom)) * coefficient
                )
                if not any(term.op == "mod" and term not in form.terms for term in merged_form.terms):
                    return _merge_div_mod(merged_form)
                return merged_form
    return form


def _simplify_division(op: str, dtype: DType, a: Node, b: Node) -> Node | None:
    """Simplify the floordiv or mod of the index `a` by a positive constant `b`."""
    if dtype is not INT64 or not b.is_const or b.integer_value <= 0 or not get_affine_form(a).is_exact():
        return None
    divisor: int = b.integer_value
    multiple_terms, remainder = get_affine_form(a).partition_terms(lambda _, coefficient: coefficient % divisor == 0)
    # Offsetting the dividend to be nonnegative avoids the sign correction, but does not help for loaded values, whose
    # range is too wide.
    lower_bound = remainder.compute_bounds()[0]
    quotient_offset = (lower_bound if lower_bound > -(2**32) else remainder.offset) // divisor
    quotient, remainder = multiple_terms // divisor + quotient_offset, remainder - quotient_offset * divisor
    if not remainder.is_exact():
        return None
    if remainder.compute_bounds()[0] >= 0 and remainder.compute_bounds()[1] < divisor:
        return (quotient if op == "floordiv" else remainder).to_node()
    if op == "mod" and _is_multiple(remainder, divisor):
        return ZERO
    for factor in sorted(
        {math.gcd(coefficient, divisor) for coefficient in remainder.terms.values()} - {1}, reverse=True
    ):
        divisible_terms, remainder_terms = _split_by_factor(remainder, factor)
        if remainder_terms.compute_bounds()[0] >= 0 and remainder_terms.compute_bounds()[1] < factor:
            reduced_result = get_affine_form(
                create_simplified_node(
                    op, dtype, ((divisible_terms // factor).to_node(), create_const(divisor // factor))
                )
            )
            return (
                quotient + reduced_result if op == "floordiv" else reduced_result * factor + remainder_terms
            ).to_node()
    dividend = remainder.to_node()
    if dividend.op == op and dividend.args[1].is_const and (inner_divisor := dividend.args[1].integer_value) > 0:
        if op == "mod" and inner_divisor % divisor == 0:
            return create_simplified_node(op, dtype, (dividend.args[0], b))
        if op == "floordiv" and inner_divisor * divisor < 2**62:
            return (
                quotient
                + get_affine_form(
                    create_simplified_node(op, dtype, (dividend.args[0], create_const(inner_divisor * divisor)))
                )
            ).to_node()
    atom = create_node(op, dtype, (dividend, b))
    atom.cached_simplification = True
    return (quotient + get_affine_form(atom)).to_node() if op == "floordiv" else atom


def _is_multiple(form: AffineForm, divisor: int) -> bool:
    """Return whether `form` is provably a multiple of `divisor`.

    The operands of min and max are checked too, since the extent of a partial tile is such an expression.
    """

    def is_extremum_of_multiples(atom: Node) -> bool:
        operand_forms = (
            [get_affine_form(arg) for arg in atom.args] if atom.op in ("min", "max") and not atom.has_load else []
        )
        return bool(operand_forms) and all(
            operand.is_exact() and _is_multiple(operand, divisor) for operand in operand_forms
        )

    return form.offset % divisor == 0 and all(
        coefficient % divisor == 0 or is_extremum_of_multiples(atom) for atom, coefficient in form.terms.items()
    )


def _split_by_factor(form: AffineForm, factor: int) -> tuple[AffineForm, AffineForm]:
    """Split `form` into a multiple of `factor` and a remainder."""
    divisible_terms, remainder_terms = form.partition_terms(lambda _, coefficient: coefficient % factor == 0)
    offset_shift = remainder_terms.compute_bounds()[0] // factor * factor
    return divisible_terms + offset_shift, remainder_terms - offset_shift


def _simplify_min_max(op: str, dtype: DType, a: Node, b: Node) -> Node | None:
    is_max = op.endswith("max")
    if a is b:
        return a
    if dtype.is_float:
        identity = -math.inf if is_max else math.inf
        return (
            b
            if isinstance(a, Constant) and a.value == identity
            else a
            if isinstance(b, Constant) and b.value == identity
            else None
        )
    difference = _compute_difference(a, b)
    if a.lo >= b.hi or (difference is not None and _compute_lower_bound(difference) >= 0):
        return a if is_max else b
    if b.lo >= a.hi or (difference is not None and _compute_lower_bound(-difference) >= 0):
        return b if is_max else a
    return None


def _eliminate_floordiv(form: AffineForm) -> AffineForm:
    """Return a form without `x // k` that is nonnegative exactly where `form` is, or else `form` itself.

    A guard on the outer index of a fused loop then becomes a bound on the fused loop.
    """
    quotients = [atom for atom in form.terms if atom.op == "floordiv"]
    if len(quotients) != 1 or abs(sign := form.terms[quotients[0]]) != 1:
        return form
    dividend, divisor = quotients[0].args
    if (
        not divisor.is_const
        or divisor.integer_value <= 0
        or dividend.has_load
        or not get_affine_form(dividend).is_exact()
    ):
        return form
    remainder = (form - get_affine_form(quotients[0]) * sign) * divisor.integer_value
    result: AffineForm = (
        remainder + get_affine_form(dividend)
        if sign > 0
        else remainder - get_affine_form(dividend) + (divisor.integer_value - 1)
    )
    return result if result.is_exact() and AffineForm(result.terms).is_exact() else form


def create_nonnegative_condition(form: AffineForm) -> Node:
    """Return `form >= 0` in canonical form: the first term is positive, and the constant is alone on one side."""
    if _compute_lower_bound(form) >= 0:
        return TRUE
    if _compute_lower_bound(-form) > 0:
        return FALSE
    if (division_free_form := _eliminate_floordiv(form)) is not form:
        return create_nonnegative_condition(division_free_form)
    form = form // form.compute_gcd()
    terms = AffineForm(form.terms)
    if form.terms[sort_nodes(form.terms)[0]] > 0:
        result = create_const(-form.offset) <= terms.to_node()
    else:
        result = (-terms).to_node() <= form.offset
    result.cached_simplification = True
    return result


def _simplify_comparison(op: str, dtype: DType, a: Node, b: Node) -> Node | None:
    if a.dtype.is_float:
        is_nan_test_of_integer = a is b and op in ("eq", "ne") and a.op == "cast" and not a.args[0].dtype.is_float
        return create_const(op == "eq", BOOL) if is_nan_test_of_integer else None
    difference = _compute_difference(b, a)
    if (
        difference is not None
        and op in ("lt", "le")
        and AffineForm(difference.terms).is_exact()
        and abs(difference.offset) < 2**62
    ):
        return create_nonnegative_condition(difference - 1 if op == "lt" else difference)
    lo, hi = (0, 0) if a is b else difference.compute_bounds() if difference is not None else (b.lo - a.hi, b.hi - a.lo)
    if op in ("eq", "ne"):
        is_equal = True if lo == hi == 0 else False if lo > 0 or hi < 0 else None
        return None if is_equal is None else create_const(is_equal == (op == "eq"), BOOL)
    min_difference = 1 if op == "lt" else 0
    return TRUE if lo >= min_difference else FALSE if hi < min_difference else None


def _simplify_and_or(op: str, dtype: DType, a: Node, b: Node) -> Node | None:
    if a is b:
        return a
    if dtype is not BOOL:
        return None
    absorbing_element = FALSE if op == "and" else TRUE
    if absorbing_element in (a, b):
        return absorbing_element
    return b if a.is_const else a if b.is_const else None


def _simplify_not(op: str, dtype: DType, a: Node) -> Node | None:
    if a.op == "not":
        return a.args[0]
    if (form := extract_affine_constraint(a)) is not None:
        return _simplify_comparison("lt", BOOL, *reversed(a.args)) if form.terms else None
    if a.op in ("eq", "ne"):
        return create_simplified_node("ne" if a.op == "eq" else "eq", BOOL, a.args)
    if a.op == "or" and dtype is BOOL and not a.has_load and all(arg.op == "le" for arg in a.args):
        return create_simplified_node("and", BOOL, tuple(create_simplified_node("not", BOOL, (arg,)) for arg in a.args))
    return None


def _simplify_select(op: str, dtype: DType, cond: Node, a: Node, b: Node) -> Node | None:
    if cond.is_const:
        return a if cond.integer_value else b
    if cond.op == "not":
        return create_simplified_node(op, dtype, (cond.args[0], b, a))
    if a is TRUE and b is FALSE:
        return cond
    return create_simplified_node("not", BOOL, (cond,)) if a is FALSE and b is TRUE else a if a is b else None


def _simplify_cast(op: str, dtype: DType, a: Node) -> Node | None:
    if a.dtype is dtype:
        return a
    if isinstance(a, Constant) and dtype.is_float and abs(a.value) <= 2**24:
        return create_const(a.value, dtype)
    if a.op == "cast":
        inner_operand = a.args[0]
        if inner_operand.dtype.is_float:
            if a.dtype.is_float and a.dtype.bits > inner_operand.dtype.bits and dtype is inner_operand.dtype:
                return inner_operand
        elif not a.dtype.is_float and a.dtype.limits[0] <= inner_operand.lo and inner_operand.hi <= a.dtype.limits[1]:
            return create_simplified_node(op, dtype, (inner_operand,))
    return None


_SIMPLIFICATION_RULES: dict[str, Callable[..., Node | None]] = {
    **dict.fromkeys(("add", "sub", "mul", "neg"), _simplify_arithmetic),
    **dict.fromkeys(("floordiv", "mod"), _simplify_division),
    **dict.fromkeys(("min", "max", "fast_min", "fast_max"), _simplify_min_max),
    **dict.fromkeys(("lt", "le", "eq", "ne"), _simplify_comparison),
    **dict.fromkeys(("and", "or"), _simplify_and_or),
    "not": _simplify_not,
    "select": _simplify_select,
    "cast": _simplify_cast,
}


def create_ceil_div(a: Operand, b: Operand) -> Node:
    return simplify_node((as_index(a) + b - 1) // b)


def change_variables(
    nodes: Sequence[Node], new_variable: Var, value: Node, inverse_mapping: Mapping[Var, Node]
) -> tuple[Node, ...] | None:
    """Return `nodes` in terms of `new_variable = value`, or None if they use the variables of `value` elsewhere."""
    result = substitute_variables(nodes, inverse_mapping)
    return result if substitute_variables(result, {new_variable: value}) == tuple(map(simplify_node, nodes)) else None
