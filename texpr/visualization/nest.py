"""A lowered loop nest with the position of one stage in it, and extraction of the statements that drawings trace."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral

from texpr.errors import ArgumentError
from texpr.ir.expr import ZERO, Buffer, Node, Var, create_conjunction, create_const, is_size, iterate_postorder
from texpr.ir.stage import Stage
from texpr.ir.statements import (
    Allocate,
    Assign,
    Block,
    For,
    If,
    Stmt,
    While,
    collect_expressions,
    collect_written_buffers,
    create_if,
    iterate_statements,
    map_child_blocks,
    rewrite_statements,
)


@dataclass(frozen=True)
class StageInNest:
    """A stage in a loop nest. `body` is the whole nest before storage folding, so its indices are logical.

    `tensors` names the inputs and then the stages, in topological order. `enclosing_loops` are the loops around the
    stage's innermost statement, and `axis_values` expresses the stage's axes in their variables. Each of
    `window_cursors` holds the first index that a sliding window must compute.
    """

    stage: Stage
    body: Block
    tensors: Mapping[Buffer, str]
    enclosing_loops: Sequence[Var]
    axis_values: Mapping[Var, Node]
    guards: Sequence[Node]
    window_cursors: Set[Buffer]

    @cached_property
    def window_state_buffers(self) -> set[Buffer]:
        """The buffers that carry sliding-window state from one iteration to the next."""
        written_buffer_sets = (
            collect_written_buffers([stmt]) for stmt in iterate_statements(self.body) if isinstance(stmt, Assign)
        )
        return {
            buffer
            for written_buffers in written_buffer_sets
            if not written_buffers.isdisjoint(self.window_cursors)
            for buffer in written_buffers - self.window_cursors
        }

    def resolve_sizes(self, size_values: Mapping[str, int]) -> dict[Var, int]:
        extents = [extent for tensor in self.tensors for extent in tensor.shape]
        nodes = iterate_postorder([*extents, *collect_expressions(self.body)])
        sizes = {node.name: node for node in nodes if isinstance(node, Var) and is_size(node)}
        if sizes.keys() != size_values.keys() or not all(
            isinstance(value, Integral) and int(value) >= 0 for value in size_values.values()
        ):
            raise ArgumentError(
                f"each symbolic size needs a non-negative integer keyword argument; this schedule has"
                f" {', '.join(sorted(sizes)) or 'none'}, got {dict(size_values)!r:.200}"
            )
        return {var: int(size_values[name]) for name, var in sizes.items()}

    def extract_stores(self) -> Block:
        """Return only the statements that determine when each element of the stage is stored."""
        return _filter_stores(self.body, {*self.stage.outputs, *self.window_state_buffers})

    def extract_iteration(self, loop_values: Sequence[int]) -> Block:
        """Return the iteration at `loop_values` of the outermost loops, after all earlier sliding-window updates."""
        return self._bind_loop_values(self.body, list(zip(self.enclosing_loops, loop_values)))

    def create_accumulator_stores(self, loop_values: Sequence[int]) -> Block:
        """Return synthetic stores to the elements that the iteration at `loop_values` accumulates into.

        A reduction's actual stores occur after its reduction loops.
        """
        index = [self.axis_values[var] for var in self.stage.axes]
        targets = tuple(output_buffer[index] for output_buffer in self.stage.outputs if output_buffer in self.tensors)
        body = create_if(create_conjunction(self.guards), [Assign(targets, ())])
        for var in reversed(self.enclosing_loops):
            body = (For(var, ZERO, var.extent, body),)
        return self._bind_loop_values(body, list(zip(self.enclosing_loops, loop_values)))

    def _bind_loop_values(self, block: Block, loop_values: Sequence[tuple[Var, int]]) -> Block:
        if not loop_values:
            return block
        var, value = loop_values[0]
        result: list[Stmt] = []
        for stmt in block:
            if isinstance(stmt, For) and stmt.var is var:
                result += self._extract_window_updates(replace(stmt, stop=create_const(value)))
                result.append(
                    For(
                        var,
                        create_const(value),
                        create_const(value + 1),
                        self._bind_loop_values(stmt.body, loop_values[1:]),
                    )
                )
            elif isinstance(stmt, If):
                result += map_child_blocks(stmt, lambda body: self._bind_loop_values(body, loop_values))
            else:
                result += self._extract_window_updates(stmt)
        return tuple(result)

    def _extract_window_updates(self, stmt: Stmt) -> Block:
        """Return the part of `stmt` that updates sliding-window state allocated outside it."""
        local_buffers = {
            inner_stmt.buffer for inner_stmt in iterate_statements([stmt]) if isinstance(inner_stmt, Allocate)
        }
        return _filter_stores((stmt,), self.window_state_buffers - local_buffers)


def _filter_stores(block: Block, buffers: Set[Buffer]) -> Block:
    def is_statement_needed(stmt: Stmt) -> bool:
        return isinstance(stmt, For | While | If) or not collect_written_buffers([stmt]).isdisjoint(buffers)

    return rewrite_statements(block, lambda stmt: [stmt] * is_statement_needed(stmt))
