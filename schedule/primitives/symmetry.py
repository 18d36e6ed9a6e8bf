"""The `mirror` primitive: compute one triangle of a symmetric reduction, and copy it to the other."""

from dataclasses import replace

from texpr.errors import ScheduleError
from texpr.ir.expr import Node, Var, create_select, rebuild_node, rewrite_nodes, sort_nodes
from texpr.ir.simplify import simplify_node, substitute_variables
from texpr.schedule.analysis.inlining import expand_inlined_loads
from texpr.schedule.state.stage_graph import StageGraph
from texpr.schedule.state.stage_schedule import StageSchedule

_COMMUTATIVE_OPS = frozenset({"add", "mul", "min", "max", "and", "or", "xor", "eq", "ne"})


def _sort_commutative_operands(node: Node, args: tuple[Node, ...]) -> Node:
    """Return a canonical form of `node`, in which a difference under `abs` or a square is ordered too."""
    is_even_function = node.op == "abs" or (node.op == "mul" and args[0] is args[1])
    if is_even_function and args[0].op == "sub" and args[0].dtype.is_float:
        args = (rebuild_node(args[0], tuple(sort_nodes(args[0].args))),) * len(args)
    return rebuild_node(node, tuple(sort_nodes(args)) if node.op in _COMMUTATIVE_OPS else args)


def is_symmetric(graph: StageGraph, stage_schedule: StageSchedule, a: Var, b: Var) -> bool:
    """Return whether the stage is a reduction whose value is unchanged if the axes `a` and `b` are exchanged."""
    stage = stage_schedule.stage
    if stage.reduction is None or a is b or simplify_node(a.extent) is not simplify_node(b.extent):
        return False
    body = expand_inlined_loads(graph, stage.name, stage.body)
    forms = rewrite_nodes([*body, *substitute_variables(body, {a: b, b: a})], _sort_commutative_operands)
    return forms[: len(body)] == forms[len(body) :]


def mirror_triangle(graph: StageGraph, stage_schedule: StageSchedule, a_name: str, b_name: str) -> StageSchedule:
    stage = stage_schedule.stage
    axes = {var.name: var for var in stage.axes}
    if not axes.keys() >= {a_name, b_name} or not is_symmetric(graph, stage_schedule, axes[a_name], axes[b_name]):
        raise ScheduleError(
            f"cannot mirror {stage.name} along {a_name} and {b_name}\n"
            "  It must be a reduction whose terms are unchanged if two of its spatial axes are exchanged."
        )
    a, b = axes[a_name], axes[b_name]
    is_upper = simplify_node(a <= b)
    triangle = graph.set_stage(
        replace(graph.define_stage(f"{stage.name}.triangle", stage.axes, stage.body), required_cond=is_upper)
    )
    mirrored_axes = [{a: b, b: a}.get(var, var) for var in stage.axes]
    graph.redefine_stage(
        stage_schedule, [create_select(is_upper, out[stage.axes], out[mirrored_axes]) for out in triangle.stage.outputs]
    )
    return triangle
