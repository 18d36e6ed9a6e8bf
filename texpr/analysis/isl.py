"""Queries on integer sets, using isl. No other module imports islpy.

Each non-affine subexpression is over-approximated by an unknown that is bounded by its value range. An emptiness result
is therefore always sound, but a returned point is guaranteed feasible only if the set `is_exact`.
"""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

from texpr.forking import hold_during_fork
from texpr.ir.affine import get_affine_form
from texpr.ir.dtypes import BOOL, INT64
from texpr.ir.expr import FALSE, TRUE, Constant, Node, Var, create_const, iterate_postorder
from texpr.ir.simplify import simplify_node
from texpr.limits import MAX_ISL_OPERATIONS

if TYPE_CHECKING:  # At run time, islpy is imported on first use, because importing it is slow.
    import islpy

_MAX_FORMULA_CHARS = 50_000
_lock = hold_during_fork(threading.RLock())  # An isl context is not thread-safe.


class IslBudgetError(Exception):
    """A query exceeded the limit on isl operations, formula length or coefficient magnitude."""


@cache
def _get_context() -> islpy.Context:
    import islpy

    context = islpy.Context()
    context.set_max_operations(MAX_ISL_OPERATIONS)
    return context


@contextmanager
def _enforce_budget() -> Iterator[None]:
    import islpy

    context = _get_context()
    with _lock:
        context.reset_operations()
        try:
            yield
        except islpy.Error as error:
            raise IslBudgetError from error


class IntegerSet:
    """The integer points that satisfy `conds`, with each variable bounded by its range."""

    def __init__(self, conds: Iterable[Node] = (), variables: Iterable[Var] = ()) -> None:
        self.is_exact = True
        self._dims: list[Node] = []
        self._formulas: dict[Node, str] = {}
        self._constraints: list[str] = []
        for var in variables:
            self._translate_expression(var)
        for cond in conds:
            self._constraints.append(self._translate_expression(simplify_node(cond)))

    def find_point(self) -> dict[Node, int] | None:
        """Return the lexicographically smallest point, or None if the set is empty.

        Dimensions are ordered by the first occurrence of their variables.
        """
        import islpy

        with _enforce_budget():
            points = self._create_set()
            if points.is_empty():
                return None
            min_point = points.lexmin().sample_point()
            return {
                node: min_point.get_coordinate_val(islpy.dim_type.set, i).to_python()
                for i, node in enumerate(self._dims)
            }

    def compute_bounds(self, value: Node) -> tuple[int, int] | None:
        """Return the minimum and maximum of `value` over the set, or None if the set is empty."""
        dim = self._add_value_dim(value)
        with _enforce_budget():
            points = self._create_set()
            if points.is_empty():
                return None
            return points.dim_min_val(dim).to_python(), points.dim_max_val(dim).to_python()

    def compute_projection(self, projection_variables: Sequence[Var]) -> Node:
        """Return the exact projection of the set onto `projection_variables`, as a condition on them."""
        with _enforce_budget():
            basic_sets = self._project_set(projection_variables).compute_divs().coalesce().get_basic_sets()
            result = FALSE
            for basic_set in basic_sets:
                conjunction = TRUE
                for cond in _convert_constraints(basic_set, projection_variables):
                    conjunction = conjunction & cond
                result = result | conjunction
            return simplify_node(result)

    def compute_hull(self, projection_variables: Sequence[Var], context: IntegerSet) -> list[Node]:
        """Return affine constraints on `projection_variables` that all points satisfy and `context` does not imply."""
        with _enforce_budget():
            projection = self._project_set(projection_variables).remove_divs()
            if projection.is_empty():
                return [FALSE]
            hull = projection.simple_hull().gist(context._project_set(projection_variables).remove_divs().simple_hull())
            return [simplify_node(cond) for cond in _convert_constraints(hull.remove_divs(), projection_variables)]

    def _create_set(self, projection_dims: Sequence[int] | None = None) -> islpy.Set:
        import islpy

        names = [f"v{i}" for i in range(len(self._dims))]
        set_names = names if projection_dims is None else [names[i] for i in projection_dims]
        existential_names = [name for name in names if name not in set_names]
        formula = " and ".join(self._constraints) or "true"
        if existential_names:
            formula = f"exists ({', '.join(existential_names)} : {formula})"
        return islpy.Set.read_from_str(_get_context(), f"{{ [{', '.join(set_names)}] : {formula} }}")

    def _project_set(self, projection_variables: Sequence[Var]) -> islpy.Set:
        for var in projection_variables:
            self._translate_expression(var)
        return self._create_set([self._dims.index(var) for var in projection_variables])

    def _add_value_dim(self, value: Node) -> int:
        """Add a dimension that is constrained to equal `value`, and return its index."""
        formula = self._translate_expression(simplify_node(value))
        self._dims.append(value)
        self._constraints.append(f"v{len(self._dims) - 1} = {formula}")
        return len(self._dims) - 1

    def _translate_expression(self, root: Node) -> str:
        def should_translate(node: Node) -> bool:
            if node not in self._formulas and not _is_affine(node):
                self._formulas[node] = self._add_unknown(node)
            return node not in self._formulas

        for node in iterate_postorder([root], should_translate):
            self._formulas[node] = self._translate_node(node, [self._formulas[arg] for arg in node.args])
            if len(self._formulas[node]) > _MAX_FORMULA_CHARS:
                raise IslBudgetError
        return self._formulas[root]

    def _add_dim(self, node: Node) -> str:
        self._dims.append(node)
        return f"v{len(self._dims) - 1}"

    def _add_unknown(self, node: Node) -> str:
        name = self._add_dim(node)
        self._constraints.append(f"{node.lo} <= {name} <= {node.hi}")
        if not isinstance(node, Var) or node.role == "value":
            self.is_exact = False
        elif node.optional_extent is not None:
            self._constraints.append(f"{name} < {self._translate_expression(simplify_node(node.extent))}")
        if node.op == "mod" and node.dtype is INT64:
            divisor = self._translate_expression(node.args[1])
            self._constraints.append(f"({name} < {divisor} or {divisor} <= 0)")
        return f"{name} = 1" if node.dtype is BOOL else name

    def _translate_node(self, node: Node, args: list[str]) -> str:
        op = node.op
        if isinstance(node, Constant):
            return ("true" if node.value else "false") if node.dtype is BOOL else f"({node.value})"
        if op in ("cast", "within"):
            return args[0]
        if op in _INFIX_OPERATORS:
            return f"({args[0]} {_INFIX_OPERATORS[op]} {args[1]})"
        if op == "mul":
            return f"({node.args[1].integer_value} * {args[0]})"
        if op in ("not", "neg"):
            return f"(not ({args[0]}))" if op == "not" else f"(0 - {args[0]})"
        if op == "select" and node.dtype is BOOL:
            return f"(({args[0]} and {args[1]}) or (not ({args[0]}) and {args[2]}))"
        if op in ("floordiv", "mod"):
            divisor = node.args[1].integer_value
            quotient = f"floor({args[0]} / {divisor})"
            return f"({quotient})" if op == "floordiv" else f"({args[0]} - {divisor} * {quotient})"
        if op == "abs":
            args = [f"{args[0]} >= 0", args[0], f"0 - {args[0]}"]
        elif op != "select":
            args = [f"{args[0]} {'<=' if op == 'min' else '>='} {args[1]}", *args]
        name, (cond, a, b) = self._add_dim(node), args
        self._constraints.append(f"(({cond} and {name} = {a}) or (not ({cond}) and {name} = {b}))")
        return name


_INFIX_OPERATORS = {"add": "+", "sub": "-", "and": "and", "or": "or", "lt": "<", "le": "<=", "eq": "=", "ne": "!="}


def _is_affine(node: Node) -> bool:
    """Return whether isl can represent the operation of `node` exactly. isl's `floor` matches `floordiv`."""
    op, args = node.op, node.args
    if isinstance(node, Constant):
        return True
    if node.dtype is BOOL:
        is_comparison = op in ("lt", "le", "eq", "ne") and args[0].dtype.is_integer
        return is_comparison or op in ("and", "or", "not", "select")
    if op == "cast":
        min_value, max_value = node.dtype.limits
        return args[0].dtype.is_integer and min_value <= args[0].lo and args[0].hi <= max_value
    if op in ("floordiv", "mod"):
        return args[1].is_const and args[1].integer_value > 0
    if op in ("add", "sub", "neg", "abs") or (op == "mul" and args[1].is_const):
        may_wrap = (node.lo, node.hi) == node.dtype.limits
        return not may_wrap
    return op in ("min", "max", "select")


def _convert_constraints(basic_set: islpy.BasicSet, variables: Sequence[Var]) -> Iterator[Node]:
    for constraint in basic_set.get_constraints():
        value = _convert_affine(constraint.get_aff(), variables)
        if get_affine_form(simplify_node(value)).is_exact():
            yield value.eq(0) if constraint.is_equality() else value >= 0
        else:
            raise IslBudgetError


def _convert_affine(affine_expression: islpy.Aff, variables: Sequence[Var]) -> Node:
    """Return the floor of the isl affine expression `affine_expression` as a node over `variables`."""
    import islpy

    dim_types = islpy.dim_type
    denominator = affine_expression.get_denominator_val()
    numerator: Node = create_const((affine_expression.get_constant_val() * denominator).to_python())
    for dim_type in (dim_types.in_, dim_types.div):
        for i in range(affine_expression.dim(dim_type)):
            if coefficient := (affine_expression.get_coefficient_val(dim_type, i) * denominator).to_python():
                numerator += coefficient * (
                    variables[i]
                    if dim_type == dim_types.in_
                    else _convert_affine(affine_expression.get_div(i), variables)
                )
    return numerator // int(denominator.to_python())
