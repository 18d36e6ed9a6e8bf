"""Formats sizes in SymPy's notation, without importing SymPy.

The text appears in `Precondition` messages, which are an input of the definition key, so it must not change.
"""

import re
from collections import Counter
from fractions import Fraction

from texpr.ir.affine import get_affine_form
from texpr.ir.expr import Node, Var
from texpr.ir.printer import format_expression
from texpr.lang.size_algebra import split_product

_FACTOR_ORDER = ("var", "add", "mod", "floordiv", "max", "min")
type Powers = list[tuple[tuple[int, str, str], int]]


def format_size(node: Node, divisor: int = 1) -> str:
    """Format `node / divisor`, where `node` is in the normal form of `size_algebra`."""
    affine_form = get_affine_form(node)
    terms = [(_get_powers(atom), Fraction(coefficient, divisor)) for atom, coefficient in affine_form.terms.items()]
    terms.sort(
        key=lambda term: [*((key, -exponent) for key, exponent in term[0]), ((len(_FACTOR_ORDER) + 1, "", ""), 0)]
    )
    if affine_form.offset or not terms:
        is_offset_leading = len(terms) == 1 and terms[0][1] < 0 < affine_form.offset
        terms.insert(0 if is_offset_leading else len(terms), ([], Fraction(affine_form.offset, divisor)))
    first_term, *other_terms = (_format_term(*term) for term in terms)
    return first_term + "".join(f" - {text[1:]}" if text[0] == "-" else f" + {text}" for text in other_terms)


def _get_powers(product: Node) -> Powers:
    """Return the sorted factors of `product`, each as ((rank, text without coefficients, text), exponent)."""
    factors = map(_format_factor, split_product(product)[1])
    return sorted(Counter((rank, re.sub(r"\b\d+\*", "", text), text) for rank, text in factors).items())


def _format_term(powers: Powers, coefficient: Fraction) -> str:
    factors = [text if exponent == 1 else f"{text}**{exponent}" for (*_, text), exponent in powers]
    if abs(coefficient.numerator) != 1 or not factors:
        factors.insert(0, str(abs(coefficient.numerator)))
    return "-" * (coefficient < 0) + "*".join(factors) + f"/{coefficient.denominator}" * (not coefficient.is_integer())


def _format_factor(node: Node) -> tuple[int, str]:
    match node.op, node.args:
        case _ if isinstance(node, Var):
            text = node.name
        case "add" | "sub", _:
            return _FACTOR_ORDER.index("add"), f"({format_size(node)})"
        case "floordiv", (a, b) if b.is_const and b.integer_value > 0:
            text = f"floor({format_size(a, b.integer_value)})"
        case "floordiv", (a, b):
            dividend = f"({format_size(a)})" if a.op in ("add", "sub") else format_size(a)
            text = f"floor({dividend}/{format_size(b) if b.op == 'var' else f'({format_size(b)})'})"
        case "mod", (a, b):
            text = f"Mod({format_size(a)}, {format_size(b)})"
        case "min" | "max", operands:
            sorted_operands = sorted(operands, key=lambda operand: [] if operand.is_const else _get_powers(operand))
            text = f"{node.op.title()}({', '.join(map(format_size, sorted_operands))})"
        case _:
            return len(_FACTOR_ORDER), f"({format_expression(node)})"
    return _FACTOR_ORDER.index(node.op), text
