"""Compiles the global arrays and kernels of a listing, binds the argument arrays, and runs it on every core."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pycparser import c_ast

from texpr.codegen.accelerator.memory import Fault, Memory
from texpr.codegen.accelerator.patterns import Array
from texpr.codegen.accelerator.report import Report
from texpr.codegen.accelerator.rounding import divide_ceil
from texpr.codegen.davinci.emulator.calls import CallSite
from texpr.codegen.davinci.emulator.core import DavinciCore
from texpr.codegen.davinci.emulator.expressions import Binding, create_variable, get_scope
from texpr.codegen.davinci.emulator.statements import Statement, StatementCompiler
from texpr.codegen.davinci.emulator.syntax import SyntaxNode, create_node_error, parse_listing
from texpr.codegen.davinci.emulator.typesystem import PointerType, format_type
from texpr.codegen.davinci.emulator.values import create_constant
from texpr.codegen.davinci.machine import BLOCK_BYTES, PIPES, SCOPES
from texpr.errors import ArgumentError, EmulationError
from texpr.ir.dtypes import DType
from texpr.limits import MAX_WORKSPACE_BYTES


class _CompiledKernel(NamedTuple):
    statements: list[Statement]
    set_flag_sites: list[tuple[CallSite, tuple[int | None, ...]]]


def _create_global_memory(name: str, size_bytes: int) -> Memory:
    return Memory(name, size_bytes, is_shared=True, padding_bytes=BLOCK_BYTES - 1)


def _get_parameters(function: SyntaxNode) -> list[SyntaxNode]:
    parameters = function.decl.type.args.params if getattr(function.decl.type, "args", None) else []
    is_void = (
        len(parameters) == 1
        and isinstance(parameters[0], c_ast.Typename)
        and isinstance(parameters[0].type, c_ast.TypeDecl)
    )
    return [] if is_void else parameters


def _get_layout(array: Array) -> tuple[object, ...]:
    return array.__array_interface__["data"], array.shape, array.strides, array.dtype


class CompiledListing:
    """A listing bound to `arrays`. It runs on copies, so a fault leaves the arrays unchanged."""

    def __init__(self, listing: str, arrays: Sequence[Array], core_count: int, max_steps: int) -> None:
        self._syntax_tree, self._arrays, self._core = parse_listing(listing), arrays, DavinciCore(core_count, max_steps)
        self._compiler = StatementCompiler(self._core)
        self._memories: dict[int, Memory] = {}
        self._file_scope_statements: list[Statement] = []
        self._kernels: list[_CompiledKernel] = []
        self._check_array_count()
        for node in self._syntax_tree.declarations:
            try:
                self._compile_declaration(node)
            except Fault as fault:
                raise create_node_error(node, str(fault)) from None
            except RecursionError:
                raise create_node_error(node, "the listing nests too deeply") from None

    def _check_array_count(self) -> None:
        functions = [node for node in self._syntax_tree.declarations if isinstance(node, c_ast.FuncDef)]
        if not functions:
            raise EmulationError("the listing has no kernel function", 1, 1)
        parameter_names = [
            getattr(parameter, "name", None) or "?" for parameter in max(map(_get_parameters, functions), key=len)
        ]
        if len(parameter_names) != len(self._arrays):
            raise ArgumentError(
                f"the listing takes {len(parameter_names)} arrays ({', '.join(parameter_names)}),"
                f" not {len(self._arrays)}"
            )
        self._parameter_names = tuple(parameter_names)

    def _compile_declaration(self, node: SyntaxNode) -> None:
        match node:
            case c_ast.FuncDef():
                self._compile_kernel(node)
            case c_ast.Decl(type=c_ast.FuncDecl()):
                pass
            case c_ast.Decl(type=c_ast.ArrayDecl(type=element_declarator)) if get_scope(element_declarator) == "global":
                self._declare_global_array(node)
            case _:
                self._file_scope_statements.append(self._compiler.compile_sequence([node]))

    def _compile_kernel(self, function: SyntaxNode) -> None:
        compiler, statements = self._compiler, self._file_scope_statements.copy()
        compiler.set_flag_sites = []
        with compiler.enter_scope():
            statements += [
                self._bind_parameter(argument_index, node)
                for argument_index, node in enumerate(_get_parameters(function))
            ]
            self._kernels.append(
                _CompiledKernel([*statements, compiler.compile_block(function.body)], compiler.set_flag_sites)
            )

    def _bind_parameter(self, argument_index: int, parameter: SyntaxNode) -> Statement:
        type_ = self._compiler.resolve_type(parameter.type) if isinstance(parameter, c_ast.Decl) else None
        if not (isinstance(type_, PointerType) and type_.scope == "global" and isinstance(type_.element, DType)):
            raise create_node_error(parameter, f"kernel parameter {argument_index + 1} must be a named __gm__ pointer")
        if (actual_dtype := self._arrays[argument_index].dtype.name) != type_.element.name:
            expected_description = f"{format_type(type_)}, so array {argument_index + 1} must be {type_.element.name}"
            raise ArgumentError(f"{parameter.name} is {expected_description}, not {actual_dtype}")
        pointer = self._core.add_global_memory(self._get_array_memory(argument_index, parameter.name))
        storage = [pointer]
        self._compiler.declare_name(parameter.name, Binding(create_variable(type_, storage), storage))
        return lambda: storage.__setitem__(0, pointer)

    def _get_array_memory(self, argument_index: int, name: str) -> Memory:
        """Return the memory of argument `argument_index`. An array that is passed twice maps to one memory."""
        array = self._arrays[argument_index]
        aliased_memories = (
            memory
            for other_argument_index, memory in self._memories.items()
            if _get_layout(self._arrays[other_argument_index]) == _get_layout(array)
        )
        if (memory := next(aliased_memories, None)) is None:
            memory = _create_global_memory(name, array.nbytes)
            memory.set_contents(array)
            memory.is_read_only = not array.flags.writeable
        self._memories[argument_index] = memory
        return memory

    def _declare_global_array(self, node: SyntaxNode) -> None:
        dtype = self._compiler.resolve_type(node.type.type)
        assert isinstance(dtype, DType)
        initial_bytes = self._compute_initial_data(node, dtype)
        length = self._compiler.resolve_array_length(
            node.type, divide_ceil(len(initial_bytes), dtype.size_bytes), MAX_WORKSPACE_BYTES // dtype.size_bytes
        )
        memory = _create_global_memory(node.name, length * dtype.size_bytes)
        if node.init is not None:
            memory.set_contents(np.frombuffer(initial_bytes, np.uint8))
        memory.is_read_only = "const" in node.quals
        self._compiler.declare_name(
            node.name, Binding(create_constant(PointerType("global", dtype), self._core.add_global_memory(memory)))
        )

    def _compute_initial_data(self, node: SyntaxNode, dtype: DType) -> bytes:
        if isinstance(node.init, c_ast.Constant) and node.init.value.startswith('"'):
            return self._syntax_tree.strings[int(node.init.value.strip('"'))]
        values = self._compiler.compile_initial_values(node, dtype)
        if not all(value.is_constant for value in values):
            raise Fault(f"the initializers of the global array {node.name} must be constants")
        return np.array([value.get_value() for value in values], dtype.numpy).tobytes()

    def run_kernels(self) -> Report:
        core, total_cycles = self._core, 0
        busy_cycles = np.zeros((core.core_count, len(PIPES)), np.int64)
        for kernel in self._kernels:
            start_cycle = total_cycles
            for core_index in range(core.core_count):
                total_cycles = max(total_cycles, self._run_core(kernel, core_index, start_cycle))
                busy_cycles[core_index] += core.pipes.busy_cycles
        return self._create_report(
            total_cycles, dict(zip(PIPES, busy_cycles.max(axis=0).tolist())), self._write_back_arrays()
        )

    def _run_core(self, kernel: _CompiledKernel, core_index: int, start_cycle: int) -> int:
        self._core.start_core(core_index, start_cycle)
        self._core.pipes.set_flag_sites = kernel.set_flag_sites
        try:
            for statement in kernel.statements:
                statement()
            return self._core.pipes.finish_core()
        except EmulationError as error:
            if self._core.core_count > 1:
                error.add_note(f"The fault occurred on core {core_index}.")
            raise

    def _write_back_arrays(self) -> tuple[int, ...]:
        written_indices = tuple(
            argument_index for argument_index, memory in self._memories.items() if memory.is_changed
        )
        for argument_index in written_indices:
            memory, array = self._memories[argument_index], self._arrays[argument_index]
            for other_argument_index, other_memory in self._memories.items():
                if other_memory is not memory and np.shares_memory(array, self._arrays[other_argument_index]):
                    raise ArgumentError(f"{memory.name} is written, so it cannot partly overlap {other_memory.name}")
        for argument_index in written_indices:
            np.copyto(
                self._arrays[argument_index], self._memories[argument_index].get_contents(self._arrays[argument_index])
            )
        return written_indices

    def _create_report(
        self, total_cycles: int, busy_cycles: dict[str, int], written_indices: tuple[int, ...]
    ) -> Report:
        core, issue_counts = self._core, Counter[str]()
        for site in self._compiler.sites:
            issue_counts[site.name] += site.issue_count
        peak_bytes_by_scope = {
            name: core.on_chip_memories[name].peak_bytes if name in core.on_chip_memories else 0
            for name in SCOPES
            if name != "global"
        }
        return Report(
            core.core_count,
            total_cycles,
            busy_cycles,
            dict(+issue_counts),
            core.scalar_access_count,
            peak_memory=peak_bytes_by_scope,
            enabled_lane_count=core.enabled_lane_count,
            total_lane_count=core.total_lane_count,
            written=written_indices,
            parameter_names=self._parameter_names,
            spans=core.pipes.spans,
            is_trace_complete=core.pipes.is_trace_complete,
        )


def run_listing(listing: str, arrays: Sequence[Array], cores: int, max_steps: int) -> Report:
    # The machine's arithmetic is IEEE: overflow and invalid operations produce values, not warnings.
    with np.errstate(all="ignore"):
        return CompiledListing(listing, arrays, cores, max_steps).run_kernels()
