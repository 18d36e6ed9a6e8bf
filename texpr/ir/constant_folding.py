"""Constant folding, with the semantics of the generated code."""

import operator
from collections.abc import Callable, Mapping, Sequence

from texpr.ir.dtypes import BOOL, DType
from texpr.ir.expr import Buffer, Node, Var, iterate_postorder

_COMPARISONS: dict[str, Callable[..., bool]] = {
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": operator.ne,
}
_INTEGER_OPS: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "neg": operator.neg,
    "abs": abs,
    "min": min,
    "max": max,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shl": lambda a, b: a << b if 0 <= b < 64 else 0,
    "shr": lambda a, b: a >> (b if 0 <= b < 64 else 64),
    "within": int,
}


def fold_constants(op: str, dtype: DType, values: Sequence[int | float]) -> int | None:
    """Return the integer or bool result of `op` on `values`, or None if the back end computes it, as for floats."""
    if op in _COMPARISONS:
        return bool(_COMPARISONS[op](*values))
    if dtype.is_float or any(type(value) is float for value in values):
        return None
    if op == "select":
        return int(values[1] if values[0] else values[2])
    if op == "cast":
        return bool(values[0]) if dtype is BOOL else dtype.wrap_integer(int(values[0]))
    if op in _INTEGER_OPS:
        return dtype.wrap_integer(_INTEGER_OPS[op](*map(int, values)))
    return None


def fold_at_points[K: Node](
    root: Node, variable_values: Mapping[K, Sequence[int]], point_count: int
) -> Sequence[int] | None:
    """Return the values of `root` at `point_count` points given by `variable_values`, or None if it does not fold."""
    node_values: dict[Node, Sequence[int]] = dict(variable_values.items())
    for node in iterate_postorder([root], lambda node: node not in node_values):
        if node.is_const and not node.dtype.is_float:
            node_values[node] = [node.integer_value] * point_count
            continue
        if not node.args or node.has_load:
            return None
        operand_rows = zip(*(node_values[arg] for arg in node.args))
        results = (fold_constants(node.op, node.dtype, operands) for operands in operand_rows)
        node_values[node] = [result for result in results if result is not None]
        if len(node_values[node]) < point_count:
            return None
    return node_values[root]


def fold_at_point[K: Node](root: Node, point: Mapping[K, int]) -> int | None:
    """Return the value of `root` for the variable values in `point`, or None if it does not fold."""
    values = fold_at_points(root, {var: [value] for var, value in point.items()}, 1)
    return None if values is None else values[0]


def evaluate_shape(buffer: Buffer, sizes: Mapping[Var, int]) -> tuple[int, ...]:
    return tuple(fold_at_point(extent, sizes) or 0 for extent in buffer.shape)
