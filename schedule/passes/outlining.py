"""Outline loop nests into calls, so that nests that differ only in their buffers (repeated layers) compile once."""

from collections import defaultdict
from collections.abc import Hashable, Set
from dataclasses import dataclass

from texpr.ir.expr import Buffer, Constant, Load, Node, Var, is_size, iterate_postorder
from texpr.ir.statements import (
    Allocate,
    Block,
    BoundsCheck,
    For,
    StatementDescription,
    Stmt,
    TargetStatement,
    get_child_blocks,
    get_expressions,
    iterate_statements,
)

_MIN_NESTS_TO_OUTLINE_ALL = 16
"""The number of distinct nests from which every nest is outlined, so that a large program compiles in parts."""


@dataclass(frozen=True, eq=False)
class OutlinedCall(TargetStatement):
    """A call that executes `nest` with each of its outer buffers replaced according to `buffers`."""

    nest: For
    buffers: dict[Buffer, Buffer]

    def describe_statement(self) -> StatementDescription:
        arguments = [f"{parameter.name}={argument.name}" for parameter, argument in self.buffers.items()]
        return StatementDescription("call_nest", arguments)


def outline_loop_nests(body: Block) -> Block:
    temporaries = {stmt.buffer for stmt in body if isinstance(stmt, Allocate)}
    nests_by_signature: dict[Hashable, list[tuple[For, list[Buffer]]]] = defaultdict(list)
    nests = [stmt for stmt in body if isinstance(stmt, For)]
    for nest in nests if len(nests) > 1 else ():
        signature = _NestSignature(nest, temporaries)
        if not any(isinstance(node, Var) and is_size(node) for node in signature.node_ids_by_node):
            nests_by_signature[tuple(signature.entries)].append((nest, signature.outer_buffers))
    calls: dict[Stmt, Stmt] = {
        nest: OutlinedCall(group[0][0], dict(zip(group[0][1], buffers)))
        for group in nests_by_signature.values()
        for nest, buffers in group
        if len(group) > 1 or len(nests_by_signature) >= _MIN_NESTS_TO_OUTLINE_ALL
    }
    return tuple(calls.get(stmt, stmt) for stmt in body)


class _NestSignature:
    """A structural encoding that determines a nest's code, with nodes and buffers numbered in traversal order."""

    def __init__(self, nest: For, temporaries: Set[Buffer]) -> None:
        self.entries: list[Hashable] = []
        self.node_ids_by_node: dict[Node, int] = {}
        self._buffers: dict[Buffer, int] = {}
        self._temporaries = temporaries
        for stmt in iterate_statements([nest]):
            node_ids = tuple(map(self._intern_node, get_expressions(stmt)))
            self.entries.append(
                (type(stmt).__name__, node_ids, tuple(map(len, get_child_blocks(stmt))), self._encode_attributes(stmt))
            )
        local_buffers = {stmt.buffer for stmt in iterate_statements([nest]) if isinstance(stmt, Allocate)}
        self.outer_buffers = [buffer for buffer in self._buffers if buffer not in local_buffers]

    def _encode_attributes(self, stmt: Stmt) -> Hashable:
        match stmt:
            case For():
                return self._intern_node(stmt.var), stmt.kind, stmt.speculate
            case Allocate():
                return self._intern_buffer(stmt.buffer)
            case BoundsCheck():
                return stmt.access_description
        return stmt if isinstance(stmt, TargetStatement) else None

    def _intern_node(self, root: Node) -> int:
        for node in iterate_postorder([root], lambda node: node not in self.node_ids_by_node):
            if node not in self.node_ids_by_node:
                operand_ids = tuple(self.node_ids_by_node[arg] for arg in node.args)
                self.entries.append((node.op, node.dtype, operand_ids, self._get_payload_key(node)))
                self.node_ids_by_node[node] = len(self.node_ids_by_node)
        return self.node_ids_by_node[root]

    def _get_payload_key(self, node: Node) -> Hashable:
        match node:
            case Constant():
                return node  # unlike `node.value`, the node distinguishes -0.0 from 0.0
            case Var():
                return node.lo, node.hi
            case Load():
                return self._intern_buffer(node.buffer)
        return node.payload

    def _intern_buffer(self, buffer: Buffer) -> int:
        if buffer not in self._buffers:
            shape = tuple(map(self._intern_node, buffer.shape))
            strides = tuple(map(self._intern_node, buffer.strides or ()))
            self.entries.append(
                (shape, strides, buffer.dtype, buffer.ignores_inactive_lanes, buffer in self._temporaries)
            )
            self._buffers[buffer] = len(self._buffers)
        return self._buffers[buffer]
