"""Checks that definitions and loop nests are well formed. With `TEXPR_VERIFY_IR=1`, it runs after every pass."""

import os
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import assert_never

from texpr.errors import IRError
from texpr.ir.dtypes import BOOL, INT64, DType
from texpr.ir.expr import Buffer, Load, Node, Var, is_size, iterate_postorder, sort_nodes
from texpr.ir.op_table import OpLevel, get_op_definition
from texpr.ir.printer import format_expression
from texpr.ir.reduction import Reduce, Reduction, ReductionItem
from texpr.ir.stage import Scan, Scatter, SliceStage, Sort, Stage
from texpr.ir.statements import (
    Allocate,
    Assign,
    Block,
    BoundsCheck,
    For,
    If,
    Prefetch,
    Program,
    SortStatement,
    Stmt,
    TargetStatement,
    TileAssign,
    While,
)

_NO_BUFFERS: frozenset[Buffer] = frozenset()


def is_verification_enabled() -> bool:
    return os.environ.get("TEXPR_VERIFY_IR", "") not in ("", "0")


def verify_definition(stages: Iterable[Stage]) -> None:
    """Raise `IRError` if one of `stages` is malformed."""
    verifier = _ExpressionVerifier(("definition",))
    for stage in stages:
        with add_error_context(f"in the definition of {stage.name}"):
            _verify_stage(stage, verifier)


def verify_program(program: Program, may_have_failures: bool = False) -> None:
    """Raise `IRError` if `program` is malformed.

    `may_have_failures` allows `fail` nodes, which are legal until they are converted to `BoundsCheck` statements.
    """
    verifier = BlockVerifier(program.sources, program.outputs, illegal_ops=() if may_have_failures else ("fail",))
    verifier.verify_block(program.body)


@contextmanager
def add_error_context(context: str) -> Iterator[None]:
    """Prefix the message of an `IRError` with `context`."""
    try:
        yield
    except IRError as error:
        raise IRError(f"{context}: {error}") from None


class _ExpressionVerifier:
    """Checks the properties of nodes that do not depend on their scope, once for each node."""

    def __init__(self, levels: Container[OpLevel], illegal_ops: Container[str] = ()) -> None:
        self._levels, self._illegal_ops = levels, illegal_ops
        self._loaded_buffers: dict[Node, frozenset[Buffer]] = {}

    def verify_expression(self, root: Node) -> frozenset[Buffer]:
        """Verify the nodes under `root`, and return the buffers that they load."""
        loaded_buffers = self._loaded_buffers
        if root not in loaded_buffers:
            for node in iterate_postorder([root], lambda node: node not in loaded_buffers):
                self._verify_node(node)
                buffers = frozenset((node.buffer,)) if isinstance(node, Load) else _NO_BUFFERS
                for arg in _get_evaluated_operands(node) if node.has_load else ():
                    if not loaded_buffers[arg] <= buffers:
                        buffers = buffers | loaded_buffers[arg] if buffers else loaded_buffers[arg]
                loaded_buffers[node] = buffers
        if isinstance(root, Reduce):
            raise IRError(f"a reduce node is a tuple, so only an item node can use it, got the root {root!r}")
        return loaded_buffers[root]

    def _verify_node(self, node: Node) -> None:
        definition, operand_types = get_op_definition(node.op), [arg.dtype for arg in node.args]
        if definition.level not in self._levels or node.op in self._illegal_ops:
            raise IRError(f"the op {node.op!r} is not legal at this level of the IR")
        if definition.arity not in (None, len(node.args)):
            raise IRError(f"the op {node.op!r} takes {definition.arity} operands, got {len(node.args)}")
        if not definition.type_rule(node.dtype, operand_types):
            raise IRError(f"the op {node.op!r} is not defined for the types {operand_types} -> {node.dtype}")
        if isinstance(node, ReductionItem):
            _verify_item(node)
            return
        for arg in node.args:
            if isinstance(arg, Reduce):
                raise IRError(f"a reduce node is a tuple, so only an item node can use it, got {node.op!r}")
        if isinstance(node, Load) and len(node.args) != len(node.buffer.shape):
            raise IRError(
                f"{node.buffer.name} has rank {len(node.buffer.shape)}, but is accessed with {len(node.args)} indices"
            )
        if isinstance(node, Reduce):
            _verify_reduction(node)


def _get_evaluated_operands(node: Node) -> Sequence[Node]:
    """Return the operands of `node`, without the terms of an empty reduction, whose producers are not computed."""
    if isinstance(node, Reduce) and any(axis.extent.hi <= 0 for axis in node.reducer.axes):
        return Reduction.from_node(node).identity
    return node.args


def _verify_item(item: ReductionItem) -> None:
    (reduce_node,) = item.args
    if not isinstance(reduce_node, Reduce) or item.index not in range(len(reduce_node.reducer.accumulators)):
        raise IRError(
            f"the operand of an item node must be a reduction with a result {item.index}, got {reduce_node!r}"
        )
    _verify_types("the reduction result", [item], [reduce_node.reducer.accumulators[item.index].dtype])


def _verify_reduction(node: Reduce) -> None:
    reducer = node.reducer
    if len(node.args) != (operand_count := 1 + len(reducer.items) + 2 * len(reducer.accumulators)):
        raise IRError(f"the {reducer.kind} reduction takes {operand_count} operands, got {len(node.args)}")
    reduction, accumulator_types = Reduction.from_node(node), [var.dtype for var in reducer.accumulators]
    _verify_types("the reduction mask", [reduction.where], [BOOL])
    _verify_types("the reduction terms", reduction.terms, [var.dtype for var in reducer.items])
    _verify_types("the reduction identity", reduction.identity, accumulator_types)
    _verify_types("the reduction combiner", reduction.combine, accumulator_types)
    for operand in (reduction.where, *reduction.terms, *reduction.identity):
        if not operand.free_variables.isdisjoint((*reducer.accumulators, *reducer.items)):
            raise IRError(f"only the combiner can use a reducer's variables, got {format_expression(operand)}")


def _verify_types(description: str, nodes: Sequence[Node], expected_types: Sequence[DType]) -> None:
    if (actual_types := [node.dtype for node in nodes]) != list(expected_types):
        raise IRError(f"{description} must have the types {list(expected_types)}, got {actual_types}")


def _verify_variable_scope(root: Node, bound_variables: Iterable[Var]) -> None:
    if unbound_variables := [var for var in root.free_variables.difference(bound_variables) if not is_size(var)]:
        names = ", ".join(map(format_expression, sort_nodes(unbound_variables)))
        raise IRError(f"the variable {names} is not in scope in {format_expression(root)}")


def _verify_stage(stage: Stage, verifier: _ExpressionVerifier) -> None:
    slice_axes = (*stage.loop_axes, stage.slice_axis) if isinstance(stage, SliceStage) else stage.axes
    slice_axes = (*stage.axes, stage.slice_axis, stage.state) if isinstance(stage, Scan) else slice_axes
    for index, value in enumerate(stage.body):
        verifier.verify_expression(value)
        is_initial_value = isinstance(stage, Scatter) and index == 0
        _verify_variable_scope(value, stage.axes if is_initial_value else slice_axes)
    for precondition in stage.preconditions:
        verifier.verify_expression(precondition.cond)
        _verify_variable_scope(precondition.cond, ())
        _verify_types("a precondition", [precondition.cond], [BOOL])
    for output_buffer in stage.outputs:
        if len(output_buffer.shape) != len(stage.axes):
            raise IRError(
                f"the output {output_buffer.name} has rank {len(output_buffer.shape)},"
                f" but the stage has {len(stage.axes)} axes"
            )
    _verify_body_types(stage)


def _verify_body_types(stage: Stage) -> None:
    output_types = [output_buffer.dtype for output_buffer in stage.outputs]
    if isinstance(stage, Sort):
        value_types = [dtype for dtype, field in zip(output_types, stage.fields) if field == "values"]
        _verify_types("the sort keys", stage.body, value_types or [key.dtype for key in stage.body[:1]])
    elif isinstance(stage, Scan):
        _verify_types("the scan operands", stage.body, [stage.state.dtype, stage.state.dtype, *output_types])
    elif isinstance(stage, Scatter):
        (dtype,) = output_types
        _verify_types("the scatter operands", stage.body, [dtype, BOOL, INT64, dtype.arithmetic_dtype])
    else:
        _verify_types("the body", stage.body, output_types)


class BlockVerifier:
    """Checks statements. A back end subclasses it to check the contents of its `TargetStatement` classes."""

    def __init__(
        self,
        sources: Iterable[Buffer],
        outputs: Iterable[Buffer],
        levels: Container[OpLevel] = ("definition", "loop"),
        illegal_ops: Iterable[str] = (),
    ) -> None:
        """`sources` and `outputs` are the buffers that need no allocation. Only ops of `levels` are legal."""
        self.buffers = {*sources, *outputs}
        self.variables: set[Var] = set()
        self._read_only_buffers = self.buffers.difference(outputs)
        # Only the expressions of a tile can contain reductions.
        self._tile_verifier = _ExpressionVerifier(levels, {*illegal_ops})
        self._scalar_verifier = _ExpressionVerifier(levels, {*illegal_ops, "reduce"})

    def is_allocated(self, buffer: Buffer) -> bool:
        return buffer in self.buffers or buffer.is_constant

    def verify_target_statement(self, stmt: TargetStatement) -> None:
        """Verify `stmt`. By default it is opaque."""

    @contextmanager
    def bind_variables(self, variables: Iterable[Var]) -> Iterator[None]:
        outer_variables, self.variables = self.variables, self.variables.union(variables)
        yield
        self.variables = outer_variables

    def verify_block(self, body: Block) -> None:
        allocated_buffers = []
        for stmt in body:
            self._verify_statement(stmt)
            if isinstance(stmt, Allocate) and stmt.buffer not in self.buffers:
                self.buffers.add(stmt.buffer)
                allocated_buffers.append(stmt.buffer)
        self.buffers.difference_update(allocated_buffers)

    def verify_expressions(self, roots: Iterable[Node], is_in_tile: bool = False) -> None:
        verifier = self._tile_verifier if is_in_tile else self._scalar_verifier
        for root in roots:
            for buffer in verifier.verify_expression(root):
                if not self.is_allocated(buffer):
                    raise IRError(f"the buffer {buffer.name} is not allocated in {format_expression(root)}")
            _verify_variable_scope(root, self.variables)

    def _verify_typed_expressions(self, description: str, nodes: Sequence[Node], dtype: DType) -> None:
        self.verify_expressions(nodes)
        _verify_types(description, nodes, [dtype] * len(nodes))

    def _verify_statement(self, stmt: Stmt) -> None:
        match stmt:
            case Assign():
                self.verify_expressions((*stmt.targets, *stmt.values))
                self._verify_stores(stmt.targets, stmt.values)
            case For():
                self._verify_typed_expressions("the loop bounds", (stmt.start, stmt.stop), INT64)
                with self._bind_loop_variables([stmt.var]):
                    self.verify_block(stmt.body)
            case If() | While():
                self._verify_typed_expressions("the condition", [stmt.cond], BOOL)
                self.verify_block(stmt.body)
                self.verify_block(stmt.else_body if isinstance(stmt, If) else ())
            case Allocate():
                self._verify_typed_expressions(f"the shape of {stmt.buffer.name}", stmt.buffer.shape, INT64)
            case BoundsCheck():
                self._verify_typed_expressions("the failure condition", [stmt.failure_cond], BOOL)
                self._verify_typed_expressions("the checked index and extent", (stmt.index, stmt.extent), INT64)
            case Prefetch():
                self.verify_expressions([stmt.element])
                _verify_is_load(stmt.element)
            case TileAssign():
                with self._bind_loop_variables(stmt.axes):
                    self._verify_typed_expressions("the tile condition", [stmt.cond], BOOL)
                    self.verify_expressions((*stmt.targets, *stmt.values), is_in_tile=True)
                self._verify_stores(stmt.targets, stmt.values)
            case SortStatement():
                with self._bind_loop_variables([stmt.slice_axis]):
                    self.verify_expressions([stmt.key], is_in_tile=True)
                with self._bind_loop_variables([stmt.position]):
                    self.verify_expressions(stmt.targets)
                self._verify_targets(stmt.targets)
            case TargetStatement():
                self.verify_target_statement(stmt)
            case _:
                assert_never(stmt)

    @contextmanager
    def _bind_loop_variables(self, variables: Sequence[Var]) -> Iterator[None]:
        for var in variables:
            if not isinstance(var, Var) or var.dtype is not INT64:
                raise IRError(f"a loop variable must be an int64 variable, got {var!r}")
            if var in self.variables:
                raise IRError(f"the variable {var.name} is already bound by an enclosing loop")
        with self.bind_variables(variables):
            yield

    def _verify_stores(self, targets: Sequence[Load], values: Sequence[Node]) -> None:
        self._verify_targets(targets)
        _verify_types("the stored values", values, [target.dtype for target in targets])

    def _verify_targets(self, targets: Sequence[Load]) -> None:
        for target in targets:
            buffer = _verify_is_load(target).buffer
            if buffer in self._read_only_buffers or buffer.is_constant:
                raise IRError(f"the buffer {buffer.name} is read-only, but is assigned")


def _verify_is_load(node: Node) -> Load:
    if not isinstance(node, Load):
        raise IRError(f"expected a buffer element, got {format_expression(node)}")
    return node
