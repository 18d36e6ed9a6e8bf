"""Assemble the loop nests of all stages into one block, after bounds inference."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from texpr.ir.builder import BlockBuilder
from texpr.ir.expr import ZERO, Node, Var, collect_loads, create_conjunction, get_loop_variables, sort_nodes
from texpr.ir.simplify import create_ceil_div, substitute_variables
from texpr.ir.stage import Scan, SliceStage, Sort
from texpr.ir.statements import Block, For, Prefetch, Stmt, create_if
from texpr.schedule.analysis.footprint import compute_bounding_interval
from texpr.schedule.lower.nest import Nest
from texpr.schedule.lower.reductions import ReductionLowering
from texpr.schedule.lower.scans import ScanLowering
from texpr.schedule.lower.sort_scatter import ScatterLowering, SortLowering
from texpr.schedule.lower.stage_lowering import StageLowering
from texpr.schedule.lower.storage import emit_storage_setup
from texpr.schedule.passes.checks import remove_fail_nodes
from texpr.schedule.target import CACHE_LINE_BYTES

type GroupWrapper = Callable[[Sequence[Nest], Block], Block]
"""A callback that receives a group of loop-fused nests and their block, and returns the block to emit instead."""


def assemble_stages(lowerings: Sequence[StageLowering], wrap_group: GroupWrapper | None) -> Block:
    return _Assembler(lowerings, wrap_group).emit_producers(())


def create_stage_lowering(nest: Nest) -> StageLowering:
    stage = nest.stage_schedule.stage
    if isinstance(stage, Scan):
        return ScanLowering(nest)
    if isinstance(stage, SliceStage):
        return SortLowering(nest) if isinstance(stage, Sort) else ScatterLowering(nest)
    return ReductionLowering(nest) if nest.reduction else StageLowering(nest)


class _Assembler:
    def __init__(self, lowerings: Sequence[StageLowering], wrap_group: GroupWrapper | None) -> None:
        self.wrap_group = wrap_group
        self.lowerings = {lowering.nest: lowering for lowering in lowerings}
        self.groups: dict[tuple[Node, ...], list[list[Nest]]] = defaultdict(list)
        self.setup_blocks: dict[tuple[Node, ...], Block] = defaultdict(tuple)
        self.prologues: dict[Nest, Block] = {}
        for nest in self.lowerings:
            setup_block, self.prologues[nest] = emit_storage_setup(nest)
            self.setup_blocks[
                nest.outer_variables[: nest.sliding_window.storage_depth if nest.sliding_window else 0]
            ] += setup_block
            if nest.stage_schedule.compute_with_level:
                self.groups[nest.outer_variables][-1].append(nest)
            else:
                self.groups[nest.outer_variables].append([nest])

    def emit_producers(self, loop_path: tuple[Var, ...]) -> Block:
        """Emit the stages that are computed at the start of the body of the loops `loop_path`."""
        body = list(self.setup_blocks[loop_path])
        for group in self.groups[loop_path]:
            body += [stmt for nest in group for stmt in self.prologues[nest]]
            group_body = self._emit_level([self.lowerings[nest] for nest in group], 0, frozenset())
            body += self.wrap_group(group, group_body) if self.wrap_group else group_body
        return tuple(body)

    def _emit_level(self, lowerings: list[StageLowering], loop_depth: int, enclosing_guards: frozenset[Node]) -> Block:
        """Emit the body of the first `loop_depth` loops, which all `lowerings` share."""
        testable_guards = [lowering.get_guards(loop_depth) for lowering in lowerings]
        common_guards = [
            guard
            for guard in testable_guards[0]
            if guard not in enclosing_guards and all(guard in stage_guards for stage_guards in testable_guards)
        ]
        enclosing_guards = enclosing_guards.union(common_guards)
        body: list[Stmt] = []
        if loop_depth:
            body += [stmt for lowering in lowerings for stmt in _emit_prefetches(lowering.nest, loop_depth)]
            body += self.emit_producers(lowerings[0].nest.path[: len(lowerings[0].nest.outer_variables) + loop_depth])
        branches: dict[object, list[StageLowering]] = defaultdict(list)
        for lowering in lowerings:
            branches[lowering.nest.variables[loop_depth] if loop_depth < lowering.loop_depth else lowering].append(
                lowering
            )
        for branch in branches.values():
            body += self._emit_branch(branch, loop_depth, enclosing_guards)
        return create_if(create_conjunction(common_guards), body)

    def _emit_branch(self, lowerings: list[StageLowering], loop_depth: int, enclosing_guards: frozenset[Node]) -> Block:
        parent_lowering = lowerings[0]
        if loop_depth == parent_lowering.loop_depth:
            return create_if(
                create_conjunction(
                    guard for guard in parent_lowering.get_guards(loop_depth) if guard not in enclosing_guards
                ),
                parent_lowering.emit_body(),
            )
        var, loop = parent_lowering.nest.variables[loop_depth], parent_lowering.nest.stage_schedule.loops[loop_depth]
        loop_statement = For(
            var,
            ZERO,
            var.extent,
            self._emit_level(lowerings, loop_depth + 1, enclosing_guards),
            loop.kind,
            loop.speculate,
        )
        prologue = [stmt for lowering in lowerings for stmt in lowering.emit_prologue(loop_depth, enclosing_guards)]
        return (
            *prologue,
            loop_statement,
            *(stmt for lowering in lowerings for stmt in lowering.emit_epilogue(loop_depth, enclosing_guards)),
        )


def _reads_only_sources(nest: Nest, index: Node) -> bool:
    """Return whether `index` has loads, all from inputs or constants, which every loop level can read."""
    return index.has_load and all(load.buffer not in nest.graph.writers for load in collect_loads([index]))


def _emit_prefetches(nest: Nest, loop_depth: int) -> Block:
    """Emit one prefetch per cache line that a later iteration of the loop at `loop_depth - 1` reads."""
    builder = BlockBuilder()
    fixed_variables = nest.path[: len(nest.outer_variables) + loop_depth]
    for buffer, loop_name, distance, advanced_loop_name in nest.stage_schedule.prefetches:
        if nest.stage_schedule.find_derived_loop_depth(loop_name) != loop_depth - 1 or buffer not in nest.reads:
            continue
        var = nest.variables[nest.stage_schedule.find_derived_loop_depth(advanced_loop_name)]
        guarded_reads = nest.compute_reads_at_depth(len(fixed_variables), [buffer])[0]
        index: list[Node] = []
        loads = remove_fail_nodes([read.load for read in guarded_reads])
        with ExitStack() as loop_stack:
            # A data-dependent index has no useful interval, so each of its values is prefetched separately.
            gather_indices = [arg for arg in loads[0].args if len(loads) == 1 and _reads_only_sources(nest, arg)]
            gather_loops = {
                axis: loop_stack.enter_context(builder.emit_for(axis.name, axis.extent))
                for axis in sort_nodes({axis for arg in gather_indices for axis in get_loop_variables(arg)})
                if axis not in fixed_variables
            }
            for dim, extent in enumerate(buffer.shape):
                if loads[0].args[dim] in gather_indices:
                    index += substitute_variables([loads[0].args[dim]], gather_loops)
                    continue
                interval = compute_bounding_interval((load.args[dim] for load in loads), set(fixed_variables), extent)
                stride = CACHE_LINE_BYTES // buffer.dtype.size_bytes if dim == len(buffer.shape) - 1 else 1
                line_count = create_ceil_div(interval.extent, stride)
                line_index = loop_stack.enter_context(
                    builder.emit_for(
                        "line",
                        line_count,
                        "unrolled" if stride > 1 and line_count.is_const and line_count.hi <= 8 else "serial",
                    )
                )
                index.append(interval.base + line_index * stride)
            builder.emit_statements(Prefetch(substitute_variables([buffer[index]], {var: var + distance})[0]))
    return builder.get_block()
