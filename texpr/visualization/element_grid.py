"""Draw a subset of the elements of a tensor of any shape on a small grid."""

from collections.abc import Iterable, Sequence, Set
from itertools import product

from texpr.visualization.svg import (
    BLUE,
    ORANGE,
    Panel,
    draw_caption,
    draw_grid,
    draw_label,
    estimate_text_width,
    stack_horizontally,
    stack_vertically,
    truncate_text,
)
from texpr.visualization.trace import ElementIndex

MAX_SQUARES = 48
"""The maximum number of squares per grid side. On a longer axis, each square represents several elements."""
_MAX_UNCROPPED_EXTENT = 24
"""A longer axis is cropped to its marked elements plus `_CROP_MARGIN_ELEMENTS` on each side."""
_CROP_MARGIN_ELEMENTS = 3
_SQUARE_PIXELS = 13
_DARK_BLUE = "#1f62a8"

Square = tuple[int, int]


def draw_legend() -> Panel:
    origin_squares, empty_squares = {(0, 0)}, set[Square]()
    legend_entries = {
        "read": (empty_squares, origin_squares),
        "computed": (origin_squares, empty_squares),
        "computed and read": (origin_squares, origin_squares),
    }
    return stack_horizontally(
        [
            Panel(
                20 + estimate_text_width(text), _SQUARE_PIXELS, _draw_squares(*square_sets) + draw_label(20, 11, text)
            )
            for text, square_sets in legend_entries.items()
        ]
    )


def draw_elements(
    name: str, shape: Sequence[int], computed_elements: Set[ElementIndex], read_elements: Set[ElementIndex]
) -> Panel:
    """Draw `computed_elements` and `read_elements` projected onto two axes, captioned with the range of every axis."""
    index_ranges = [
        _compute_index_range((element[dim] for element in computed_elements | read_elements), extent)
        for dim, extent in enumerate(shape)
    ]
    dims = _select_drawn_axes(index_ranges, shape)
    viewports = [range(1)] * (2 - len(dims)) + [_compute_viewport(index_ranges[dim], shape[dim]) for dim in dims]
    drawing = _add_grid_and_ticks(
        _draw_squares(
            *(_project_elements(elements, dims, viewports) for elements in (computed_elements, read_elements))
        ),
        *viewports,
    )
    subscript_text = ", ".join(
        str(index_range.start) if len(index_range) == 1 else f"{index_range.start}:{index_range.stop}"
        for index_range in index_ranges
    )
    count_labels = [
        _format_element_count(elements, access_kind)
        for elements, access_kind in ((computed_elements, "computed"), (read_elements, "read"))
        if elements
    ]
    notes = [f"axes {dims[0]} and {dims[1]} are drawn"] if len(shape) > 2 and dims[0] != len(shape) - 2 else []
    notes += [f"a square is {viewports[0].step}x{viewports[1].step}"] * any(viewport.step > 1 for viewport in viewports)
    return stack_vertically(
        [draw_caption(f"{truncate_text(name, 32)}[{subscript_text or '()'}]", ", ".join(count_labels), *notes), drawing]
    )


def _select_drawn_axes(index_ranges: Sequence[range], shape: Sequence[int]) -> list[int]:
    """Return the two axes to draw, preferring those with several accessed indices, then those accessed only in part."""
    ranked_dims = sorted(
        range(len(shape)), key=lambda dim: (len(index_ranges[dim]) > 1, len(index_ranges[dim]) < shape[dim], dim)
    )
    return sorted(ranked_dims[-2:])


def _format_element_count(elements: Set[ElementIndex], access_kind: str) -> str:
    return (
        f"{access_kind} at data-dependent indices"
        if any(None in element for element in elements)
        else f"{len(elements):,} {access_kind}"
    )


def _compute_index_range(indices: Iterable[int | None], extent: int) -> range:
    unique_indices = set(indices)
    static_indices = [index for index in unique_indices if index is not None]
    return range(extent) if None in unique_indices else range(min(static_indices), max(static_indices) + 1)


def _compute_viewport(index_range: range, extent: int) -> range:
    """Return the first index of each square, covering a short axis fully, or else the area around `index_range`."""
    margin = extent if extent <= _MAX_UNCROPPED_EXTENT else _CROP_MARGIN_ELEMENTS
    start, stop = max(index_range.start - margin, 0), min(index_range.stop + margin, extent)
    return range(start, stop, -((start - stop) // MAX_SQUARES))


def _project_elements(elements: Set[ElementIndex], dims: Sequence[int], viewports: Sequence[range]) -> set[Square]:
    squares: set[Square] = set()
    for projected_index in {(0, 0, *(element[dim] for dim in dims))[-2:] for element in elements}:
        rows, columns = (
            range(len(viewport)) if index is None else [(index - viewport.start) // viewport.step]
            for index, viewport in zip(projected_index, viewports)
        )
        squares.update(product(rows, columns))
    return squares


def _draw_squares(computed_squares: Set[Square], read_squares: Set[Square]) -> str:
    def draw_path(squares: Set[Square], fill_color: str, inset: int = 0) -> str:
        side_length = _SQUARE_PIXELS - 2 * inset
        path = "".join(
            f"M{x * _SQUARE_PIXELS + inset} {y * _SQUARE_PIXELS + inset}h{side_length}v{side_length}h-{side_length}z"
            for y, x in sorted(squares)
        )
        return f'<path d="{path}" fill="{fill_color}"/>' if squares else ""

    return (
        draw_path(read_squares - computed_squares, BLUE)
        + draw_path(computed_squares, ORANGE)
        + draw_path(computed_squares & read_squares, _DARK_BLUE, inset=4)
    )


def _add_grid_and_ticks(squares_markup: str, rows: range, columns: range) -> Panel:
    """Return `squares_markup` with grid lines, labeled with the first and last index of `rows` and `columns`."""
    width, height = len(columns) * _SQUARE_PIXELS, len(rows) * _SQUARE_PIXELS
    last_row_label, last_column_label = str(rows.stop - 1), str(columns.stop - 1)
    ticks = [draw_label(0, height + 11, str(columns.start))]
    if width >= estimate_text_width(f"{columns.start} {last_column_label}"):
        ticks.append(draw_label(width, height + 11, last_column_label, "end"))
    if rows != range(1):
        ticks.append(draw_label(width + 3, 10, str(rows.start)))
        ticks += [draw_label(width + 3, height - 3, last_row_label)] * (len(rows) > 1)
    markup = (
        f'{squares_markup}{draw_grid(len(rows), len(columns), _SQUARE_PIXELS)}<g font-size="10">{"".join(ticks)}</g>'
    )
    return Panel(width + 3 + estimate_text_width(last_row_label), height + 13, markup)
