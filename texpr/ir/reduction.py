"""Reductions: the structure of a `reduce` node, and the built-in reducers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from texpr.ir import expr
from texpr.ir.dtypes import BOOL, INT32, INT64, UNSIGNED_DTYPES, DType
from texpr.ir.expr import TRUE, ZERO, Node, Var, create_const, create_select, create_value_variable

IDEMPOTENT_KINDS = frozenset({"max", "min", "any", "all", "argmax", "argmin"})
"""Reducer kinds whose result does not change if a term is combined twice."""
_ARG_KINDS = ("argmax", "argmin")


@dataclass(frozen=True)
class Reducer:
    """The kind of a `Reduce` node, and the variables that it binds."""

    kind: str  # The kind is the name of a built-in reducer, or "custom".
    axes: tuple[Var, ...]
    accumulators: tuple[Var, ...]
    items: tuple[Var, ...]
    associative: bool = True
    commutative: bool = True

    @property
    def is_arg_reduction(self) -> bool:
        """Whether this is argmax or argmin, whose results are an extremum and its index."""
        return self.kind in _ARG_KINDS

    @cached_property
    def bound_variables(self) -> frozenset[Var]:
        return frozenset((*self.axes, *self.accumulators, *self.items))


class Reduce(Node):
    """The tuple of results of a reduction, with the op "reduce". `Reduction` gives names to its operands."""

    __slots__ = ("reducer",)
    reducer: Reducer

    @property
    def payload(self) -> Reducer:
        return self.reducer

    def replace_args(self, args: tuple[Node, ...]) -> Reduce:
        return create_reduce(self.reducer, args)


class ReductionItem(Node):
    """The result at `index` of a reduction, with the op "item"."""

    __slots__ = ("index",)
    index: int

    @property
    def payload(self) -> int:
        return self.index

    @property
    def reduce_node(self) -> Reduce:
        """The operand, which is the reduction."""
        return as_reduce(self.args[0])

    def replace_args(self, args: tuple[Node, ...]) -> ReductionItem:
        (reduce_node,) = args
        return create_reduction_item(self.dtype, reduce_node, self.index)


def as_reduce(node: Node) -> Reduce:
    """Return `node`, which must be a reduction."""
    if not isinstance(node, Reduce):
        raise TypeError(f"expected a reduction, got {node!r}")
    return node


def create_reduce(reducer: Reducer, args: tuple[Node, ...]) -> Reduce:
    node = Reduce()
    node.reducer = reducer
    return node.intern("reduce", BOOL, args, reducer, bound_variables=reducer.bound_variables)


def create_reduction_item(dtype: DType, reduce_node: Node, index: int) -> ReductionItem:
    node = ReductionItem()
    node.index = index
    return node.intern("item", dtype, (reduce_node,), index)


@dataclass(frozen=True, eq=False)
class Reduction:
    """The operands of a `reduce` node. `combine` is a function of the reducer's accumulators and items."""

    reducer: Reducer
    where: Node
    terms: tuple[Node, ...]
    identity: tuple[Node, ...]
    combine: tuple[Node, ...]

    @staticmethod
    def from_node(node: Reduce) -> Reduction:
        where, *operands = node.args
        term_count, accumulator_count = len(node.reducer.items), len(node.reducer.accumulators)
        operand_groups = (
            operands[:term_count],
            operands[term_count : term_count + accumulator_count],
            operands[term_count + accumulator_count :],
        )
        return Reduction(node.reducer, where, *map(tuple, operand_groups))

    @property
    def axes(self) -> tuple[Var, ...]:
        return self.reducer.axes

    @property
    def is_reorderable(self) -> bool:
        return self.reducer.associative and self.reducer.commutative

    def to_node(self) -> Reduce:
        return create_reduce(self.reducer, (self.where, *self.terms, *self.identity, *self.combine))

    def create_results(self) -> tuple[Node, ...]:
        node = self.to_node()
        return tuple(create_reduction_item(identity.dtype, node, i) for i, identity in enumerate(self.identity))

    def map_operands(self, rewrite_operands: Callable[[Sequence[Node]], Sequence[Node]]) -> Reduction:
        """Return a copy with `rewrite_operands` applied to the operands, in which the reduction axes are free."""
        return Reduction.from_node(create_reduce(self.reducer, tuple(rewrite_operands(self.to_node().args))))

    def replace_terms(self, axes: Sequence[Var], terms: Sequence[Node], where: Node = TRUE) -> Reduction:
        """Return the same reducer applied to `terms` over `axes`, masked by `where`.

        If `axes` is empty, the result is the single term or the identity.
        """
        return replace(self, reducer=replace(self.reducer, axes=tuple(axes)), terms=tuple(terms), where=where)

    def apply_combine(self, accumulators: Sequence[Node], items: Sequence[Node]) -> tuple[Node, ...]:
        """Return `combine` with `accumulators` and `items` substituted for the reducer's variables."""
        variables = (*self.reducer.accumulators, *self.reducer.items)
        return expr.replace_nodes(self.combine, dict(zip(variables, (*accumulators, *items))))


def create_builtin_reduction(kind: str, axes: Sequence[Var], term: Node, where: Node = TRUE) -> Reduction:
    """Return a built-in reduction of `term` over `axes`, masked by `where`.

    `kind` is sum, prod, max, min, any, all, argmax or argmin. argmax and argmin return (extremum, index).
    """
    terms = (term, compute_row_major_index(axes)) if kind in _ARG_KINDS else (term,)
    accumulators = tuple(create_value_variable("acc", value.dtype) for value in terms)
    items = tuple(create_value_variable("item", value.dtype) for value in terms)
    identity: tuple[Node, ...] = (_create_identity(kind.removeprefix("arg"), term.dtype),)
    if kind in _ARG_KINDS:
        identity += (create_const(-1, terms[-1].dtype),)
        combine = _select_first_extremum(kind, accumulators, items)
    else:
        op = {"sum": "add", "prod": "mul", "any": "or", "all": "and"}.get(kind, kind)
        combine = (accumulators[0].apply_binary(op, items[0]),)
    return Reduction(Reducer(kind, tuple(axes), accumulators, items), where, terms, identity, combine)


def _create_identity(kind: str, dtype: DType) -> Node:
    min_value, max_value = (-math.inf, math.inf) if dtype.is_float else dtype.limits
    return create_const({"sum": 0, "any": 0, "prod": 1, "all": 1, "max": min_value, "min": max_value}[kind], dtype)


def compute_row_major_index(axes: Sequence[Var]) -> Node:
    """Return the row-major index over `axes`, as int32 if it fits, which doubles the lanes per vector."""
    flat_index = ZERO
    for axis in axes:
        flat_index = axis if flat_index is ZERO else flat_index * axis.extent + axis
    return flat_index.cast(INT32 if flat_index.hi <= INT32.limits[1] else INT64)


def is_strict_extremum(kind: str, candidate_value: Node, current_value: Node) -> Node:
    """Return the condition that `candidate_value` is strictly greater (argmax) or less (argmin) than `current_value`.

    A NaN takes precedence over every other value.
    """
    is_not_strict = candidate_value <= current_value if kind == "argmax" else candidate_value >= current_value
    return ~is_not_strict & current_value.eq(current_value)


def _select_first_extremum(kind: str, accumulators: Sequence[Node], items: Sequence[Node]) -> tuple[Node, ...]:
    """Return the combiner of an arg-reduction. Ties select the lower index, so the order of terms is irrelevant."""
    unsigned_dtype = UNSIGNED_DTYPES[accumulators[1].dtype.bits]  # The identity's index -1 compares greatest.
    has_lower_index = items[1].cast(unsigned_dtype) < accumulators[1].cast(unsigned_dtype)
    should_update = is_strict_extremum(kind, items[0], accumulators[0]) | (
        has_lower_index & ~is_strict_extremum(kind, accumulators[0], items[0])
    )
    return tuple(create_select(should_update, a, b) for a, b in zip(items, accumulators))


def specialize_for_sequential_order(reduction: Reduction) -> Reduction:
    """Return the arg-reduction `reduction` with a cheaper combiner, which requires terms in increasing index order.

    If every term equals the identity, the resulting index is -1, which denotes the first term.
    """
    accumulators, items = reduction.reducer.accumulators, reduction.reducer.items
    should_update = is_strict_extremum(reduction.reducer.kind, items[0], accumulators[0])
    # The extremum does not depend on `should_update`, which shortens the loop-carried dependency chain.
    extremum = accumulators[0].apply_binary(reduction.reducer.kind.removeprefix("arg"), items[0])
    return replace(reduction, combine=(extremum, create_select(should_update, items[1], accumulators[1])))
