"""The converters from ONNX operators to `tx.ops`. A converter maps attributes and inputs; it defines no loops."""

from texpr.onnx.converters import (
    constants,
    contractions,
    manipulation,
    normalization,
    pointwise,
    pools,
    reductions,
    sorting,
)
from texpr.onnx.node import Converter

OLDEST_OPSET, NEWEST_OPSET = 9, 29
"""The opset range that the converters implement. A later version of an operator may have different semantics."""

CONVERTERS: dict[str, Converter] = {
    name: converter
    for module in (constants, contractions, manipulation, normalization, sorting, pointwise, pools, reductions)
    for name, converter in module.CONVERTERS.items()
}
