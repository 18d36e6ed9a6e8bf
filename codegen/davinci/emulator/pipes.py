"""The pipes of one core: their timing, flags, barriers and vector clocks."""

import sys
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from texpr.codegen.accelerator.memory import Fault
from texpr.codegen.accelerator.timeline import Span
from texpr.codegen.davinci.emulator.calls import CallSite
from texpr.codegen.davinci.machine import CONTROL_CYCLES, EVENT_IDS, PIPE_S, PIPES, is_barrier_required
from texpr.errors import EmulationError
from texpr.limits import MAX_TRACED_SPANS

SCALAR_PIPE, ALL_PIPES = PIPES.index(PIPE_S), len(PIPES)
type Flag = tuple[int, int, int]
"""The source pipe index, the destination pipe index and the event id of a flag."""
_IN_ORDER_PIPES = [pipe for pipe, name in enumerate(PIPES) if not is_barrier_required(name)]


class _QueuedInstruction(NamedTuple):
    execute_instruction: Callable[[], None]
    site: CallSite
    operands: object
    awaited_flag: Flag | None = None
    """The flag of a `wait_flag`, or None for any other instruction."""


def format_flag(flag: Flag) -> str:
    return f"({PIPES[flag[0]]}, {PIPES[flag[1]]}, {EVENT_IDS[flag[2]]})"


class Pipes:
    """Executes each instruction at issue, or queues it while its pipe is blocked on a `wait_flag`.

    `DavinciCore` dispatches each synchronization instruction by name to the method `issue_<name>`.
    """

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.is_trace_complete = True
        self.sites: list[CallSite] = []
        """The call site of each access in the current kernel, indexed by access number."""
        self.set_flag_sites: list[tuple[CallSite, tuple[int | None, ...]]] = []
        """The kernel's `set_flag` calls and their operands, with None for each operand that is not constant."""
        self.start_core(0, 0)

    def start_core(self, core_index: int, start_cycle: int) -> None:
        self.core_index, self.available_cycles, self.busy_cycles = (
            core_index,
            [start_cycle] * len(PIPES),
            [0] * len(PIPES),
        )
        self.queues: list[deque[_QueuedInstruction]] = [deque() for _ in PIPES]
        self._signaled_flags: defaultdict[Flag, deque[tuple[int, list[int]]]] = defaultdict(deque)
        self._pending_set_counts: defaultdict[Flag, int] = defaultdict(int)
        """For each flag, the number of `set_flag` calls issued minus the number of `wait_flag` calls issued."""
        self._last_set_sites: dict[Flag, CallSite] = {}
        self._synchronize_clocks()

    def _synchronize_clocks(self) -> None:
        self.clocks = [[len(self.sites) - 1] * len(PIPES) for _ in PIPES]
        for pipe in _IN_ORDER_PIPES:
            self.clocks[pipe][pipe] = sys.maxsize

    def occupy_pipe(self, pipe: int, site: CallSite, earliest_cycle: int, cycles: int) -> int:
        """Reserve `pipe` for `cycles`, starting no earlier than `earliest_cycle`, and return the end cycle."""
        start_cycle = self.available_cycles[pipe]
        if earliest_cycle > start_cycle:
            start_cycle = earliest_cycle
        end_cycle = self.available_cycles[pipe] = start_cycle + cycles
        self.busy_cycles[pipe] += cycles
        if len(self.spans) < MAX_TRACED_SPANS:
            self.spans.append((self.core_index, pipe, start_cycle, end_cycle, site.name, site.line))
        else:
            self.is_trace_complete = False
        return end_cycle

    def submit_instruction[Operands](
        self, pipe: int, handler: Callable[[CallSite, Operands, int], None], site: CallSite, operands: Operands
    ) -> None:
        issue_cycle = self.available_cycles[SCALAR_PIPE]
        if self.queues[pipe]:
            execute_instruction = partial(handler, site, operands, issue_cycle)
            self.queues[pipe].append(_QueuedInstruction(execute_instruction, site, operands))
        else:
            handler(site, operands, issue_cycle)

    def drain_pipe(self, pipe: int) -> None:
        """Order all later instructions on `pipe` after its earlier instructions."""
        clock = self.clocks[pipe]
        clock[pipe] = max(clock[pipe], len(self.sites) - 1)

    def issue_set_flag(self, site: CallSite, flag: Flag) -> None:
        if flag[0] == flag[1]:
            raise Fault(f"src and dst must be two different pipes, but both are {PIPES[flag[0]]}; use pipe_barrier")
        if self._pending_set_counts[flag] > 0:
            raise Fault(
                f"doubled flag: no wait_flag has consumed {format_flag(flag)} since {self._last_set_sites[flag]}"
            )
        self._pending_set_counts[flag] += 1
        self._last_set_sites[flag] = site
        self.submit_instruction(flag[0], self._execute_set_flag, site, flag)
        if self.queues[flag[1]]:
            self._resume_queues()

    def issue_wait_flag(self, site: CallSite, flag: Flag) -> None:
        self._pending_set_counts[flag] -= 1
        queue = self.queues[flag[1]]
        if self._signaled_flags[flag] and not queue:
            self._execute_wait_flag(site, flag, self.available_cycles[SCALAR_PIPE])
            return
        execute_wait = partial(self._execute_wait_flag, site, flag, self.available_cycles[SCALAR_PIPE])
        queue.append(_QueuedInstruction(execute_wait, site, flag, awaited_flag=flag))
        if flag[1] == SCALAR_PIPE:
            raise self._create_deadlock_error(site)

    def issue_pipe_barrier(self, site: CallSite, operands: tuple[int]) -> None:
        if operands[0] != ALL_PIPES:
            self.submit_instruction(operands[0], self._execute_barrier, site, operands[0])
            return
        if any(self.queues):
            raise self._create_deadlock_error(site)
        self.occupy_pipe(SCALAR_PIPE, site, max(self.available_cycles), CONTROL_CYCLES)
        self._synchronize_clocks()

    def finish_core(self) -> int:
        """Check that every flag and wait is matched, and return the cycle at which the core finishes."""
        if any(self.queues):
            raise self._create_deadlock_error(None)
        for flag, pending_set_count in self._pending_set_counts.items():
            if pending_set_count:
                message = f"unmatched flag: no wait_flag consumes set_flag{format_flag(flag)} before the kernel ends"
                raise EmulationError(message, self._last_set_sites[flag].line)
        return max(self.available_cycles)

    def _execute_barrier(self, site: CallSite, pipe: int, issue_cycle: int) -> None:
        self.occupy_pipe(pipe, site, issue_cycle, CONTROL_CYCLES)
        self.drain_pipe(pipe)

    def _execute_set_flag(self, site: CallSite, flag: Flag, issue_cycle: int) -> None:
        clock = self.clocks[flag[0]].copy()
        clock[flag[0]] = len(self.sites) - 1
        self._signaled_flags[flag].append((self.occupy_pipe(flag[0], site, issue_cycle, CONTROL_CYCLES), clock))

    def _execute_wait_flag(self, site: CallSite, flag: Flag, issue_cycle: int) -> None:
        (signal_cycle, clock), pipe = self._signaled_flags[flag].popleft(), flag[1]
        self.occupy_pipe(pipe, site, max(issue_cycle, signal_cycle), CONTROL_CYCLES)
        self.clocks[pipe] = [
            current_timestamp if current_timestamp > received_timestamp else received_timestamp
            for current_timestamp, received_timestamp in zip(self.clocks[pipe], clock)
        ]

    def _is_queue_ready(self, queue: deque[_QueuedInstruction]) -> bool:
        return bool(queue) and ((flag := queue[0].awaited_flag) is None or bool(self._signaled_flags[flag]))

    def _resume_queues(self) -> None:
        while queue := next(filter(self._is_queue_ready, self.queues), None):
            queue.popleft().execute_instruction()

    def _create_deadlock_error(self, stalled_site: CallSite | None) -> EmulationError:
        """Return the error for waits that cannot complete because no further instruction will be issued.

        `stalled_site` is the call that blocks the scalar pipe, or None at the end of the kernel.
        """
        blocked_waits = sorted(
            ((queue[0].site, flag) for queue in self.queues if queue and (flag := queue[0].awaited_flag)),
            key=lambda blocked_wait: blocked_wait[0].line,
        )
        for site, flag in blocked_waits:
            if not any(
                instruction.awaited_flag is None and instruction.operands == flag
                for instruction in self.queues[flag[0]]
            ):
                return self._create_missing_set_error(site, flag, stalled_site)
        wait_chain = "; ".join(
            f"{PIPES[flag[1]]} waits at line {site.line} for {PIPES[flag[0]]}" for site, flag in blocked_waits
        )
        return EmulationError(
            f"deadlock: each set_flag is queued behind a wait_flag: {wait_chain}", blocked_waits[0][0].line
        )

    def _create_missing_set_error(
        self, wait_site: CallSite, flag: Flag, stalled_site: CallSite | None
    ) -> EmulationError:
        for set_site, operands in self.set_flag_sites:
            is_match = all(operand in (None, flag_field) for operand, flag_field in zip(operands, flag))
            if is_match and stalled_site and set_site.line >= stalled_site.line:
                cause = f"needs {set_site}, which is never issued, since {stalled_site} stalls the scalar pipe"
                return EmulationError(f"deadlock: wait_flag{format_flag(flag)} {cause}", wait_site.line)
        return EmulationError(f"unmatched wait: no set_flag matches wait_flag{format_flag(flag)}", wait_site.line)
