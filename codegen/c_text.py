"""Converts user-supplied names to C identifiers."""

import re


def sanitize_c_identifier(name: str) -> str:
    """Return `name` as a valid prefix of a C identifier, so that it cannot inject code."""
    return re.sub(r"^(?![A-Za-z])", "v", re.sub(r"[^A-Za-z0-9]+", "_", name)[:60])
