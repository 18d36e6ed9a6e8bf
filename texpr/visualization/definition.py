"""Render a tensor's formulas and the graph of the stages that it depends on."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from texpr.ir.dtypes import INT64
from texpr.ir.expr import Buffer, Load, Node, collect_loads, rebuild_node, rewrite_nodes
from texpr.ir.printer import format_expression, sanitize_identifier
from texpr.ir.reduction import Reduce, ReductionItem
from texpr.ir.simplify import simplify_node
from texpr.ir.stage import Scatter, Sort, Stage
from texpr.visualization.highlight import highlight_formulas
from texpr.visualization.svg import (
    BLUE,
    GRAY,
    ORANGE,
    TEXT_COLOR,
    Panel,
    Picture,
    draw_label,
    draw_rectangle,
    estimate_text_width,
    truncate_text,
)

MAX_TENSORS = 24
_STAGE_FILL = "#dfe3e8"
_BOX_HEIGHT, _ROW_HEIGHT, _BOX_GAP, _MAX_LABEL_LENGTH = 38, 64, 18, 40
_ARROW_MARKER = (
    '<marker id="texpr-arrow" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="6" markerHeight="6" orient="auto">'
    f'<path d="M0 0L8 4L0 8z" fill="{GRAY}"/></marker>'
)


def render_definition(root_tensor: Buffer) -> str:
    tensors, is_complete = _find_nearest_tensors(root_tensor)
    names = _create_unique_names(tensors)
    lines = [] if is_complete else [f"# Only the {MAX_TENSORS} nearest tensors are shown."]
    lines += [_format_formula(tensor, names) for tensor in tensors]
    graph = _draw_graph(tensors, names).render_image_tag() if len(tensors) > 1 else ""
    return "<div>" + highlight_formulas("\n".join(lines)) + graph + "</div>"


def _get_inputs(tensor: Buffer) -> tuple[Buffer, ...]:
    stage = tensor.data_source
    if not isinstance(stage, Stage):
        return ()
    if len(stage.outputs) == 1 or stage.is_recurrence or isinstance(stage, Sort):
        return stage.inputs
    return tuple(dict.fromkeys(load.buffer for load in collect_loads([stage.body[stage.outputs.index(tensor)]])))


def _find_nearest_tensors(root_tensor: Buffer) -> tuple[list[Buffer], bool]:
    """Return up to `MAX_TENSORS` tensors nearest to `root_tensor`, producers first, and whether none is omitted."""
    worklist = [root_tensor]
    for tensor in worklist:
        worklist += [producer for producer in _get_inputs(tensor)[: MAX_TENSORS + 1] if producer not in worklist]
        if len(worklist) > MAX_TENSORS:
            break
    ordered_tensors: list[Buffer] = []

    def visit_tensor(tensor: Buffer) -> None:
        if tensor in worklist[:MAX_TENSORS] and tensor not in ordered_tensors:
            for producer in _get_inputs(tensor):
                visit_tensor(producer)
            ordered_tensors.append(tensor)

    visit_tensor(root_tensor)
    ordered_tensors.sort(key=lambda tensor: isinstance(tensor.data_source, Stage))
    return ordered_tensors, len(worklist) <= MAX_TENSORS


def _create_unique_names(tensors: Sequence[Buffer]) -> dict[Buffer, str]:
    names: dict[Buffer, str] = {}
    duplicate_counts = Counter[str]()
    for tensor in tensors:
        name = tensor.name
        while sanitize_identifier(name) in map(sanitize_identifier, names.values()):
            duplicate_counts[tensor.name] += 1
            name = f"{tensor.name}_{duplicate_counts[tensor.name]}"
        names[tensor] = name
    return names


def _format_type(tensor: Buffer) -> str:
    return f"{tensor.dtype}[{', '.join(map(format_expression, tensor.shape))}]"


def _format_formula(tensor: Buffer, names: Mapping[Buffer, str]) -> str:
    stage, name = tensor.data_source, sanitize_identifier(names[tensor])
    if not isinstance(stage, Stage):
        return f"{name}: {_format_type(tensor)}" + "  # constant" * (stage is not None)
    body, output_index = (
        [format_expression(value) for value in _normalize_for_display(stage.body, names)],
        stage.outputs.index(tensor),
    )
    axes = [format_expression(var) for var in stage.axes]
    if isinstance(stage, Sort | Scatter):
        axes[stage.dim] = ":"
        value = _format_sort_or_scatter(stage, body, output_index)
    else:
        value = body[output_index]
    return f"{name}[{', '.join(axes)}] = {value}" if axes else f"{name} = {value}"


def _format_sort_or_scatter(stage: Sort | Scatter, body: Sequence[str], output_index: int) -> str:
    loop_clause = f"for {format_expression(stage.slice_axis)} in range({format_expression(stage.slice_axis.extent)})"
    if isinstance(stage, Sort):
        function_name = "sort" if stage.fields[output_index] == "values" else "argsort"
        return f"{function_name}([{body[0]} {loop_clause}]{', descending=True' * stage.descending})"
    initial_value, active_condition, index, update = body
    filter_clause = f" if {active_condition}" * (active_condition != "True")
    return f"scatter{'_add' * stage.accumulate}({initial_value}, [({index}, {update}) {loop_clause}{filter_clause}])"


def _normalize_for_display(body: Sequence[Node], names: Mapping[Buffer, str]) -> tuple[Node, ...]:
    """Return `body` simplified for printing, with unique `names` and with `argmax` as an index instead of a pair."""
    renamed_tensors = {tensor: replace(tensor, name=name) for tensor, name in names.items()}

    def rewrite_node(node: Node, args: tuple[Node, ...]) -> Node:
        if isinstance(node, Load) and node.buffer in renamed_tensors:
            return renamed_tensors[node.buffer][args]
        is_arg_index = isinstance(node, ReductionItem) and node.index == 1 and node.reduce_node.reducer.is_arg_reduction
        is_widened_index = node.op == "cast" and node.dtype is INT64 and isinstance(args[0], Reduce)
        return args[0] if is_arg_index or is_widened_index else rebuild_node(node, args)

    return rewrite_nodes([simplify_node(value) for value in body], rewrite_node)


def _assign_rows(tensors: Sequence[Buffer]) -> list[list[Buffer]]:
    """Return `tensors` grouped into rows, top first, with each tensor one row above its highest consumer."""
    row_indices_from_bottom = dict.fromkeys(tensors, 0)
    for tensor in reversed(tensors):
        for producer in _get_inputs(tensor):
            if producer in row_indices_from_bottom:
                row_indices_from_bottom[producer] = max(
                    row_indices_from_bottom[producer], row_indices_from_bottom[tensor] + 1
                )
    rows = defaultdict(list)
    for tensor, row_index in row_indices_from_bottom.items():
        rows[row_index].append(tensor)
    return [rows[row_index] for row_index in sorted(rows, reverse=True)]


def _draw_box(name: str, tensor: Buffer, fill_color: str) -> Panel:
    lines = [truncate_text(text, _MAX_LABEL_LENGTH) for text in (name, _format_type(tensor))]
    width = round(max(map(estimate_text_width, lines))) + 16
    title, type_label = (draw_label(width / 2, y, line, "middle", TEXT_COLOR) for y, line in zip((16, 31), lines))
    return Panel(
        width,
        _BOX_HEIGHT,
        f'{draw_rectangle(0, 0, width, _BOX_HEIGHT, fill_color, 6)}<g font-weight="bold">{title}</g>{type_label}',
    )


def _draw_graph(tensors: Sequence[Buffer], names: Mapping[Buffer, str]) -> Picture:
    fill_colors = {tensor: _STAGE_FILL if isinstance(tensor.data_source, Stage) else BLUE for tensor in tensors}
    boxes = {
        tensor: _draw_box(names[tensor], tensor, fill_color)
        for tensor, fill_color in {**fill_colors, tensors[-1]: ORANGE}.items()
    }
    rows = _assign_rows(tensors)
    row_widths = [sum(boxes[tensor].width + _BOX_GAP for tensor in row) - _BOX_GAP for row in rows]
    positions: dict[Buffer, tuple[float, int]] = {}  # A position is the midpoint of a box's top edge.
    for row_index, (row, width) in enumerate(zip(rows, row_widths)):
        left_x = (max(row_widths) - width) / 2
        for tensor in row:
            positions[tensor] = left_x + boxes[tensor].width / 2, row_index * _ROW_HEIGHT
            left_x += boxes[tensor].width + _BOX_GAP
    edges = [(producer, tensor) for tensor in tensors for producer in _get_inputs(tensor) if producer in positions]
    arrows, max_channel_x = _draw_arrows(edges, positions, boxes)
    markup = (
        _ARROW_MARKER
        + arrows
        + "".join(boxes[tensor].render_group(x - boxes[tensor].width / 2, y) for tensor, (x, y) in positions.items())
    )
    panel = Panel(max(max_channel_x, *row_widths), (len(rows) - 1) * _ROW_HEIGHT + _BOX_HEIGHT, markup)
    return Picture(panel, f"the stages of {tensors[-1].name}")


def _draw_arrows(
    edges: Sequence[tuple[Buffer, Buffer]], positions: Mapping[Buffer, tuple[float, int]], boxes: Mapping[Buffer, Panel]
) -> tuple[str, float]:
    """Return the markup for `edges` and the maximum x of their routing channels. An edge that skips rows has one."""
    paths, channels = [], list[tuple[int, int, float]]()
    for producer, consumer in sorted(edges, key=lambda edge: positions[edge[1]][1] - positions[edge[0]][1]):
        (x0, producer_y), (x1, consumer_y) = positions[producer], positions[consumer]
        start_y = producer_y + _BOX_HEIGHT
        if consumer_y - producer_y == _ROW_HEIGHT:
            paths.append(f"M{x0:g} {start_y}L{x1 + (x0 - x1) / 5:g} {consumer_y}")
            continue
        right_edges = [
            x + boxes[tensor].width / 2 for tensor, (x, y) in positions.items() if producer_y < y < consumer_y
        ]
        channel_x = (
            max(
                right_edges
                + [
                    x
                    for channel_top_y, channel_bottom_y, x in channels
                    if channel_top_y < consumer_y and producer_y < channel_bottom_y
                ]
            )
            + 14
        )
        channels.append((producer_y, consumer_y, channel_x))
        x0, x1 = x0 + boxes[producer].width / 3, x1 + boxes[consumer].width / 3
        first_segment = f"M{x0:g} {start_y}Q{channel_x:g} {start_y + 10} {channel_x:g} {start_y + 30}"
        paths.append(f"{first_segment}V{consumer_y - 32}Q{channel_x:g} {consumer_y - 14} {x1:g} {consumer_y}")
    markup = "".join(f'<path d="{path}" marker-end="url(#texpr-arrow)"/>' for path in paths)
    return f'<g stroke="{GRAY}" stroke-width="1.3" fill="none">{markup}</g>', max((x for *_, x in channels), default=0)
