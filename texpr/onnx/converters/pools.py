"""Converters for pooling operators."""

from collections.abc import Callable, Sequence
from functools import partial

from texpr import ops
from texpr.errors import DefinitionError
from texpr.lang import Expr, Tensor
from texpr.lang.scalar import as_expr
from texpr.onnx.node import Converter, NodeContext, SchemaValue
from texpr.ops.manipulation import flatten_index, unravel_index


def get_window_options(node: NodeContext, *extra_names: str) -> dict[str, SchemaValue]:
    """Return the window attributes of `node` as keyword arguments for `tx.ops`, which uses the same names as ONNX."""
    names = ("strides", "pads", "dilations", "auto_pad", *extra_names)
    return {name: node[name] for name in names if name in node.attributes}


def _get_kernel_shape(node: NodeContext) -> list[int]:
    kernel_shape: list[int] = node["kernel_shape"]
    if len(kernel_shape) != node.x.ndim - 2:
        raise DefinitionError(
            f"kernel_shape {kernel_shape} must have an entry for each of the {node.x.ndim - 2} spatial axes"
        )
    return kernel_shape


def _translate_pool[Result](pool_operator: Callable[..., Result], node: NodeContext, **extra_options: object) -> Result:
    options = get_window_options(node, "ceil_mode", "count_include_pad", "p")
    return pool_operator(node.x, _get_kernel_shape(node), name=node.name, **options, **extra_options)


def _translate_max_pool(node: NodeContext) -> Tensor | Sequence[Tensor]:
    results = _translate_pool(ops.max_pool, node, return_indices=node.output_count > 1)
    if node.output_count == 1 or not node["storage_order"]:
        return results
    shape = node.x.shape
    axis_order = [0, 1, *range(len(shape) - 1, 1, -1)]

    def convert_to_column_major(flat_index: Expr) -> Expr:
        index = unravel_index(flat_index, shape)
        return as_expr(flatten_index([index[dim] for dim in axis_order], [shape[dim] for dim in axis_order]))

    return results[0], node.map_elements(convert_to_column_major, results[1], suffix="column_major")


def _translate_max_unpool(node: NodeContext) -> Tensor:
    x, kernel_shape = node.x, _get_kernel_shape(node)
    rank = len(kernel_shape)
    strides, pads = node.get_static_values("strides", [1] * rank), node.get_static_values("pads", [0] * 2 * rank)
    axis_parameters = zip(x.shape[2:], strides, kernel_shape, pads[:rank], pads[rank:], strict=True)
    extents = [
        (n - 1) * stride + kernel_extent - pad_before - pad_after
        for n, stride, kernel_extent, pad_before, pad_after in axis_parameters
    ]
    return ops.max_unpool(
        x, node.inputs[1], node.get_static_values("output_shape", [*x.shape[:2], *extents]), node.name
    )


def _translate_global_pool(reduction: Callable[..., Tensor], node: NodeContext) -> Tensor:
    return reduction(node.x, range(2, node.x.ndim), keepdims=True, name=node.name)


CONVERTERS: dict[str, Converter] = {
    "MaxPool": _translate_max_pool,
    "AveragePool": partial(_translate_pool, ops.avg_pool),
    "LpPool": partial(_translate_pool, ops.lp_pool),
    "MaxUnpool": _translate_max_unpool,
    "GlobalMaxPool": partial(_translate_global_pool, ops.max),
    "GlobalAveragePool": partial(_translate_global_pool, ops.mean),
    "GlobalLpPool": lambda node: ops.lp_pool(node.x, node.x.shape[2:], p=node["p"], name=node.name),
}
