"""Syntax highlighting of loop nests and listings."""

import re

import pytest

import texpr as tx
from tests.visualization.support import extract_text, parse_markup


@pytest.mark.parametrize(
    ("generate_code", "token_pattern"),
    [
        (lambda Y, X: tx.lower(Y), "for"),
        (lambda Y, X: tx.build(Y, [X]).listing(), "getelementptr"),
        (lambda Y, X: tx.build(Y, [X]).assembly(), r"retq?"),
        (lambda Y, X: tx.build(Y, [X], "davinci").listing(comments=3), "copy_gm_to_ubuf"),
        (lambda Y, X: tx.build(Y, [X], tx.PIM(cores=2)).listing(comments=3), "sldi"),
    ],
    ids=["nest", "llvm", "assembly", "davinci", "pim"],
)
def test_highlighting_marks_tokens_and_preserves_text(generate_code, token_pattern):
    X = tx.placeholder((8, 128), "float16", name="X")
    code = generate_code(tx.maximum(X, 0), X)
    assert extract_text(code._repr_html_()) == code.strip("\n")
    assert any(re.fullmatch(token_pattern, span.text or "") for span in parse_markup(code._repr_html_()).iter("span"))


def test_listing_html_is_truncated_at_line_limit():
    X = tx.placeholder((700,), "int32")
    code = tx.build(tx.Schedule(X + X), [X], tx.PIM(cores=1)).listing()
    lines = extract_text(code._repr_html_()).splitlines()
    assert len(lines) == 2001 and f"{len(code.splitlines()) - 2000:,} more lines" in lines[-1]
