"""Describes the CPUs that the host back end supports."""

import os
import platform
import re
import zlib
from dataclasses import dataclass
from functools import cache, cached_property
from numbers import Integral
from typing import TYPE_CHECKING

import llvmlite.binding as llvm

from texpr.codegen.host.caches import read_cache_parameters
from texpr.codegen.host.cgroup import read_cpu_quota
from texpr.errors import ArgumentError
from texpr.limits import MAX_THREADS

if TYPE_CHECKING:
    from texpr.schedule.cpu_machine import CPUMachine

_X86_LEVEL_FEATURES = {
    "x86-64": [],
    "x86-64-v2": ["sse4.2", "popcnt"],
    "x86-64-v3": ["avx2", "fma", "f16c", "bmi2"],
    "x86-64-v4": ["avx512f", "avx512bw", "avx512dq", "avx512vl"],
}
_X86_CPU_LEVELS = {
    **{name: level for level, name in enumerate(_X86_LEVEL_FEATURES)},
    **dict.fromkeys(["nehalem", "westmere", "sandybridge", "ivybridge"], 1),
    **dict.fromkeys(["haswell", "broadwell", "skylake", "alderlake", "znver1", "znver2", "znver3"], 2),
    **dict.fromkeys(["skylake-avx512", "cascadelake", "icelake-server", "sapphirerapids", "znver4", "znver5"], 3),
}
_ARM_CPUS = [
    "generic",
    "cortex-a53",
    "cortex-a72",
    "cortex-a76",
    "neoverse-n1",
    "neoverse-v1",
    "neoverse-v2",
    "apple-m1",
]


def _is_arm_architecture(architecture: str) -> bool:
    return architecture.startswith(("aarch64", "arm64"))


@cache
def _get_native_features() -> dict[str, bool]:
    return dict(llvm.get_host_cpu_features())


def _detect_native_isa_level() -> int:
    has_level = [
        all(map(_get_native_features().get, required_features)) for required_features in _X86_LEVEL_FEATURES.values()
    ]
    return [*has_level, False].index(False) - 1


def get_default_thread_count() -> int:
    """Return `TEXPR_NUM_THREADS`, or else the number of CPUs that the affinity mask and the cgroup quota allow."""
    environment_value = os.environ.get("TEXPR_NUM_THREADS", "").strip()
    if environment_value:
        return validate_thread_count(
            int(environment_value) if environment_value.isdecimal() else environment_value, "TEXPR_NUM_THREADS"
        )
    return min(os.process_cpu_count() or 1, read_cpu_quota(), MAX_THREADS)


def validate_thread_count(thread_count: object, setting_name: str) -> int:
    if not isinstance(thread_count, Integral) or not 1 <= int(thread_count) <= MAX_THREADS:
        raise ArgumentError(f"{setting_name} requires an integer from 1 to {MAX_THREADS}, got {thread_count!r}")
    return int(thread_count)


@dataclass(frozen=True)
class Host:
    """A CPU target, by default the local CPU.

    `cpu` is an LLVM CPU name such as "x86-64-v3". `triple` selects x86-64 or AArch64.
    """

    cpu: str | None = None
    triple: str | None = None

    def __post_init__(self) -> None:
        if self.triple is not None and not re.fullmatch(r"(x86_64|aarch64|arm64)(-[\w.]+)*", str(self.triple)):
            raise ArgumentError(f"triple={self.triple!r} is not supported; its architecture must be x86_64 or aarch64")
        if self.triple is not None and not self._has_supported_abi():
            raise ArgumentError(
                f"triple={self.triple!r} is not supported; its pointers must have 64 bits, and its object format"
                " must be ELF, Mach-O or COFF"
            )
        supported_cpus = _ARM_CPUS if self.is_arm else _X86_CPU_LEVELS
        if self.cpu is not None and self.cpu not in supported_cpus:
            raise ArgumentError(
                f"cpu={self.cpu!r} is not supported for {'aarch64' if self.is_arm else 'x86_64'};"
                f" use one of {', '.join(supported_cpus)}"
            )

    def _has_supported_abi(self) -> bool:
        """Return whether the triple has 64-bit pointers and a supported object format. LLVM aborts on other formats."""
        triple = llvm.get_triple_parts(self.triple)
        object_formats = ["ELF", "MachO", *(["COFF"] if triple.OS == "windows" else [])]
        return triple.ObjectFormat in object_formats and not re.search(r"x32|ilp32", str(self.triple))

    def __reduce__(self) -> tuple[type[Host], tuple[str | None, ...]]:
        """Pickle only the fields, since the cached properties are specific to the local machine."""
        return Host, (self.cpu, self.triple)

    @cached_property
    def is_arm(self) -> bool:
        """Whether the code is for AArch64."""
        return _is_arm_architecture(self.triple or ("x86_64" if self.cpu in _X86_CPU_LEVELS else platform.machine()))

    @property
    def is_native(self) -> bool:
        """Whether the target is the local CPU, that is, `cpu` and `triple` are both None."""
        return self.cpu is None and self.triple is None

    @cached_property
    def isa_level(self) -> int:
        """The ISA level: 0 to 3 for SSE2, SSE4.2, AVX2 and AVX-512, or -1 on Arm."""
        return (
            -1
            if self.is_arm
            else _detect_native_isa_level()
            if self.is_native
            else _X86_CPU_LEVELS[self.cpu or "x86-64"]
        )

    @cached_property
    def has_linux_abi(self) -> bool:
        """Whether the code has the calling convention and the object format of Linux."""
        if self.triple is None:
            return True
        triple = llvm.get_triple_parts(self.triple)
        is_non_linux_os = triple.Vendor == "apple" or re.search(r"windows|win32|mingw|cygwin|darwin|macos", self.triple)
        return triple.OS in ("linux", "unknown") and triple.ObjectFormat == "ELF" and not is_non_linux_os

    @property
    def can_run_locally(self) -> bool:
        """Whether this process can run the code."""
        has_instructions = self.is_arm == _is_arm_architecture(platform.machine()) and (
            self.is_arm or self.isa_level <= _detect_native_isa_level()
        )
        return has_instructions and self.has_linux_abi

    @property
    def has_float16_conversion(self) -> bool:
        """Whether instructions convert between float16 and float32."""
        return self.is_arm or self.isa_level >= 2

    @property
    def has_fma(self) -> bool:
        """Whether an instruction multiplies and adds with one rounding."""
        return self.is_arm or self.isa_level >= 2

    @property
    def _terms_per_word(self) -> int:
        has_vnni = self.is_native and _get_native_features().get(
            {2: "avxvnni", 3: "avx512vnni"}.get(self.isa_level, "")
        )
        return 1 if self.is_arm else 4 if has_vnni else 2

    @cached_property
    def _core_count(self) -> int:
        """The core count for scheduling. It is at least 2, since `set_num_threads` may be called after a build."""
        return max(get_default_thread_count(), 2)

    @cached_property
    def machine(self) -> CPUMachine:
        """The machine description for the automatic scheduler."""
        from texpr.schedule.cpu_machine import CPUMachine  # imported lazily: a disk cache hit does not use it

        register_count = 32 if self.is_arm or self.isa_level == 3 else 16
        vector_bytes = {2: 32, 3: 64}.get(self.isa_level, 16)
        return CPUMachine(
            core_count=self._core_count,
            vector_bytes=vector_bytes,
            register_count=register_count,
            has_lane_masks=self.isa_level == 3,
            terms_per_word=self._terms_per_word,
            l1_bytes=self.cache_sizes.get("l1_bytes", CPUMachine.l1_bytes),
            l1_ways=self.cache_sizes.get("l1_ways", CPUMachine.l1_ways),
            l2_bytes=self.cache_sizes.get("l2_bytes", CPUMachine.l2_bytes),
        )

    @property
    def cache_sizes(self) -> dict[str, int]:
        """The detected cache sizes of the local CPU. A named CPU has none, and is scheduled for typical sizes."""
        return read_cache_parameters() if self.is_native else {}

    @cached_property
    def identity(self) -> str:
        """A key for the target properties that affect generated code. Tuning databases store it."""
        triple, cpu, features = self.get_llvm_target()
        return f"{triple} {self.cpu or cpu} {zlib.crc32(features.encode()):08x} on {self._core_count} cores"

    def get_llvm_target(self) -> tuple[str, str, str]:
        """Return the LLVM triple, CPU name and feature string.

        A named CPU has only the features of its ISA level, since `can_run_locally` checks only that level.
        """
        if self.is_native:
            features = ",".join("-+"[is_present] + name for name, is_present in _get_native_features().items())
            return llvm.get_process_triple(), llvm.get_host_cpu_name(), features
        is_same_architecture = self.is_arm == _is_arm_architecture(platform.machine())
        triple = self.triple or (llvm.get_process_triple() if is_same_architecture else "x86_64-unknown-linux-gnu")
        return triple, "generic" if self.is_arm else list(_X86_LEVEL_FEATURES)[self.isa_level], ""
