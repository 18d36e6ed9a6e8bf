"""The passes of the DaVinci back end, in order. Passes with a memory budget are retried until the buffers fit."""

from collections.abc import Callable, Sequence, Set
from dataclasses import replace

from texpr.codegen.davinci.buffering import DoubleBuffering
from texpr.codegen.davinci.instruction_selection.selector import InstructionSelector
from texpr.codegen.davinci.kernels import KernelBody, split_kernels
from texpr.codegen.davinci.listing import SelectedKernel
from texpr.codegen.davinci.masks import remove_redundant_masks
from texpr.codegen.davinci.memory import plan_memory
from texpr.codegen.davinci.scopes import legalize_cube_scopes
from texpr.codegen.davinci.storage import Storage
from texpr.codegen.davinci.sync import insert_synchronization
from texpr.codegen.davinci.verifier import verify_kernel_body, verify_machine_ir
from texpr.codegen.davinci.zero_initialization import create_zero_initialization
from texpr.ir.pass_manager import Pass, run_pass, run_passes
from texpr.ir.printer import format_block
from texpr.ir.statements import Block
from texpr.schedule.lower import LOWERING_PASSES, create_tile_program
from texpr.schedule.state.stage_graph import StageGraph


def lower_to_kernels(graph: StageGraph) -> list[KernelBody]:
    program = run_passes(LOWERING_PASSES, create_tile_program(legalize_cube_scopes(graph)))
    return run_pass(Pass("split_kernels", split_kernels, _format_kernel_bodies, _verify_kernel_bodies), program)


def select_instructions(kernel: KernelBody, max_resident_bytes: int, max_tile_elements: int) -> Block:
    def select_block(body: Block) -> Block:
        return InstructionSelector(Storage(kernel, max_resident_bytes), max_tile_elements).select_block(body)

    return run_pass(Pass("select_instructions", select_block, format_block, verify_machine_ir), kernel.body)


def allocate_buffers(body: Block, core_count: int, double_buffered_pipes: Set[str]) -> SelectedKernel:
    """Double-buffer `body` and plan its memory. Raise `CapacityError` if its buffers exceed a scope's capacity."""
    double_buffering = DoubleBuffering(core_count, double_buffered_pipes)
    body = run_passes(
        [Pass("insert_double_buffering", double_buffering.transform_block, format_block, verify_machine_ir)], body
    )
    return run_pass(Pass("plan_memory", lambda body: SelectedKernel(body, plan_memory(body)), _format_kernel), body)


def _verify_kernel_bodies(kernels: Sequence[KernelBody]) -> None:
    for kernel in kernels:
        verify_kernel_body(kernel)


def _format_kernel_bodies(kernels: Sequence[KernelBody]) -> str:
    return "\n".join(f"# kernel {index}\n{format_block(kernel.body)}" for index, kernel in enumerate(kernels))


def _format_kernel(kernel: SelectedKernel) -> str:
    address_lines = (
        f"# {buffer.name} is at {buffer.scope} address {address}"
        for buffer, address in kernel.memory_plan.addresses.items()
    )
    return "\n".join([*address_lines, format_block(kernel.body)])


def _create_kernel_pass(
    name: str, create_body: Callable[[SelectedKernel], Block]
) -> Pass[SelectedKernel, SelectedKernel]:
    return Pass(
        name,
        lambda kernel: replace(kernel, body=create_body(kernel)),
        _format_kernel,
        lambda kernel: verify_machine_ir(kernel.body),
    )


FINAL_PASSES = (
    _create_kernel_pass(
        "insert_synchronization", lambda kernel: insert_synchronization(kernel.body, kernel.memory_plan)
    ),
    _create_kernel_pass(
        "insert_zero_initialization", lambda kernel: (*create_zero_initialization(kernel.memory_plan), *kernel.body)
    ),
    _create_kernel_pass("remove_redundant_masks", lambda kernel: remove_redundant_masks(kernel.body)),
)
"""The passes after `allocate_buffers`. A cost estimate does not need them."""
