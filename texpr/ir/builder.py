"""Builds loop IR with context managers: `with code.emit_for("i", n) as i: code.emit_assign(out[i], i * 2)`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from texpr.ir.dtypes import DType
from texpr.ir.expr import ZERO, Buffer, Load, Node, Operand, as_index, create_axis, create_loop_variable
from texpr.ir.simplify import simplify_node
from texpr.ir.statements import Allocate, Assign, Block, For, LoopKind, Stmt, While, create_if


class BlockBuilder:
    def __init__(self) -> None:
        self._block_stack: list[list[Stmt]] = [[]]

    def get_block(self) -> Block:
        return tuple(self._block_stack[0])

    def emit_statements(self, *stmts: Stmt) -> None:
        self._block_stack[-1].extend(stmts)

    def allocate_array(self, name: str, dtype: DType, *shape: Operand) -> Buffer:
        buffer = Buffer(name, tuple(map(simplify_node, shape)), dtype, scope="local")
        self.emit_statements(Allocate(buffer))
        return buffer

    def allocate_scalar(self, name: str, initial_value: Operand) -> Load:
        """Allocate and initialize a mutable scalar. Return a load of it, which is evaluated at each use."""
        scalar = self.allocate_array(name, as_index(initial_value).dtype)[()]
        self.emit_assign(scalar, initial_value)
        return scalar

    def emit_assign(self, target: Load, value: Operand) -> None:
        self.emit_tuple_assign([target], [target.coerce_operand(value)])

    def emit_tuple_assign(self, targets: Sequence[Load], values: Sequence[Node]) -> None:
        self.emit_statements(Assign(tuple(map(simplify_node, targets)), tuple(map(simplify_node, values))))

    @contextmanager
    def _open_block(self) -> Iterator[list[Stmt]]:
        self._block_stack.append([])
        yield self._block_stack[-1]
        self._block_stack.pop()

    @contextmanager
    def emit_for(self, name: str, trip_count: Operand, kind: LoopKind = "serial") -> Iterator[Node]:
        trip_count = simplify_node(trip_count)
        var = (
            create_loop_variable(name, 0, min(trip_count.hi, 2**50) - 1)
            if trip_count.has_load
            else create_axis(name, trip_count)
        )
        with self._open_block() as body:
            yield var
        self.emit_statements(For(var, ZERO, trip_count, tuple(body), kind))

    @contextmanager
    def emit_while(self, cond: Node) -> Iterator[None]:
        with self._open_block() as body:
            yield
        self.emit_statements(While(simplify_node(cond), tuple(body)))

    @contextmanager
    def emit_if(self, cond: Node) -> Iterator[None]:
        with self._open_block() as body:
            yield
        self.emit_statements(*create_if(cond, body))
