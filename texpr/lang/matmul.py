"""The `@` operator."""

from collections.abc import Sequence
from dataclasses import replace

from texpr.errors import DefinitionError
from texpr.ir.dtypes import INT32, as_dtype
from texpr.ir.expr import Var, as_var
from texpr.ir.stage import Precondition
from texpr.lang import reductions
from texpr.lang.dispatch import register_operator
from texpr.lang.scalar import DTypeLike, Expr, coerce_to_dtype, create_index_expr, infer_common_type
from texpr.lang.shapes import broadcast_shapes
from texpr.lang.tensor import (
    Tensor,
    TensorLike,
    as_tensor,
    convert_array_operands,
    create_tensor_from_nodes,
    load_broadcast_element,
    validate_name,
)


def create_contraction(factors: Sequence[Expr], axes: Sequence[Expr], dtype: DTypeLike | None = None) -> Expr:
    """Return the sum over `axes` of the product of `factors`. 8-bit and 16-bit integers default to int32 arithmetic."""
    result_dtype = infer_common_type(factors)[0] if dtype is None else as_dtype(dtype)
    if dtype is None and result_dtype.is_integer and result_dtype.bits < 32:
        result_dtype = INT32
    product, *other_factors = (Expr(coerce_to_dtype(factor, result_dtype), result_dtype) for factor in factors)
    for other_factor in other_factors:
        product = product * other_factor
    return reductions.sum(product, list(axes), dtype=result_dtype.name) if axes else product


@register_operator
def matmul(a: TensorLike, b: TensorLike, dtype: DTypeLike | None = None, name: str | None = None) -> Tensor:
    """Return the matrix product of `a` and `b`, with NumPy's rules for vectors and for broadcasting batch axes."""
    lhs, rhs = map(as_tensor, convert_array_operands([a, b]))
    if not lhs.ndim or not rhs.ndim:
        raise DefinitionError(f"cannot multiply {lhs} by {rhs} as matrices: both operands must have ndim >= 1; use *")
    batch_shape, preconditions = broadcast_shapes(
        [replace(operand.buffer, shape=operand.buffer.shape[:-2]) for operand in (lhs, rhs)]
    )
    row_extents, column_extents = lhs.buffer.shape[-2:-1], rhs.buffer.shape[-1:] if rhs.ndim > 1 else ()
    reduction_extent = lhs.buffer.shape[-1]
    message = f"cannot multiply {lhs} by {rhs}: the last axis of the first must match the rows of the second"
    preconditions.append(Precondition(reduction_extent.eq(rhs.buffer.shape[-1 - len(column_extents)]), message))
    k = reductions.reduce_axis(create_index_expr(reduction_extent), "k")

    def compute_element(indices: Sequence[Var]) -> Expr:
        row_end = len(batch_shape) + len(row_extents)
        x = load_broadcast_element(lhs, [*indices[:row_end], as_var(k.node)])
        y = load_broadcast_element(rhs, [*indices[: len(batch_shape)], as_var(k.node), *indices[row_end:]])
        return create_contraction([x, y], [k], dtype)

    return create_tensor_from_nodes(
        (*batch_shape, *row_extents, *column_extents), compute_element, validate_name(name, "matmul"), preconditions
    )
