"""Generates random calls of every schedule primitive."""

import math

from texpr.ir.expr import iterate_postorder
from texpr.ir.stage import Scatter, Sort
from texpr.schedule.primitives.scans import create_scan
from texpr.schedule.stage import PRIMITIVES

FACTORS = [1, 2, 2, 3, 4, 4, 5, 8, 8, 16, 32]
LOOP_PRIMITIVES = {"split", "tile", "fuse", "reorder", "skew", "vectorize", "unroll", "parallel", "speculate"}
WEIGHTED_PRIMITIVES = [
    *(primitive for primitive in PRIMITIVES if primitive != "tensorize"),
    *["split", "vectorize", "compute_at"] * 2,
    "reorder",
    "parallel",
    "fuse",
    *["algorithm", "select_ranks", "factor", "mirror"] * 2,
    "separate",
]


def generate_call(rng, schedule, is_davinci=False):
    """Return a random (stage, primitive, args, options), or None if the selected primitive applies to no stage."""
    graph, primitive = (
        schedule.graph,
        rng.choice(WEIGHTED_PRIMITIVES + ["vectorize"] * 12 * is_davinci + ["buffer", "parallel"] * is_davinci),
    )
    stages = [stage for stage in schedule.stages if _is_applicable(stage, primitive)]
    if not stages:
        return None
    stage = rng.choice(stages)
    stage_schedule, axes = stage.stage_schedule, [axis.name for axis in stage.axes]
    axis_arguments, axis_pair = [rng.choice(axes[-2:] + axes)] if axes else [], rng.sample(axes, min(2, len(axes)))
    reduction_axes = [axis.name for axis in stage.axes if axis.is_reduction]
    source_arguments = [
        graph.writers.get(buffer, buffer.name)
        for buffer in rng.sample(stage_schedule.stage.inputs, bool(stage_schedule.stage.inputs))
    ]
    split_factor, options = rng.choice(FACTORS), {}
    if primitive in ("compute_at", "store_at", "compute_with"):
        parent_stages = graph.get_consumers(stage_schedule) * 3 + list(
            graph.iterate_transitive_consumers(stage_schedule)
        )
        if primitive == "compute_with" and rng.random() < 0.9:
            parent_stages = _find_independent_stages(graph, stage_schedule)
        elif primitive == "store_at":
            parent_stages = [graph[stage_schedule.compute_level.stage]]
        loop_levels = [[parent_stage.name, loop.name] for parent_stage in parent_stages for loop in parent_stage.loops]
        return (stage, primitive, rng.choice(loop_levels), options) if loop_levels else None
    if primitive == "cache_read":
        layout = rng.choice([None, None, axes, list(stage_schedule.root_axes), rng.sample(axes, len(axes))])
        options = {"axes": layout, "fill": rng.choice([None, None, 0, 1, -math.inf]), "widen": rng.random() < 0.3}
    if primitive == "vectorize" and is_davinci and rng.random() < 0.6:
        return stage, primitive, axes[:1], options
    if primitive == "buffer" and is_davinci:
        return stage, primitive, [rng.choice(["ub", "ub", "ub", "l1", "local"])], {"double": rng.random() < 0.5}
    if primitive == "algorithm" and is_davinci and not reduction_axes:
        return stage, primitive, ["proposal"], options
    if primitive == "cache_write":
        options = {"for_readers": graph.is_output(stage_schedule) and rng.random() < 0.5}
    if primitive == "algorithm":
        return stage, primitive, *_generate_algorithm(rng, stage_schedule.stage, split_factor)
    if primitive == "prefetch" and rng.random() < 0.3:
        options = {"along": rng.choice(axes)}
    rank = len(stage_schedule.stage.axes)
    args = {
        "split": [*axis_arguments, split_factor],
        "tile": [*axis_pair, split_factor, rng.choice(FACTORS)],
        "fuse": axis_pair,
        "reorder": rng.sample(axes, rng.randint(0, len(axes))),
        "skew": [*axis_pair, rng.choice([1, 1, 2, -1])],
        "prefetch": [*source_arguments, *axis_arguments, 1],
        "buffer": [rng.choice(["local", "global"])],
        "cache_read": source_arguments,
        "reorder_storage": rng.sample(range(rank), rank),
        "regroup": [*rng.sample([var.name for var in stage_schedule.stage.axes], bool(rank)), split_factor],
        "skew_storage": [*rng.sample(range(max(rank, 2)), 2), rng.choice([1, 2, -1])],
        "hoist": [rng.choice(_find_hoistable_axes(stage_schedule) * 4 + list(stage_schedule.root_axes) or [""])],
        "split_storage": [rng.randrange(rank or 1), split_factor],
        "separate": [
            *rng.sample(reduction_axes, bool(reduction_axes)),
            rng.choice(["direct", "direct", "doubling", "blocks"]),
        ],
        **{name: rng.sample(reduction_axes, bool(reduction_axes)) for name in ("rfactor", "tree")},
        "factor": rng.sample(reduction_axes, rng.randint(0, len(reduction_axes))),
        "mirror": [var.name for var in rng.sample(stage_schedule.stage.axes, min(rank, 2))],
        **dict.fromkeys(("vectorize", "unroll", "parallel", "speculate"), axis_arguments),
    }.get(primitive, [])
    return stage, primitive, args, options


def _generate_algorithm(rng, stage, block_size):
    """Return the arguments and the options of a random `algorithm` call for `stage`."""
    vector_options = rng.choice([{"lanes": 2, "threads": 3}, {"lanes": 4}, {"lanes": 16}])
    if isinstance(stage, Scatter):
        return ["private"], {
            "parts": rng.choice([1, 2, 3]),
            "copies": rng.choice([1, 2]),
            **rng.choice([{}, {"lanes": 4}]),
        }
    if isinstance(stage, Sort):
        name = rng.choice(["merge", "network", "threshold", "prefixes", *["quickselect"] * 3 * bool(stage.ranks)])
        merge_options = vector_options | {"partition": rng.randrange(2)}
        return [name], {"merge": merge_options, "prefixes": merge_options, "network": {}}.get(name, {"lanes": 4})
    if stage.reduction:
        return rng.choice([(["pairs"], {}), *[(["blocks"], {"size": block_size})] * 2])
    return ["scan"], vector_options


def schedule_every_stage(rng, schedule, apply_primitive):
    """Combine partial vectors, unrolling and fusion in one loop nest, which `generate_call` rarely produces."""
    for stage in (stage for stage in schedule.stages if stage.axes):
        for _ in range(rng.randint(0, 2)):
            apply_primitive(stage, "split", rng.choice(stage.axes).name, rng.choice([1, 2, 3, 4, 8]))
        apply_primitive(stage, "reorder", *(axis.name for axis in rng.sample(stage.axes, len(stage.axes))))
        vector_axis, *other_axes = rng.sample(stage.axes, len(stage.axes))
        apply_primitive(stage, "vectorize", vector_axis.name)
        for axis in other_axes[:2]:
            if isinstance(axis.extent, int) and axis.extent <= 4 and rng.random() < 0.5:
                apply_primitive(stage, "unroll", axis.name)
    for stage in schedule.stages[::-1]:
        primitive = rng.choice(["compute_at", "compute_with", "compute_root"])
        parent_stages = {
            "compute_at": schedule.graph.get_consumers(stage.stage_schedule),
            "compute_with": _find_independent_stages(schedule.graph, stage.stage_schedule),
        }
        if loop_levels := [
            (parent_stage.name, loop.name)
            for parent_stage in parent_stages.get(primitive, ())
            for loop in parent_stage.loops
        ]:
            apply_primitive(stage, primitive, *rng.choice(loop_levels))


def _find_hoistable_axes(stage_schedule):
    """Return the names of the axes in which at least one float operation is invariant."""
    arithmetic_nodes = [
        node
        for node in iterate_postorder(stage_schedule.stage.body)
        if node.dtype.is_float and node.op in ("add", "mul", "max", "min")
    ]
    return [
        name
        for name, var in stage_schedule.root_axes.items()
        if any(var not in node.free_variables for node in arithmetic_nodes)
    ]


def _find_independent_stages(graph, stage_schedule):
    non_downstream_stages = [
        other_stage
        for other_stage in graph.get_ordered_stages()
        if other_stage is not stage_schedule and other_stage not in graph.iterate_transitive_consumers(stage_schedule)
    ]
    return [
        other_stage
        for other_stage in non_downstream_stages
        if stage_schedule not in graph.iterate_transitive_consumers(other_stage)
    ]


def _is_applicable(stage, primitive):
    stage_schedule, is_output = stage.stage_schedule, stage.schedule.graph.is_output(stage.stage_schedule)
    reduction = stage_schedule.stage.reduction
    if primitive in ("tile", "fuse", "skew"):
        return len(stage_schedule.loops) > 1
    if primitive in ("rfactor", "tree", "separate"):
        return reduction is not None
    if primitive == "compute_with":
        return bool(stage_schedule.loops and _find_independent_stages(stage.schedule.graph, stage_schedule))
    if primitive == "algorithm":
        return (
            stage_schedule.stage.has_dependent_elements
            or (reduction is not None and reduction.reducer.is_arg_reduction)
            or create_scan(stage.schedule.graph, stage_schedule) is not None
        )
    if primitive == "select_ranks":
        return isinstance(stage_schedule.stage, Sort) and not is_output
    if primitive in ("factor", "mirror"):
        is_product = reduction is not None and reduction.terms[0].op == "mul"
        return is_product and (primitive == "factor" or len(stage_schedule.stage.axes) > 1)
    if primitive == "hoist":
        return bool(_find_hoistable_axes(stage_schedule))
    if primitive == "skew_storage":
        return len(stage_schedule.stage.axes) > 1 and not is_output
    if primitive == "regroup":
        return bool(stage_schedule.stage.axes)
    if primitive in ("store_at", "store_root"):
        return bool(stage_schedule.compute_level.stage)
    if primitive in ("cache_read", "prefetch"):
        return bool(stage_schedule.stage.inputs and stage_schedule.loops)
    if primitive in ("compute_at", "compute_inline", "reorder_storage", "split_storage", "buffer"):
        return not is_output
    return bool(stage_schedule.loops) or primitive not in LOOP_PRIMITIVES
