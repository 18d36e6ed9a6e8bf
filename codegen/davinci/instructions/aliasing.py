"""Checks that the destination of an instruction overlaps its sources only in legal ways."""

from functools import lru_cache

import numpy as np

from texpr.codegen.accelerator.memory import Fault, MemoryRegion
from texpr.codegen.accelerator.patterns import MAX_CACHED_PATTERNS, AccessPattern, Array


def check_aliasing(dst: MemoryRegion, src: MemoryRegion, source_name: str, allow_partial_overlap: bool = False) -> None:
    """Raise a `Fault` if `dst` illegally overlaps `src`, the operand named `source_name`.

    The first axis of each region is the repeat. With `allow_partial_overlap`, a repeat may overwrite any part of its
    own source.
    """
    if dst.has_overlap(src):
        _check_patterns(dst.pattern, src.pattern, src.address - dst.address, source_name, allow_partial_overlap)


@lru_cache(MAX_CACHED_PATTERNS)
def _check_patterns(
    dst: AccessPattern, src: AccessPattern, byte_offset: int, source_name: str, allow_partial_overlap: bool
) -> None:
    if dst is src and byte_offset == 0 and not dst.may_overlap:
        return
    check_addresses(
        dst.compute_byte_offsets(), src.compute_byte_offsets() + byte_offset, source_name, allow_partial_overlap
    )


def check_addresses(dst: Array, src: Array, source_name: str, allow_partial_overlap: bool = False) -> None:
    """Apply the rules of `check_aliasing` to `dst` and `src`, which hold one row of addresses per repeat."""
    base_address, repeat_count = min(dst.min(), src.min()), len(dst)
    dst, src, repeat_indices = dst - base_address, src - base_address, np.arange(repeat_count)[:, None]
    first_writing_repeats = np.full(max(dst.max(), src.max()) + 1, repeat_count, np.int16)
    for repeat_index in reversed(range(repeat_count)):
        first_writing_repeats[dst[repeat_index]] = repeat_index
    writing_repeats = first_writing_repeats[src]
    if (reads_earlier_output := (writing_repeats < repeat_indices).any(axis=1)).any():
        raise Fault(
            f"illegal overlap: in repeat {reads_earlier_output.argmax()},"
            f" {source_name} reads bytes that an earlier repeat wrote"
        )
    reads_own_output = (writing_repeats == repeat_indices).any(axis=1)
    if (
        not allow_partial_overlap
        and reads_own_output.any()
        and not np.array_equal(dst[reads_own_output], src[reads_own_output])
    ):
        raise Fault(f"illegal overlap: within a repeat, dst and {source_name} must coincide exactly or be disjoint")


def check_regions_disjoint(dst: MemoryRegion, *source_regions: MemoryRegion) -> None:
    for src in source_regions:
        if dst.has_overlap(src):
            raise Fault(
                f"illegal overlap: dst at byte {dst.address} must be disjoint from the source at byte {src.address}"
            )
