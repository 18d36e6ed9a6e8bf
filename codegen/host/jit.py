"""Compiles LLVM IR text, and links the machine code into this process."""

import ctypes
import itertools
import os
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from functools import cache

import llvmlite.binding as llvm
import numpy as np

from texpr.codegen.host.launch import generate_launch_ir
from texpr.codegen.host.python_entry import EntryPoint, generate_entry_ir, get_entry_imports
from texpr.codegen.host.signals import generate_signals_ir
from texpr.codegen.host.system import LIBC_DECLARATIONS
from texpr.codegen.host.target import Host, get_default_thread_count
from texpr.codegen.host.thread_pool import generate_pool_ir
from texpr.forking import hold_during_fork

lock = hold_during_fork(threading.RLock())
hold_during_fork(llvm.ffi.lib._lock)  # llvmlite's finalizers and other clients acquire this lock without `lock`
_LIBRARIES_PER_ENGINE = 32
"""The library count after which a new ORC engine is created. An engine retains 9 KB per library until it is freed."""
_KERNEL_IMPORTS = "texpr_run_parallel", "texpr_poll"
_library_counter = itertools.count()
_unreferenced_libraries: deque[tuple[llvm.ResourceTracker, llvm.LLJIT]] = deque()


def _initialize_llvm(host: Host) -> None:
    """Initialize LLVM for `host`. Non-native targets use 9 MB, so they are initialized only on demand."""
    if host.is_arm == Host().is_arm:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()


@cache
def _get_target_machine(host: Host, optimization_level: int) -> llvm.TargetMachine:
    triple, cpu, features = host.get_llvm_target()
    _initialize_llvm(host)
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(cpu, features, opt=optimization_level, reloc="pic", codemodel="small")


def _parse_and_optimize_module(llvm_ir: str, target_machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module = llvm.parse_assembly(llvm_ir, llvm.create_context())
    module.triple, module.data_layout = target_machine.triple, str(target_machine.target_data)
    module.verify()
    # The schedule controls vectorization and unrolling.
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_unrolling = options.loop_interleaving = False
    pass_builder = llvm.create_pass_builder(target_machine, options)
    pass_manager = pass_builder.getModulePassManager()
    pass_manager.run(module, pass_builder)
    # `pass_manager.close` resolves to the empty `_dispose` of another base class, so it would free nothing.
    llvm.newpassmanagers.NewPassManager._dispose(pass_manager)
    pass_manager.detach()
    return module


def compile_to_object(llvm_ir: str, host: Host, optimization_level: int = 2) -> bytes:
    with lock:
        machine = _get_target_machine(host, optimization_level)
        return bytes(machine.emit_object(_parse_and_optimize_module(llvm_ir, machine)))


def compile_to_assembly(llvm_ir: str, host: Host) -> str:
    with lock:
        machine = _get_target_machine(host, 2)
        return str(machine.emit_assembly(_parse_and_optimize_module(llvm_ir, machine)))


def compile_runtime() -> bytes:
    runtime_sources = [
        generate_ir(Host().is_arm) for generate_ir in (generate_pool_ir, generate_launch_ir, generate_signals_ir)
    ]
    return compile_to_object(
        "".join([*runtime_sources, generate_entry_ir(), LIBC_DECLARATIONS]), Host(), optimization_level=1
    )


def _link_library(
    engine: llvm.LLJIT, object_files: Sequence[bytes], exported_symbols: Sequence[str], imported_symbols: dict[str, int]
) -> llvm.ResourceTracker:
    builder = llvm.JITLibraryBuilder().add_current_process()
    for object_code in object_files:
        builder.add_object_img(object_code)
    for name in exported_symbols:
        builder.export_symbol(name)
    for name, address in imported_symbols.items():
        builder.import_symbol(name, address)
    return builder.link(engine, f"texpr{next(_library_counter)}")


def _unload_library(tracker: llvm.ResourceTracker, engine: llvm.LLJIT) -> None:
    """Unload the library of `tracker`, or queue it for a later call if `lock` is held.

    A finalizer can interrupt a thread that holds any lock, so it must not block.
    """
    _unreferenced_libraries.append((tracker, engine))
    if lock.acquire(blocking=False):
        try:
            while _unreferenced_libraries:
                tracker, engine = _unreferenced_libraries.popleft()  # an engine is freed with its last reference
                tracker.close()
        finally:
            lock.release()


class Library:
    """Maps symbols to the addresses of loaded code, which is unloaded when this object is deallocated."""

    def __init__(self, tracker: llvm.ResourceTracker, engine: llvm.LLJIT, exported_symbols: Sequence[str]) -> None:
        self._addresses: dict[str, int] = {name: tracker[name] for name in exported_symbols}
        # The cycle collector finalizes garbage in any order, so another object's `__del__` could call code that is
        # already unloaded. It does not track NumPy arrays, so `_sentinel` is finalized only after those finalizers.
        self._sentinel = np.empty(0)
        weakref.finalize(self._sentinel, _unload_library, tracker, engine).atexit = False

    def __getitem__(self, name: str) -> int:
        return self._addresses[name]


class Runtime:
    """The thread pool and the CPython entry point. It is never unloaded, since worker threads execute its code."""

    def __init__(self, object_code: bytes) -> None:
        thread_count = get_default_thread_count()
        _initialize_llvm(Host())
        self._engine, self._link_count = llvm.create_lljit_compiler(use_jit_link=True), 1
        exported_symbols = [*_KERNEL_IMPORTS, "texpr_reset_pool", "texpr_threads", "texpr_main_thread", "texpr_entry"]
        self._library = _link_library(self._engine, [object_code], exported_symbols, get_entry_imports())
        self._library.detach()
        self._runtime_engine = self._engine
        self.entry = EntryPoint(self._library["texpr_entry"])
        self.thread_count = ctypes.c_int64.from_address(self._library["texpr_threads"])
        self.thread_count.value = thread_count
        self._main_thread = ctypes.c_uint64.from_address(self._library["texpr_main_thread"])
        self._main_thread.value = threading.main_thread().ident or 0
        os.register_at_fork(after_in_child=self._reset_thread_state_in_child)

    def _reset_thread_state_in_child(self) -> None:
        ctypes.CFUNCTYPE(None)(self._library["texpr_reset_pool"])()
        self._main_thread.value = threading.get_ident()

    def load_library(self, object_files: Sequence[bytes], exported_symbols: Sequence[str] = ()) -> Library:
        """Link `object_files`, and look up "texpr.kernel" and `exported_symbols` in them."""
        exported_symbols, imported_symbols = (
            ["texpr.kernel", *exported_symbols],
            {name: self._library[name] for name in _KERNEL_IMPORTS},
        )
        with lock:
            if self._link_count % _LIBRARIES_PER_ENGINE == 0:
                self._engine = llvm.create_lljit_compiler(use_jit_link=True)
            self._link_count += 1
            return Library(
                _link_library(self._engine, object_files, exported_symbols, imported_symbols),
                self._engine,
                exported_symbols,
            )
