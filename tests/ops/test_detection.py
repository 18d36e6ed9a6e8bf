"""Intersection over union and non-maximum suppression."""

import numpy as np

import texpr as tx
from tests.ops.support import compute_reference_argsort
from tests.support import check_all_schedules, create_float32_array, generate_normal
from texpr import ops


def test_batched_nms_matches_unbatched_nms():
    corners, scores = abs(generate_normal(2, 1, 30, 2)), generate_normal(2, 3, 30)
    boxes = np.concatenate([corners, corners + 1], -1)
    unbatched_results = [[tx.evaluate(ops.nms(boxes[b, 0], scores[b, c], 0.4)) for c in range(3)] for b in range(2)]
    check_all_schedules(lambda B, S: ops.nms(B, S, 0.4), [boxes, scores], np.array(unbatched_results))


def test_iou_and_nms_match_reference():
    rng = np.random.default_rng(0)
    corners = rng.integers(0, 20, (70, 2))
    boxes, scores = (
        create_float32_array(np.hstack([corners, corners + rng.integers(1, 12, (70, 2))])),
        create_float32_array(rng.integers(0, 30, 70)),
    )
    pixel_sets = [{(x, y) for x in range(x1, x2) for y in range(y1, y2)} for x1, y1, x2, y2 in boxes.astype(int)]
    expected_iou = create_float32_array([[len(a & b) / len(a | b) for b in pixel_sets] for a in pixel_sets])
    check_all_schedules(ops.iou, [boxes, boxes], expected_iou)
    kept_indices = []
    for i in compute_reference_argsort(scores, 0, True):
        kept_indices += [i] * all(expected_iou[i, kept_index] <= 0.25 for kept_index in kept_indices)
    assert (expected_iou == 0.25).any() and 0 < len(kept_indices) < 70
    check_all_schedules(lambda B, S: ops.nms(B, S, 0.25), [boxes, scores], np.isin(np.arange(70), kept_indices))
