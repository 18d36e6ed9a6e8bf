"""Converters for selection operators: ArgMax, ArgMin, TopK and NonMaxSuppression."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

import texpr.lang as tx
from texpr import ops
from texpr.errors import DefinitionError
from texpr.lang import Tensor
from texpr.lang.tensor import slice_tensor
from texpr.onnx.node import Converter, NodeContext, PaddedResult
from texpr.ops.axes import normalize_axis


def _translate_arg_reduction(function: Callable[..., Tensor], node: NodeContext) -> Tensor:
    axis = normalize_axis(node.x, node["axis"])
    return function(node.x, axis, node["keepdims"], node.attributes.get("select_last_index", 0), node.name)


def _translate_top_k(node: NodeContext) -> tuple[Tensor, Tensor]:
    k = node.get_static_scalar("K" if node.version >= 10 else "k")
    return ops.topk(node.x, k, node["axis"], node.attributes.get("largest", 1), node.name)


def _compute_box_corners(node: NodeContext) -> Tensor:
    """Return the boxes with shape (batches, 1, n, 4), minimum corner first. Swapping x and y does not affect IoU."""
    first_pair, second_pair = (
        slice_tensor(node.x, [slice(None), None, ..., slice(start, start + 2)], node.format_stage_name("pair"))
        for start in (0, 2)
    )
    if node["center_point_box"]:
        corner_functions = [lambda center, size: center - size / 2, lambda center, size: center + size / 2]
    else:
        corner_functions = [tx.minimum, tx.maximum]
    return ops.concatenate(
        [
            node.map_elements(compute_corner, first_pair, second_pair, suffix="corner")
            for compute_corner in corner_functions
        ],
        -1,
        node.format_stage_name("boxes"),
    )


def _compute_keep_mask(node: NodeContext, scores: Tensor) -> Tensor:
    score_threshold, iou_threshold = node.get_scalar("score_threshold"), node.get_scalar("iou_threshold", 0.0)
    if score_threshold is None:
        return ops.nms(_compute_box_corners(node), scores, iou_threshold, node.format_stage_name("nms"))
    # A NaN score fails the threshold, so it must not sort first and suppress other boxes.
    masked_scores = node.map_elements(
        lambda score: tx.where(score > score_threshold, score, -math.inf), scores, suffix="scores"
    )
    keep_mask = ops.nms(_compute_box_corners(node), masked_scores, iou_threshold, node.format_stage_name("nms"))
    return node.map_elements(
        lambda is_kept, score: is_kept & (score > score_threshold), keep_mask, scores, suffix="survivors"
    )


def _translate_non_max_suppression(node: NodeContext) -> Tensor | PaddedResult:
    boxes, scores = node.inputs[:2]
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise DefinitionError(
            "boxes must have shape (batches, n, 4) and scores (batches, classes, n),"
            f" got {boxes.shape} and {scores.shape}"
        )
    batch_count, class_count, box_count = scores.shape
    max_boxes_per_class = min(node.get_static_scalar("max_output_boxes_per_class", 0), box_count)
    if batch_count * class_count * max_boxes_per_class <= 0:
        return tx.constant(np.zeros((0, 3), "int64"), node.name)
    sorted_indices = ops.argsort(scores, descending=True, name=node.format_stage_name("order"))
    keep_mask = ops.take_along_axis(
        _compute_keep_mask(node, scores), sorted_indices, name=node.format_stage_name("ranked")
    )
    kept_counts = ops.cumsum(keep_mask, -1, name=node.format_stage_name("places"))
    selection_mask = node.map_elements(
        lambda is_kept, kept_count: is_kept & (kept_count <= max_boxes_per_class),
        keep_mask,
        kept_counts,
        suffix="chosen",
    )
    # A stable sort moves the selected boxes to the lowest indices and preserves their order.
    flat_mask = ops.reshape(selection_mask, [-1, 1], node.format_stage_name("flat"))
    selected_indices = ops.topk(
        flat_mask, batch_count * class_count * max_boxes_per_class, 0, name=node.format_stage_name("first")
    )[1]
    columns = [
        node.map_elements(lambda flat_index: flat_index // (class_count * box_count), selected_indices, suffix="batch"),
        node.map_elements(lambda flat_index: flat_index // box_count % class_count, selected_indices, suffix="class"),
        ops.take(sorted_indices, selected_indices, name=node.format_stage_name("box")),
    ]
    return PaddedResult(
        ops.concatenate(columns, 1, node.name), ops.sum(selection_mask, name=node.format_stage_name("count"))
    )


CONVERTERS: dict[str, Converter] = {
    "ArgMax": partial(_translate_arg_reduction, ops.argmax),
    "ArgMin": partial(_translate_arg_reduction, ops.argmin),
    "TopK": _translate_top_k,
    "NonMaxSuppression": _translate_non_max_suppression,
}
