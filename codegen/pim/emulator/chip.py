"""The shared resources of the chip: global memory, the mesh and event counters. Requests are served in time order."""

import heapq
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from texpr.codegen.accelerator.memory import READ, WRITE, Fault, Memory
from texpr.codegen.accelerator.patterns import Array, create_dense_pattern
from texpr.codegen.accelerator.report import Report
from texpr.codegen.accelerator.rounding import divide_ceil
from texpr.codegen.accelerator.timeline import Span
from texpr.codegen.pim.core_state import GlobalAccess, Message, Signal, Wait
from texpr.codegen.pim.emulator.core import PimCore
from texpr.codegen.pim.emulator.races import RaceDetector
from texpr.codegen.pim.machine import FLIT_BYTES, GLOBAL_BYTES_PER_CYCLE, SCALAR, UNITS
from texpr.codegen.pim.program import PimProgram
from texpr.errors import EmulationError

_GLOBAL_TRAFFIC_LABELS = {READ: "global reads", WRITE: "global writes"}
_MESSAGE_TRAFFIC_LABEL = "between cores"
_MAX_LISTED_CORES = 8


@dataclass
class _Event:
    signal_count: int = 0
    arrival_cycle: int = 0
    vector_clocks: list[Array] = field(default_factory=list)


class Chip:
    def __init__(self, program: PimProgram) -> None:
        self._program = program
        self.memory = Memory("global memory", program.global_memory_bytes, is_shared=True)
        self.race_detector = RaceDetector(program.global_memory_bytes, program.machine.cores)
        self._spans: list[Span] = []
        self._cores = {
            core_index: PimCore(core_index, program, self._spans)
            for core_index, instructions in program.instructions_by_core.items()
            if instructions
        }
        self._request_queue: list[tuple[int, int]] = []
        self._blocked_cores: set[int] = set()
        self._events: dict[tuple[int, int], _Event] = defaultdict(_Event)
        self._port_available_cycle = self._port_busy_cycles = 0
        self._traffic_bytes = dict.fromkeys((*_GLOBAL_TRAFFIC_LABELS.values(), _MESSAGE_TRAFFIC_LABEL), 0)

    def preload_array(self, address: int, array: Array) -> None:
        if array.size:
            native_endian_array = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
            self._access_bytes(address, array.nbytes, WRITE)[:] = native_endian_array.reshape(-1).view(np.uint8)

    def run_cores(self) -> None:
        for core in self._cores.values():
            self._resume_core(core)
        while self._request_queue:
            core = self._cores[heapq.heappop(self._request_queue)[1]]
            try:
                self._serve_request(core)
            except Fault as fault:
                raise core.create_error(fault) from None
        if self._blocked_cores:
            raise self._create_deadlock_error()

    def _resume_core(self, core: PimCore) -> None:
        self._blocked_cores.discard(core.index)
        core.run_until_request()
        if not core.has_terminated:
            heapq.heappush(self._request_queue, (core.ready_cycle, core.index))

    def _serve_request(self, core: PimCore) -> None:
        match request := core.state.request:
            case GlobalAccess():
                self._serve_access(core, request)
            case Message():
                self._serve_message(core, request)
            case Signal():
                self._serve_signal(core, request)
            case Wait():
                self._blocked_cores.add(core.index)
                self._unblock_waiting_core(core.index)

    def _access_bytes(self, address: int, size_bytes: int, access_kind: int) -> Array:
        self.memory.check_access(address, size_bytes, access_kind)
        self.memory.track_initialization(address, create_dense_pattern((size_bytes,), 1), access_kind)
        return self.memory.data[address : address + size_bytes]

    def _serve_access(self, core: PimCore, access: GlobalAccess) -> None:
        address, data, access_kind = access
        global_bytes = self._access_bytes(address, len(data), access_kind)
        self.race_detector.record_access(core, address, len(data), access_kind)
        np.copyto(*((data, global_bytes) if access_kind == READ else (global_bytes, data)))
        start_cycle, transfer_cycles = (
            max(core.ready_cycle, self._port_available_cycle),
            divide_ceil(len(data), GLOBAL_BYTES_PER_CYCLE),
        )
        self._port_available_cycle, self._port_busy_cycles = (
            start_cycle + transfer_cycles,
            self._port_busy_cycles + transfer_cycles,
        )
        self._traffic_bytes[_GLOBAL_TRAFFIC_LABELS[access_kind]] += len(data)
        core.complete_instruction(start_cycle, transfer_cycles)
        self._resume_core(core)

    def _count_hops(self, source_core_index: int, destination_core_index: int) -> int:
        mesh_width = math.isqrt(self._program.machine.cores - 1) + 1
        return abs(source_core_index // mesh_width - destination_core_index // mesh_width) + abs(
            source_core_index % mesh_width - destination_core_index % mesh_width
        )

    def _serve_message(self, core: PimCore, message: Message) -> None:
        peer_request = (
            self._cores[message.peer_index].state.request if message.peer_index in self._blocked_cores else None
        )
        if (
            not isinstance(peer_request, Message)
            or peer_request.peer_index != core.index
            or peer_request.is_send == message.is_send
        ):
            self._blocked_cores.add(core.index)
            return
        peer_core, size_bytes = self._cores[message.peer_index], len(message.data)
        if len(peer_request.data) != size_bytes:
            raise Fault(
                f"size is {size_bytes} bytes,"
                f" but its peer {peer_core.format_location()} has size {len(peer_request.data)}"
            )
        np.copyto(*((peer_request.data, message.data) if message.is_send else (message.data, peer_request.data)))
        self._traffic_bytes[_MESSAGE_TRAFFIC_LABEL] += size_bytes
        self.race_detector.merge_vector_clock(core, self.race_detector.get_vector_clock(peer_core))
        self.race_detector.merge_vector_clock(peer_core, self.race_detector.get_vector_clock(core))
        start_cycle, transfer_cycles = (
            max(core.ready_cycle, peer_core.ready_cycle),
            divide_ceil(size_bytes, FLIT_BYTES) + self._count_hops(core.index, peer_core.index),
        )
        for endpoint in (core, peer_core):
            endpoint.complete_instruction(start_cycle, transfer_cycles)
            self._resume_core(endpoint)

    def _serve_signal(self, core: PimCore, signal: Signal) -> None:
        event = self._events[signal.peer_index, signal.event_index]
        event.signal_count += 1
        event.vector_clocks.append(self.race_detector.get_vector_clock(core))
        event.arrival_cycle = max(
            event.arrival_cycle,
            core.complete_instruction(core.ready_cycle) + self._count_hops(core.index, signal.peer_index),
        )
        self._resume_core(core)
        self._unblock_waiting_core(signal.peer_index)

    def _unblock_waiting_core(self, core_index: int) -> None:
        wait_request = self._cores[core_index].state.request if core_index in self._blocked_cores else None
        if (
            isinstance(wait_request, Wait)
            and self._events[core_index, wait_request.event_index].signal_count == wait_request.expected_signal_count
        ):
            core, event = self._cores[core_index], self._events.pop((core_index, wait_request.event_index))
            for vector_clock in event.vector_clocks:
                self.race_detector.merge_vector_clock(core, vector_clock)
            core.complete_instruction(max(core.ready_cycle, event.arrival_cycle))
            self._resume_core(core)

    def _create_deadlock_error(self) -> EmulationError:
        lines = ["deadlock: no core can make progress"]
        for core in (self._cores[core_index] for core_index in sorted(self._blocked_cores)[:_MAX_LISTED_CORES]):
            request = core.state.request
            if isinstance(request, Wait):
                signal_count = self._events[core.index, request.event_index].signal_count
                lines.append(f"{core.format_location()} is blocked with the event counter at {signal_count}")
            elif isinstance(request, Message):
                peer_status = "is also blocked" if request.peer_index in self._blocked_cores else "has terminated"
                lines.append(f"{core.format_location()} waits for core{request.peer_index}, which {peer_status}")
        lines += [f"and {len(self._blocked_cores) - _MAX_LISTED_CORES} more blocked cores"] * (
            len(self._blocked_cores) > _MAX_LISTED_CORES
        )
        return EmulationError("\n  ".join(lines))

    def create_report(self, written_indices: tuple[int, ...]) -> Report:
        cores = self._cores.values()
        instruction_counts = Counter(
            machine_instruction.instruction.name for core in cores for machine_instruction in core.instructions
        )
        busy_cycles_by_unit = {unit: max((core.busy_cycles[unit] for core in cores), default=0) for unit in UNITS}
        expected_span_count = sum(instruction_counts.values()) - sum(core.busy_cycles[SCALAR] for core in cores)
        return Report(
            cores=self._program.machine.cores,
            cycles=max((max(core.issue_cycle, core.finish_cycle) for core in cores), default=0),
            pipes=busy_cycles_by_unit | {self.memory.name: self._port_busy_cycles},
            instructions=dict(instruction_counts),
            scalar_accesses=instruction_counts["sld"],
            enabled_lane_count=0,
            total_lane_count=0,
            peak_memory={"local": max((core.state.memory.peak_bytes for core in cores), default=0)},
            traffic=self._traffic_bytes,
            written=written_indices,
            spans=self._spans,
            is_trace_complete=len(self._spans) == expected_span_count,
        )
