"""The loop IR: the output of lowering a schedule, and the input of every back end.

Statements are scalar. The body of a `vectorized` loop runs in lockstep, one lane per iteration; a buffer allocated
inside it is private to each lane. A buffer of shape () is a mutable scalar.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, assert_never

from texpr.ir.expr import FALSE, TRUE, Buffer, Load, Node, Var, as_load
from texpr.ir.simplify import map_loads, simplify_node, substitute_variables
from texpr.ir.stage import Precondition

type LoopKind = Literal["serial", "parallel", "vectorized", "unrolled"]


@dataclass(frozen=True, eq=False)
class For:
    var: Var
    start: Node
    stop: Node
    body: Block
    kind: LoopKind = "serial"
    speculate: bool = False

    @property
    def trip_count(self) -> int | None:
        if self.start.is_const and self.stop.is_const:
            return max(int(self.stop.integer_value - self.start.integer_value), 0)
        return None


@dataclass(frozen=True, eq=False)
class While:
    cond: Node
    body: Block


@dataclass(frozen=True, eq=False)
class If:
    cond: Node
    body: Block
    else_body: Block = ()


@dataclass(frozen=True, eq=False)
class Assign:
    """Evaluates all `values`, then stores them to the elements that the load nodes `targets` address."""

    targets: tuple[Load, ...]
    values: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Allocate:
    """Allocates `buffer`, uninitialized, until the end of the enclosing block."""

    buffer: Buffer


@dataclass(frozen=True, eq=False)
class BoundsCheck:
    """Where `failure_cond` holds, the kernel exits with a `BoundsError` that reports `index` and `extent`."""

    failure_cond: Node
    index: Node
    extent: Node
    access_description: str


@dataclass(frozen=True, eq=False)
class Prefetch:
    """A hint that `element`, which may be out of bounds, will be loaded soon."""

    element: Load


@dataclass(frozen=True, eq=False)
class TileAssign:
    """An assignment for every point of `axes` where `cond` holds, in any order. Only accelerator targets use it.

    `values` may contain reductions. `instruction` is the instruction that `tensorize` requested.
    """

    axes: tuple[Var, ...]
    cond: Node
    targets: tuple[Load, ...]
    values: tuple[Node, ...]
    instruction: str = ""


@dataclass(frozen=True, eq=False)
class SortStatement:
    """A stable sort of `key` over `slice_axis` by target-specific instructions. `targets` depend on `position`."""

    slice_axis: Var
    key: Node
    position: Var
    targets: tuple[Load, ...]
    fields: tuple[str, ...]
    descending: bool


class StatementDescription(NamedTuple):
    """How a `TargetStatement` is printed: as a call of `name`, or a `with` statement if it has a `body`."""

    name: str
    operands: Sequence[Node | str] = ()
    body: Block = ()


class TargetStatement:
    """The base class of target-specific statements, which are opaque to the functions in this module."""

    def describe_statement(self) -> StatementDescription:
        return StatementDescription(type(self).__name__)


type Stmt = For | While | If | Assign | Allocate | BoundsCheck | Prefetch | TileAssign | SortStatement | TargetStatement
type Block = tuple[Stmt, ...]


@dataclass(frozen=True, eq=False)
class Program:
    """A lowered schedule. `sources` are the placeholders and constants that it reads."""

    sources: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    preconditions: tuple[Precondition, ...]
    body: Block


def get_expressions(stmt: Stmt) -> tuple[Node, ...]:
    """Return the expressions of `stmt`, excluding those of nested statements."""
    match stmt:
        case Assign():
            return stmt.targets + stmt.values
        case For():
            return stmt.start, stmt.stop
        case While() | If():
            return (stmt.cond,)
        case BoundsCheck():
            return stmt.failure_cond, stmt.index, stmt.extent
        case Prefetch():
            return (stmt.element,)
        case TileAssign():
            return stmt.cond, *stmt.targets, *stmt.values
        case SortStatement():
            return stmt.key, *stmt.targets
        case Allocate() | TargetStatement():
            return ()
    assert_never(stmt)


def get_child_blocks(stmt: Stmt) -> tuple[Block, ...]:
    if isinstance(stmt, If):
        return stmt.body, stmt.else_body
    return (stmt.body,) if isinstance(stmt, For | While) else ()


def iterate_statements(block: Iterable[Stmt]) -> Iterator[Stmt]:
    """Yield every statement in `block`, including nested ones, in preorder."""
    stack = list(block)[::-1]
    while stack:
        stmt = stack.pop()
        yield stmt
        for child_block in reversed(get_child_blocks(stmt)):
            stack.extend(reversed(child_block))


def collect_expressions(block: Iterable[Stmt]) -> list[Node]:
    return [node for stmt in iterate_statements(block) for node in get_expressions(stmt)]


def collect_written_buffers(block: Iterable[Stmt]) -> set[Buffer]:
    stores = (stmt for stmt in iterate_statements(block) if isinstance(stmt, Assign | TileAssign | SortStatement))
    return {target.buffer for stmt in stores for target in stmt.targets}


def create_if(cond: Node, body: Iterable[Stmt], else_body: Block = ()) -> Block:
    """Return a block with an `If` on `cond`. The `If` is elided if `cond` is constant or both branches are empty."""
    cond, body = simplify_node(cond), tuple(body)
    if cond is TRUE or cond is FALSE:
        return body if cond is TRUE else else_body
    inner_stmt = body[0] if len(body) == 1 and not else_body else None
    # `and` evaluates both operands, so an inner condition with a load must remain under the outer guard.
    if isinstance(inner_stmt, If) and not inner_stmt.else_body and not inner_stmt.cond.has_load:
        return (If(simplify_node(cond & inner_stmt.cond), inner_stmt.body),)
    return (If(cond, body, else_body),) if body or else_body else ()


def map_child_blocks(stmt: Stmt, rewrite_block: Callable[[Block], Block]) -> Block:
    """Return `stmt` with `rewrite_block` applied to its child blocks, or an empty block if they become empty."""
    if isinstance(stmt, If):
        body = rewrite_block(stmt.body) if stmt.cond is not FALSE else ()
        return create_if(stmt.cond, body, rewrite_block(stmt.else_body) if stmt.cond is not TRUE else ())
    if isinstance(stmt, For | While):
        body = () if isinstance(stmt, For) and stmt.trip_count == 0 else rewrite_block(stmt.body)
        return (replace(stmt, body=body),) if body else ()
    return (stmt,)


def rewrite_statements(block: Block, rewrite_statement: Callable[[Stmt], Iterable[Stmt]]) -> Block:
    """Rebuild `block` bottom-up, calling `rewrite_statement` on each statement after rewriting its child blocks."""
    rebuilt_stmts: list[Stmt] = []
    for stmt in block:
        for rebuilt_stmt in map_child_blocks(stmt, lambda body: rewrite_statements(body, rewrite_statement)):
            is_hoisted = isinstance(stmt, If) and stmt.cond.is_const
            rebuilt_stmts.extend((rebuilt_stmt,) if is_hoisted else rewrite_statement(rebuilt_stmt))
    return tuple(rebuilt_stmts)


def replace_expressions(stmt: Stmt, nodes: Sequence[Node]) -> Stmt:
    match stmt:
        case Assign():
            return Assign(tuple(map(as_load, nodes[: len(stmt.targets)])), tuple(nodes[len(stmt.targets) :]))
        case For():
            return replace(stmt, start=nodes[0], stop=nodes[1])
        case While() | If():
            return replace(stmt, cond=nodes[0])
        case BoundsCheck():
            return BoundsCheck(nodes[0], nodes[1], nodes[2], stmt.access_description)
        case Prefetch():
            return Prefetch(as_load(nodes[0]))
        case TileAssign():
            values_start = 1 + len(stmt.targets)
            return replace(
                stmt,
                cond=nodes[0],
                targets=tuple(map(as_load, nodes[1:values_start])),
                values=tuple(nodes[values_start:]),
            )
        case SortStatement():
            return replace(stmt, key=nodes[0], targets=tuple(map(as_load, nodes[1:])))
        case Allocate() | TargetStatement():
            return stmt
    assert_never(stmt)


def map_expressions(block: Block, rewrite_expressions: Callable[[Sequence[Node]], Sequence[Node]]) -> Block:
    """Call `rewrite_expressions` once on all expressions of `block`, and remove statements that become dead."""
    original_nodes = list(dict.fromkeys(collect_expressions(block)))
    replacements = dict(zip(original_nodes, rewrite_expressions(original_nodes)))

    def rebuild_block(body: Block) -> Block:
        rewritten_stmts = (
            replace_expressions(stmt, [replacements[node] for node in get_expressions(stmt)]) for stmt in body
        )
        live_stmts = (
            stmt for stmt in rewritten_stmts if not (isinstance(stmt, BoundsCheck) and stmt.failure_cond is FALSE)
        )
        return tuple(rebuilt_stmt for stmt in live_stmts for rebuilt_stmt in map_child_blocks(stmt, rebuild_block))

    return rebuild_block(block)


def substitute_in_block(block: Block, var: Var, value: Node) -> Block:
    return map_expressions(block, lambda nodes: substitute_variables(nodes, {var: value}))


def replace_buffers(
    block: Block, replacements: Mapping[Buffer, Buffer], compute_indices: Callable[[Load], Sequence[Node]]
) -> Block:
    """Return `block` with allocations and accesses redirected from the keys of `replacements` to its values.

    `compute_indices` maps each access to its indices in the replacement buffer.
    """

    def rewrite_load(load: Load) -> Node:
        return replacements[load.buffer][compute_indices(load)] if load.buffer in replacements else load

    def rewrite_allocation(stmt: Stmt) -> Block:
        return (Allocate(replacements.get(stmt.buffer, stmt.buffer)) if isinstance(stmt, Allocate) else stmt,)

    return (
        rewrite_statements(map_expressions(block, lambda nodes: map_loads(nodes, rewrite_load)), rewrite_allocation)
        if replacements
        else block
    )
