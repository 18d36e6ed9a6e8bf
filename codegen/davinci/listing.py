"""Print machine IR kernels as a listing in CCE-style C."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from texpr.codegen.accelerator.isa import Operand, PointerOperand
from texpr.codegen.c_text import sanitize_c_identifier
from texpr.codegen.davinci.instructions import INSTRUCTIONS
from texpr.codegen.davinci.machine import PIPE_ALL, SCOPES
from texpr.codegen.davinci.machine_ir import (
    CORE_COUNT,
    CORE_INDEX,
    AddressList,
    Argument,
    BufferSwap,
    FlatBuffer,
    InstructionCall,
    IssueGroup,
    PipelinedLoad,
    get_block_lane_count,
    get_flat_buffer,
)
from texpr.codegen.davinci.memory import MemoryPlan
from texpr.codegen.davinci.scalar import LARGE_ANGLE_TRAP_CODE, ExpressionWriter, get_c_type
from texpr.errors import create_unsupported_statement_error
from texpr.ir.dtypes import BOOL, UINT64, UNSIGNED_DTYPES
from texpr.ir.expr import ZERO, Buffer, Load, Node, as_load
from texpr.ir.simplify import simplify_node
from texpr.ir.statements import Allocate, Assign, Block, BoundsCheck, For, If, Prefetch, Stmt, While, iterate_statements

COMMENT_KEYS = (
    (),
    ("Bisect_optimize", "Overlap_optimize", "Atomic_add"),
    ("Insn_name", "Insn_type", "Compute_type", "Pattern"),
    ("Mask_rate", "Alignment", "Contain_tail"),
)
"""The annotation keys that each comment level adds."""
_COMMENT_LEVEL_ORDER = (2, 1, 3)
_PREAMBLE = ("#ifdef __CCE_KT_TEST__", "#define __aicore__", "#else", "#define __aicore__ [aicore]", "#endif", "")
_BYTES_PER_LINE = 4096


@dataclass(frozen=True)
class SelectedKernel:
    """A kernel after instruction selection and memory planning."""

    body: Block
    memory_plan: MemoryPlan
    is_memory_limited: bool = False


class Listing:
    def __init__(self, parameters: Sequence[Buffer], kernels: Sequence[SelectedKernel], comment_level: int) -> None:
        self.comment_keys = [
            key for level in _COMMENT_LEVEL_ORDER if level <= comment_level for key in COMMENT_KEYS[level]
        ]
        self.trap_descriptions: list[str] = [""] * (LARGE_ANGLE_TRAP_CODE + 1)  # The index is the trap code.
        self.c_identifiers: dict[Node | Buffer, str] = {CORE_INDEX: "block_idx", CORE_COUNT: "block_num"}
        self.name_counts: Counter[str] = Counter()
        self.declarations: list[str] = []
        self.writer = ExpressionWriter([], self._format_reference)
        self.phase = 0
        parameter_list = ", ".join(
            f"__gm__ {get_c_type(buffer.dtype)}* __restrict__ {self._bind_name(buffer, 'gm')}" for buffer in parameters
        )
        for kernel_index, kernel in enumerate(kernels or [SelectedKernel((), MemoryPlan())]):
            self.memory_plan, self.loop_count = kernel.memory_plan, 0
            with self.writer.emit_braces(
                f'extern "C" __global__ __aicore__ void'
                f" {sanitize_c_identifier(parameters[-1].name)}_kernel{kernel_index}"
                f"({parameter_list})"
            ):
                self._emit_block(kernel.body)
                self.writer.emit_line(f"pipe_barrier({PIPE_ALL});")
            self.writer.emit_line("")
        self.text = "\n".join([*_PREAMBLE, *self.declarations, *[""] * bool(self.declarations), *self.writer.lines])

    def _bind_name(self, buffer_key: Buffer, suffix: str) -> str:
        """Assign a C identifier to `buffer_key`. `suffix` and a counter avoid keywords and duplicates."""
        base_name = f"{sanitize_c_identifier(buffer_key.name)}_{suffix}"
        self.name_counts[base_name] += 1
        self.c_identifiers[buffer_key] = (
            base_name if self.name_counts[base_name] == 1 else f"{base_name}{self.name_counts[base_name]}"
        )
        return self.c_identifiers[buffer_key]

    def _format_reference(self, node: Node, indices: list[str]) -> str:
        if not isinstance(node, Load):
            return self.c_identifiers[node]
        if not isinstance(node.buffer, FlatBuffer):
            return self.c_identifiers[node.buffer]
        base_pointer = self._format_base_pointer(node.buffer)
        return f"{base_pointer if base_pointer.isidentifier() else f'({base_pointer})'}[{indices[0]}]"

    def _format_base_pointer(self, buffer: FlatBuffer, is_operand: bool = False) -> str:
        root = buffer.root
        buffer_key = root.shared_buffer or root
        if buffer_key not in self.c_identifiers:
            self._declare_global_buffer(buffer_key, root)
        dtype = UNSIGNED_DTYPES[8] if is_operand and buffer.dtype is BOOL else buffer.dtype
        is_cast = is_operand or buffer is not root or buffer_key.is_constant
        return f"({SCOPES[root.scope].qualifier} {get_c_type(dtype)}*)" * is_cast + self.c_identifiers[buffer_key]

    def _declare_global_buffer(self, buffer_key: Buffer, flat_buffer: FlatBuffer) -> None:
        """Declare a workspace or a constant in global memory.

        A workspace has one extra block, for reads and atomic adds that extend past its last element.
        """
        name = self._bind_name(buffer_key, "global")
        if not buffer_key.is_constant:
            self.declarations.append(
                f"__gm__ {get_c_type(flat_buffer.dtype)} {name}"
                f"[{(flat_buffer.element_count or 0) + get_block_lane_count(flat_buffer.dtype)}] = {{0}};"
            )
            return
        data = buffer_key.constant_data.tobytes() or b"\0"
        literal_lines = (
            "\\x" + data[offset : offset + _BYTES_PER_LINE].hex(" ").replace(" ", "\\x")
            for offset in range(0, len(data), _BYTES_PER_LINE)
        )
        self.declarations.append(
            f"__gm__ const uint8_t {name}[{len(data)}] ="
            + "".join(f'\n  "{literal_line}"' for literal_line in literal_lines)
            + ";"
        )

    def _emit_block(self, body: Block) -> None:
        for stmt in body:
            self._emit_statement(stmt)

    def _emit_statement(self, stmt: Stmt) -> None:
        writer = self.writer
        match stmt:
            case Allocate():
                self._emit_allocate(stmt.buffer)
            case Assign():
                self._emit_assign(stmt)
            case For():
                self._emit_for(stmt)
            case While():
                with writer.emit_braces("while (true)"):
                    writer.emit_line(f"if ({writer.format_expressions([~stmt.cond])[0]}) break;")
                    self._emit_block(stmt.body)
            case If():
                with writer.emit_braces(f"if ({writer.format_expressions([stmt.cond])[0]})"):
                    self._emit_block(stmt.body)
                if stmt.else_body:
                    with writer.emit_braces("else"):
                        self._emit_block(stmt.else_body)
            case BoundsCheck():
                self.trap_descriptions.append(stmt.access_description)
                with writer.emit_braces(f"if ({writer.format_expressions([stmt.failure_cond])[0]})"):
                    writer.emit_line(
                        f"trap({len(self.trap_descriptions) - 1}, "
                        f"{', '.join(writer.format_expressions([stmt.index, stmt.extent]))});"
                    )
            case IssueGroup():
                self._emit_issue_group(stmt)
            case PipelinedLoad():
                self._emit_pipelined_load(stmt)
            case BufferSwap():
                register = writer.format_expressions([stmt.phase_register])[0]
                writer.emit_line(f"{register} = 1 - {register};")
            case InstructionCall():
                self._emit_call(stmt)
            case Prefetch():
                pass  # A prefetch is a no-op, because the machine has no cache.
            case _:
                raise create_unsupported_statement_error("the DaVinci back end", stmt)

    def _emit_allocate(self, buffer: Buffer) -> None:
        if not isinstance(buffer, FlatBuffer):
            self.writer.emit_line(f"{get_c_type(buffer.dtype)} {self._bind_name(buffer, 'reg')};")
        elif buffer in self.memory_plan.addresses:
            scope, address = SCOPES[buffer.scope], simplify_node(self.memory_plan.addresses[buffer])
            if (phase_register := self.memory_plan.phase_registers.get(buffer)) is not None:
                address += (1 - phase_register if self.phase else phase_register) * self.memory_plan.get_aligned_size(
                    buffer
                )
            pointer_type = f"{scope.qualifier} {get_c_type(buffer.dtype)}*"
            (address_text,) = self.writer.format_expressions([address])
            self.writer.emit_line(
                f"{pointer_type} {self._bind_name(buffer, f'local_{scope.label}')} = ({pointer_type})({address_text});"
            )

    def _emit_assign(self, stmt: Assign) -> None:
        writer, value_count = self.writer, len(stmt.values)
        expression_texts = writer.format_expressions(
            [*stmt.values, *(index for target in stmt.targets for index in target.args)]
        )
        if value_count > 1:
            expression_texts = [
                writer.declare_temporary(node.dtype, text)
                for node, text in zip((*stmt.values, *[ZERO] * len(expression_texts)), expression_texts)
            ]
        indices = iter(expression_texts[value_count:])
        for target, value in zip(stmt.targets, expression_texts):
            writer.emit_line(f"{self._format_reference(target, [next(indices) for _ in target.args])} = {value};")

    def _emit_for(self, loop: For) -> None:
        is_parallel = loop.kind == "parallel"
        start, stop = self.writer.format_expressions(
            [simplify_node(loop.start + CORE_INDEX) if is_parallel else loop.start, loop.stop]
        )
        stop = (
            stop
            if re.fullmatch(r"\w+", stop) and not loop.stop.has_load
            else self.writer.declare_temporary(loop.stop.dtype, stop)
        )
        name = self.c_identifiers[loop.var] = f"cc{self.loop_count}"
        self.loop_count += 1
        with self.writer.emit_braces(
            f"for (int64_t {name} = {start}; {name} < {stop}; {f'{name} += block_num' if is_parallel else f'++{name}'})"
        ):
            self._emit_block(loop.body)

    def _emit_pipelined_load(self, stmt: PipelinedLoad) -> None:
        outer_names = dict(self.c_identifiers)
        with self.writer.emit_braces(f"if ({self.writer.format_expressions([stmt.cond])[0]})"):
            self.c_identifiers[stmt.var] = self.writer.declare_temporary(
                stmt.var.dtype, self.writer.format_expressions([stmt.value])[0]
            )
            self.phase = stmt.phase
            self._emit_block(stmt.body)
        self.phase = 0
        self.c_identifiers.update(outer_names)

    def _emit_issue_group(self, issue_group: IssueGroup) -> None:
        instruction_names = [
            stmt.name for stmt in iterate_statements(issue_group.body) if isinstance(stmt, InstructionCall)
        ]
        annotations = {"Insn_name": instruction_names[-1] if instruction_names else "scalar", **issue_group.annotations}
        comments = [f"/// \\param {key} {annotations[key]}" for key in self.comment_keys if annotations.get(key)]
        for line in (*comments, "/// \\code") if comments else ():
            self.writer.emit_line(line)
        self._emit_block(issue_group.body)
        if comments:
            self.writer.emit_line("/// \\endcode")

    def _emit_call(self, call: InstructionCall) -> None:
        operand_pairs = list(zip(INSTRUCTIONS[call.name].operands, call.operands))
        nodes = [
            operand.args[0] if isinstance(operand_definition, PointerOperand) else operand
            for operand_definition, operand in operand_pairs
            if isinstance(operand, Node)
        ]
        node_texts = dict(zip(nodes, self.writer.format_expressions(nodes)))
        self.writer.emit_line(
            f"{call.name}({', '.join([self._format_operand(*pair, node_texts) for pair in operand_pairs])});"
        )

    def _format_operand(self, operand_definition: Operand, operand: Argument, node_texts: dict[Node, str]) -> str:
        if isinstance(operand, AddressList):
            return self._emit_address_list(operand)
        if not isinstance(operand, Node):
            return str(operand)
        if isinstance(operand_definition, PointerOperand):
            return self._format_address(as_load(operand), node_texts[operand.args[0]])
        return f"(event_t)({node_texts[operand]})" if operand_definition.name == "id" else node_texts[operand]

    def _format_address(self, element: Load, offset: str) -> str:
        is_simple_offset = re.fullmatch(r"\w+( \* \w+)?( \+ \w+( \* \w+)?)*", offset)
        base_pointer = self._format_base_pointer(get_flat_buffer(element), is_operand=True)
        return f"{base_pointer} + {offset if is_simple_offset else f'({offset})'}"

    def _emit_address_list(self, addresses: AddressList) -> str:
        writer, index = self.writer, addresses.index
        name = self._bind_name(Buffer("address", (), UINT64), "list")
        if index is None:
            offsets = writer.format_expressions([element.args[0] for element in addresses.elements])
            address_texts = (f"(uint64_t)({self._format_address(*pair)})" for pair in zip(addresses.elements, offsets))
            writer.emit_line(f"uint64_t {name}[{len(offsets)}] = {{{', '.join(address_texts)}}};")
            return name
        writer.emit_line(f"uint64_t {name}[{index.hi + 1}];")
        self.c_identifiers[index], (element,) = "block", addresses.elements
        with writer.emit_braces(f"for (int64_t block = 0; block < {index.hi + 1}; ++block)"):
            writer.emit_line(
                f"{name}[block] = "
                f"(uint64_t)({self._format_address(element, writer.format_expressions(element.args)[0])});"
            )
        return name
