"""Interpret the index computations of a loop nest, to record which elements it accesses and in what order.

There is no input data, so a data-dependent value is None. A conditional on None executes both branches, and an
index of None represents the whole axis.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from texpr.analysis.accesses import GuardedRead, collect_guarded_reads
from texpr.errors import ScheduleError, create_unsupported_statement_error
from texpr.ir.constant_folding import fold_constants
from texpr.ir.dtypes import BOOL
from texpr.ir.expr import Buffer, Constant, Load, Node, Var, iterate_postorder
from texpr.ir.statements import (
    Allocate,
    Assign,
    Block,
    BoundsCheck,
    For,
    If,
    LoopKind,
    Prefetch,
    Stmt,
    While,
    collect_written_buffers,
    get_child_blocks,
)
from texpr.visualization.nest import StageInNest

MAX_STATEMENTS = 50_000
type ElementIndex = tuple[int | None, ...]


@dataclass(frozen=True)
class TracedStore:
    tensor: Buffer
    element_index: ElementIndex
    loops: tuple[tuple[LoopKind, int | None], ...]  # Each pair is the kind and iteration of an enclosing loop.


class Trace:
    """An interpreter that records the `loads` and, in execution order, the `stores` of a loop nest."""

    def __init__(self, nest: StageInNest, sizes: Mapping[Var, int], error_hint: str) -> None:
        self.stores: list[TracedStore] = []
        self.loads: dict[Buffer, set[ElementIndex]] = defaultdict(set)
        self._nest, self._error_hint, self._remaining_statement_count = nest, error_hint, MAX_STATEMENTS
        self._variables: dict[Var, int | None] = dict(sizes)
        self._memory: dict[Buffer, dict[ElementIndex, int | None]] = defaultdict(dict)
        self._loop_stack: list[For] = []
        self._get_postorder = cache(lambda roots: list(iterate_postorder(roots)))
        self._get_reads = cache(self._collect_tensor_reads)

    def run_block(self, block: Block) -> None:
        if self._estimate_statement_count(block) > self._remaining_statement_count:
            raise self._create_limit_error()
        self._execute_block(block, is_unconditional=True)

    def evaluate_nodes(self, nodes: Sequence[Node]) -> ElementIndex:
        node_values: dict[Node, int | None] = {}
        for node in self._get_postorder(tuple(nodes)):
            node_values[node] = self._evaluate_node(node, tuple([node_values[arg] for arg in node.args]))
        return tuple([node_values[node] for node in nodes])

    def evaluate_shape(self, tensor: Buffer) -> tuple[int, ...]:
        return tuple(max(extent or 0, 0) for extent in self.evaluate_nodes(tensor.shape))

    def _create_limit_error(self) -> ScheduleError:
        return ScheduleError(
            f"cannot draw {self._nest.stage.name}\n  The trace would have more than {MAX_STATEMENTS:,} statements,"
            f" which is the limit.\n  Legal instead: {self._error_hint}."
        )

    def _estimate_statement_count(self, block: Block) -> int:
        """Count the statements that `block` executes if all guards are true and loops of unknown extent run once."""
        statement_count = 0
        for stmt in block:
            start, stop = self.evaluate_nodes([stmt.start, stmt.stop]) if isinstance(stmt, For) else (None, None)
            trip_count = 1 if start is None or stop is None else max(stop - start, 0)
            statement_count += 1 + trip_count * sum(map(self._estimate_statement_count, get_child_blocks(stmt)))
        return statement_count

    def _evaluate_node(self, node: Node, args: ElementIndex) -> int | None:
        if node.dtype.is_float:
            return None
        if isinstance(node, Constant):
            return int(node.value)
        if isinstance(node, Var):
            return self._variables.get(node)
        if isinstance(node, Load):
            return self._memory[node.buffer].get(args)
        if node.op == "select" and args[0] is not None:
            return args[1] if args[0] else args[2]
        if node.op == "and" and 0 in args:
            return 0
        known_args = [arg for arg in args if arg is not None]
        return fold_constants(node.op, node.dtype, known_args) if len(known_args) == len(args) else None

    def _execute_block(self, block: Block, is_unconditional: bool) -> None:
        self._remaining_statement_count -= len(block)
        if self._remaining_statement_count < 0:
            raise self._create_limit_error()
        for stmt in block:
            self._record_loads(stmt)
            match stmt:
                case Assign():
                    self._execute_assign(stmt, is_unconditional)
                case For():
                    self._execute_loop(stmt, is_unconditional)
                case While():
                    self._execute_unknown_iteration(stmt.body)
                case If():
                    (condition,) = self.evaluate_nodes([stmt.cond])
                    for branch in (
                        get_child_blocks(stmt) if condition is None else [stmt.body if condition else stmt.else_body]
                    ):
                        self._execute_block(branch, is_unconditional and condition is not None)
                case Allocate() | BoundsCheck() | Prefetch():
                    pass  # These statements do not affect which elements are accessed.
                case _:
                    raise create_unsupported_statement_error("the access tracer", stmt)

    def _execute_loop(self, loop: For, is_unconditional: bool) -> None:
        start, stop = self.evaluate_nodes([loop.start, loop.stop])
        self._loop_stack.append(loop)
        if start is None or stop is None:
            self._execute_unknown_iteration(loop.body)
        else:
            for value in range(start, stop):
                self._variables[loop.var] = value
                self._execute_block(loop.body, is_unconditional)
        self._loop_stack.pop()
        self._variables.pop(loop.var, None)

    def _execute_unknown_iteration(self, body: Block) -> None:
        for buffer in collect_written_buffers(body):
            self._memory[buffer].clear()
        self._execute_block(body, is_unconditional=False)

    def _execute_assign(self, stmt: Assign, is_unconditional: bool) -> None:
        tensors, tracked_values = self._nest.tensors, {}
        for target_index, target in enumerate(stmt.targets):
            if target.buffer in tensors:
                loops = tuple((loop.kind, self._variables.get(loop.var)) for loop in self._loop_stack)
                self.stores.append(TracedStore(target.buffer, self.evaluate_nodes(target.args), loops))
            elif self._affects_control_flow(target.buffer):
                value = self.evaluate_nodes([stmt.values[target_index]])[0] if is_unconditional else None
                tracked_values[target.buffer, self.evaluate_nodes(target.args)] = value
        for (buffer, element_index), value in tracked_values.items():
            self._memory[buffer][element_index] = value

    def _affects_control_flow(self, buffer: Buffer) -> bool:
        """Return whether to track the values of `buffer`: sliding-window state, or a condition stored in a scalar."""
        is_condition = buffer.dtype is BOOL and not buffer.shape
        return is_condition or buffer in self._nest.window_state_buffers or buffer in self._nest.window_cursors

    def _record_loads(self, stmt: Stmt) -> None:
        for read in self._get_reads(stmt):
            if 0 not in self.evaluate_nodes(read.guards):
                self.loads[read.load.buffer].add(self.evaluate_nodes(read.load.args))

    def _collect_tensor_reads(self, stmt: Stmt) -> list[GuardedRead]:
        roots = [stmt.cond] if isinstance(stmt, If | While) else []
        if isinstance(stmt, Assign):
            roots = [*stmt.values, *(index for target in stmt.targets for index in target.args)]
        return [read for read in collect_guarded_reads(roots) if read.load.buffer in self._nest.tensors]
