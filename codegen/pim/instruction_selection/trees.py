"""Emits reductions as balanced trees. A masked term has the address 0 and emits no instruction."""

from collections.abc import Callable

import numpy as np

from texpr.codegen.accelerator.patterns import Array
from texpr.codegen.pim.machine import VECTOR_LANES

type CombineFunction = Callable[[Array, Array], Array]


def should_reduce_across_lanes(lane_count: int, term_count: int) -> bool:
    """Return whether vectorizing over `term_count` terms is cheaper than vectorizing over `lane_count` results."""
    return term_count >= VECTOR_LANES and lane_count * (term_count.bit_length() + 2) < term_count


def reduce_balanced_tree(terms: Array, combine_terms: CombineFunction) -> Array:
    """Reduce axis 1 of `terms`, which has the shape (rows, terms, lanes), with `combine_terms`.

    Each row's terms are distributed evenly over the leaves. A clipped window is then also balanced, and all rows end
    at the same tree level, so their results can be gathered with one stride.
    """
    row_count, term_count, lane_count = terms.shape
    is_term_active = terms.any(2)
    leaf_count = 1 << (term_count - 1).bit_length()
    leaf_indices = (is_term_active.cumsum(1) - 1) * leaf_count // is_term_active.sum(1, keepdims=True).clip(1)
    tree_level = np.zeros((row_count, leaf_count, lane_count), np.int64)
    tree_level[np.nonzero(is_term_active)[0], leaf_indices[is_term_active]] = terms[is_term_active]
    while tree_level.shape[1] > 1:
        tree_level = combine_terms(
            tree_level[:, ::2].reshape(-1, lane_count), tree_level[:, 1::2].reshape(-1, lane_count)
        ).reshape(row_count, -1, lane_count)
    return tree_level[:, 0]


def reduce_lanes_by_halving(terms: Array, combine_terms: CombineFunction) -> Array:
    """Reduce each row of `terms` to one lane, by repeatedly applying `combine_terms` to its two halves."""
    while (lane_count := terms.shape[1]) > 1:
        terms = np.pad(terms, [(0, 0), (0, lane_count % 2)])
        terms = combine_terms(*np.hsplit(terms, 2))
    return terms
