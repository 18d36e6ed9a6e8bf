"""Converters for elementwise operators."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce

import texpr.lang as tx
from texpr import ops
from texpr.ir.expr import Constant
from texpr.lang import Expr, Tensor
from texpr.lang.scalar import as_expr
from texpr.lang.tensor import apply_elementwise, as_tensor
from texpr.onnx.node import Converter, NodeContext
from texpr.onnx.tensors import DTYPES
from texpr.ops.axes import convert_to_float, is_float, widen_to_float32
from texpr.ops.pointwise import has_minus_sign


def _compute_power(base: Expr, exponent: Expr) -> Expr:
    if is_float(base):
        power = (
            _raise_to_float_exponent(base, exponent)
            if is_float(exponent)
            else _raise_to_integer_exponent(base, exponent)
        )
        return power.astype(base.dtype)
    if is_float(exponent):
        return (base.astype("float64") ** exponent).astype(base.dtype)
    compute_dtype = "uint64" if exponent.dtype.name == "uint64" else "int64"
    return (base.astype(compute_dtype) ** exponent.astype(compute_dtype)).astype(base.dtype)


def _raise_to_float_exponent(base: Expr, exponent: Expr) -> Expr:
    """Return C's `pow(base, exponent)`. For a literal 0.5, `**` is a square root, which differs at -inf and -0.0."""
    if isinstance(exponent.node, Constant) and exponent.node.value == 0.5:
        return tx.where(base == -math.inf, math.inf, tx.abs(base**exponent))
    return base**exponent


def _raise_to_integer_exponent(base: Expr, exponent: Expr) -> Expr:
    """Return `base ** exponent` in the precision of `base`.

    A large `exponent` rounds to an even float, so the sign is computed separately.
    """
    float_exponent = exponent.astype(widen_to_float32(base).dtype)
    if max(-exponent.node.lo, exponent.node.hi) <= 2**24:
        return base**float_exponent
    magnitude = tx.abs(base) ** float_exponent
    return tx.where(((exponent & 1) == 1) & has_minus_sign(base), -magnitude, magnitude)


def _translate_pow(node: NodeContext) -> Tensor:
    if is_float(node.x):
        return node.map_elements(_compute_power)
    # A constant stays a tensor, because `**` rejects a negative literal exponent.
    return as_tensor(apply_elementwise(node.name, _compute_power, *node.inputs))


def _is_inf(value: Expr, detect_negative: int, detect_positive: int) -> Expr:
    return ops.isinf(value) & tx.where(value < 0, bool(detect_negative), bool(detect_positive))


def _compute_selu(value: Expr, alpha: float, gamma: float) -> Expr:
    """Compute Selu. ONNX's function body has cancellation in `alpha * exp(x) - alpha`, and needs `If` at opset 29."""
    return gamma * ops.elu(value, alpha)


def _compute_celu(value: Expr, alpha: float) -> Expr:
    """Compute Celu. ONNX's function body also divides a positive `value` by `alpha`, which can overflow."""
    return tx.where(value < 0, alpha * ops.expm1(value / alpha), value)


def _translate_shrink(node: NodeContext) -> Tensor | None:
    """Translate Shrink for an integer input.

    ONNX's function body converts `lambd` and `bias` to the input dtype, so it is correct only for floats.
    """
    if is_float(node.x):
        return None
    threshold, bias = node["lambd"], node["bias"]

    def compute_element(value: Expr) -> Expr:
        float_value = convert_to_float(value)
        operand, offset = (value, as_expr(int(bias)).astype(value.dtype)) if bias.is_integer() else (float_value, bias)
        shrunk_value: Expr = tx.where(
            float_value < -threshold, operand + offset, tx.where(float_value > threshold, operand - offset, 0)
        )
        return shrunk_value.astype(value.dtype)

    return node.map_elements(compute_element)


_ELEMENT_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **{"Abs": tx.abs, "Neg": operator.neg, "Sign": ops.sign, "Ceil": tx.ceil, "Floor": tx.floor, "Round": tx.round},
    **{"Sqrt": tx.sqrt, "Exp": tx.exp, "Log": tx.log, "Tanh": tx.tanh, "Sin": tx.sin, "Cos": tx.cos},
    **{"Sigmoid": tx.sigmoid, "Relu": ops.relu, "LeakyRelu": ops.leaky_relu, "PRelu": ops.leaky_relu, "Elu": ops.elu},
    **{"Gelu": ops.gelu, "HardSigmoid": ops.hard_sigmoid, "HardSwish": ops.hard_swish, "Softplus": ops.softplus},
    **{"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul},
    **{"Equal": operator.eq, "Less": operator.lt, "LessOrEqual": operator.le},
    **{"Greater": operator.gt, "GreaterOrEqual": operator.ge, "IsNaN": tx.isnan, "IsInf": _is_inf},
    **{"And": operator.and_, "Or": operator.or_, "Xor": operator.xor, "Not": operator.invert, "Where": tx.where},
    **{"Log1p": ops.log1p, "Expm1": ops.expm1, "Selu": _compute_selu, "Celu": _compute_celu},
    "Reciprocal": lambda x: 1 / x,
    "Erf": lambda x: tx.erf(x).astype(x.dtype),
    "Div": lambda a, b: a / b if is_float(a) else ops.trunc_divide(a, b),
    "Mod": lambda a, b, fmod: ops.fmod(a, b) if fmod else a % b,
    "Max": lambda *terms: reduce(tx.maximum, terms),
    "Min": lambda *terms: reduce(tx.minimum, terms),
    "Sum": lambda *terms: reduce(operator.add, terms),
    "Mean": lambda *terms: reduce(operator.add, terms) / len(terms),
}
"""The element function of each operator. It takes one element of every input, and the attributes as keywords."""


def _translate_elementwise_operator(function: Callable[..., Expr], node: NodeContext) -> Tensor:
    return node.map_elements(partial(function, **node.attributes))


CONVERTERS: dict[str, Converter] = {
    **{name: partial(_translate_elementwise_operator, function) for name, function in _ELEMENT_FUNCTIONS.items()},
    "Pow": _translate_pow,
    "Shrink": _translate_shrink,
    "Clip": lambda node: node.map_elements(
        lambda x: tx.clip(x, node.get_scalar("min"), node.get_scalar("max")), node.x
    ),
    "Cast": lambda node: node.cast_tensor(node.x, DTYPES[node["to"]]),
    "CastLike": lambda node: node.cast_tensor(node.x, node.inputs[1].dtype),
    "Identity": lambda node: node.x,
}
