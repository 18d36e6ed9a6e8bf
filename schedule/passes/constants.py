"""Separate the stages that depend only on constants, so that they run once, at build time."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from texpr.ir.expr import Buffer, Var, collect_loads, is_size, iterate_postorder
from texpr.ir.statements import (
    Allocate,
    BoundsCheck,
    Program,
    Stmt,
    collect_expressions,
    collect_written_buffers,
    iterate_statements,
)

_MAX_GROWTH_FACTOR = 4
"""A kernel retains its precomputed buffers, so their size is limited to this multiple of the size of their inputs."""


def split_constant_program(program: Program) -> tuple[Program, Program] | None:
    """Split `program` into a constant program and a run-time program that has the constant results as sources.

    Return None if no statement can be precomputed.
    """
    constant_buffers = {buffer for buffer in program.sources if buffer.data_source is not None}
    allocations = {stmt.buffer: stmt for stmt in program.body if isinstance(stmt, Allocate)}
    writer_counts = Counter(buffer for stmt in program.body for buffer in collect_written_buffers([stmt]))
    constant_statements: list[Stmt] = []
    constant_outputs: list[Buffer] = []
    for stmt in program.body if constant_buffers else ():
        local_buffers = {
            descendant.buffer for descendant in iterate_statements([stmt]) if isinstance(descendant, Allocate)
        }
        result_buffers = list(collect_written_buffers([stmt]) - local_buffers)
        nodes = collect_expressions([stmt])
        read_buffers = {load.buffer for load in collect_loads(nodes)} - local_buffers - set(result_buffers)
        if (
            result_buffers
            and read_buffers
            and read_buffers <= constant_buffers
            and all(buffer in allocations and writer_counts[buffer] == 1 for buffer in result_buffers)
        ):
            is_size_independent = not any(isinstance(node, Var) and is_size(node) for node in iterate_postorder(nodes))
            is_free_of_bounds_checks = not any(
                isinstance(descendant, BoundsCheck) for descendant in iterate_statements([stmt])
            )
            if (
                is_size_independent
                and is_free_of_bounds_checks
                and _count_elements(result_buffers) <= _MAX_GROWTH_FACTOR * _count_elements(read_buffers) + 4096
            ):
                constant_statements.append(stmt)
                constant_outputs += sorted(result_buffers, key=list(allocations).index)
                constant_buffers.update(result_buffers)
    if not constant_statements:
        return None
    moved_statements = {*constant_statements, *(allocations[buffer] for buffer in constant_outputs)}
    runtime_body = tuple(stmt for stmt in program.body if stmt not in moved_statements)
    return replace(program, outputs=tuple(constant_outputs), body=tuple(constant_statements)), replace(
        program, sources=(*program.sources, *constant_outputs), body=runtime_body
    )


def _count_elements(buffers: Iterable[Buffer]) -> float:
    return sum(math.inf if buffer.element_count is None else buffer.element_count for buffer in buffers)
