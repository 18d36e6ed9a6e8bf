"""Access patterns: the bytes that one operand accesses, relative to its base address."""

from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import numpy.typing as npt

from texpr.codegen.accelerator.rounding import divide_ceil

type Array = npt.NDArray[Any]
"""An array whose dtype is known only at run time, which NumPy's type stubs can express only with `Any`."""
MAX_CACHED_PATTERNS = 4096


class AccessPattern:
    """A strided array of `itemsize`-byte elements, with `strides` in bytes and an optional `enabled_mask`."""

    def __init__(
        self, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, enabled_mask: Array | None = None
    ) -> None:
        self.shape, self.strides, self.itemsize = shape, strides, itemsize
        self.enabled_mask = (
            None
            if enabled_mask is None
            else enabled_mask.reshape((1,) * (len(shape) - enabled_mask.ndim) + enabled_mask.shape)
        )
        self.where_mask: bool | Array = True if self.enabled_mask is None else self.enabled_mask
        self.extent = self._compute_last_offset() + itemsize
        self.byte_count = itemsize
        for length in shape:
            self.byte_count *= length
        self._block_sets: dict[tuple[int, int], int] = {}

    def _compute_last_offset(self) -> int:
        if self.enabled_mask is None:
            return sum((length - 1) * stride for length, stride in zip(self.shape, self.strides))
        axes = zip(np.nonzero(self.enabled_mask), self.enabled_mask.shape, self.shape, self.strides)
        return int(
            np.max(sum((indices + length - mask_length) * stride for indices, mask_length, length, stride in axes))
        )

    def create_view(self, memory: Array, address: int, dtype: np.dtype) -> Array:
        return np.ndarray(self.shape, dtype, memory, address, self.strides)

    def create_shadow_view(self, entries: Array, address: int) -> Array:
        """Return the entries for this pattern at `address` in `entries`, a shadow array with one entry per byte.

        The pattern must have no `enabled_mask`.
        """
        entry_bytes, shape, strides = entries.itemsize, (*self.shape, self.itemsize), (*self.strides, 1)
        return np.ndarray(
            shape, entries.dtype, entries, address * entry_bytes, [stride * entry_bytes for stride in strides]
        )

    @cached_property
    def _all_ones_element(self) -> np.unsignedinteger:
        all_ones_value: np.unsignedinteger = np.dtype(f"u{self.itemsize}").type(256**self.itemsize - 1)
        return all_ones_value

    def mark_bytes(self, shadow_bytes: Array, address: int) -> None:
        """Set the entries of `shadow_bytes` to 255 for the bytes that this pattern accesses at `address`."""
        np.copyto(
            self.create_view(shadow_bytes, address, self._all_ones_element.dtype),
            self._all_ones_element,
            where=self.where_mask,
        )

    def is_marked(self, shadow_bytes: Array, address: int) -> bool:
        all_ones_value = self._all_ones_element
        view = self.create_view(shadow_bytes, address, all_ones_value.dtype)
        return bool(np.minimum.reduce(view, None, initial=all_ones_value, where=self.where_mask) == all_ones_value)

    def compute_byte_offsets(self) -> Array:
        """Return the accessed byte offsets, in one row per index of the first axis.

        `enabled_mask` must be constant along that axis.
        """
        return self._compute_flat_byte_offsets().reshape(self.shape[0], -1)

    def _compute_flat_byte_offsets(self) -> Array:
        axes = zip(np.indices(self.shape, sparse=True), self.strides)
        element_offsets = np.asarray(sum(indices * stride for indices, stride in axes))
        offsets: Array = element_offsets[np.broadcast_to(self.where_mask, self.shape)][:, None] + np.arange(
            self.itemsize
        )
        return offsets.ravel()

    def find_first_unmarked_address(self, shadow_bytes: Array, address: int) -> int:
        addresses = address + self._compute_flat_byte_offsets()
        return int(addresses[shadow_bytes[addresses] == 0].min())

    def get_block_set(self, address: int, block_bytes: int) -> int:
        """Return a bit set of the aligned blocks of `block_bytes` that this pattern accesses at `address`."""
        first_block_index, block_offset = divmod(address, block_bytes)
        if (block_offset, block_bytes) not in self._block_sets:
            self._block_sets[block_offset, block_bytes] = self._compute_block_set(block_offset, block_bytes)
        return self._block_sets[block_offset, block_bytes] << first_block_index

    def _compute_block_set(self, block_offset: int, block_bytes: int) -> int:
        block_count = divide_ceil(block_offset + self.extent, block_bytes)
        if self.enabled_mask is None and self.byte_count == self.extent and not self.may_overlap:
            return (1 << block_count) - 1
        end_offset = (
            block_offset
            + sum((length - 1) * stride for length, stride in zip(self.shape, self.strides))
            + self.itemsize
        )
        shadow_bytes = np.zeros(end_offset + block_bytes, np.uint8)
        self.mark_bytes(shadow_bytes, block_offset)
        is_accessed = shadow_bytes[: block_count * block_bytes].reshape(block_count, block_bytes).any(axis=1)
        return int.from_bytes(np.packbits(is_accessed, bitorder="little").tobytes(), "little")

    @cached_property
    def may_overlap(self) -> bool:
        """Whether two elements may share a byte, because a stride is below the extent of the smaller-stride axes."""
        inner_extent = self.itemsize
        for stride, length in sorted(zip(self.strides, self.shape)):
            if length > 1 and stride < inner_extent:
                return True
            inner_extent += (length - 1) * stride
        return False


@lru_cache(MAX_CACHED_PATTERNS)
def create_strided_pattern(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> AccessPattern:
    return AccessPattern(shape, strides, itemsize)


@lru_cache(MAX_CACHED_PATTERNS)
def create_dense_pattern(shape: tuple[int, ...], itemsize: int) -> AccessPattern:
    strides = [itemsize]
    for length in shape[:0:-1]:
        strides.insert(0, strides[0] * length)
    return AccessPattern(shape, tuple(strides), itemsize)
