"""Diagrams must be `<img>` elements, because an untrusted notebook displays no other form of SVG."""

import base64
from xml.etree import ElementTree

import texpr as tx


def decode_embedded_svg(html):
    (image,) = ElementTree.fromstring(html).iter("img")
    return base64.b64decode(image.get("src").removeprefix("data:image/svg+xml;base64,")).decode()


def test_schedule_diagrams_embed_svg_as_image():
    output = tx.compute((4,), lambda i: i * 2)
    schedule = tx.Schedule(output)
    for diagram in (schedule.draw_order(output), schedule.draw_footprint(output, "i")):
        assert decode_embedded_svg(diagram._repr_html_()) == diagram.svg


def test_emulator_report_embeds_timeline_as_image():
    report = tx.emulate("void k() { pipe_barrier(PIPE_V); }", [])
    assert decode_embedded_svg(report._repr_html_()) == report.timeline()
    assert "<svg" not in report._repr_html_()
