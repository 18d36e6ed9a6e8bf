"""Renders the busy intervals of each pipe as an SVG whose size is bounded, regardless of the run duration."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape

type Span = tuple[int, int, int, int, str, int]
"""The core index, pipe index, start cycle, end cycle, instruction name and source line."""

_MAX_DRAWN_CORES = 4
_LEFT_MARGIN, _PLOT_WIDTH, _RIGHT_MARGIN, _TOP_MARGIN, _ROW_HEIGHT, _TICK_INTERVAL_COUNT = 140, 720, 40, 28, 18, 4
_COLORS = ("#7f7f7f", "#1f77b4", "#d62728", "#9467bd", "#2ca02c", "#ff7f0e")
_MIN_BAR_WIDTH = 3


@dataclass
class _Bar:
    start_cycle: int
    end_cycle: int
    label: str
    busy_cycles: int
    span_count: int = 1


def _merge_spans(spans: Sequence[Span], resolution_cycles: float) -> list[_Bar]:
    """Merge consecutive `spans` into one bar while their combined duration is at most `resolution_cycles`."""
    bars: list[_Bar] = []
    for _, _, start_cycle, end_cycle, name, line in spans:
        if bars and end_cycle - bars[-1].start_cycle <= resolution_cycles:
            bar = bars[-1]
            bar.end_cycle, bar.busy_cycles, bar.span_count = (
                end_cycle,
                bar.busy_cycles + end_cycle - start_cycle,
                bar.span_count + 1,
            )
        else:
            bars.append(_Bar(start_cycle, end_cycle, f"{name}, line {line}", end_cycle - start_cycle))
    return bars


def _render_row(spans: Sequence[Span], row_y: int, pixels_per_cycle: float, color: str) -> Iterator[str]:
    yield f'<rect x="{_LEFT_MARGIN}" y="{row_y}" width="{_PLOT_WIDTH}" height="{_ROW_HEIGHT - 4}" fill="#f1f1f1"/>'
    for bar in _merge_spans(spans, _MIN_BAR_WIDTH / pixels_per_cycle):
        duration = bar.end_cycle - bar.start_cycle
        suffix = f" and {bar.span_count - 1} more" * (bar.span_count > 1)
        title = f"{escape(bar.label)}{suffix}: {bar.start_cycle:,} to {bar.end_cycle:,}"
        bar_x, opacity = _LEFT_MARGIN + bar.start_cycle * pixels_per_cycle, bar.busy_cycles / duration
        geometry = f'x="{bar_x:.2f}" y="{row_y}" width="{duration * pixels_per_cycle:.2f}" height="{_ROW_HEIGHT - 4}"'
        yield f'<rect {geometry} fill="{color}" fill-opacity="{opacity:.2f}"><title>{title}</title></rect>'


def _render_text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="#222">{escape(text)}</text>'


def render_timeline_svg(spans: Sequence[Span], pipe_names: Sequence[str], total_cycles: int, title: str) -> str:
    rows: dict[tuple[int, int], list[Span]] = {}
    for span in spans:
        if span[0] < _MAX_DRAWN_CORES:
            rows.setdefault(span[:2], []).append(span)
    svg_elements, row_y, pixels_per_cycle = (
        [_render_text(8, 16, title)],
        _TOP_MARGIN,
        _PLOT_WIDTH / max(total_cycles, 1),
    )
    for (core_index, pipe_index), row_spans in sorted(rows.items()):
        svg_elements.append(_render_text(8, row_y + 11, f"core {core_index} {pipe_names[pipe_index]}"))
        svg_elements += _render_row(row_spans, row_y, pixels_per_cycle, _COLORS[pipe_index % len(_COLORS)])
        row_y += _ROW_HEIGHT
    for cycle in sorted(
        {total_cycles * tick_index // _TICK_INTERVAL_COUNT for tick_index in range(_TICK_INTERVAL_COUNT + 1)}
    ):
        svg_elements.append(
            f'<rect x="{_LEFT_MARGIN + cycle * pixels_per_cycle:.0f}" y="{row_y - 3}"'
            f' width="1" height="5" fill="#222"/>'
        )
        svg_elements.append(_render_text(_LEFT_MARGIN + cycle * pixels_per_cycle, row_y + 14, f"{cycle:,}", "middle"))
    size_attributes = f'width="{_LEFT_MARGIN + _PLOT_WIDTH + _RIGHT_MARGIN}" height="{row_y + 22}"'
    opening_tag = f'<svg xmlns="http://www.w3.org/2000/svg" {size_attributes} font-family="sans-serif" font-size="12">'
    return "".join([opening_tag, f'<rect {size_attributes} fill="white"/>', *svg_elements, "</svg>"])
