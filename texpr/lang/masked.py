"""Rejects NumPy masked arrays, since a tensor has no mask."""

import sys
from collections.abc import Sequence

from texpr.errors import DefinitionError, Error
from texpr.limits import MAX_RANK


def check_not_masked(value: object, description: str, error_type: type[Error] = DefinitionError) -> None:
    """Raise if `value` is a masked array, or a nested sequence that contains one."""
    # NumPy imports numpy.ma on first use, and no masked array can exist before that.
    masked_type = getattr(sys.modules.get("numpy.ma"), "MaskedArray", None)
    if masked_type is not None and _contains_instance(value, masked_type, MAX_RANK):
        relation_text = "is" if isinstance(value, masked_type) else "contains"
        raise error_type(
            f"{description} {relation_text} a masked array, whose mask would be ignored; pass its .filled(...)"
        )


def _contains_instance(value: object, instance_type: type, max_depth: int) -> bool:
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | range | memoryview):
        return max_depth > 0 and any(_contains_instance(item, instance_type, max_depth - 1) for item in value)
    return isinstance(value, instance_type)
