"""Encode values as sort items: integers whose order is the stable sort order of the values."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, reduce

from texpr.ir.builder import BlockBuilder
from texpr.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, SIGNED_DTYPES, UINT64, DType
from texpr.ir.expr import FALSE, TRUE, Buffer, Load, Node, Operand, assume_range, create_const, create_select

SortItem = tuple[Node, ...]
"""The integer words of one item, which are compared lexicographically."""

_FRACTION_BITS = {FLOAT16: 10, BFLOAT16: 7, FLOAT32: 23, FLOAT64: 52}
PACKED_DTYPE, PACKED_BITS, PACKED_RANGE = UINT64, 61, (2**60, 3 * 2**60)
"""A key and an index packed into 64 bits stay within the bit patterns of normal floats.

A CPU without 64-bit integer min and max can therefore use its float instructions.
"""


def _get_infinity_and_nan_bits(dtype: DType) -> tuple[int, int]:
    """Return the bit patterns of infinity and of the canonical quiet NaN in `dtype`."""
    fraction_bits = _FRACTION_BITS[dtype]
    infinity_bits = (1 << dtype.bits - 1) - (1 << fraction_bits)
    return infinity_bits, infinity_bits + (1 << fraction_bits - 1)


def encode_key(value: Node) -> Node:
    """Return an int32 or int64 key with the order of `value`. All NaNs map to one greatest key, and -0 equals +0."""
    dtype = value.dtype
    key_dtype = INT64 if dtype.bits == 64 else INT32
    if not dtype.is_float:
        return (
            value.cast(key_dtype) ^ key_dtype.limits[0]
            if dtype.kind == "uint" and dtype.bits >= 32
            else value.cast(key_dtype)
        )
    bits = value.bitcast(SIGNED_DTYPES[dtype.bits]).cast(key_dtype)
    magnitude, (infinity_bits, nan_bits) = bits & SIGNED_DTYPES[dtype.bits].limits[1], _get_infinity_and_nan_bits(dtype)
    return create_select(magnitude > infinity_bits, nan_bits, create_select(bits < 0, -magnitude, magnitude))


def _decode_key(key: Node, dtype: DType) -> Node:
    if not dtype.is_float:
        return (key ^ key.dtype.limits[0] if dtype.kind == "uint" and dtype.bits >= 32 else key).cast(dtype)
    bits_dtype = SIGNED_DTYPES[dtype.bits]
    return create_select(key < 0, bits_dtype.limits[0] - key, key).cast(bits_dtype).bitcast(dtype)


def _count_key_bits(dtype: DType) -> int:
    is_unsigned = dtype.kind == "uint" or dtype is BOOL
    return dtype.bits + (is_unsigned and dtype.bits < 32)


def get_item_dtypes(dtype: DType, length: Node, has_indices: bool) -> tuple[DType, ...]:
    """Return the dtype of each word of an item: a key, a key packed above an index, or a key and an index."""
    key_dtype = INT64 if dtype.bits == 64 else INT32
    if not has_indices:
        return (key_dtype,)
    required_bits = _count_key_bits(dtype) + length.hi.bit_length()
    return (INT32,) if required_bits <= 32 else (PACKED_DTYPE,) if required_bits <= PACKED_BITS else (key_dtype, INT64)


def is_item_less(a: SortItem, b: SortItem) -> Node:
    return a[0] < b[0] if len(a) == 1 else (a[0] < b[0]) | (a[0].eq(b[0]) & (a[1] < b[1]))


def select_item(cond: Node, a: SortItem, b: SortItem) -> SortItem:
    return tuple(create_select(cond, x, y) for x, y in zip(a, b))


def compare_exchange_items(a: SortItem, b: SortItem) -> tuple[SortItem, SortItem]:
    if len(a) == 1:
        x, y = (assume_range(word, *PACKED_RANGE) if word.dtype is PACKED_DTYPE else word for word in (*a, *b))
        return (x.min(y),), (x.max(y),)
    should_swap = is_item_less(b, a)
    return select_item(should_swap, b, a), select_item(should_swap, a, b)


class ItemArray:
    """An array of sort items, stored as one buffer per word."""

    def __init__(self, builder: BlockBuilder, name: str, word_dtypes: Sequence[DType], *shape: Operand) -> None:
        self.buffers: list[Buffer] = [builder.allocate_array(name, dtype, *shape) for dtype in word_dtypes]
        self.minimum, self.padding = (
            tuple[Node, ...](
                create_const((PACKED_RANGE if dtype is PACKED_DTYPE else dtype.limits)[i], dtype)
                for dtype in word_dtypes
            )
            for i in (0, 1)
        )

    def __getitem__(self, index: Operand | Sequence[Operand]) -> tuple[Load, ...]:
        return tuple(buffer[index] for buffer in self.buffers)


@dataclass
class SortSlice:
    """One 1-D slice to sort: `length` input values, of which the first `result_count` in sorted order are stored.

    If `ranks` is not empty, only the elements at those ranks are stored, and all are less than `result_count`.
    """

    builder: BlockBuilder
    length: Node
    result_count: Node
    is_descending: bool
    read_value: Callable[[Node], Node]
    get_value_target: Callable[[Node], Load] | None
    get_index_target: Callable[[Node], Load] | None
    ranks: Sequence[Node] = ()

    def __post_init__(self) -> None:
        self.dtype = self.read_value(create_const(0)).dtype
        # Without indices, values are decoded from their keys, which lose the sign of zero and NaN payloads.
        self._is_lossy = self.get_index_target is None and self.dtype.is_float
        is_tracked = self._is_lossy and not self.ranks
        self.has_lost_bits = self.builder.allocate_scalar("lost_bits", FALSE) if is_tracked else None

    @cached_property
    def word_dtypes(self) -> tuple[DType, ...]:
        return get_item_dtypes(self.dtype, self.length, self.get_index_target is not None)

    @property
    def _index_bits(self) -> int:
        return (PACKED_BITS if self.word_dtypes[0] is PACKED_DTYPE else 32) - _count_key_bits(self.dtype)

    def read_key(self, position: Node) -> Node:
        return self.encode_value(self.read_value(position))

    def encode_value(self, value: Node) -> Node:
        return self._apply_direction(encode_key(value))

    def decode_key(self, key: Node) -> Node:
        return _decode_key(self._apply_direction(key), self.dtype)

    def _apply_direction(self, key: Node) -> Node:
        return ~key if self.is_descending else key

    def read_item(self, position: Node, is_vectorized: bool = False) -> SortItem:
        """Return the item at `position`. Call this where the item is stored, since it also updates `has_lost_bits`."""
        key = self.read_key(position)
        if self.has_lost_bits is not None:
            is_lossy = self._is_encoding_lossy(self.read_value(position))
            with self.builder.emit_if(is_lossy if is_vectorized else TRUE):
                self.builder.emit_assign(self.has_lost_bits, TRUE if is_vectorized else self.has_lost_bits | is_lossy)
        if self.get_index_target is None:
            return (key,)
        if len(self.word_dtypes) == 2:
            return key, position
        (word_dtype,) = self.word_dtypes
        bias = sum(PACKED_RANGE) // 2 if word_dtype is PACKED_DTYPE else 0
        return ((key.cast(word_dtype) << self._index_bits) + (position.cast(word_dtype) + bias),)

    def _is_encoding_lossy(self, value: Node) -> Node:
        integer_dtype = SIGNED_DTYPES[self.dtype.bits]
        bits, (infinity_bits, nan_bits) = value.bitcast(integer_dtype), _get_infinity_and_nan_bits(self.dtype)
        return bits.eq(integer_dtype.limits[0]) | (
            ((bits & integer_dtype.limits[1]) > infinity_bits) & bits.ne(nan_bits)
        )

    def store_result(self, position: Node, item: SortItem) -> None:
        if self.get_index_target is None:
            assert self.get_value_target is not None
            self.builder.emit_assign(self.get_value_target(position), self.decode_key(item[0]))
            return
        index = item[-1] if len(item) == 2 else item[0] & (1 << self._index_bits) - 1
        self.builder.emit_assign(self.get_index_target(position), index.cast(INT64))
        if self.get_value_target is not None:
            self.builder.emit_assign(self.get_value_target(position), self.read_value(index.cast(INT64)))

    def store_selected_ranks(self, get_item: Callable[[Node], SortItem]) -> None:
        for position, rank in enumerate(self.ranks):
            self.store_result(create_const(position), get_item(rank))

    def store_at_rank(self, rank: Node, store_at_position: Callable[[Node], None]) -> None:
        """Call `store_at_position` for each output position, under the condition that it holds the run-time `rank`."""
        targets: list[tuple[Node, Node]]
        targets = [(create_const(position), rank.eq(stored_rank)) for position, stored_rank in enumerate(self.ranks)]
        for position, cond in targets or [(rank, rank < self.result_count)]:
            with self.builder.emit_if(cond):
                store_at_position(position)

    def restore_lost_bits(self) -> None:
        """Overwrite the sorted runs of zeros and of NaNs with the original values, in their original order.

        All zeros share one key, as do all NaNs, so decoding cannot recover their bits.
        """
        if not self._is_lossy or self.get_value_target is None:
            return
        builder, key_dtype, get_value_target = self.builder, self.read_key(create_const(0)).dtype, self.get_value_target

        def restore_run(key: Node) -> None:
            rank = builder.allocate_scalar("rank", 0)
            with builder.emit_for("k", self.length) as k:
                builder.emit_assign(rank, rank + (self.read_key(k) < key).cast(INT64))
            with builder.emit_for("k", self.length) as k, builder.emit_if(self.read_key(k).eq(key)):
                self.store_at_rank(
                    rank, lambda position: builder.emit_assign(get_value_target(position), self.read_value(k))
                )
                builder.emit_assign(rank, rank + 1)

        with ExitStack() as stack:
            has_lost_bits = self.has_lost_bits
            if has_lost_bits is None:  # A few selected results are rarely zero or NaN, so they are tested first.
                results = (
                    get_value_target(create_const(i)).cast(self.dtype.arithmetic_dtype) for i in range(len(self.ranks))
                )
                stack.enter_context(builder.emit_if(reduce(Node.__or__, (x.eq(0) | x.ne(x) for x in results))))
                has_lost_bits = builder.allocate_scalar("lost_bits", FALSE)
                with builder.emit_for("k", self.length) as k:
                    builder.emit_assign(has_lost_bits, has_lost_bits | self._is_encoding_lossy(self.read_value(k)))
            with builder.emit_if(has_lost_bits), builder.emit_for("is_nan", 2) as is_nan:
                restore_run(self._apply_direction(is_nan.cast(key_dtype) * _get_infinity_and_nan_bits(self.dtype)[1]))
