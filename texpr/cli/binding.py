"""Detect positional file arguments whose file names suggest a different input than the one they are bound to."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path


def split_named_path(argument: str) -> tuple[str | None, Path]:
    """Split `NAME=FILE`. The name is None for a bare path, including an existing file whose name contains `=`."""
    name, separator, path = argument.partition("=")
    return (name, Path(path)) if separator and not Path(argument).is_file() else (None, Path(argument))


def _split_tokens(name: str) -> list[str]:
    """Return the alphabetic and numeric tokens of `name`, ignoring case, punctuation and a plural suffix "s"."""
    tokens = re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    return [token.removesuffix("s") if len(token) > 2 else token for token in tokens]


def _compute_similarity(path: Path, name: str) -> float:
    """Return 1 if the stem of `path` matches `name`, 0 if they have no common token, and else a value in (0, 1)."""
    name_tokens, file_tokens = _split_tokens(name), _split_tokens(path.stem)
    if "".join(name_tokens) == "".join(file_tokens):
        return 1
    common_tokens = set(name_tokens) & set(file_tokens)
    if not all(map(str.isdigit, common_tokens)):
        return len(common_tokens) / (len({*name_tokens, *file_tokens}) + 1)
    return 0.01 if name_tokens and name_tokens == _split_tokens(path.parent.name) else 0


def find_name_conflicts(bindings: Mapping[str, Path], unbound_names: Sequence[str] = ()) -> Iterator[tuple[str, str]]:
    """Yield `(name, other_name)` where `bindings[name]` is more similar to `other_name` than both current bindings."""
    similarities = dict.fromkeys(unbound_names, 0.0)
    similarities |= {name: _compute_similarity(path, name) for name, path in bindings.items()}
    for name, path in bindings.items():
        scores = {other_name: _compute_similarity(path, other_name) for other_name in similarities}
        candidate_names = [
            other_name
            for other_name, score in scores.items()
            if score > max(similarities[name], similarities[other_name])
        ]
        if candidate_names:
            yield name, max(candidate_names, key=scores.__getitem__)
