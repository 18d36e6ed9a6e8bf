"""Match sums of products that the cube unit supports, and assign each axis its role in the matrix product."""

from collections.abc import Sequence
from dataclasses import dataclass

from texpr.analysis.contraction import find_exclusive_axes
from texpr.analysis.sliding_window import SlidingWindow, find_static_window
from texpr.codegen.davinci.instruction_selection.narrowing import convert_exactly_to_float16, narrow_types
from texpr.codegen.davinci.instructions import INSTRUCTIONS
from texpr.ir.dtypes import FLOAT32
from texpr.ir.expr import Node, Var, create_axis


@dataclass(frozen=True)
class MatrixProduct:
    """`sum(a * b)` as one matrix product. A convolution has two `row_axes`, or `windows`, or both."""

    a: Node
    b: Node
    row_axes: tuple[Var, ...]
    column_axis: Var
    depth_axis: Var
    windows: tuple[SlidingWindow, ...]

    @property
    def axes(self) -> tuple[Var, ...]:
        return *self.row_axes, self.column_axis, self.depth_axis, *(window.tap for window in self.windows)


def match_matrix_product(term: Node, spatial_axes: Sequence[Var], reduction_axes: Sequence[Var]) -> MatrixProduct | str:
    """Return `term` as a matrix product, or an error message if the cube unit does not support it."""
    factors = [_match_cube_operand(factor) for factor in narrow_types(term.args)] if term.op == "mul" else []
    if len(factors) != 2 or factors[0] is None or factors[1] is None:
        return (
            f"The {term.dtype.name} reduction term is not a product of two float16 values,"
            " or of two 8-bit integers added in int32."
        )
    candidates = []
    for a, b in ((factors[0], factors[1]), (factors[1], factors[0])):
        operand_variables = a.free_variables, b.free_variables
        row_axes, column_axes = (
            find_exclusive_axes(spatial_axes, operand_variables, 0),
            find_exclusive_axes(spatial_axes, operand_variables, 1),
        )
        if column_axes and INSTRUCTIONS["mad"].can_accept_types(term.dtype.name, a.dtype.name, b.dtype.name):
            candidates.append(_create_windowed_product(a, b, row_axes, column_axes[-1], reduction_axes))
    if not candidates:
        return (
            "No output axis indexes exactly one operand, or the cube unit does not support the operand dtypes"
            f" {factors[0].dtype.name} and {factors[1].dtype.name} with result dtype {term.dtype.name}."
        )
    return max(
        candidates,
        key=lambda product: (len(product.windows), len(product.row_axes), spatial_axes.index(product.column_axis)),
    )


def _match_cube_operand(factor: Node) -> Node | None:
    if factor.dtype is FLOAT32:
        return convert_exactly_to_float16(factor)
    return factor.args[0] if factor.op == "cast" and factor.args[0].dtype.bits == 8 else None


def _create_windowed_product(
    a: Node, b: Node, row_axes: Sequence[Var], column_axis: Var, reduction_axes: Sequence[Var]
) -> MatrixProduct:
    img2col, windows, windowed_operand = INSTRUCTIONS["img2col_cbuf_to_ca"], list[SlidingWindow](), a
    row_axes = row_axes[-2:] if a.dtype.size_bytes == 2 else row_axes[-1:]
    for tap in reduction_axes if a.dtype.size_bytes == 2 else ():
        window = find_static_window(
            [windowed_operand], tap, [var for var in row_axes if var in windowed_operand.free_variables]
        )
        if (
            window is not None
            and window.stride <= img2col.get_field_limit("strideW")
            and max(window.dilation, tap.hi + 1) <= img2col.get_field_limit("kW")
        ):
            windows, (windowed_operand,) = [*windows, window], window.operands
    depth_candidates = [var for var in reduction_axes if all(var is not window.tap for window in windows)]
    depth_axis = max(depth_candidates, key=lambda var: var.hi) if depth_candidates else create_axis("k", 1, "reduce")
    return MatrixProduct(a, b, tuple(row_axes), column_axis, depth_axis, tuple(windows))
