"""Converters for the Reduce operators and CumSum."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

import texpr.lang as tx
from texpr import ops
from texpr.lang import Expr, Tensor
from texpr.lang.scalar import as_expr
from texpr.lang.tensor import slice_tensor
from texpr.onnx.converters.constants import create_filled_constant
from texpr.onnx.node import Converter, NodeContext
from texpr.onnx.tensors import get_static_shape
from texpr.ops.axes import define_reduction, is_float, normalize_axes, normalize_axis, replace_item, widen_to_float32
from texpr.ops.reduce import compute_l2_norm, divide_sum_exactly


def _get_reduced_axes(node: NodeContext) -> list[int]:
    return normalize_axes(
        node.x, node.get_static_values("axes") or ([] if node.attributes.get("noop_with_empty_axes") else None)
    )


def _reduce_in_input_dtype(reduction: Callable[..., Tensor], node: NodeContext) -> Tensor:
    return reduction(node.x, _get_reduced_axes(node), node["keepdims"], node.x.dtype, node.name)


def _promote_to_float(value: Expr) -> Expr:
    return widen_to_float32(value) if is_float(value) else value.astype("float64")


def _translate_mapped_sum(
    compute_term: Callable[[Expr], Expr], apply_epilogue: Callable[[Expr], Expr], node: NodeContext
) -> Tensor:
    terms = node.map_elements(lambda value: compute_term(widen_to_float32(value)), node.x, suffix="terms")
    term_sum = ops.sum(terms, _get_reduced_axes(node), node["keepdims"], name=node.format_stage_name("sum"))
    return node.map_elements(lambda value: apply_epilogue(value).astype(node.x.dtype), term_sum)


def _apply_identity(value: Expr) -> Expr:
    return value


def _translate_mean(node: NodeContext) -> Tensor:
    if is_float(node.x):
        return ops.mean(node.x, _get_reduced_axes(node), node["keepdims"], node.name)
    element_count = math.prod(node.x.shape[dim] for dim in _get_reduced_axes(node))
    if node.x.dtype.itemsize < 8:
        return _translate_mapped_sum(
            _apply_identity, lambda element_sum: ops.trunc_divide(element_sum, element_count), node
        )

    def compute_element(index: tuple[Expr, ...], axes: list[Expr]) -> Expr:
        value = node.x[index]
        floor_quotient, remainder = divide_sum_exactly(
            lambda compute_term: tx.sum(compute_term(value), axes), as_expr(element_count), value.dtype
        )
        return floor_quotient + ((floor_quotient < 0) & (remainder != 0))

    return define_reduction(node.x, _get_reduced_axes(node), node["keepdims"], compute_element, node.name)


def _translate_l2_norm(node: NodeContext) -> Tensor:
    if is_float(node.x) and node.x.dtype != "float16":  # The squares of these dtypes can overflow or underflow.
        return compute_l2_norm(node.x, _get_reduced_axes(node), node["keepdims"], node.name)
    return _translate_mapped_sum(lambda value: _promote_to_float(value) ** 2, tx.sqrt, node)


def _translate_log_sum_exp(node: NodeContext) -> Tensor:
    x = node.x if is_float(node.x) else node.cast_tensor(node.x, "float64", "real")
    return node.cast_tensor(ops.logsumexp(x, _get_reduced_axes(node), node["keepdims"], node.name), node.x.dtype)


def _translate_extremum(reduction: Callable[..., Tensor], limit_index: int, node: NodeContext) -> Tensor:
    """Translate ReduceMax or ReduceMin.

    `tx.ops` rejects an empty reduction, for which ONNX returns the lower (`limit_index` 0) or upper (1) limit of the
    dtype.
    """
    x, dims = node.x, _get_reduced_axes(node)
    if all(x.shape[dim] for dim in dims):
        return reduction(x, dims, node["keepdims"], node.name)
    shape = get_static_shape(ops.sum(x, dims, node["keepdims"]))
    limits = (-math.inf, math.inf) if is_float(x) else x.buffer.dtype.limits
    return create_filled_constant(shape, np.array(limits[limit_index], x.dtype), node.name)


def _translate_cum_sum(node: NodeContext) -> Tensor:
    x = node.x
    dim = normalize_axis(x, node.get_static_scalar("axis"))
    if node["reverse"]:
        x = ops.flip(x, dim, node.format_stage_name("reversed"))
    if node["exclusive"]:
        padded_input = ops.pad(x, replace_item([(0, 0)] * x.ndim, dim, (1, 0)), name=node.format_stage_name("padded"))
        x = slice_tensor(padded_input, [slice(None)] * dim + [slice(-1)], node.format_stage_name("shifted"))
    if not node["reverse"]:
        return ops.cumsum(x, dim, x.dtype, node.name)
    return ops.flip(ops.cumsum(x, dim, x.dtype, node.format_stage_name("sums")), dim, node.name)


CONVERTERS: dict[str, Converter] = {
    "ReduceSum": partial(_reduce_in_input_dtype, ops.sum),
    "ReduceProd": partial(_reduce_in_input_dtype, ops.prod),
    "ReduceMean": _translate_mean,
    "ReduceMax": partial(_translate_extremum, ops.max, 0),
    "ReduceMin": partial(_translate_extremum, ops.min, 1),
    "ReduceL1": partial(_translate_mapped_sum, tx.abs, _apply_identity),
    "ReduceL2": _translate_l2_norm,
    "ReduceSumSquare": partial(_translate_mapped_sum, lambda value: value**2, _apply_identity),
    "ReduceLogSum": partial(_translate_mapped_sum, _promote_to_float, tx.log),
    "ReduceLogSumExp": _translate_log_sum_exp,
    "CumSum": _translate_cum_sum,
}
