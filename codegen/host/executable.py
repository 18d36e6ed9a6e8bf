"""The machine code of a host kernel, loaded into this process if this CPU can run it."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from texpr.codegen.executable import CompilationUnit, Executable
from texpr.codegen.host import jit
from texpr.codegen.host.compiled import CompiledCode
from texpr.codegen.host.loader import LoadedCode, compute_constant_arrays
from texpr.codegen.host.python_entry import EntryFunction
from texpr.codegen.host.target import Host
from texpr.errors import Error
from texpr.ir.constant_folding import evaluate_shape
from texpr.ir.expr import Var
from texpr.ir.statements import Program
from texpr.schedule.lower import lower_graph


class HostExecutable(Executable):
    def __init__(
        self,
        unit: CompilationUnit,
        host: Host,
        compiled_code: CompiledCode,
        get_runtime: Callable[[], jit.Runtime],
        exported_symbols: Sequence[str] = (),
    ) -> None:
        """Load `compiled_code`. `get_symbol_address` can look up each of `exported_symbols`."""
        self._unit, self.host, self.compiled_code, self._get_runtime = unit, host, compiled_code, get_runtime
        self._loaded_code = None
        if host.can_run_locally:
            output_names = ", ".join(buffer.name for buffer in unit.outputs)
            self._loaded_code = LoadedCode(
                compiled_code, self._compute_constants(compiled_code), get_runtime(), output_names, exported_symbols
            )

    def _get_loaded_code(self) -> LoadedCode:
        if self._loaded_code is None:
            raise Error(
                f"cannot run a kernel built for target={self.host} on the local CPU; rebuild it with target='host'"
            )
        return self._loaded_code

    def _compute_constants(self, compiled_code: CompiledCode) -> list[np.ndarray]:
        return compute_constant_arrays(
            compiled_code, [buffer.constant_data for buffer in self._unit.constants], self._get_runtime()
        )

    def _compile_program(self, program: Program) -> CompiledCode:
        from texpr.codegen.host.compile import compile_program

        return compile_program(program, self._unit, self.host)

    def compile_variant(self, program: Program, exported_symbols: Sequence[str]) -> HostExecutable:
        """Return the executable of `program`, which has the same parameters as this executable."""
        return HostExecutable(
            self._unit, self.host, self._compile_program(program), self._get_runtime, exported_symbols
        )

    def get_symbol_address(self, name: str) -> int:
        return self._get_loaded_code().library[name]

    def bind_sizes(
        self, sizes: Mapping[Var, int], returns_tuple: bool = True, fallback: Callable[..., object] | None = None
    ) -> EntryFunction:
        """Return a built-in function for contiguous arrays. It forwards any other call to `fallback`.

        The argument for an input with strides is a view of its element at the lowest address.
        """
        inputs, outputs = (
            [
                (buffer.dtype.numpy, (1,) * len(buffer.shape) if buffer.strides else evaluate_shape(buffer, sizes))
                for buffer in buffers
            ]
            for buffers in (self._unit.inputs, self._unit.outputs)
        )
        size_values = [sizes[var] for var in self._unit.sizes]
        return self._get_loaded_code().bind_shapes(inputs, outputs, size_values, returns_tuple, fallback)

    def format_listing(self) -> str:
        return self.compiled_code.llvm_ir

    def format_assembly(self) -> str:
        return jit.compile_to_assembly(self.compiled_code.llvm_ir, self.host)

    def export_object(self, path_stem: Path, function_name: str) -> tuple[Path, Path]:
        """Write `path_stem` with the suffixes `.o` and `.h`, and return their paths."""
        from texpr.codegen.host import export

        if not self.host.has_linux_abi:
            raise Error(
                f"cannot export a kernel built for target={self.host}: the exported thread pool requires a Linux triple"
            )
        export.check_function_name(function_name)
        unit, program = self._unit, lower_graph(self._unit.get_graph())
        compiled_code = (
            self._compile_program(export.add_size_checks(program)) if program.preconditions else self.compiled_code
        )
        object_code = export.generate_object_file(
            function_name,
            compiled_code,
            self._compute_constants(compiled_code),
            unit.inputs,
            unit.outputs,
            unit.sizes,
            self.host,
        )
        header = export.generate_header(
            function_name, unit.inputs, program, unit.sizes, compiled_code.access_descriptions
        )
        object_path, header_path = (
            path_stem.with_name(path_stem.name + ".o"),
            path_stem.with_name(path_stem.name + ".h"),
        )
        path_stem.parent.mkdir(parents=True, exist_ok=True)
        object_path.write_bytes(object_code)
        header_path.write_text(header, "ascii")
        return object_path, header_path
