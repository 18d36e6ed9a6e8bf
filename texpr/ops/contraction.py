"""Tensor contractions: convolution and Einstein summation."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import combinations
from typing import SupportsIndex

import texpr.lang as tx
from texpr.errors import DefinitionError
from texpr.lang import DTypeLike, Expr, Tensor, TensorLike
from texpr.lang.inplace import active_tracker
from texpr.lang.matmul import create_contraction
from texpr.lang.scalar import as_expr
from texpr.lang.shapes import get_broadcast_condition, is_broadcast_extent
from texpr.lang.sizes import Extent, is_same_extent, is_same_shape
from texpr.lang.tensor import IntegersLike, as_tensor
from texpr.ops.axes import convert_to_builtin, convert_to_float, define_tensor, get_extent, is_float
from texpr.ops.window import Window


def conv(
    x: TensorLike,
    w: TensorLike,
    bias: TensorLike | None = None,
    strides: IntegersLike = 1,
    pads: IntegersLike = 0,
    dilations: IntegersLike = 1,
    group: SupportsIndex = 1,
    dtype: DTypeLike | None = None,
    name: str | None = None,
    *,
    auto_pad: str | None = None,
) -> Tensor:
    """Return the cross-correlation of `x` with the weights `w`, as ONNX's Conv does.

    `x` has shape (batch, channels, ...), `w` has shape (filters, channels / group, ...), and the optional `bias` has
    shape (filters,). The result has shape (batch, filters, ...). `group` splits the channels and the filters into
    `group` independent groups. `dtype` is the dtype of the sum of products.

    `strides`, `pads`, `dilations` and `auto_pad` define the windows as in `max_pool`. The padding value is 0.
    """
    x, w, group_count, name = as_tensor(x), as_tensor(w), convert_to_builtin(group), name or "conv"
    bias = None if bias is None else as_tensor(bias)
    if x.ndim < 3 or w.ndim != x.ndim:
        raise DefinitionError(
            f"{name}: x must have shape (batch, channels, ...) and w (filters, channels, ...), got x={x} and w={w}"
        )
    filter_count, group_channel_count = w.shape[:2]
    if (
        not isinstance(group_count, int)
        or group_count < 1
        or (bias is not None and not is_same_shape(bias.shape, (filter_count,)))
    ):
        raise DefinitionError(
            f"{name}: group must be a positive integer and bias must have one element for each filter of {w},"
            f" got group={group_count!r} and bias={bias}"
        )
    window = Window(name, x, w.shape[2:], strides, pads, dilations, auto_pad=auto_pad)
    channel = tx.reduce_axis(group_channel_count, "c")

    def compute_element(*index: Expr) -> Expr:
        first_channel = index[1] // (filter_count // group_count) * group_channel_count if group_count > 1 else 0
        input_index = window.compute_input_index((index[0], first_channel + channel, *index[2:]), window.taps)
        value = tx.where(window.is_in_bounds(input_index), x[input_index], x.dtype.type(0))
        weight = w[(index[1], channel, *window.taps)]
        product_sum = create_contraction([value, weight], [channel, *window.taps], dtype)
        if bias is None:
            return product_sum
        if dtype is None and is_float(bias) and not is_float(product_sum):
            # The int32 accumulator of 8- or 16-bit operands must not promote the result to float64.
            product_sum = product_sum.astype((convert_to_float(value) * convert_to_float(weight)).dtype)
        return product_sum + bias[index[1]]

    is_channel_count_valid = (get_extent(x, 1) == group_channel_count * group_count) & (
        as_expr(filter_count) % group_count == 0
    )
    message = f"{name} cannot share the channels of {x} and the filters of {w} among {group_count} groups"
    preconditions = [(is_channel_count_valid, message), *window.iterate_preconditions(allow_empty=True)]
    return define_tensor((x.shape[0], filter_count, *window.shape[2:]), compute_element, name, preconditions)


def einsum(subscripts: str, *operands: TensorLike, dtype: DTypeLike | None = None, name: str | None = None) -> Tensor:
    """Return the Einstein summation of `operands`, computed as a single sum of products.

    `subscripts` has the syntax of `numpy.einsum`, such as `"ij,jk->ik"`, including `...` and implicit output labels.
    Axes of extent 1 broadcast between operands. `dtype` is the dtype of the sum of products.
    """
    tensors, name = [as_tensor(x) for x in operands], name or "einsum"
    input_labels, output_labels = _parse_subscripts(subscripts, tensors)
    extents: dict[str, Extent] = {}
    preconditions: list[tuple[Expr, str]] = []
    for x, labels in zip(tensors, input_labels):
        preconditions += _require_equal_diagonal_extents(x, labels, f"{name} {subscripts!r}")
        for label, extent in zip(labels, x.shape):
            if is_broadcast_extent(extents.get(label, 1), extent):
                extents[label] = extent
            message = f"{name} {subscripts!r} gives {label} the extents {extents[label]} and, in {x}, {extent}"
            if not is_same_extent(extent, 1):
                preconditions.append((get_broadcast_condition(extent, extents[label]), message))
    reduction_axes = {
        label: tx.reduce_axis(extent, label) for label, extent in extents.items() if label not in output_labels
    }

    def compute_element(*output_index: Expr) -> Expr:
        index_by_label = {**reduction_axes, **dict(zip(output_labels, output_index))}
        factors = [
            x[
                tuple(
                    0 if is_broadcast_extent(n, extents[label]) else index_by_label[label]
                    for label, n in zip(labels, x.shape)
                )
            ]
            for x, labels in zip(tensors, input_labels)
        ]
        return create_contraction(factors, list(reduction_axes.values()), dtype)

    result = define_tensor([extents[label] for label in output_labels], compute_element, name, preconditions)
    if len(tensors) == 1 and output_labels and not reduction_axes and (tracker := active_tracker.get()):
        tracker.record_view(result, tensors[0])  # NumPy returns a transpose or a diagonal as a view.
    return result


def _require_equal_diagonal_extents(x: Tensor, labels: list[str], message_prefix: str) -> Iterator[tuple[Expr, str]]:
    """Yield preconditions that the axes of `x` with the same label have equal extents.

    A label that is repeated within one operand never broadcasts. `einsum` itself compares the extents other than 1.
    """
    for first_dim, second_dim in combinations(range(x.ndim), 2):
        first_extent, second_extent = x.shape[first_dim], x.shape[second_dim]
        if (
            labels[first_dim] == labels[second_dim]
            and not is_same_extent(first_extent, second_extent)
            and any(map(is_broadcast_extent, (first_extent, second_extent), (second_extent, first_extent)))
        ):
            message = (
                f"{message_prefix} repeats the label {labels[first_dim]} on axes {first_dim} and {second_dim} of {x}"
            )
            yield get_extent(x, first_dim) == get_extent(x, second_dim), f"{message}, so their extents must be equal"


def _parse_subscripts(subscripts: str, tensors: list[Tensor]) -> tuple[list[list[str]], list[str]]:
    """Return the axis labels of each operand and of the result. `...` expands to the labels ..., e2, e1."""
    term_pattern = r"[A-Za-z]*(?:\.\.\.)?[A-Za-z]*"
    match = re.fullmatch(
        rf"({term_pattern}(?:,{term_pattern})*)(?:->({term_pattern}))?", "".join(str(subscripts).split())
    )
    terms = match[1].split(",") if match else []
    if not match or len(terms) != len(tensors):
        raise DefinitionError(
            f"einsum subscripts {subscripts!r} must have one term, such as 'ij', for each of {tensors}"
        )

    def expand_term(term: str, ellipsis_rank: int) -> list[str]:
        leading_labels, ellipsis, trailing_labels = term.partition("...")
        return [*leading_labels, *(f"e{i}" for i in range(ellipsis_rank, 0, -1) if ellipsis), *trailing_labels]

    ellipsis_ranks = [x.ndim - len(term.replace(".", "")) for term, x in zip(terms, tensors)]
    input_labels = [expand_term(term, ellipsis_rank) for term, ellipsis_rank in zip(terms, ellipsis_ranks)]
    for term, labels, x in zip(terms, input_labels, tensors):
        if len(labels) != x.ndim:
            raise DefinitionError(f"the einsum term {term!r} must have one label for each axis of {x}")
    label_counts = Counter(label for labels in input_labels for label in labels)
    implicit_output_term = "..." + "".join(
        sorted(label for label, label_count in label_counts.items() if label_count == 1 and len(label) == 1)
    )
    output_labels = expand_term(implicit_output_term if match[2] is None else match[2], max(ellipsis_ranks))
    if len(set(output_labels)) < len(output_labels) or not set(output_labels) <= set(label_counts):
        raise DefinitionError(f"the output labels of einsum {subscripts!r} must be distinct and occur in the inputs")
    return input_labels, output_labels
