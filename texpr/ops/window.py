"""Sliding-window geometry, as ONNX defines it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from numbers import Integral
from operator import and_

import texpr.lang as tx
from texpr.errors import DefinitionError
from texpr.lang import Expr, Tensor
from texpr.lang.tensor import PreconditionPairs
from texpr.limits import MAX_EXTENT
from texpr.ops.axes import IndexValue, convert_to_builtin, get_extent

_MAX_STRIDE_OR_DILATION = 4 * MAX_EXTENT
"""A bound above all padded extents. A larger stride or dilation gives the same windows, but can overflow an index."""


@dataclass(frozen=True, eq=False)
class WindowAxis:
    """The geometry of a sliding window along one axis. A tap is an index into the kernel."""

    input_extent: Expr
    output_extent: Expr
    kernel_extent: int
    stride: int
    dilation: int
    pad_before: Expr | int
    pad_after: Expr | int

    def compute_input_index(self, output_index: Expr, tap: IndexValue) -> Expr:
        return output_index * self.stride + tap * self.dilation - self.pad_before

    def count_taps(self, output_index: Expr, include_padding: bool) -> Expr:
        """Count the taps of window `output_index` inside the input, or with `include_padding` the padded input."""
        start_bound, stop_bound = (
            (-self.pad_before, self.input_extent + self.pad_after) if include_padding else (0, self.input_extent)
        )
        start = self.compute_input_index(output_index, 0)
        # Clamping before dividing keeps the clamps linear, so they simplify away for interior windows.
        first_tap = -(tx.minimum(start - start_bound, 0) // self.dilation)
        return (
            tx.minimum(stop_bound - 1 - start, (self.kernel_extent - 1) * self.dilation) // self.dilation
            - first_tap
            + 1
        )

    def iterate_nonempty_conditions(self, static_extent: int | None) -> Iterator[Expr]:
        """Yield conditions that together imply that every window contains an input element."""
        for output_index in (*range(self._count_representative_windows(static_extent)), self.output_extent - 1):
            yield (output_index >= self.output_extent) | (
                self.count_taps(self.output_extent * 0 + output_index, False) > 0
            )

    def _count_representative_windows(self, static_extent: int | None) -> int:
        """Return the number of leading windows that must be checked to cover all windows that start in the padding.

        Such a window can skip the entire input if the input extent is less than the dilation. The index of its first
        tap after the padding repeats within `dilation` windows, and only `input_extent` such indices are inside the
        input.
        """
        window_count = self.dilation
        if isinstance(self.pad_before, int):
            window_count = min(window_count, self.pad_before // self.stride + 1)
        if static_extent is not None:
            window_count = min(window_count, 1 if static_extent >= self.dilation else static_extent + 1)
        return window_count


class Window:
    """The sliding windows over the last axes of `x`, or with `channels_last` over the axes before the last."""

    def __init__(
        self,
        name: str,
        x: Tensor,
        kernel_shape: object,
        strides: object,
        pads: object,
        dilations: object,
        ceil_mode: bool = False,
        auto_pad: str | None = None,
        channels_last: bool = False,
    ) -> None:
        self.name, self.x, channels_last = name, x, bool(channels_last)
        kernel_shape, strides, pads, dilations = (
            convert_to_builtin(option) for option in (kernel_shape, strides, pads, dilations)
        )
        if not isinstance(kernel_shape, Sequence) or not 1 <= len(kernel_shape) <= x.ndim - channels_last:
            raise DefinitionError(
                f"{name} of {x} got kernel_shape={kernel_shape!r}; expected one entry per window axis, such as (3, 3)"
            )
        rank = len(kernel_shape)
        self.dims = range(x.ndim - channels_last - rank, x.ndim - channels_last)
        kernel_extents = self._parse_integer_option("kernel_shape", kernel_shape, rank, min_value=1)
        axis_strides = self._parse_integer_option("strides", strides, rank, min_value=1)
        axis_dilations = self._parse_integer_option("dilations", dilations, rank, min_value=1)
        has_trailing_pads = isinstance(pads, Sequence) and len(pads) == 2 * rank
        padding = self._parse_integer_option("pads", pads, rank * (1 + has_trailing_pads), min_value=0)
        window_spans = [
            dilation * (kernel_extent - 1) for dilation, kernel_extent in zip(axis_dilations, kernel_extents)
        ]
        if max(window_spans + padding) > MAX_EXTENT:
            raise DefinitionError(
                f"{name}: pads {pads}, or kernel_shape {kernel_shape} with dilations {dilations},"
                " exceed the limit of 2**48 for an extent"
            )
        axis_strides, axis_dilations = (
            [min(value, _MAX_STRIDE_OR_DILATION) for value in values] for values in (axis_strides, axis_dilations)
        )
        self.kernel_shape = kernel_extents
        pad_mode = self._parse_pad_mode(auto_pad, padding)
        self.axes = [
            _create_window_axis(get_extent(x, dim), ceil_mode, pad_mode, *axis_parameters)
            for dim, *axis_parameters in zip(
                self.dims, kernel_extents, axis_strides, axis_dilations, padding, padding[-rank:]
            )
        ]
        axis_suffixes = "dhw"[-rank:] if rank <= 3 else map(str, range(rank))
        self.taps = [
            tx.reduce_axis(kernel_extent, f"k{axis_suffix}")
            for kernel_extent, axis_suffix in zip(kernel_extents, axis_suffixes)
        ]

    def _parse_integer_option(self, option_name: str, value: object, value_count: int, min_value: int) -> list[int]:
        values = list(value) if isinstance(value, Sequence) else [value] * value_count
        integers = [int(v) for v in values if isinstance(v, Integral) and int(v) >= min_value]
        if not len(values) == len(integers) == value_count:
            raise DefinitionError(
                f"{self.name} of {self.x.name} got {option_name}={value!r}; expected integers of at least {min_value},"
                f" one for each of the {len(self.dims)} window axes"
            )
        return integers

    def _parse_pad_mode(self, auto_pad: object, padding: Sequence[int]) -> str:
        mode = "NOTSET" if auto_pad is None else str(auto_pad).upper()
        if mode not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
            raise DefinitionError(f"{self.name} got auto_pad={auto_pad!r}; use VALID, SAME_UPPER or SAME_LOWER")
        if mode != "NOTSET" and any(padding):
            raise DefinitionError(
                f"{self.name} got pads={list(padding)} and auto_pad={auto_pad!r}; pass only one of them"
            )
        return mode

    def replace_window_dims[T](self, items: Sequence[T], values: Sequence[Expr]) -> tuple[T | Expr, ...]:
        """Return `items`, which has one entry per axis of `x`, with `values` substituted on the window axes."""
        return (*items[: self.dims.start], *values, *items[self.dims.stop :])

    @property
    def shape(self) -> tuple[IndexValue, ...]:
        return self.replace_window_dims(self.x.shape, [window_axis.output_extent for window_axis in self.axes])

    def compute_input_index(self, index: Sequence[Expr], taps: Sequence[IndexValue]) -> tuple[Expr, ...]:
        """Return the index into `x` of the tap `taps` of the window for the output element `index`."""
        return self.replace_window_dims(
            index, [axis.compute_input_index(index[d], tap) for axis, d, tap in zip(self.axes, self.dims, taps)]
        )

    def is_in_bounds(self, input_index: Sequence[Expr]) -> Expr:
        conditions = (
            (input_index[d] >= 0) & (input_index[d] < axis.input_extent) for axis, d in zip(self.axes, self.dims)
        )
        return reduce(and_, conditions)

    def reduce_taps(
        self, reducer: Callable[..., Expr], index: Sequence[Expr], compute_term: Callable[[Expr], Expr]
    ) -> Expr:
        input_index = self.compute_input_index(index, self.taps)
        return reducer(compute_term(self.x[input_index]), self.taps, where=self.is_in_bounds(input_index))

    def iterate_preconditions(self, allow_empty: bool = False) -> PreconditionPairs:
        for dim, window_axis in zip(self.dims, self.axes):
            message_prefix = f"{self.name} of {self.x}, along axis {dim}:"
            yield (
                window_axis.output_extent > 0,
                f"{message_prefix} the window is wider than the padded input; shrink it, or pad more",
            )
            static_extent = extent if isinstance(extent := self.x.shape[dim], int) else None
            for is_nonempty in () if allow_empty else window_axis.iterate_nonempty_conditions(static_extent):
                yield is_nonempty, f"{message_prefix} a window holds only padding; use smaller pads or dilations"


def _create_window_axis(
    input_extent: Expr,
    ceil_mode: bool,
    pad_mode: str,
    kernel_extent: int,
    stride: int,
    dilation: int,
    pad_before: Expr | int,
    pad_after: Expr | int,
) -> WindowAxis:
    dilated_extent = dilation * (kernel_extent - 1) + 1
    if pad_mode.startswith("SAME"):
        output_extent = (input_extent + stride - 1) // stride
        total_padding = tx.maximum((output_extent - 1) * stride + dilated_extent - input_extent, 0)
        pad_before = (total_padding + int(pad_mode == "SAME_LOWER")) // 2
        return WindowAxis(
            input_extent, output_extent, kernel_extent, stride, dilation, pad_before, total_padding - pad_before
        )
    max_start = input_extent + pad_before + pad_after - dilated_extent
    output_extent = max_start // stride + 1
    if ceil_mode and pad_mode != "VALID":
        output_extent = (max_start + stride - 1) // stride + 1
        starts_after_input = tx.clip((output_extent - 1) * stride - input_extent - pad_before + 1, 0, 1)
        output_extent -= starts_after_input
    return WindowAxis(
        input_extent, tx.maximum(output_extent, 0), kernel_extent, stride, dilation, pad_before, pad_after
    )
