"""Escaping of user-defined names in diagrams, listings, C headers and tuning tables."""

import re

import numpy as np
import pytest
from pycparser import c_parser

import texpr as tx
from tests.visualization.support import extract_graph_svg, extract_text, parse_markup

SPECIAL_CHARACTER_NAMES = [
    "<script>alert(1)</script>",
    "a &amp; b & c",
    '" onload="x\' ]]>',
    "*/ int injected; /*",
    "two\nlines\r\x00\x1b\\",
    "größe 名前 {0}",
]


def define_named_reduction(name, row_count=4):
    """Return the input, reduction axis and output of a row maximum. Each of their names contains `name`."""
    X, k = tx.placeholder((row_count, 16), "float16", name=name), tx.reduce_axis(16, f"k{name}")
    return X, k, tx.compute((row_count,), lambda i: tx.max(X[i, k], axis=k), name=f"Y{name}")


@pytest.mark.parametrize("name", SPECIAL_CHARACTER_NAMES)
def test_names_are_escaped_in_diagrams(name):
    _, k, Y = define_named_reduction(name)
    s, escaped_name = tx.Schedule(Y), name if name.isprintable() else repr(name)[1:-1].replace("\\\\", "\\")
    for svg in (extract_graph_svg(Y), s.draw_order(Y).svg, s.draw_footprint(Y, k).svg):
        assert any(
            f"Y{escaped_name}" in (element.text or "")
            for element in parse_markup(svg).iter()
            if element.tag.endswith("}text")
        )
    assert len(extract_text(Y._repr_html_()).splitlines()) == 2


@pytest.mark.parametrize("target", ["host", tx.DaVinci(cores=1), tx.PIM(cores=1)], ids=["host", "davinci", "pim"])
@pytest.mark.parametrize("name", SPECIAL_CHARACTER_NAMES)
def test_names_are_escaped_in_listings_and_timelines(name, target):
    def build_kernel_and_listing(name):
        X, _, Y = define_named_reduction(name)
        kernel = tx.build(Y, [X], target)
        return kernel, kernel.listing() if target == "host" else kernel.listing(comments=3)

    kernel, listing = build_kernel_and_listing(name)
    x = np.arange(64, dtype="float16").reshape(4, 16)
    assert (kernel(x) == x.max(1)).all()
    assert len(listing.splitlines()) == len(build_kernel_and_listing("plain")[1].splitlines())
    assert extract_text(listing._repr_html_()) == listing.strip("\n")
    if target != "host":
        assert "modelled cycles" in extract_text(kernel.profile(x)._repr_html_())


@pytest.mark.parametrize("name", SPECIAL_CHARACTER_NAMES)
def test_names_are_escaped_in_loop_nests(name):
    nest = tx.lower(tx.Schedule(define_named_reduction(name)[2]))
    assert extract_text(nest._repr_html_()) == nest
    assert re.sub(r"\w+", "w", nest) == re.sub(r"\w+", "w", tx.lower(tx.Schedule(define_named_reduction("plain")[2])))


@pytest.mark.parametrize("name", SPECIAL_CHARACTER_NAMES)
def test_names_are_escaped_in_c_header(name, tmp_path):
    n = tx.size("größe")
    X, indices = tx.placeholder((n,), name=name), tx.placeholder((2,), "int64", name=name)
    Y = tx.compute((2,), lambda i: X[indices[i]], name=name, requires=[(n > 1, name)])
    tx.build(Y, [X, indices]).export(tmp_path / "gather")
    code = re.sub(r"/\*.*?\*/", "", (tmp_path / "gather.h").read_text("ascii"), flags=re.DOTALL)
    code = re.sub(r"#ifdef __cplusplus.*?#endif|#[^\n]*", "", code, flags=re.DOTALL)
    declarations = c_parser.CParser().parse(f"typedef long int64_t; {code}").ext
    assert [declaration.name for declaration in declarations] == ["int64_t", "gather", "texpr_set_num_threads"]


def test_names_are_escaped_in_tuning_history():
    X, _, Y = define_named_reduction("X")
    names = [*filter(str.isprintable, SPECIAL_CHARACTER_NAMES), "two\nlines"]

    def create_schedule(trial):
        for name in names:
            trial.suggest_categorical(name, [name])
        s = tx.Schedule(Y)
        s[Y].split("i", 3)
        return s

    table = parse_markup(tx.tune(create_schedule, [X], trials=2).history._repr_html_())
    assert len(table) == 3 and any(all(f"{name}={name}" in row[3].text for name in names) for row in table)
