"""Reads the data cache sizes of the local CPU from the files that Linux provides."""

from contextlib import suppress
from functools import cache
from pathlib import Path

_CACHE_DIRECTORY = Path("/sys/devices/system/cpu/cpu0/cache")


@cache
def read_cache_parameters() -> dict[str, int]:
    """Return the size and associativity of the L1 and L2 data caches, such as "l1_bytes", where Linux reports them."""
    parameters = {}
    for directory in _CACHE_DIRECTORY.glob("index*"):
        with suppress(OSError, ValueError):
            level, kind, size = ((directory / name).read_text().strip() for name in ("level", "type", "size"))
            if kind != "Instruction" and level in ("1", "2") and (size_bytes := int(size.removesuffix("K")) * 1024):
                parameters[f"l{level}_bytes"] = size_bytes
                if way_count := int((directory / "ways_of_associativity").read_text()):
                    parameters[f"l{level}_ways"] = way_count
    return dict(sorted(parameters.items()))
