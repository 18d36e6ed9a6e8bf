"""Object detection operators: intersection over union, and non-maximum suppression."""

import inspect
from collections.abc import Callable

import texpr.lang as tx
from texpr.errors import DefinitionError
from texpr.lang import Expr, ExprLike, Tensor, TensorLike
from texpr.lang.scalar import as_expr
from texpr.lang.sizes import is_same_extent, is_same_shape
from texpr.lang.tensor import as_tensor
from texpr.ops.axes import define_tensor
from texpr.ops.manipulation import broadcast_index, require_broadcastable, transpose
from texpr.ops.sorting import argsort


def _convert_boxes(boxes: TensorLike, name: str, batch_rank: int = 0) -> Tensor:
    tensor = as_tensor(boxes)
    if not 2 <= tensor.ndim <= 2 + batch_rank or not is_same_extent(tensor.shape[-1], 4):
        raise DefinitionError(f"{name}: boxes must have shape (n, 4), with rows (x1, y1, x2, y2), got {tensor}")
    return tensor


def _compute_iou(a: Tensor, i: tuple[Expr, ...], b: Tensor, j: tuple[Expr, ...]) -> Expr:
    def compute_area(x1: Expr, y1: Expr, x2: Expr, y2: Expr) -> Expr:
        return tx.maximum(x2 - x1, 0) * tx.maximum(y2 - y1, 0)

    box_a, box_b = [a[(*i, c)] * 1.0 for c in range(4)], [b[(*j, c)] * 1.0 for c in range(4)]
    intersection = compute_area(*map(tx.maximum, box_a[:2], box_b[:2]), *map(tx.minimum, box_a[2:], box_b[2:]))
    union = compute_area(*box_a) + compute_area(*box_b) - intersection
    return tx.where(union == 0, 0, intersection / union)


def iou(a: TensorLike, b: TensorLike, name: str | None = None) -> Tensor:
    """Return the intersection over union of each box in `a` with each box in `b`.

    `a` has shape (n, 4), `b` has shape (m, 4), and the result has shape (n, m). A box is (x1, y1, x2, y2), with width
    `x2 - x1` and height `y2 - y1`. The result is 0 where both boxes are empty.
    """
    name = name or "iou"
    a, b = _convert_boxes(a, name), _convert_boxes(b, name)
    return define_tensor((a.shape[0], b.shape[0]), lambda i, j: _compute_iou(a, (i,), b, (j,)), name)


def _set_parameter_names(function: Callable[..., Expr], *names: str) -> Callable[..., Expr]:
    """Set the signature of the variadic `function` to `names`, since axes are named after its parameters."""
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
    vars(function)["__signature__"] = inspect.Signature(parameters)
    return function


def nms(boxes: TensorLike, scores: TensorLike, iou_threshold: ExprLike, name: str | None = None) -> Tensor:
    """Apply greedy non-maximum suppression, and return a bool mask of the kept boxes in input order.

    `boxes` has shape (..., n, 4), where a box is (x1, y1, x2, y2), and `scores` has shape (..., n). Boxes are visited
    in order of descending score. A box is suppressed if its `iou` with a kept box is strictly greater than
    `iou_threshold`. The leading axes of `scores` are batch axes, to which those of `boxes` broadcast.
    """
    name, scores = name or "nms", as_tensor(scores)
    boxes = _convert_boxes(boxes, name, max(scores.ndim - 1, 0))
    batch_shape, box_count = scores.shape[:-1], boxes.shape[-2]
    if not is_same_shape(scores.shape[-1:], (box_count,)):
        raise DefinitionError(f"{name}: scores must have one element for each box in {boxes}, got {scores}")
    sorted_indices = argsort(scores, descending=True, name=f"{name}.order")
    score_ranks = argsort(sorted_indices, name=f"{name}.rank")
    last_index = as_expr(box_count) - 1
    batch_axis_names = [f"b{dim}" for dim in range(len(batch_shape))]
    i = tx.reduce_axis(box_count, "i")

    def load_sorted_coordinate(*index: Expr) -> Expr:
        *batch_index, c, sorted_index = index
        return boxes[
            broadcast_index(
                boxes, (*batch_index, tx.clip(sorted_indices[(*batch_index, sorted_index)], 0, last_index), c)
            )
        ]

    def is_box_kept(keep_mask: Tensor, *index: Expr) -> Expr:
        predecessor_index = (*index[:-1], i)
        return ~tx.any(
            keep_mask[predecessor_index]
            & (_compute_iou(sorted_boxes, predecessor_index, sorted_boxes, index) > iou_threshold),
            i,
            where=i < index[-1],
        )

    def load_mask_in_input_order(*index: Expr) -> Expr:
        return keep_mask[(*index[:-1], tx.clip(score_ranks[index], 0, last_index))]

    preconditions = require_broadcastable(boxes, (*batch_shape, box_count, 4), name)
    coordinates = tx.compute(
        (*batch_shape, 4, box_count),
        _set_parameter_names(load_sorted_coordinate, *batch_axis_names, "c", "i"),
        f"{name}.ranked",
        requires=preconditions,
    )
    sorted_boxes = transpose(coordinates, [*range(len(batch_shape)), -1, -2])
    keep_mask = tx.recurrence(
        scores.shape, _set_parameter_names(is_box_kept, "kept", *batch_axis_names, "j"), "bool", f"{name}.kept"
    )
    return define_tensor(scores.shape, _set_parameter_names(load_mask_in_input_order, *batch_axis_names, "i"), name)
