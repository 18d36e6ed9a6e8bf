"""Runs named compiler passes.

If `TEXPR_DUMP_IR` is set, prints each pass's time and the IR after it. If `TEXPR_VERIFY_IR` is set, verifies that IR.
"""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

from texpr.ir.printer import format_program
from texpr.ir.statements import Block, Program
from texpr.ir.verifier import add_error_context, is_verification_enabled, verify_program

_is_dump_suppressed = ContextVar("is_dump_suppressed", default=False)


def _verify_if_program(ir: object) -> None:
    if isinstance(ir, Program):
        verify_program(ir)


@dataclass(frozen=True)
class Pass[InputIR, OutputIR]:
    """A named transformation. `InputIR` and `OutputIR` differ if it converts the IR to another level."""

    name: str
    transform: Callable[[InputIR], OutputIR]
    format_ir: Callable[[OutputIR], str]
    verify_ir: Callable[[OutputIR], None] = _verify_if_program


type ProgramPass = Pass[Program, Program]


def create_body_pass(transform_body: Callable[[Block], Block]) -> ProgramPass:
    """Return the pass that applies `transform_body` to the body of a program. It has the name of that function."""
    return Pass(
        transform_body.__name__, lambda program: replace(program, body=transform_body(program.body)), format_program
    )


def is_dump_enabled() -> bool:
    return os.environ.get("TEXPR_DUMP_IR", "") not in ("", "0") and not _is_dump_suppressed.get()


@contextmanager
def suppress_dump() -> Iterator[None]:
    """Disable IR dumps in this context, as for the candidates that an automatic scheduler compiles."""
    token = _is_dump_suppressed.set(True)
    try:
        yield
    finally:
        _is_dump_suppressed.reset(token)


def run_passes[IR](passes: Iterable[Pass[IR, IR]], ir: IR) -> IR:
    """Apply `passes` to `ir` in order, and return the result."""
    for compiler_pass in passes:
        ir = run_pass(compiler_pass, ir, compiler_pass.format_ir(ir) if is_dump_enabled() else None)
    return ir


def run_pass[InputIR, OutputIR](
    compiler_pass: Pass[InputIR, OutputIR], ir: InputIR, input_ir_text: str | None = None
) -> OutputIR:
    """Apply `compiler_pass` to `ir`. A dump omits the result if its text equals `input_ir_text`."""
    start_seconds = time.perf_counter()
    result = compiler_pass.transform(ir)
    if is_dump_enabled():
        header = f"# after {compiler_pass.name} ({(time.perf_counter() - start_seconds) * 1000:.2f} ms)"
        text = compiler_pass.format_ir(result)
        print(f"{header}: unchanged" if text == input_ir_text else f"{header}\n{text}\n", file=sys.stderr)
    if is_verification_enabled():
        with add_error_context(f"after {compiler_pass.name}"):
            compiler_pass.verify_ir(result)
    return result
