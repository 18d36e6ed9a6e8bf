"""Markup parsing and a stencil schedule for the visualization tests."""

import base64
from xml.etree import ElementTree

import texpr as tx

ALLOWED_TAGS = {
    "div",
    "pre",
    "span",
    "img",
    "svg",
    "title",
    "g",
    "text",
    "rect",
    "path",
    "marker",
    "table",
    "tr",
    "th",
    "td",
}


def parse_markup(markup):
    """Return the root element of `markup`, which must have only `ALLOWED_TAGS` and no event handler attributes."""
    root = ElementTree.fromstring(markup)
    for element in root.iter():
        assert element.tag.rpartition("}")[2] in ALLOWED_TAGS
        assert not any(attribute.startswith("on") for attribute in element.attrib)
    return root


def extract_text(markup):
    return "".join(parse_markup(markup).itertext())


def extract_graph_svg(tensor):
    return base64.b64decode(parse_markup(tensor._repr_html_()).find("img").get("src").partition(",")[2]).decode()


def create_stencil_schedule(height=8, width=12):
    X = tx.placeholder((height + 4, width), name="X")
    A = tx.compute((height + 2, width), lambda y, x: X[y, x] + X[y + 2, x], name="A")
    return tx.Schedule(tx.compute((height, width), lambda y, x: A[y, x] + A[y + 1, x] + A[y + 2, x], name="B"))
