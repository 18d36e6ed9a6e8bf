"""The DaVinci compilation pipeline, from a scheduled stage graph to machine IR kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from texpr.codegen.accelerator.allocator import CapacityError
from texpr.codegen.davinci.cost import estimate_cycles
from texpr.codegen.davinci.kernels import KernelBody
from texpr.codegen.davinci.legalization import is_unsupported_op
from texpr.codegen.davinci.listing import Listing, SelectedKernel
from texpr.codegen.davinci.machine import PIPE_MTE1, PIPE_MTE2, PIPE_MTE3
from texpr.codegen.davinci.passes import FINAL_PASSES, allocate_buffers, lower_to_kernels, select_instructions
from texpr.errors import ScheduleError
from texpr.ir.expr import Buffer, iterate_postorder
from texpr.ir.pass_manager import run_passes, suppress_dump
from texpr.schedule.lower.tensorization import find_symbolic_size
from texpr.schedule.state.stage_graph import StageGraph

_DOUBLE_BUFFERED_PIPE_SETS = ({PIPE_MTE1, PIPE_MTE2, PIPE_MTE3}, {PIPE_MTE2}, set[str]())
"""Sets of pipes whose temporaries are double-buffered. The first set with which the buffers fit is used."""


@dataclass(frozen=True)
class _MemoryBudget:
    """Size limits for a tile, and for a buffer that is placed in UB when the schedule gives it no scope."""

    max_tile_elements: int
    max_resident_bytes: int


_DEFAULT_BUDGET = _MemoryBudget(2**17, 2**17)
_FALLBACK_BUDGETS = (
    *(_MemoryBudget(2**exponent, 2**17) for exponent in range(15, 10, -1)),
    _MemoryBudget(2**12, 2**13),
    _MemoryBudget(2**8, 2**9),
)


def compile_graph(graph: StageGraph, core_count: int) -> list[SelectedKernel]:
    """Compile `graph` to kernels for `core_count` cores.

    Tiles are strip-mined until their temporaries fit, so only buffers that the schedule places can overflow.
    """
    check_stages(graph)
    return [
        run_passes(
            FINAL_PASSES, _select_kernel_within_budget(kernel, core_count, (_DEFAULT_BUDGET, *_FALLBACK_BUDGETS))
        )
        for kernel in lower_to_kernels(graph)
    ]


def compile_listing(graph: StageGraph, inputs: Sequence[Buffer], core_count: int, comment_level: int) -> Listing:
    return Listing((*inputs, *graph.outputs), compile_graph(graph, core_count), comment_level)


def estimate_graph_cycles(
    graph: StageGraph, core_count: int, allow_fallback_budgets: bool = False
) -> tuple[float, bool]:
    """Return the estimated cycles of `graph`, and whether UB capacity limited double buffering."""
    budgets = (_DEFAULT_BUDGET, *_FALLBACK_BUDGETS * allow_fallback_budgets)
    check_stages(graph)
    with suppress_dump():
        kernels = [_select_kernel_within_budget(kernel, core_count, budgets) for kernel in lower_to_kernels(graph)]
    return sum(estimate_cycles(kernel.body, core_count) for kernel in kernels), any(
        kernel.is_memory_limited for kernel in kernels
    )


def check_stages(graph: StageGraph) -> None:
    for stage in (stage_schedule.stage for stage_schedule in graph.get_ordered_stages()):
        if (symbolic_size := find_symbolic_size(stage)) is not None:
            raise ScheduleError(
                f"cannot build {stage.name} for DaVinci\n"
                f"  The stage has the symbolic size {symbolic_size}, but memory planning requires fixed shapes.\n"
                "  Legal instead: give the extent as a number, or use tx.jit."
            )
        for node in iterate_postorder(stage.body):
            if is_unsupported_op(node):
                raise ScheduleError(
                    f"cannot build {stage.name} for DaVinci\n  DaVinci has no float64 {node.op}.\n"
                    '  Legal instead: convert its operands with .astype("float32").'
                )


def _select_kernel_within_budget(
    kernel: KernelBody, core_count: int, budgets: Sequence[_MemoryBudget]
) -> SelectedKernel:
    for budget in budgets:
        body = select_instructions(kernel, budget.max_resident_bytes, budget.max_tile_elements)
        for pipes in _DOUBLE_BUFFERED_PIPE_SETS:
            try:
                selected_kernel = allocate_buffers(body, core_count, pipes)
            except CapacityError as error:
                capacity_error = error
            else:
                return replace(selected_kernel, is_memory_limited=pipes is not _DOUBLE_BUFFERED_PIPE_SETS[0])
    raise capacity_error
