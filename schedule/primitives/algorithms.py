"""The `algorithm` primitive: select the implementation of a stage that has several, such as a sort."""

from collections.abc import Mapping
from dataclasses import replace

from texpr.analysis.contraction import match_integer_product
from texpr.errors import ScheduleError
from texpr.ir.dtypes import BOOL
from texpr.ir.printer import format_expression
from texpr.ir.stage import Scan, Scatter, Sort
from texpr.schedule.primitives.loops import check_integer
from texpr.schedule.primitives.packed_dot import rewrite_as_packed_dot
from texpr.schedule.primitives.private_scatter import split_scatter
from texpr.schedule.primitives.rfactor import rewrite_as_blocked_arg_reduction
from texpr.schedule.primitives.scans import create_scan
from texpr.schedule.sorting import network
from texpr.schedule.state.stage_graph import StageGraph
from texpr.schedule.state.stage_schedule import StageSchedule
from texpr.schedule.target import get_intrinsic, list_intrinsic_names

_SORT_OPTIONS = {"merge": ["lanes", "threads", "partition"], "network": [], "threshold": ["lanes"]}
_SORT_OPTIONS |= {"prefixes": ["lanes", "threads", "partition"], "quickselect": ["lanes"]}
_ARG_REDUCTION_OPTIONS = {"pairs": [], "blocks": ["size"]}
_DOT_PRODUCT_OPTIONS = {"words": ["size"]}
_SCAN_OPTIONS = {"scan": ["lanes", "threads"]}
_SCATTER_OPTIONS = {"private": ["parts", "copies", "lanes"]}
_OPTION_RANGES = {"lanes": (2, 64), "threads": (1, 4096), "parts": (1, 4096), "copies": (1, 16), "size": ()}
_OPTION_RANGES |= {"partition": (0, 1)}


def _get_algorithms(graph: StageGraph, stage_schedule: StageSchedule) -> tuple[str, Mapping[str, list[str]]]:
    """Return a description of the kind of `stage`, and the option names of each algorithm that it supports."""
    stage = stage_schedule.stage
    if isinstance(stage, Scatter) and stage.accumulate and stage.outputs[0].dtype is not BOOL:
        return "a scatter that adds", _SCATTER_OPTIONS
    if isinstance(stage, Scan) or create_scan(graph, stage_schedule):
        return "an associative recurrence", _SCAN_OPTIONS
    if isinstance(stage, Sort):
        return "a sort", {**_SORT_OPTIONS, **{name: [] for name in list_intrinsic_names(is_sort=True)}}
    if stage.reduction and stage.reduction.reducer.is_arg_reduction:
        return "an arg-reduction", _ARG_REDUCTION_OPTIONS
    return "a sum of integer products", _DOT_PRODUCT_OPTIONS if stage.reduction and match_integer_product(
        stage.reduction
    ) is not None else {}


def set_algorithm(graph: StageGraph, stage_schedule: StageSchedule, name: str, options: Mapping[str, object]) -> None:
    stage, error_prefix = stage_schedule.stage, f"cannot apply the algorithm {name!r} to {stage_schedule.name}"
    stage_description, supported_options = _get_algorithms(graph, stage_schedule)
    if not supported_options:
        raise ScheduleError(
            f"{error_prefix}\n  It is not a sort, arg-reduction or sum of integer products, a scatter that adds,"
            " or an associative or linear first-order recurrence."
        )
    if name not in list(supported_options):
        raise ScheduleError(f"{error_prefix}\n  It is {stage_description}; use one of {', '.join(supported_options)}.")
    if unknown_options := sorted(options.keys() - supported_options[name]):
        raise ScheduleError(
            f"{error_prefix}\n"
            f"  It has no option {unknown_options[0]}; valid options: {', '.join(supported_options[name]) or 'none'}."
        )
    values = {key: check_integer(value, key, *_OPTION_RANGES[key]) for key, value in options.items()}
    if values.get("lanes", 2).bit_count() > 1:
        raise ScheduleError(f"{error_prefix}\n  lanes must be a power of two, not {options['lanes']}.")
    if name == "blocks":
        rewrite_as_blocked_arg_reduction(graph, stage_schedule, values.get("size", 1024))
    elif name == "words":
        rewrite_as_packed_dot(graph, stage_schedule, values.get("size", 2))
    elif name != "pairs":
        if isinstance(stage, Sort):
            _check_sort(stage_schedule, stage, name, error_prefix)
        elif isinstance(stage, Scatter) and values.get("parts", 1) > 1:
            stage_schedule = split_scatter(graph, stage, values["parts"])
        elif scan := create_scan(graph, stage_schedule):
            stage_schedule = StageSchedule.create_default_schedule(scan)
        graph.set_stage(replace(stage_schedule, algorithm=(name, values)))


def _check_sort(stage_schedule: StageSchedule, sort: Sort, name: str, error_prefix: str) -> None:
    length, key_dtype = sort.slice_axis.extent, sort.body[0].dtype
    if name == "network" and not (length.is_const and length.integer_value <= network.MAX_LENGTH):
        reason = (
            f"A sorting network requires a constant length, up to the limit of {network.MAX_LENGTH},"
            f" got {format_expression(length)}."
        )
    elif name == "quickselect" and not sort.ranks:
        reason = f"It requires {stage_schedule.script_reference}.select_ranks() first."
    elif name not in _SORT_OPTIONS and sort.ranks:
        reason = "It cannot follow select_ranks."
    elif name not in _SORT_OPTIONS and not get_intrinsic(name).can_accept_dtype(key_dtype):
        reason = f"It requires keys of dtype {get_intrinsic(name).format_dtypes()}, got {key_dtype}."
    else:
        return
    raise ScheduleError(
        f'{error_prefix}\n  {reason}\n  Legal instead: {stage_schedule.script_reference}.algorithm("merge").'
    )
