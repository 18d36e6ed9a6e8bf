"""Affine forms: index expressions as sums of terms with constant coefficients."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from texpr.ir.dtypes import INT64
from texpr.ir.expr import Node, Var, compute_sort_key, create_const, create_node

MAX_AFFINE_TERMS = 24
"""The maximum term count. A longer sum is rarely an index, and is one atom so that simplification takes linear time."""
_MAX_EXACT_MAGNITUDE = 2**62


@dataclass(slots=True)
class AffineForm:
    """`sum(coefficient * atom) + offset`, equal to the int64 expression modulo 2**64.

    An atom is a variable or a subexpression that is not affine.
    """

    terms: dict[Node, int]
    offset: int = 0

    def __add__(self, other: AffineForm | int) -> AffineForm:
        if isinstance(other, int):
            return AffineForm(self.terms, self.offset + other)
        terms = dict(self.terms)
        for atom, coefficient in other.terms.items():
            if coefficient_sum := terms.pop(atom, 0) + coefficient:
                terms[atom] = coefficient_sum
        return AffineForm(terms, self.offset + other.offset)

    def __mul__(self, factor: int) -> AffineForm:
        terms = {atom: coefficient * factor for atom, coefficient in self.terms.items()} if factor else {}
        return AffineForm(terms, self.offset * factor)

    def __neg__(self) -> AffineForm:
        return self * -1

    def __sub__(self, other: AffineForm | int) -> AffineForm:
        return self + -other

    def __floordiv__(self, divisor: int) -> AffineForm:
        """Divide by `divisor`, which must divide every coefficient exactly. The offset is rounded down."""
        return AffineForm(
            {atom: coefficient // divisor for atom, coefficient in self.terms.items()}, self.offset // divisor
        )

    def compute_bounds(self) -> tuple[int, int]:
        lo = hi = self.offset
        for atom, coefficient in self.terms.items():
            lo += coefficient * (atom.lo if coefficient > 0 else atom.hi)
            hi += coefficient * (atom.hi if coefficient > 0 else atom.lo)
        return lo, hi

    def is_exact(self) -> bool:
        """Return whether this form, and the difference of two such forms, cannot overflow int64."""
        lo, hi = self.compute_bounds()
        return lo > -_MAX_EXACT_MAGNITUDE and hi < _MAX_EXACT_MAGNITUDE

    def compute_gcd(self) -> int:
        return math.gcd(*self.terms.values())

    def partition_terms(self, predicate: Callable[[Node, int], bool]) -> tuple[AffineForm, AffineForm]:
        """Return the terms that satisfy `predicate`, and the other terms with the offset."""
        matching_terms = {atom: coefficient for atom, coefficient in self.terms.items() if predicate(atom, coefficient)}
        other_terms = {atom: coefficient for atom, coefficient in self.terms.items() if atom not in matching_terms}
        return AffineForm(matching_terms), AffineForm(other_terms, self.offset)

    def extract_coefficient(self, var: Var) -> tuple[int, AffineForm] | None:
        """Return the coefficient of `var` and the remaining form, or None if `var` also occurs inside an atom."""
        dependent_terms, remainder = self.partition_terms(lambda atom, _: var in atom.free_variables)
        if any(atom is not var for atom in dependent_terms.terms):
            return None
        return dependent_terms.terms.get(var, 0), remainder

    def to_node(self) -> Node:
        """Return the canonical expression: positive terms first, then negative terms, then the offset."""
        result: Node | None = None
        offset = INT64.wrap_integer(self.offset)
        for atom, coefficient in sorted(
            self.terms.items(), key=lambda term: (term[1] < 0, -abs(term[1]), compute_sort_key(term[0]))
        ):
            term = atom if abs(coefficient) == 1 else atom * abs(coefficient)
            if result is not None:
                result = result + term if coefficient > 0 else result - term
            elif coefficient < 0 and offset > 0:
                result, offset = offset - term, 0
            else:
                result = term if coefficient > 0 else create_node("neg", INT64, (term,))
        if result is None:
            return create_const(offset)
        if offset:
            result = result + offset if offset > 0 else result - -offset
        if result.op in ("add", "sub", "mul", "neg") and result not in self.terms:
            result.affine_form, result.cached_simplification = self, True
        return result


def get_affine_form(node: Node) -> AffineForm:
    """Return the affine form of `node`, a simplified int64 expression."""
    if not isinstance(form := node.affine_form, AffineForm):
        form = node.affine_form = AffineForm({}, node.integer_value) if node.is_const else AffineForm({node: 1})
    return form


def extract_affine_constraint(cond: Node) -> AffineForm | None:
    """Return a form that is nonnegative exactly where the simplified index comparison `cond` holds, or None."""
    if cond.op != "le" or cond.args[0].dtype is not INT64:
        return None
    lhs, rhs = map(get_affine_form, cond.args)
    return rhs - lhs if lhs.is_exact() and rhs.is_exact() else None
