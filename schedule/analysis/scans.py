"""Recognize the step of a first-order recurrence as an associative update, which can be composed in any grouping."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from texpr.ir.expr import Constant, Node, Var, create_node, create_select, iterate_postorder

_ASSOCIATIVE_OPS = ("add", "min", "max", "and", "or", "xor")

type Update = tuple[Node, ...]
"""The operands that describe a function of the state: `(operand,)`, or `(scale, offset)` for a linear function."""


@dataclass(frozen=True)
class AssociativeStep:
    """A step that computes `op(state, operand)`, or `scale * state + offset` if `op` is "linear"."""

    op: str
    update: Update

    @property
    def is_rearranged(self) -> bool:
        """Whether composed updates can overflow, or multiply infinity by zero, where the defined order does not."""
        return self.op == "linear" and self.update[0].dtype.is_float

    @property
    def identity(self) -> Update:
        operand = self.update[0]
        lo, hi = (-math.inf, math.inf) if operand.dtype.is_float else operand.dtype.limits
        values = {"linear": (1, -0.0), "min": (hi,), "max": (lo,), "and": (-1,)}.get(self.op, (-0.0,))
        return tuple(map(operand.coerce_operand, values))

    def apply_update(self, state: Node, update: Sequence[Node]) -> Node:
        if self.op != "linear":
            return state.apply_binary(self.op, update[0])
        scale, offset = update
        return create_node("fma", state.dtype, (scale, state, offset)) if self.is_rearranged else scale * state + offset

    def compose_updates(self, earlier: Sequence[Node], later: Sequence[Node]) -> Update:
        scales = [earlier[0] * later[0]] if self.op == "linear" else []
        return *scales, self.apply_update(earlier[-1], later)


def match_associative_step(step: Node, state: Var) -> AssociativeStep | None:
    if step.op in _ASSOCIATIVE_OPS and state in step.args:
        operand = step.args[step.args[0] is state]
        if state not in operand.free_variables:
            return AssociativeStep(step.op, (operand,))
    if (linear_form := _decompose_linear(step, state)) is None:
        return None
    scale, offset = linear_form
    is_sum = isinstance(scale, Constant) and scale.value == 1
    return AssociativeStep("add", (offset,)) if is_sum else AssociativeStep("linear", linear_form)


def _decompose_linear(root: Node, state: Var) -> tuple[Node, Node] | None:
    """Return the (scale, offset) for which `root` is `scale * state + offset`, or None if it is not linear."""
    forms: dict[Node, tuple[Node, Node]] = {}
    zero, one, additive_identity = map(state.coerce_operand, (0, 1, -0.0))

    def add_terms(op: str, a: Node, b: Node) -> Node:
        is_zero = [node in (zero, additive_identity) for node in (a, b)]
        return a if is_zero[1] else b if is_zero[0] and op == "add" else a.apply_binary(op, b)

    def scale_term(op: str, term: Node, factor: Node) -> Node:
        return (
            term
            if term is additive_identity
            else factor
            if term is one and op == "mul"
            else term.apply_binary(op, factor)
        )

    for node in iterate_postorder([root], lambda node: state in node.free_variables):
        operand_forms = [forms.get(arg, (zero, arg)) for arg in node.args]
        is_dependent = [arg in forms for arg in node.args]
        if node is state:
            scale, offset = one, additive_identity
        elif node.op in ("add", "sub"):
            scale, offset = (add_terms(node.op, a, b) for a, b in zip(*operand_forms))
        elif node.op == "neg":
            scale, offset = (-term for term in operand_forms[0])
        elif (node.op == "mul" and not all(is_dependent)) or (node.op == "div" and not is_dependent[1]):
            index = is_dependent.index(True)
            scale, offset = (scale_term(node.op, term, node.args[1 - index]) for term in operand_forms[index])
        elif node.op == "select" and not is_dependent[0]:
            scale, offset = (create_select(node.args[0], a, b) for a, b in zip(*operand_forms[1:]))
        else:
            return None
        forms[node] = scale, offset
    return forms.get(root)
