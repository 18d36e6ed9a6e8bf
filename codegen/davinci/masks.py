"""Remove redundant writes to the vector mask register."""

from dataclasses import replace

from texpr.codegen.davinci.accesses import get_inner_blocks
from texpr.codegen.davinci.machine_ir import Argument, InstructionCall, IssueGroup, PipelinedLoad
from texpr.ir.dtypes import UINT64
from texpr.ir.expr import Node, create_const
from texpr.ir.statements import Block, For, If, Stmt, While

type Mask = tuple[Argument, ...] | None
"""The two mask words, or None if they are unknown at compile time."""
_FULL_MASK_WORDS: Mask = (create_const(-1, UINT64),) * 2


def remove_redundant_masks(body: Block) -> Block:
    return _optimize_block(body, _FULL_MASK_WORDS)[0]


def _compute_exit_mask(stmt: Stmt, mask: Mask) -> Mask:
    if isinstance(stmt, InstructionCall) and stmt.name == "set_vector_mask":
        return stmt.operands if all(isinstance(word, Node) and word.is_const for word in stmt.operands) else None
    exit_masks = set() if isinstance(stmt, IssueGroup | If) else {mask}
    for block in get_inner_blocks(stmt):
        block_mask = mask
        for child in block:
            block_mask = _compute_exit_mask(child, block_mask)
        exit_masks.add(block_mask)
    return exit_masks.pop() if len(exit_masks) == 1 else None


def _optimize_block(body: Block, mask: Mask) -> tuple[Block, Mask]:
    optimized_stmts: list[Stmt] = []
    for stmt in body:
        exit_mask = _compute_exit_mask(stmt, mask)
        if isinstance(stmt, If):
            optimized_stmts.append(
                If(stmt.cond, _optimize_block(stmt.body, mask)[0], _optimize_block(stmt.else_body, mask)[0])
            )
        elif isinstance(stmt, For | While | IssueGroup | PipelinedLoad):
            optimized_stmts.append(
                replace(stmt, body=_optimize_block(stmt.body, exit_mask if isinstance(stmt, For | While) else mask)[0])
            )
        elif not (isinstance(stmt, InstructionCall) and stmt.name == "set_vector_mask" and stmt.operands == mask):
            optimized_stmts.append(stmt)
        mask = exit_mask
    return tuple(optimized_stmts), mask
