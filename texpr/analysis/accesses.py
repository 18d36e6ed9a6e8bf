"""Collects the loads of an expression, with the guard conditions under which each executes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from texpr.ir.dtypes import BOOL
from texpr.ir.expr import FALSE, TRUE, Load, Node, create_value_variable, iterate_postorder, split_conjuncts
from texpr.ir.reduction import Reduce
from texpr.ir.simplify import simplify_node

Guards = tuple[Node, ...]
_MAX_PATHS = 8
_MAX_GUARDS = 32
_DROPPED_GUARDS = create_value_variable("forgotten", BOOL)
"""A placeholder for guards that are dropped to keep the analysis linear in time.

Proofs treat it as an unknown value, so they remain sound.
"""


@dataclass(frozen=True, eq=False)
class GuardedRead:
    """A `load` that executes where all of the simplified `guards` hold."""

    load: Load
    guards: Guards


def collect_guarded_reads(roots: Sequence[Node]) -> list[GuardedRead]:
    """Return every load under `roots`, once for each set of guards under which it executes."""
    paths: dict[Node, list[Guards]] = {root: [()] for root in roots}
    guarded_reads = []
    for node in reversed(list(iterate_postorder(roots, lambda node: node.has_load))):
        reaching_paths = paths.pop(node, [])
        if isinstance(node, Load):
            guarded_reads += [GuardedRead(node, guards) for guards in reaching_paths]
        for arg, cond in iterate_guarded_operands(node):
            if arg.has_load and (cond := simplify_node(cond)) is not FALSE:
                operand_guards = () if cond is TRUE else tuple(split_conjuncts(cond))
                for guards in reaching_paths:
                    _add_path(paths.setdefault(arg, []), guards + operand_guards)
    return guarded_reads[::-1]


def iterate_guarded_operands(node: Node) -> Iterator[tuple[Node, Node]]:
    """Yield each operand of `node` with the condition under which it is evaluated."""
    if node.op == "select":
        cond, a, b = node.args
        yield from ((cond, TRUE), (a, cond), (b, ~cond))
    elif isinstance(node, Reduce):
        is_nonempty = TRUE
        for axis in node.reducer.axes:
            is_nonempty = is_nonempty & (axis.extent > 0)
        term_count, accumulator_count = len(node.reducer.items), len(node.reducer.accumulators)
        for operand_index, arg in enumerate(node.args):
            is_identity = term_count < operand_index <= term_count + accumulator_count
            yield arg, TRUE if is_identity else is_nonempty & node.args[0] if operand_index else is_nonempty
    else:
        yield from ((arg, TRUE) for arg in node.args)


def _add_path(paths: list[Guards], guards: Guards) -> None:
    if len(guards) > _MAX_GUARDS:
        guards = (_DROPPED_GUARDS, *guards[1 - _MAX_GUARDS :])
    guard_set = set(guards)
    if any(guard_set.issuperset(path) for path in paths):
        return
    paths[:] = [*(path for path in paths if not guard_set.issubset(path)), guards]
    if len(paths) > _MAX_PATHS:
        paths[:] = [(_DROPPED_GUARDS, *(cond for cond in guards if all(cond in path for path in paths)))]


def compute_bounds_conditions(load: Load) -> list[Node]:
    """Return the conditions for `load` to be in bounds, omitting those that simplify to true."""
    conds = (
        simplify_node(cond)
        for index, extent in zip(load.args, load.buffer.shape)
        for cond in (index >= 0, index < extent)
    )
    return [cond for cond in conds if cond is not TRUE]
