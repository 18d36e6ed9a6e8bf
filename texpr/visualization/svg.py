"""SVG primitives for all drawings. All text is escaped with `escape_text`."""

import base64
import os
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path

# An image cannot detect a light or dark theme, so text is gray on the background and dark on filled shapes.
GRAY, TEXT_COLOR = "#7d838c", "#1f2328"
BLUE, ORANGE = "#9ccbf5", "#ffc178"
LINE_HEIGHT = 17
_CHARACTER_WIDTH, _PAGE_WIDTH, _PANEL_GAP, _MARGIN = 7.3, 760, 22, 6


def escape_text(text: str) -> str:
    """Return `text` escaped for HTML or XML, with unprintable characters replaced by backslash escapes."""
    return escape(escape_unprintable_characters(text))


def escape_unprintable_characters(text: str) -> str:
    return (
        text
        if text.isprintable()
        else "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
    )


def truncate_text(text: str, max_length: int) -> str:
    text = escape_unprintable_characters(text)
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def estimate_text_width(text: str) -> float:
    return _CHARACTER_WIDTH * sum(
        1 + (unicodedata.east_asian_width(character) in "WF") for character in escape_unprintable_characters(text)
    )


def draw_label(x: float, y: float, text: str, anchor: str = "start", fill_color: str = GRAY) -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}" fill="{fill_color}">{escape_text(text)}</text>'


def draw_rectangle(x: float, y: float, width: float, height: float, fill_color: str, radius: int = 0) -> str:
    radius_attribute = f' rx="{radius}"' if radius else ""
    return f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}"{radius_attribute} fill="{fill_color}"/>'


def draw_grid(row_count: int, column_count: int, side_length: int) -> str:
    horizontal_lines = "".join(f"M0 {row * side_length}h{column_count * side_length}" for row in range(row_count + 1))
    vertical_lines = "".join(
        f"M{column * side_length} 0v{row_count * side_length}" for column in range(column_count + 1)
    )
    return f'<path d="{horizontal_lines}{vertical_lines}" stroke="{GRAY}" stroke-opacity=".4" fill="none"/>'


@dataclass(frozen=True)
class Panel:
    """A drawing whose top left corner is the origin."""

    width: float
    height: float
    markup: str

    def render_group(self, x: float, y: float) -> str:
        return f'<g transform="translate({x:g} {y:g})">{self.markup}</g>'


def draw_caption(*lines: str) -> Panel:
    markup = "".join(draw_label(0, 12 + LINE_HEIGHT * index, line) for index, line in enumerate(lines))
    return Panel(max(map(estimate_text_width, lines)), LINE_HEIGHT * len(lines), markup)


def stack_vertically(panels: Iterable[Panel], gap: int = 4) -> Panel:
    width, top_y, fragments = 0.0, 0.0, []
    for panel in panels:
        fragments.append(panel.render_group(0, top_y))
        width, top_y = max(width, panel.width), top_y + panel.height + gap
    return Panel(width, max(top_y - gap, 0), "".join(fragments))


def stack_horizontally(panels: Sequence[Panel]) -> Panel:
    """Lay out `panels` from left to right, wrapping to a new row at the page width."""
    rows: list[Panel] = []
    for panel in panels:
        left_x = round(rows[-1].width) + _PANEL_GAP if rows else _PAGE_WIDTH
        if not rows or left_x + panel.width > _PAGE_WIDTH:
            rows.append(panel)
        else:
            rows[-1] = Panel(
                left_x + panel.width,
                max(rows[-1].height, panel.height),
                rows[-1].markup + panel.render_group(left_x, 0),
            )
    return stack_vertically(rows, gap=12)


class Picture:
    """A drawing that notebooks display automatically. `svg` is its SVG source."""

    def __init__(self, panel: Panel, summary: str) -> None:
        width, height = (round(length) + 2 * _MARGIN for length in (panel.width, panel.height))
        self.summary = escape_unprintable_characters(summary)
        self.svg = (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
            f' font-family="DejaVu Sans Mono,Menlo,Consolas,monospace" font-size="12">'
            f"<title>{escape_text(summary)}</title>{panel.render_group(_MARGIN, _MARGIN)}</svg>"
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the drawing as an SVG file."""
        Path(path).write_text(self.svg, "utf-8")

    def render_image_tag(self) -> str:
        """Return the drawing as an `<img>` tag, because untrusted notebooks remove inline `<svg>` elements."""
        data_uri = f"data:image/svg+xml;base64,{base64.b64encode(self.svg.encode()).decode()}"
        return f'<img alt="{escape_text(self.summary)}" style="max-width:100%" src="{data_uri}"/>'

    def __repr__(self) -> str:
        return f"<Picture: {self.summary}>"

    def _repr_html_(self) -> str:
        """Return the HTML form, since JupyterLab does not display SVG outputs in an untrusted notebook."""
        return self.render_image_tag()

    def _repr_svg_(self) -> str:
        return self.svg
