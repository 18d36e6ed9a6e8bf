"""Reductions inside expressions."""

import builtins
import math
from collections.abc import Callable, Sequence
from typing import Protocol, overload

from texpr.errors import DefinitionError
from texpr.ir import expr as ir
from texpr.ir.dtypes import BOOL, INT32, INT64, UINT64, DType, as_dtype
from texpr.ir.expr import TRUE, Node, Var, as_var, create_value_variable
from texpr.ir.reduction import Reducer, Reduction, create_builtin_reduction
from texpr.lang.reducer_checks import check_reducer_properties
from texpr.lang.scalar import (
    DTypeLike,
    Expr,
    as_expr,
    cast_expr,
    coerce_to_dtype,
    convert_to_condition,
    create_index_expr,
    infer_common_type,
    resolve_weak_type,
)
from texpr.lang.shapes import as_extent
from texpr.lang.tensor import ExprLike, ExtentLike, Tensor, convert_to_sequence, validate_name

type ReductionAxes = Expr | Sequence[Expr]


class ReductionFunction[Result](Protocol):
    """A function like `sum`, as returned by `reducer`."""

    def __call__(
        self, expr: ExprLike | Sequence[ExprLike], axis: ReductionAxes, where: ExprLike | None = None
    ) -> Result: ...


def reduce_axis(extent: ExtentLike, name: str | None = None) -> Expr:
    """Return a reduction axis: a variable over `range(extent)` that a reduction binds."""
    name = validate_name(name, "k")
    return create_index_expr(ir.create_axis(name, as_extent(extent, f"the reduction axis {name}"), "reduce"))


def _bind_axes(
    axis: ReductionAxes, where: ExprLike | None, operands: Sequence[Node]
) -> tuple[list[Var], Node, list[Node]]:
    """Return fresh copies of the axes in `axis`, and `where` and `operands` rewritten to use them.

    The copies prevent variable capture by an enclosing reduction.
    """
    axis_exprs: list[Expr] = []
    for value in convert_to_sequence(axis):
        if not (isinstance(value, Expr) and isinstance(value.node, Var) and value.node.role == "reduce"):
            raise DefinitionError(
                f"cannot reduce over {value!r}: axis= takes variables from tx.reduce_axis."
                " To reduce a tensor along an integer axis, use tx.ops;"
                " for the maximum or minimum of two values, use tx.maximum or tx.minimum"
            )
        axis_exprs.append(value)
    axis_copies = {value.node: ir.copy_axis(as_var(value.node)) for value in axis_exprs}
    if not axis_exprs or len(axis_copies) < len(axis_exprs):
        raise DefinitionError(f"axis= must contain one or more distinct reduction axes, got {axis_exprs}")
    guard, *bound_operands = ir.replace_nodes(
        [TRUE if where is None else convert_to_condition(where), *operands], axis_copies
    )
    return list(axis_copies.values()), guard, bound_operands


def _convert_term(value: object, kind: str) -> Expr:
    if isinstance(value, Tensor) and value.ndim:
        raise DefinitionError(
            f"tx.{kind} reduces an expression, but {value.name} is a tensor with ndim={value.ndim};"
            f" index it with the reduction's axes, or use tx.ops.{kind}"
        )
    return as_expr(value)


def _create_reduction(kind: str, term: Node, axis: ReductionAxes, where: ExprLike | None) -> tuple[Node, ...]:
    axes, guard, (term,) = _bind_axes(axis, where, [term])
    return create_builtin_reduction(kind, axes, term, guard).create_results()


def _create_sum_or_product(
    kind: str, expr: ExprLike, axis: ReductionAxes, where: ExprLike | None, dtype: DTypeLike | None
) -> Expr:
    term = _convert_term(expr, kind)
    if dtype is not None:
        result_dtype = as_dtype(dtype)
    else:
        result_dtype = term.ir_dtype if term.ir_dtype.is_float else UINT64 if term.ir_dtype.kind == "uint" else INT64
    if result_dtype is BOOL:
        return Expr(_create_reduction("any" if kind == "sum" else "all", convert_to_condition(term), axis, where)[0])
    preserves_precision = result_dtype.is_float and result_dtype.bits == 16 and not term.weak_kind
    node = term.node.cast(result_dtype.arithmetic_dtype) if preserves_precision else cast_expr(term, result_dtype).node
    axes, guard, (node,) = _bind_axes(axis, where, [node])
    if kind == "sum" and result_dtype.is_integer and result_dtype.bits == 64:
        max_term_count = math.prod(var.hi + 1 for var in axes)
        if builtins.max(node.hi, -node.lo) * max_term_count <= INT32.limits[1]:
            node = node.cast(INT32)
    result_node = (
        create_builtin_reduction(kind, axes, node, guard).create_results()[0].cast(result_dtype.arithmetic_dtype)
    )
    return Expr(
        result_node, result_dtype, "index" if term.weak_kind and result_dtype is INT64 and dtype is None else ""
    )


def sum(expr: ExprLike, axis: ReductionAxes, where: ExprLike | None = None, dtype: DTypeLike | None = None) -> Expr:
    """Return the sum of `expr` over `axis`, for the terms where `where` holds. Integers accumulate in 64 bits."""
    return _create_sum_or_product("sum", expr, axis, where, dtype)


def prod(expr: ExprLike, axis: ReductionAxes, where: ExprLike | None = None, dtype: DTypeLike | None = None) -> Expr:
    """Return the product of `expr` over `axis`, for the terms where `where` holds."""
    return _create_sum_or_product("prod", expr, axis, where, dtype)


def _create_extremum(kind: str, expr: ExprLike, axis: ReductionAxes, where: ExprLike | None) -> Expr:
    term = resolve_weak_type(_convert_term(expr, kind))
    if term.ir_dtype is BOOL:
        kind = "any" if kind == "max" else "all"
    return Expr(_create_reduction(kind, term.node, axis, where)[0], term.ir_dtype)


def max(expr: ExprLike, axis: ReductionAxes, where: ExprLike | None = None) -> Expr:
    """Return the maximum of `expr` over `axis`, or NaN if a term is NaN. With no terms, return the dtype's minimum."""
    return _create_extremum("max", expr, axis, where)


def min(expr: ExprLike, axis: ReductionAxes, where: ExprLike | None = None) -> Expr:
    """Return the minimum of `expr` over `axis`, or NaN if a term is NaN. With no terms, return the dtype's maximum."""
    return _create_extremum("min", expr, axis, where)


def any(expr: ExprLike, axis: ReductionAxes, where: ExprLike | None = None) -> Expr:
    """Return whether `expr` is true at any point of `axis` where `where` holds."""
    return Expr(_create_reduction("any", convert_to_condition(_convert_term(expr, "any")), axis, where)[0])


def all(expr: ExprLike, axis: ReductionAxes, where: ExprLike | None = None) -> Expr:
    """Return whether `expr` is true at every point of `axis` where `where` holds."""
    return Expr(_create_reduction("all", convert_to_condition(_convert_term(expr, "all")), axis, where)[0])


def argmax(expr: ExprLike, axis: ReductionAxes, where: ExprLike | None = None) -> Expr:
    """Return the row-major index over `axis` of the first NaN in `expr`, else of its first maximum; -1 if empty."""
    return Expr(
        _create_reduction("argmax", resolve_weak_type(_convert_term(expr, "argmax")).node, axis, where)[1].cast(INT64)
    )


def argmin(expr: ExprLike, axis: ReductionAxes, where: ExprLike | None = None) -> Expr:
    """Return the row-major index over `axis` of the first NaN in `expr`, else of its first minimum; -1 if empty."""
    return Expr(
        _create_reduction("argmin", resolve_weak_type(_convert_term(expr, "argmin")).node, axis, where)[1].cast(INT64)
    )


@overload
def reducer(
    combine: Callable[..., ExprLike], identity: ExprLike, associative: bool = False, commutative: bool = False
) -> ReductionFunction[Expr]: ...
@overload
def reducer(
    combine: Callable[..., Sequence[ExprLike]],
    identity: Sequence[ExprLike],
    associative: bool = False,
    commutative: bool = False,
) -> ReductionFunction[tuple[Expr, ...]]: ...
def reducer(
    combine: Callable[..., object],
    identity: ExprLike | Sequence[ExprLike],
    associative: bool = False,
    commutative: bool = False,
) -> ReductionFunction[Expr | tuple[Expr, ...]]:
    """Return a reduction function like `sum`, defined by `combine(acc, term)` and `identity`.

    `acc` and `term` may be tuples. Terms are combined in row-major order, unless `associative` and `commutative` allow
    a schedule to regroup and reorder them.
    """

    def apply_reducer(
        expr: ExprLike | Sequence[ExprLike], axis: ReductionAxes, where: ExprLike | None = None
    ) -> Expr | tuple[Expr, ...]:
        terms = [resolve_weak_type(_convert_term(value, "reducer")) for value in convert_to_sequence(expr)]
        identity_values = [as_expr(value) for value in convert_to_sequence(identity)]
        is_mergeable = len(identity_values) == len(terms)

        def apply_combine(accumulators: Sequence[Expr], items: Sequence[Expr]) -> list[Expr]:
            results = convert_to_sequence(combine(_pack_values(identity, accumulators), _pack_values(expr, items)))
            if len(results) != len(identity_values):
                raise DefinitionError(f"combine returns {len(results)} values, but identity has {len(identity_values)}")
            return [as_expr(value) for value in results]

        dtypes = _infer_accumulator_types(apply_combine, identity_values, terms)
        if is_mergeable and associative:
            terms = [Expr(coerce_to_dtype(term, dtype), dtype) for term, dtype in zip(terms, dtypes)]
        accumulators, items = (
            _create_variables("acc", dtypes),
            _create_variables("item", [term.ir_dtype for term in terms]),
        )
        combine_nodes = [
            coerce_to_dtype(value, dtype) for value, dtype in zip(apply_combine(accumulators, items), dtypes)
        ]
        axes, guard, bound_operands = _bind_axes(axis, where, [*(term.node for term in terms), *combine_nodes])
        bound_terms, bound_combine = tuple(bound_operands[: len(terms)]), tuple(bound_operands[len(terms) :])
        can_regroup = (
            associative
            and is_mergeable
            and builtins.all(result.free_variables.isdisjoint(axes) for result in bound_combine)
        )
        reduction = Reduction(
            Reducer(
                "custom", tuple(axes), _get_variables(accumulators), _get_variables(items), can_regroup, commutative
            ),
            guard,
            bound_terms,
            tuple(coerce_to_dtype(identity_value, dtype) for identity_value, dtype in zip(identity_values, dtypes)),
            bound_combine,
        )
        if can_regroup:
            check_reducer_properties(reduction)
        return _pack_values(identity, [Expr(node, dtype) for node, dtype in zip(reduction.create_results(), dtypes)])

    return apply_reducer


def _pack_values(original_values: object, values: Sequence[Expr]) -> Expr | tuple[Expr, ...]:
    return tuple(values) if isinstance(original_values, tuple | list) else values[0]


def _get_variables(values: Sequence[Expr]) -> tuple[Var, ...]:
    return tuple(as_var(value.node) for value in values)


def _create_variables(name: str, dtypes: Sequence[DType]) -> list[Expr]:
    return [Expr(create_value_variable(name, dtype.arithmetic_dtype), dtype) for dtype in dtypes]


def _infer_accumulator_types(
    apply_combine: Callable[[Sequence[Expr], Sequence[Expr]], list[Expr]],
    identity_values: list[Expr],
    terms: list[Expr],
) -> list[DType]:
    """Return the narrowest accumulator types that represent `identity_values` and that `apply_combine` preserves."""
    items = _create_variables("item", [term.ir_dtype for term in terms])
    accumulators = identity_values
    if len(identity_values) == len(terms):
        accumulators = [_join_types(identity_value, item) for identity_value, item in zip(identity_values, items)]
    while True:
        widened_accumulators = [
            _join_types(previous_accumulator, updated_accumulator)
            for previous_accumulator, updated_accumulator in zip(accumulators, apply_combine(accumulators, items))
        ]
        if builtins.all(
            (previous_accumulator.ir_dtype, previous_accumulator.weak_kind)
            == (updated_accumulator.ir_dtype, updated_accumulator.weak_kind)
            for previous_accumulator, updated_accumulator in zip(accumulators, widened_accumulators)
        ):
            return [value.ir_dtype for value in widened_accumulators]
        accumulators = widened_accumulators


def _join_types(a: Expr, b: Expr) -> Expr:
    """Return a placeholder expression of the common type of `a` and `b`."""
    dtype, weak_kind = infer_common_type((a, b))
    return (
        Expr(a.node.coerce_operand(0).cast(dtype), dtype, weak_kind)
        if weak_kind
        else _create_variables("acc", [dtype])[0]
    )
