"""The base class that emits the statements inside a stage's loops."""

from collections.abc import Sequence, Set

from texpr.analysis.intervals import compute_interval
from texpr.ir.affine import extract_affine_constraint
from texpr.ir.builder import BlockBuilder
from texpr.ir.expr import Node
from texpr.ir.simplify import simplify_node
from texpr.ir.statements import Block
from texpr.schedule.lower.nest import Nest
from texpr.schedule.lower.statements import emit_assignment


class StageLowering:
    """Lowers a stage whose loop body stores one element."""

    def __init__(self, nest: Nest) -> None:
        self.nest = nest
        self.loop_depth = len(nest.variables)  # the number of the stage's loops that enclose `emit_body`

    def get_guards(self, loop_depth: int) -> list[Node]:
        """Return the guards that can be evaluated inside the first `loop_depth` loops."""
        return [*self._filter_testable_guards(self.nest.guards, loop_depth), *self._get_tile_guards(loop_depth)]

    def _get_tile_guards(self, loop_depth: int) -> list[Node]:
        """Return a guard that skips the loops from `loop_depth` if they compute no required element.

        It never depends on an unrolled or vectorized loop, so a register tile is computed or skipped as a whole.
        """
        nest = self.nest
        if (form := extract_affine_constraint(nest.substitute_axes([nest.stage_schedule.required_cond])[0])) is None:
            return []
        loops = zip(nest.variables[:loop_depth], nest.stage_schedule.loops)
        tile_variables = {*nest.variables, *nest.outer_lane_variables} - {
            var for var, loop in loops if loop.kind in ("serial", "parallel")
        }
        return [simplify_node(compute_interval(form.to_node(), tile_variables)[1] >= 0)]

    def _filter_testable_guards(self, guards: Sequence[Node], loop_depth: int) -> list[Node]:
        return [guard for guard in guards if guard.free_variables.isdisjoint(self.nest.variables[loop_depth:])]

    def emit_prologue(self, loop_depth: int, enclosing_guards: Set[Node]) -> Block:
        """Emit the statements that precede the loop at `loop_depth`, assuming that `enclosing_guards` are true."""
        return ()

    def emit_epilogue(self, loop_depth: int, enclosing_guards: Set[Node]) -> Block:
        return ()

    def emit_body(self) -> Block:
        return self._emit_store(self.nest.body)

    def _emit_store(self, values: Sequence[Node]) -> Block:
        builder, nest = BlockBuilder(), self.nest
        emit_assignment(
            builder,
            nest.substitute_axes([out[nest.stage_schedule.stage.axes] for out in nest.outputs]),
            nest.substitute_axes(values),
        )
        return builder.get_block() if nest.outputs else ()
