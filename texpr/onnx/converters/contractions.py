"""Converters for contractions: Conv, Gemm, MatMul and Einsum."""

from texpr import ops
from texpr.errors import DefinitionError
from texpr.lang import Expr, Tensor
from texpr.lang.scalar import as_expr
from texpr.onnx.converters.pools import get_window_options
from texpr.onnx.node import Converter, NodeContext
from texpr.ops.axes import is_float, widen_to_float32


def _translate_conv(node: NodeContext) -> Tensor:
    x, w = node.inputs[:2]
    if (kernel_shape := tuple(node.get_static_values("kernel_shape", w.shape[2:]))) != w.shape[2:]:
        raise DefinitionError(f"kernel_shape must equal W.shape[2:], which is {w.shape[2:]}, got {kernel_shape}")
    return ops.conv(x, w, node.get_input("B"), group=node["group"], name=node.name, **get_window_options(node))


def _apply_transpose_attribute(node: NodeContext, operand: Tensor, operand_name: str) -> Tensor:
    if not node[f"trans{operand_name}"] or operand.ndim < 2:
        return operand
    return ops.transpose(operand, [*range(operand.ndim - 2), -1, -2], node.format_stage_name(operand_name))


def _scale_value(value: Expr, factor: float) -> Expr:
    if factor == 1:
        return value
    if value.dtype.name in ("int64", "uint64") and factor.is_integer():  # float64 would round `value`.
        return value * as_expr(int(factor)).astype(value.dtype)
    return (value if is_float(value) else value.astype("float64")) * factor


def _translate_gemm(node: NodeContext) -> Tensor:
    a, b = _apply_transpose_attribute(node, node.inputs[0], "A"), _apply_transpose_attribute(node, node.inputs[1], "B")
    if b.ndim != 2 or (a.ndim != 2 and node.version < 29):
        raise DefinitionError(f"A and B must be matrices, got ranks {a.ndim} and {b.ndim}")
    addends = node.inputs[2:] if node["beta"] else []

    def apply_epilogue(product_sum: Expr, addend: Expr | None = None) -> Expr:
        value = _scale_value(product_sum, node["alpha"])
        return (value if addend is None else value + _scale_value(addend, node["beta"])).astype(a.dtype)

    if not addends and node["alpha"] == 1:
        return ops.matmul(a, b, a.dtype, node.name)
    product = ops.matmul(a, b, widen_to_float32(a[(0,) * a.ndim]).dtype, node.format_stage_name("product"))
    result = node.map_elements(apply_epilogue, product, *addends)
    if result.shape != product.shape:
        raise DefinitionError(f"C must broadcast to the product's shape {product.shape}, got {addends[0].shape}")
    return result


CONVERTERS: dict[str, Converter] = {
    "Conv": _translate_conv,
    "Gemm": _translate_gemm,
    "MatMul": lambda node: ops.matmul(node.x, node.inputs[1], node.x.dtype, node.name),
    "Einsum": lambda node: ops.einsum(node["equation"], *node.inputs, dtype=node.x.dtype, name=node.name),
}
