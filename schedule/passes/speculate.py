"""Execute speculated iterations without NaN handling, and re-execute them exactly if a NaN is detected."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial, reduce

from texpr.ir.builder import BlockBuilder
from texpr.ir.dtypes import BOOL, SIGNED_DTYPES
from texpr.ir.expr import (
    FALSE,
    TRUE,
    ZERO,
    Buffer,
    Constant,
    Load,
    Node,
    collect_loads,
    collect_unconditional_nodes,
    create_const,
    create_node,
    create_select,
    rewrite_nodes,
    sort_nodes,
)
from texpr.ir.simplify import rebuild_simplified_node
from texpr.ir.statements import (
    Allocate,
    Assign,
    Block,
    BoundsCheck,
    For,
    If,
    Stmt,
    collect_written_buffers,
    iterate_statements,
    map_child_blocks,
)


def speculate_loops(body: Block) -> Block:
    def visit_statement(stmt: Stmt) -> Block:
        if not isinstance(stmt, For) or not stmt.speculate:
            return map_child_blocks(stmt, speculate_loops)
        loop = replace(stmt, speculate=False)
        if loop.kind == "vectorized":
            return _Speculation((loop,)).emit_block()
        return (replace(loop, body=_Speculation(loop.body).emit_block()),)

    return tuple(new_stmt for stmt in body for new_stmt in visit_statement(stmt))


def _get_nan_operands(node: Node) -> Sequence[Node]:
    """Return the operands of `node` for which it requires NaN handling."""
    if node.op in ("min", "max") and node.dtype.is_float:
        return node.args
    is_nan_test = node.op in ("eq", "ne") and node.args[0] is node.args[1] and node.args[0].dtype.is_float
    return node.args[:1] if is_nan_test else ()


class _Speculation:
    def __init__(self, body: Block) -> None:
        self.body = body
        assignments = [stmt for stmt in iterate_statements(body) if isinstance(stmt, Assign)]
        self.speculated_nodes = {
            stmt: {node for node in collect_unconditional_nodes(stmt.values) if _get_nan_operands(node)}
            for stmt in assignments
        }
        self.nan_flag_buffers: dict[tuple[int, int], Buffer] = {}
        # A buffer is checked if no value stored in it can be an undetected NaN.
        self.checked_buffers = {stmt.buffer for stmt in iterate_statements(body) if isinstance(stmt, Allocate)}
        while unchecked_buffers := {
            target.buffer
            for stmt in assignments
            for target, value in zip(stmt.targets, stmt.values)
            if target.buffer in self.checked_buffers
            and not self._is_nan_checked(value, stmt, self._collect_operands(stmt))
        }:
            self.checked_buffers -= unchecked_buffers

    def _collect_operands(self, stmt: Assign) -> list[Node]:
        return list(
            dict.fromkeys(
                operand for node in sort_nodes(self.speculated_nodes[stmt]) for operand in _get_nan_operands(node)
            )
        )

    def _is_nan_checked(self, value: Node, stmt: Assign, tested_nodes: Iterable[Node] = ()) -> bool:
        def is_node_checked(node: Node) -> bool:
            if isinstance(node, Constant):
                return not math.isnan(node.value)
            return (
                node in self.speculated_nodes[stmt]
                or node in tested_nodes
                or (isinstance(node, Load) and node.buffer in self.checked_buffers)
            )

        forwarded_operands = {"select": value.args[1:], "cast": value.args}.get(value.op, (value,))
        return is_node_checked(value) or all(map(is_node_checked, forwarded_operands))

    def emit_block(self) -> Block:
        # A misspeculated value could fail a bounds check, which re-execution cannot undo.
        if not any(self.speculated_nodes.values()) or any(
            isinstance(stmt, BoundsCheck) for stmt in iterate_statements(self.body)
        ):
            return self.body
        fast_path, builder = self._emit_fast_path(self.body, ZERO), BlockBuilder()
        for nan_flag in self.nan_flag_buffers.values():
            builder.emit_statements(Allocate(nan_flag))
            with builder.emit_for("lane", nan_flag.shape[0], "vectorized") as lane:
                builder.emit_assign(nan_flag[lane], 0)
        has_nan = builder.allocate_scalar("has_nan", FALSE)
        builder.emit_statements(*fast_path)
        for nan_flag in self.nan_flag_buffers.values():
            with builder.emit_for("lane", nan_flag.shape[0], "vectorized") as lane, builder.emit_if(nan_flag[lane] < 0):
                builder.emit_assign(has_nan, TRUE)
        builder.emit_statements(If(has_nan, self.body))
        return builder.get_block()

    def _emit_fast_path(self, body: Block, lane: Node) -> Block:
        """Emit `body` without NaN handling.

        NaN tests are deferred to the end of a sequence of assignments, where one comparison tests two values.
        """
        statements: list[Stmt] = []
        pending_values: list[Node] = []
        for stmt in body:
            if isinstance(stmt, Assign):
                pending_values += self._rewrite_speculated_nodes(
                    [operand for operand in self._collect_operands(stmt) if not self._is_nan_checked(operand, stmt)],
                    stmt,
                )
            if pending_values and not collect_written_buffers([stmt]).isdisjoint(
                load.buffer for load in collect_loads(pending_values)
            ):
                statements += self._emit_nan_tests(pending_values, lane)
                pending_values = []
            if isinstance(stmt, Assign):
                statements.append(Assign(stmt.targets, self._rewrite_speculated_nodes(stmt.values, stmt)))
            else:
                inner_lane = stmt.var if isinstance(stmt, For) and stmt.kind == "vectorized" else lane
                serial_statement = (
                    replace(stmt, kind="serial") if isinstance(stmt, For) and stmt.kind == "parallel" else stmt
                )
                statements += map_child_blocks(serial_statement, partial(self._emit_fast_path, lane=inner_lane))
        return (*statements, *self._emit_nan_tests(pending_values, lane))

    def _rewrite_speculated_nodes(self, roots: Sequence[Node], stmt: Assign) -> tuple[Node, ...]:
        def rewrite_node(node: Node, args: tuple[Node, ...]) -> Node:
            if node not in self.speculated_nodes[stmt]:
                return rebuild_simplified_node(node, args)
            return (
                create_const(node.op == "eq", BOOL)
                if node.dtype is BOOL
                else create_node(f"fast_{node.op}", node.dtype, args)
            )

        return rewrite_nodes(roots, rewrite_node)

    def _emit_nan_tests(self, values: Sequence[Node], lane: Node) -> list[Stmt]:
        if not values:
            return []
        key = lane.hi + 1, values[0].dtype.bits
        nan_flag = self.nan_flag_buffers.setdefault(
            key, Buffer("nan_lanes", (create_const(key[0]),), SIGNED_DTYPES[key[1]], scope="local")
        )[lane]
        is_nan = reduce(Node.__or__, (value.ne(value) for value in dict.fromkeys(values)))
        return [Assign((nan_flag,), (nan_flag | create_select(is_nan, nan_flag.coerce_operand(-1), 0),))]
