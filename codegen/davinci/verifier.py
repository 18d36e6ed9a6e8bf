"""Checks that kernels are well formed, before and after instruction selection."""

from texpr.codegen.davinci.kernels import KernelBody
from texpr.codegen.davinci.machine_ir import (
    CORE_COUNT,
    CORE_INDEX,
    AddressList,
    BufferSwap,
    FlatBuffer,
    InstructionCall,
    IssueGroup,
    PipelinedLoad,
)
from texpr.errors import create_unsupported_statement_error
from texpr.ir.expr import Buffer, Node
from texpr.ir.statements import Block, TargetStatement
from texpr.ir.verifier import BlockVerifier


def verify_kernel_body(kernel: KernelBody) -> None:
    """Raise `IRError` if `kernel`, which is in the loop IR, is malformed."""
    verifier = BlockVerifier((), kernel.shared_buffers, illegal_ops=("fail",))
    with verifier.bind_variables((CORE_INDEX, CORE_COUNT)):
        verifier.verify_block(kernel.body)


def verify_machine_ir(body: Block) -> None:
    """Raise `IRError` if the kernel `body` is malformed."""
    verifier = _MachineIRVerifier((), (), ("definition", "loop", "target"), illegal_ops=("fail", "shuffle", "ballot"))
    with verifier.bind_variables((CORE_INDEX, CORE_COUNT)):
        verifier.verify_block(body)


class _MachineIRVerifier(BlockVerifier):
    def is_allocated(self, buffer: Buffer) -> bool:
        if not isinstance(buffer, FlatBuffer):
            return buffer in self.buffers
        return buffer.root.scope == "global" or buffer.root in self.buffers

    def verify_target_statement(self, stmt: TargetStatement) -> None:
        match stmt:
            case InstructionCall():
                self._verify_call(stmt)
            case IssueGroup():
                self.verify_block(stmt.body)
            case PipelinedLoad():
                self.verify_expressions((stmt.value, stmt.cond))
                with self.bind_variables([stmt.var]):
                    self.verify_block(stmt.body)
            case BufferSwap():
                self.verify_expressions([stmt.phase_register])
            case _:
                raise create_unsupported_statement_error("the DaVinci back end", stmt)

    def _verify_call(self, call: InstructionCall) -> None:
        for operand in call.operands:
            if isinstance(operand, Node):
                self.verify_expressions([operand])
            elif isinstance(operand, AddressList):
                with self.bind_variables([] if operand.index is None else [operand.index]):
                    self.verify_expressions(operand.elements)
