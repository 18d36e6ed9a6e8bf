"""The disk cache of compiled code. It affects only build time: after any cache error, the code is recompiled.

An entry file contains a SHA-256 checksum, a line of JSON with the lengths of the binary blobs, and the blobs.
"""

import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import accumulate, pairwise
from pathlib import Path

import llvmlite
import numpy as np
import platformdirs

from texpr.errors import ArgumentError
from texpr.limits import DEFAULT_CACHE_BYTES

type CacheEntry = Sequence[bytes]

_SHARD_COUNT = 16
"""The number of subdirectories. Each has an equal part of the capacity, so that eviction scans few entries."""
_ENTRY_SUFFIX = ".texpr"
_DIGEST_BYTES = 32


def get_or_create_entry(key: Sequence[str | int | None], create_entry: Callable[[], CacheEntry]) -> CacheEntry:
    """Return the entry for `key`. On a cache miss, call `create_entry` and store its result."""
    if not (capacity_bytes := _get_capacity_bytes() // _SHARD_COUNT) or not (
        cache_directory := _find_cache_directory()
    ):
        return create_entry()
    key_digest = hashlib.sha256(json.dumps([_compute_compiler_digest(), key]).encode()).hexdigest()
    path = Path(cache_directory, f"kernels-{key_digest[0]}", key_digest + _ENTRY_SUFFIX)
    with suppress(OSError, ValueError):
        return _read_entry(path)
    entry = create_entry()
    with suppress(OSError):
        _write_entry(path, entry, capacity_bytes)
    return entry


def _find_cache_directory() -> str | None:
    try:
        return os.environ.get("TEXPR_CACHE_DIR") or platformdirs.user_cache_dir("texpr")
    except RuntimeError:  # The user has no home directory.
        return None


def _get_capacity_bytes() -> int:
    capacity_text = os.environ.get("TEXPR_CACHE_BYTES", "").strip() or str(DEFAULT_CACHE_BYTES)
    if not capacity_text.isdecimal():
        raise ArgumentError(
            f"TEXPR_CACHE_BYTES must be a number of bytes, or 0 to disable the cache, got {capacity_text!r}"
        )
    return int(capacity_text)


def _iterate_source_files(directory: str) -> Iterator[tuple[str, int, int]]:
    for entry in os.scandir(directory):
        if entry.name.endswith(".py"):
            yield entry.name, entry.stat().st_size, entry.stat().st_mtime_ns
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _iterate_source_files(entry.path)


@cache
def _compute_compiler_digest() -> str:
    """Return a digest of the compiler.

    It includes source sizes and mtimes, since a source edit does not change the package version.
    """
    components = (
        sys.version,
        np.__version__,
        llvmlite.__version__,
        sorted(_iterate_source_files(str(Path(__file__).parent.parent))),
    )
    return hashlib.sha256(repr(components).encode()).hexdigest()


def _prepend_checksum(path: Path, body: bytes) -> bytes:
    """Return `body` prefixed with a checksum. It covers the name of `path`, so that a renamed entry is invalid."""
    return hashlib.sha256(path.name.encode() + body).digest() + body


def _read_entry(path: Path) -> CacheEntry:
    with path.open("rb") as file:
        stat_result = os.fstat(file.fileno())
        # An entry contains executable code, so reject a file that another user owns or can write.
        if stat_result.st_uid != os.getuid() or stat_result.st_mode & 0o022:
            raise PermissionError(f"{path} could have been written by another user")
        data = file.read()
    if data != _prepend_checksum(path, data[_DIGEST_BYTES:]):
        raise ValueError(f"{path} has an invalid checksum")
    with suppress(OSError):
        os.utime(path)
    json_line, _, payload = data[_DIGEST_BYTES:].partition(b"\n")
    blob_lengths = json.loads(json_line)
    return [payload[start:stop] for start, stop in pairwise(accumulate(blob_lengths, initial=0))]


def _write_entry(path: Path, entry: CacheEntry, capacity_bytes: int) -> None:
    data = _prepend_checksum(path, b"".join([json.dumps(list(map(len, entry))).encode(), b"\n", *entry]))
    if len(data) > capacity_bytes:
        return
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    _evict_entries(path.parent, capacity_bytes - len(data))
    # The temporary file has the entry suffix, so it is eventually evicted if the process is killed before renaming it.
    descriptor, temporary_path = tempfile.mkstemp(_ENTRY_SUFFIX, "draft-", path.parent)
    with open(descriptor, "wb") as file:
        file.write(data)
    os.replace(temporary_path, path)


def _evict_entries(directory: Path, capacity_bytes: int) -> None:
    """Delete the least recently used entries in `directory` until the rest fit in `capacity_bytes`."""
    entries = [(entry.stat(), entry.path) for entry in os.scandir(directory) if entry.name.endswith(_ENTRY_SUFFIX)]
    for stat_result, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        capacity_bytes -= stat_result.st_size
        if capacity_bytes < 0:
            Path(path).unlink(missing_ok=True)
