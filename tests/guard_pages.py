"""Arrays adjacent to a guard page, so that an out-of-bounds access causes a segmentation fault."""

import ctypes
import mmap

import numpy as np

_libc = ctypes.CDLL(None)
_libc.mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def copy_with_guard_pages(array, at_end=True):
    """Copy `array` so that it ends at a guard page, or starts after one if `at_end` is false."""
    page_size = mmap.PAGESIZE
    padded_size = -(-array.nbytes // page_size) * page_size
    memory = np.frombuffer(mmap.mmap(-1, padded_size + 2 * page_size), np.uint8)
    for offset in (0, page_size + padded_size):
        assert _libc.mprotect(memory.ctypes.data + offset, page_size, 0) == 0
    start_offset = page_size + (padded_size - array.nbytes if at_end else 0)
    guarded_array = memory[start_offset : start_offset + array.nbytes].view(array.dtype).reshape(array.shape)
    guarded_array[...] = array
    return guarded_array
