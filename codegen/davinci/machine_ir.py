"""Machine IR, the output of instruction selection: the loop IR with instruction calls on flat buffers."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from operator import and_

from texpr.codegen.accelerator.rounding import round_up
from texpr.codegen.davinci.instructions import INSTRUCTIONS
from texpr.codegen.davinci.machine import BLOCK_BYTES, MAX_CORES
from texpr.ir.affine import get_affine_form
from texpr.ir.builder import BlockBuilder
from texpr.ir.constant_folding import fold_at_point
from texpr.ir.dtypes import UINT64, DType
from texpr.ir.expr import ZERO, Buffer, Load, Node, Operand, Var, create_const, create_loop_variable
from texpr.ir.printer import format_expression
from texpr.ir.simplify import create_ceil_div, simplify_node
from texpr.ir.statements import Allocate, Block, For, LoopKind, StatementDescription, Stmt, TargetStatement, create_if

CORE_INDEX, CORE_COUNT = (
    create_loop_variable("block_idx", 0, MAX_CORES - 1),
    create_loop_variable("block_num", 1, MAX_CORES),
)
CHUNK_LOOP_NAME = "chunk"
"""The variable name of a loop over equal-sized chunks, of which the last may be shorter."""
_MAX_ESTIMATED_VALUE = 2**16
"""The upper bound that cost estimates assume for a data-dependent value."""


@dataclass(eq=False, repr=False)
class FlatBuffer(Buffer):
    """A one-dimensional buffer. A pointer operand is represented as a load of the element that it addresses."""

    parent: FlatBuffer | None = None  # The parent of an alias is the buffer with the allocated dtype.
    shared_buffer: Buffer | None = None  # `shared_buffer` is the unflattened buffer, if all cores share it.
    aliases: dict[DType, FlatBuffer] = field(default_factory=dict)
    is_temporary: bool = False  # Instruction selection, not the schedule, created the buffer.
    is_zero_initialized: bool = False  # Instructions read the buffer's unwritten padding.
    is_block_broadcast: bool = False  # All lanes of a block hold the same value.
    is_read_only: bool = False  # The kernel does not write the buffer.
    is_written_once: bool = False  # The buffer is an output that the kernel does not read.
    is_contended: bool = False  # Other cores write the buffer concurrently, so reads must exclude extra elements.

    @property
    def root(self) -> FlatBuffer:
        return self.parent or self

    @property
    def padded_bytes(self) -> int:
        return round_up(max(self.element_count or 0, 1) * self.dtype.size_bytes, BLOCK_BYTES)

    def get_alias(self, dtype: DType) -> FlatBuffer:
        root = self.root
        if dtype is not root.dtype and dtype not in root.aliases:
            shape = (create_const(root.padded_bytes // dtype.size_bytes),)
            root.aliases[dtype] = FlatBuffer(root.name, shape, dtype, scope=root.scope, parent=root)
        return root.aliases.get(dtype, root)


@dataclass(frozen=True, eq=False)
class AddressList:
    """An array of addresses: that of each of `elements`, or of its single entry for each value of `index`."""

    elements: tuple[Load, ...]
    is_written: bool = False
    index: Var | None = None


type Argument = Node | int | str | AddressList


@dataclass(frozen=True, eq=False)
class InstructionCall(TargetStatement):
    name: str
    operands: tuple[Argument, ...]

    def describe_statement(self) -> StatementDescription:
        return StatementDescription(self.name, list(map(_describe_argument, self.operands)))


def _describe_argument(argument: Argument) -> Node | str:
    if isinstance(argument, AddressList):
        return f"[{', '.join(map(format_expression, argument.elements))}]"
    return argument if isinstance(argument, Node) else str(argument)


@dataclass(frozen=True, eq=False)
class IssueGroup(TargetStatement):
    """The calls for one step of a statement. They are independent, so no flag is inserted between them."""

    body: Block
    annotations: dict[str, str]

    def describe_statement(self) -> StatementDescription:
        return StatementDescription("issue_group", [self.annotations["Insn_type"]], self.body)


@dataclass(frozen=True, eq=False)
class PipelinedLoad(TargetStatement):
    """Loads for the iteration `var = value`. If `phase` is 1, they write the inactive half of each double buffer."""

    var: Var
    value: Node
    cond: Node
    body: Block
    phase: int

    def describe_statement(self) -> StatementDescription:
        return StatementDescription("pipelined_load", [self.var, self.value, self.cond, str(self.phase)], self.body)


@dataclass(frozen=True, eq=False)
class BufferSwap(TargetStatement):
    """The end of a double-buffered iteration: toggles `phase_register`, which selects each buffer's active half."""

    phase_register: Node
    buffers: frozenset[FlatBuffer]
    reserved_buffers: frozenset[FlatBuffer]  # These single buffers share no memory, so their stores cause no stalls.

    def describe_statement(self) -> StatementDescription:
        return StatementDescription("swap_buffers", [self.phase_register, *sorted(b.name for b in self.buffers)])


type CachedLoad = tuple[Load, Sequence[Var]]
"""A view of the UB copy of an input, and the variables that index it."""


class MachineIRBuilder(BlockBuilder):
    def __init__(self) -> None:
        super().__init__()
        self.load_cache: ChainMap[object, CachedLoad] = ChainMap()  # Each entry is scoped to its block.

    @contextmanager
    def _open_block(self) -> Iterator[list[Stmt]]:
        self.load_cache = self.load_cache.new_child()
        with super()._open_block() as body:
            yield body
        self.load_cache = self.load_cache.parents

    def allocate_scratch_buffer(self, name: str, dtype: DType, element_count: int, scope: str = "ub") -> FlatBuffer:
        buffer = FlatBuffer(name, (create_const(element_count),), dtype, scope=scope, is_temporary=True)
        self.emit_statements(Allocate(buffer))
        return buffer

    def emit_call(self, name: str, *operands: Argument) -> None:
        assert len(operands) == len(INSTRUCTIONS[name].operands), name
        self.emit_statements(
            InstructionCall(
                name, tuple(simplify_node(operand) if isinstance(operand, Node) else operand for operand in operands)
            )
        )

    def emit_mask(self, start: Operand, stop: Operand, *bit_masks: Node) -> None:
        """Set the vector mask to lanes [`start`, `stop`), with each mask word ANDed with all `bit_masks`."""
        words = [create_mask_word(simplify_node(start), simplify_node(stop), first_bit) for first_bit in (64, 0)]
        self.emit_call("set_vector_mask", *(reduce(and_, bit_masks, word) for word in words))

    @contextmanager
    def emit_issue_group(self, cond: Node, kind: str, **annotations: str) -> Iterator[None]:
        with self._open_block() as body:
            yield
        if guarded_body := create_if(cond, body):
            self.emit_statements(IssueGroup(guarded_body, {"Insn_type": kind, **annotations}))

    @contextmanager
    def emit_for(self, name: str, trip_count: Operand, kind: LoopKind = "serial") -> Iterator[Node]:
        trip_count = simplify_node(trip_count)
        if trip_count.hi <= 1:
            with self.emit_if(trip_count > 0):
                yield ZERO
        else:
            with self.emit_range_loop(var := create_loop_variable(name, 0, trip_count.hi - 1), ZERO, trip_count):
                yield var

    @contextmanager
    def emit_range_loop(self, var: Var, start: Node, stop: Node) -> Iterator[None]:
        with self._open_block() as body:
            yield
        self.emit_statements(*[For(var, start, stop, tuple(body))] * bool(body))

    @contextmanager
    def emit_chunk_loop(self, item_count: Node, max_length: int) -> Iterator[tuple[Node, Node]]:
        """Loop over `item_count` items in chunks of at most `max_length`, and yield the chunk's start and length."""
        if item_count.hi <= max_length:
            yield ZERO, item_count
        else:
            with self.emit_for(CHUNK_LOOP_NAME, create_ceil_div(item_count, max_length)) as chunk_index:
                yield (
                    simplify_node(chunk_index * max_length),
                    simplify_node((item_count - chunk_index * max_length).min(max_length)),
                )

    @contextmanager
    def capture_statements(self) -> Iterator[list[Stmt]]:
        """Collect the statements emitted in this context, without adding them to the enclosing block."""
        with self._open_block() as body:
            yield body


def create_mask_word(start: Node, stop: Node, first_bit: int = 0) -> Node:
    """Return the 64 bits at `first_bit` of a mask whose bits [`start`, `stop`) are set."""
    if start.is_const and stop.is_const:
        start_bit_value, stop_bit_value = (
            1 << min(max(bound.integer_value - first_bit, 0), 64) for bound in (start, stop)
        )
        return create_const(max(stop_bit_value - start_bit_value, 0), UINT64)

    def create_prefix_mask(bit_count: Node) -> Node:
        return (create_const(1, UINT64) << (bit_count - first_bit).max(0).min(64).cast(UINT64)) - 1

    return simplify_node(
        create_prefix_mask(stop)
        if simplify_node(start).hi <= first_bit
        else create_prefix_mask(stop) & ~create_prefix_mask(start)
    )


def create_block_mask_word(start: Node, stop: Node, dtype: DType) -> Node:
    """Return a mask word that enables lanes [`start`, `stop`) of every block of `dtype` elements."""
    first_lane_mask = sum(1 << bit for bit in range(0, 64, get_block_lane_count(dtype)))
    return create_mask_word(start, stop) * create_const(first_lane_mask, UINT64)


def get_block_lane_count(dtype: DType) -> int:
    return BLOCK_BYTES // dtype.size_bytes


def get_flat_buffer(load: Load) -> FlatBuffer:
    """Return the buffer of `load`, which must have been flattened."""
    if not isinstance(load.buffer, FlatBuffer):
        raise TypeError(f"load.buffer must be a FlatBuffer, got the {type(load.buffer).__name__} {load.buffer.name}")
    return load.buffer


def offset_address(load: Load, offset: Operand) -> Load:
    is_zero_offset = offset is ZERO or (isinstance(offset, int) and not offset)
    return simplify_node(load if is_zero_offset else load.buffer[load.args[0] + offset])


def reinterpret_address(load: Load, dtype: DType) -> Load:
    """Return the address of `load` as an element of `dtype`, which must be no wider than `load.dtype`."""
    return simplify_node(
        get_flat_buffer(load).get_alias(dtype)[load.args[0] * (load.dtype.size_bytes // dtype.size_bytes)]
    )


def get_stride(load: Load, var: Var | None) -> int:
    return get_affine_form(load.args[0]).terms.get(var, 0) if load.args and var is not None else 0


def is_multiple(value: Node, divisor: int) -> bool:
    return value.integer_value % divisor == 0 if value.is_const else simplify_node(value % divisor) is ZERO


def estimate_value(value: Operand, loop_values: Mapping[Var, int] | None = None) -> int:
    """Evaluate `value` for cost estimates: at `loop_values`, with other loop variables at their midpoints."""
    node = simplify_node(value)
    if node.is_const:
        return node.integer_value
    folded_value = fold_at_point(
        node, {**{var: (var.lo + var.hi) // 2 for var in node.free_variables}, CORE_INDEX: 0, **(loop_values or {})}
    )
    return min(node.hi, _MAX_ESTIMATED_VALUE) if folded_value is None else int(folded_value)
