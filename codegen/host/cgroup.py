"""Reads the CPU quota of this process's control groups, v1 and v2, as a number of CPUs rounded up.

A quota applies to all descendants of its group, so the effective quota is the smallest one between the process's group
and the root. Exported kernels run without Python, so they read the quota in LLVM IR, from the standard mount points
only.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from texpr.codegen.host.llvm_builder import NULL, FunctionBuilder, Value, create_i32, create_i64, create_pointer
from texpr.limits import MAX_THREADS

_ROOT = Path("/")
_STANDARD_MOUNT_POINTS = {"": "sys/fs/cgroup", "cpu": "sys/fs/cgroup/cpu"}
"""The mount point of each controller. The key of the v2 hierarchy is the empty string."""
_PATH_BYTES = 4096


def read_cpu_quota() -> int:
    """Return the CPU quota, or `MAX_THREADS` if there is no smaller quota."""
    quota = MAX_THREADS
    for directory in _iterate_group_directories():
        for file_names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(ValueError):  # the file is missing, or the quota is "max"
                quota_microseconds, period_microseconds = map(
                    int, " ".join(_read_text(directory / name) for name in file_names).split()
                )
                quota = (
                    min(quota, -(-quota_microseconds // period_microseconds))
                    if quota_microseconds > 0 and period_microseconds > 0
                    else quota
                )
    return quota


def _read_text(path: Path) -> str:
    try:
        return path.read_bytes().decode(errors="surrogateescape")
    except OSError:
        return ""


def _iterate_group_directories() -> Iterator[Path]:
    for controllers, group in re.findall(r"^\d+:([^:\n]*):(/.*)$", _read_text(_ROOT / "proc/self/cgroup"), re.M):
        for controller in _STANDARD_MOUNT_POINTS.keys() & controllers.split(","):
            for mounted_group, mount_point in _find_mounts(controller):
                with suppress(ValueError):  # the mount does not contain this group
                    relative_path = PurePosixPath(group).relative_to(mounted_group)
                    yield from (_ROOT / mount_point / path for path in (relative_path, *relative_path.parents))


def _find_mounts(controller: str) -> set[tuple[str, str]]:
    """Return the group at the root of each mount of the controller's hierarchy, and its relative mount point."""
    mounts = {("/", _STANDARD_MOUNT_POINTS[controller])}
    pattern = r"^(?:\S+ ){3}(\S+) /(\S*) .* - (cgroup2?) \S+ (\S+)$"
    for group, mount_point, filesystem, options in re.findall(pattern, _read_text(_ROOT / "proc/self/mountinfo"), re.M):
        if controller in (options.split(",") if filesystem == "cgroup" else [""]):
            mounts.add((_decode_octal_escapes(group), _decode_octal_escapes(mount_point)))
    return mounts


def _decode_octal_escapes(text: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), text)


_DECLARATIONS = """
declare ptr @fopen(ptr, ptr)
declare i32 @fclose(ptr)
declare ptr @fgets(ptr, i32, ptr)
declare i32 @fscanf(ptr, ptr, ...)
declare i32 @sscanf(ptr, ptr, ...)
declare i32 @snprintf(ptr, i64, ptr, ...)
declare ptr @strstr(ptr, ptr)
declare ptr @strrchr(ptr, i32)
"""


class _QuotaReaderBuilder(FunctionBuilder):
    """Builds `texpr.read_cpu_quota`, the LLVM IR equivalent of `read_cpu_quota`."""

    def __init__(self) -> None:
        super().__init__("internal i64 @texpr.read_cpu_quota()")
        self.string_definitions: list[str] = []
        self.quota_slot, self.quota_fields_slot = self.emit_alloca("i64"), self.emit_alloca("[3 x i64]")
        self.line_buffer, self.group_buffer, self.path_buffer = (
            self.emit_alloca(f"[{_PATH_BYTES} x i8]") for _ in range(3)
        )
        self.emit_store(create_i64(MAX_THREADS), self.quota_slot)
        file = self.emit_call("ptr", "@fopen", self.add_string(str(_ROOT / "proc/self/cgroup")), self.add_string("re"))
        with self.emit_if(self.emit_nonnull_test(file)):
            with self.emit_infinite_loop() as exit_label:
                line = self.emit_call("ptr", "@fgets", self.line_buffer, create_i32(_PATH_BYTES), file)
                self.emit_jump_if(self.emit_binary_op("icmp eq", line, NULL), exit_label)
                self.emit_read_hierarchy("", ["cpu.max"])
                self.emit_read_hierarchy("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
            self.emit_call("i32", "@fclose", file)
        self.emit_instruction(f"ret {self.emit_load('i64', self.quota_slot)}")

    def add_string(self, text: str) -> Value:
        name, data = self.create_unique_name("@texpr.cgroup_string"), text.encode() + b"\0"
        self.string_definitions.append(f'{name} = private constant [{len(data)} x i8] c"\\{data.hex("\\")}"\n')
        return create_pointer(name)

    def emit_nonnull_test(self, address: Value) -> Value:
        return self.emit_binary_op("icmp ne", address, NULL)

    def emit_read_hierarchy(self, controller: str, file_names: list[str]) -> None:
        """Emit code that applies the quotas of a group and its ancestors, if `line_buffer` names `controller`."""
        is_match = Value("i1", 1, "false")
        for controller_pattern in (":cpu:", ":cpu,", ",cpu:", ",cpu,") if controller else ("0::",):
            match = self.emit_call("ptr", "@strstr", self.line_buffer, self.add_string(controller_pattern))
            is_match = self.emit_binary_op("or", is_match, self.emit_nonnull_test(match))
        field_count = self.emit_call(
            "i32 (ptr, ptr, ...)", "@sscanf", self.line_buffer, self.add_string("%*[^/]%[^\n]"), self.group_buffer
        )
        has_group = self.emit_binary_op("icmp eq", field_count._replace(element_type="i32"), 1)
        with self.emit_if(self.emit_binary_op("and", is_match, has_group)), self.emit_infinite_loop() as exit_label:
            self.emit_apply_quota(_ROOT / _STANDARD_MOUNT_POINTS[controller], file_names)
            separator = self.emit_call("ptr", "@strrchr", self.group_buffer, create_i32(ord("/")))
            self.emit_jump_if(self.emit_binary_op("icmp eq", separator, NULL), exit_label)
            self.emit_instruction(f"store i8 0, {separator}")

    def emit_apply_quota(self, mount_point: Path, file_names: list[str]) -> None:
        self.emit_instruction(f"store [3 x i64] zeroinitializer, {self.quota_fields_slot}")
        for index, name in enumerate(file_names):
            arguments = self.add_string(f"%s%s/{name}"), self.add_string(str(mount_point)), self.group_buffer
            self.emit_call(
                "i32 (ptr, i64, ptr, ...)", "@snprintf", self.path_buffer, create_i64(_PATH_BYTES), *arguments
            )
            file = self.emit_call("ptr", "@fopen", self.path_buffer, self.add_string("re"))
            with self.emit_if(self.emit_nonnull_test(file)):
                field_addresses = (self.emit_gep(self.quota_fields_slot, "i64", index + offset) for offset in range(2))
                self.emit_call("i32 (ptr, ptr, ...)", "@fscanf", file, self.add_string("%ld %ld"), *field_addresses)
                self.emit_call("i32", "@fclose", file)
        quota_microseconds, period_microseconds = (
            self.emit_load("i64", self.quota_fields_slot, index) for index in range(2)
        )
        with self.emit_if(
            self.emit_binary_op("icmp sgt", self.emit_intrinsic("smin", quota_microseconds, period_microseconds), 0)
        ):
            cpu_count = self.emit_binary_op(
                "add",
                self.emit_binary_op("udiv", self.emit_binary_op("sub", quota_microseconds, 1), period_microseconds),
                1,
            )
            self.emit_store(
                self.emit_intrinsic("smin", self.emit_load("i64", self.quota_slot), cpu_count), self.quota_slot
            )


def generate_quota_ir() -> str:
    reader_builder = _QuotaReaderBuilder()
    return "".join([str(reader_builder), *reader_builder.string_definitions, _DECLARATIONS])
