"""Collect the buffers that a machine IR statement reads and writes, with the pipe of each access."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

from texpr.codegen.accelerator.isa import PointerOperand
from texpr.codegen.davinci.instructions import INSTRUCTIONS
from texpr.codegen.davinci.machine import PIPE_S
from texpr.codegen.davinci.machine_ir import AddressList, FlatBuffer, InstructionCall, IssueGroup, PipelinedLoad
from texpr.ir.expr import Load, Node, as_load, collect_loads
from texpr.ir.statements import Assign, Block, Stmt, get_child_blocks, get_expressions


class MemoryAccess(NamedTuple):
    pipe: str
    buffer: FlatBuffer
    is_write: bool
    phase: int = 0  # `phase` is 1 for the half of a double buffer that the next iteration uses.


_access_cache: WeakKeyDictionary[Stmt, frozenset[MemoryAccess]] = WeakKeyDictionary()


def get_inner_blocks(stmt: Stmt) -> tuple[Block, ...]:
    return (stmt.body,) if isinstance(stmt, IssueGroup | PipelinedLoad) else get_child_blocks(stmt)


def collect_accesses(stmt: Stmt) -> frozenset[MemoryAccess]:
    if stmt not in _access_cache:
        nested_accesses = {
            access for block in get_inner_blocks(stmt) for child in block for access in collect_accesses(child)
        }
        if isinstance(stmt, PipelinedLoad):
            nested_accesses = {access._replace(phase=stmt.phase) for access in nested_accesses}
        _access_cache[stmt] = frozenset((*nested_accesses, *_iterate_direct_accesses(stmt)))
    return _access_cache[stmt]


def _iterate_direct_accesses(stmt: Stmt) -> Iterator[MemoryAccess]:
    if isinstance(stmt, InstructionCall):
        instruction = INSTRUCTIONS[stmt.name]
        for operand_spec, operand in zip(instruction.operands, stmt.operands):
            if isinstance(operand, AddressList):
                yield from _iterate_pointer_accesses(instruction.pipe or "", operand.elements, operand.is_written)
            elif isinstance(operand, Node) and isinstance(operand_spec, PointerOperand):
                yield from _iterate_pointer_accesses(
                    instruction.pipe or "", [as_load(operand)], operand_spec.is_written
                )
            elif isinstance(operand, Node):
                yield from _iterate_scalar_reads([operand])
    elif isinstance(stmt, Assign):
        yield from _iterate_pointer_accesses(PIPE_S, stmt.targets, is_write=True)
        yield from _iterate_scalar_reads(stmt.values)
    else:
        yield from _iterate_scalar_reads(get_expressions(stmt))


def _iterate_pointer_accesses(pipe: str, pointers: Iterable[Load], is_write: bool) -> Iterator[MemoryAccess]:
    for pointer in pointers:
        if isinstance(pointer.buffer, FlatBuffer):
            yield MemoryAccess(pipe, pointer.buffer.root, is_write)
            yield from _iterate_scalar_reads(pointer.args)


def _iterate_scalar_reads(nodes: Iterable[Node]) -> Iterator[MemoryAccess]:
    return (
        MemoryAccess(PIPE_S, load.buffer.root, False)
        for load in collect_loads(nodes)
        if isinstance(load.buffer, FlatBuffer)
    )
