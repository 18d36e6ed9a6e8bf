"""Records what a trace reads, with `sys.monitoring`. Events are enabled only while some thread traces."""

import dis
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import CodeType, FrameType

from texpr.driver.jit.frames import Recorders, ShadowFrame
from texpr.driver.jit.guards import NEVER_VALID, Guard
from texpr.driver.jit.origins import Origin, classify_namespace
from texpr.driver.jit.randomness import check_call_is_deterministic
from texpr.errors import DefinitionError, Error

_EVENTS = sys.monitoring.events
_TOOL_IDS = (4, 3, 5, 2)  # The other ids are reserved for debuggers and coverage tools.
_THREAD_FUNCTIONS = frozenset({"Thread.start", "ThreadPoolExecutor.submit"})
"""Functions that run code in another thread, whose reads are not recorded."""

active_monitors: dict[int, TraceMonitor] = {}
"""The innermost monitor of each thread that is tracing, by thread id."""


class TraceMonitor:
    """Runs a function once, and collects the guards for the state that its result depends on."""

    def __init__(self) -> None:
        self._recorders = Recorders()
        self.state = self._recorders.state
        self._shadow_frames: dict[int, ShadowFrame | None] = {}
        """Maps the id of a frame to its shadow frame, or to None if the frame is ignored."""
        self._root_frame: FrameType | None = None
        self._random_error: DefinitionError | None = None

    def run_function(
        self,
        function: Callable[..., object],
        args: Sequence[object],
        keywords: Mapping[str, object],
        static_values: Iterable[object],
    ) -> object:
        for value in (function, *static_values):
            self.state.capture_object(value)
        self.state.use_value(function)
        self._root_frame = sys._getframe()
        outer_monitor = _instrumentation.activate_monitor(self)
        try:
            result = function(*args, **keywords)
        finally:
            _instrumentation.deactivate_monitor(outer_monitor)
            self._root_frame = None
        if self._random_error is not None:  # `function` caught the `DefinitionError`.
            raise self._random_error
        for shadow_frame in filter(None, self._shadow_frames.values()):
            shadow_frame.flush_stack()
        if self.state.has_attribute_getter:
            self._recorders.attributes.expose_all_objects()
        return result

    def enter_frame(self, frame: FrameType, origin: Origin) -> None:
        # An existing entry belongs to a finished frame at the same address, or to a resumed generator.
        if stale_shadow_frame := self._shadow_frames.pop(id(frame), None):
            stale_shadow_frame.flush_stack()
        code, functions = frame.f_code, self._recorders.functions
        # The standard library is monitored only when it runs for the user's code, and not for texpr's.
        if not (origin is Origin.USER or self._get_shadow_frame(frame.f_back) or functions.is_code_captured(code)):
            return
        if self._is_caller_ignored(frame.f_back):
            self._shadow_frames[id(frame)] = None
            return
        if origin is Origin.LIBRARY and code.co_qualname in _THREAD_FUNCTIONS:
            self.state.guards.append(NEVER_VALID)
        functions.enter_function(code)
        self._shadow_frames[id(frame)] = ShadowFrame(self._recorders, records_globals=origin is Origin.USER)
        _instrumentation.instrument_code(code)
        if code.co_flags & inspect.CO_VARKEYWORDS:
            self._use_keywords(frame)

    def execute_instruction(self, frame: FrameType, offset: int) -> None:
        if shadow_frame := self._shadow_frames.get(id(frame)):
            shadow_frame.execute_instruction(frame, _instrumentation.instructions[id(frame.f_code)][offset][0])

    def start_call(self, frame: FrameType, offset: int, function: object, first_argument: object) -> None:
        if not (shadow_frame := self._shadow_frames.get(id(frame))):
            return
        is_result_discarded = _instrumentation.instructions[id(frame.f_code)][offset][1]
        arguments = shadow_frame.start_call(frame, function, first_argument, is_result_discarded)
        if not shadow_frame.records_globals:  # Library code such as `tempfile` may generate random numbers.
            return
        try:
            check_call_is_deterministic(function, first_argument)
            for argument in filter(callable, arguments):  # A callback may be random, as in `map(rng.normal, means)`.
                check_call_is_deterministic(argument, None)
        except DefinitionError as error:
            self._random_error = error
            raise

    def _use_keywords(self, frame: FrameType) -> None:
        """Mark the values in `**keywords` as used, which is assumed of the items of a temporary dictionary."""
        keywords = frame.f_locals.get(inspect.getargs(frame.f_code).varkw or "")
        if type(keywords) is dict:
            self.state.use_value(tuple(keywords.values()))

    def _get_shadow_frame(self, frame: FrameType | None) -> ShadowFrame | None:
        if frame is None or classify_namespace(frame.f_globals) is Origin.OPAQUE:
            return None
        return self._shadow_frames.get(id(frame))

    def _is_caller_ignored(self, caller_frame: FrameType | None) -> bool:
        """Return whether `caller_frame` runs on behalf of `print`, or of a module such as `logging`."""
        while caller_frame is not None and caller_frame is not self._root_frame:
            origin = classify_namespace(caller_frame.f_globals)
            if origin is Origin.IGNORED:
                return True
            if origin is not Origin.OPAQUE and id(caller_frame) in self._shadow_frames:
                shadow_frame = self._shadow_frames[id(caller_frame)]
                return shadow_frame is None or shadow_frame.called_function is print
            caller_frame = caller_frame.f_back
        return False


def inherit_guards(guards: Iterable[Guard]) -> None:
    """Make the current thread's trace, if any, depend on `guards`: it has called a kernel that requires them."""
    if monitor := active_monitors.get(threading.get_ident()):
        monitor.state.guards += guards


def _handle_frame_start(code: CodeType, offset: int) -> object:
    frame = sys._getframe(1)
    origin = classify_namespace(frame.f_globals)
    if origin in (Origin.OPAQUE, Origin.IGNORED):
        return sys.monitoring.DISABLE
    if monitor := active_monitors.get(threading.get_ident()):
        monitor.enter_frame(frame, origin)
    return None


def _handle_instruction(code: CodeType, offset: int) -> None:
    if monitor := active_monitors.get(threading.get_ident()):
        monitor.execute_instruction(sys._getframe(1), offset)


def _handle_call(code: CodeType, offset: int, function: object, first_argument: object) -> None:
    if monitor := active_monitors.get(threading.get_ident()):
        monitor.start_call(sys._getframe(1), offset, function, first_argument)


class _Instrumentation:
    """The `sys.monitoring` tool, which all threads share."""

    def __init__(self) -> None:
        self.instructions: dict[int, dict[int, tuple[dis.Instruction, bool]]] = {}
        """Maps a code id and an offset to the instruction, and whether the next instruction discards its result."""
        self._instrumented_code_objects: list[CodeType] = []
        self._tool_id: int | None = None
        self._lock = threading.RLock()
        os.register_at_fork(after_in_child=self._reset_monitors_after_fork)

    def activate_monitor(self, monitor: TraceMonitor) -> TraceMonitor | None:
        """Send this thread's events to `monitor`, and return the monitor that received them before."""
        with self._lock:
            sys.monitoring.set_events(self._acquire_tool_id(), _EVENTS.PY_START | _EVENTS.PY_RESUME)
            outer_monitor = active_monitors.get(threading.get_ident())
            active_monitors[threading.get_ident()] = monitor
            return outer_monitor

    def deactivate_monitor(self, outer_monitor: TraceMonitor | None) -> None:
        with self._lock:
            if outer_monitor is None:
                del active_monitors[threading.get_ident()]
            else:
                active_monitors[threading.get_ident()] = outer_monitor
            self._disable_events_if_idle()

    def instrument_code(self, code: CodeType) -> None:
        if id(code) in self.instructions:
            return
        instructions = list(dis.get_instructions(code))
        discard_flags = [*(instruction.opname == "POP_TOP" for instruction in instructions[1:]), False]
        with self._lock:
            self._instrumented_code_objects.append(code)
            sys.monitoring.set_local_events(self._acquire_tool_id(), code, _EVENTS.INSTRUCTION | _EVENTS.CALL)
            self.instructions[id(code)] = {
                instruction_entry[0].offset: instruction_entry for instruction_entry in zip(instructions, discard_flags)
            }

    def _disable_events_if_idle(self) -> None:
        if active_monitors or self._tool_id is None:
            return
        sys.monitoring.set_events(self._tool_id, 0)
        self.instructions.clear()
        while self._instrumented_code_objects:
            sys.monitoring.set_local_events(self._tool_id, self._instrumented_code_objects.pop(), 0)

    def _acquire_tool_id(self) -> int:
        if self._tool_id is None:
            tool_id = next((tool_id for tool_id in _TOOL_IDS if sys.monitoring.get_tool(tool_id) is None), None)
            if tool_id is None:
                raise Error(f"jit needs one of the sys.monitoring tool ids {sorted(_TOOL_IDS)}, but all are in use")
            sys.monitoring.use_tool_id(tool_id, "texpr")
            sys.monitoring.register_callback(tool_id, _EVENTS.PY_START, _handle_frame_start)
            sys.monitoring.register_callback(tool_id, _EVENTS.PY_RESUME, _handle_frame_start)
            sys.monitoring.register_callback(tool_id, _EVENTS.INSTRUCTION, _handle_instruction)
            sys.monitoring.register_callback(tool_id, _EVENTS.CALL, _handle_call)
            self._tool_id = tool_id
        return self._tool_id

    def _reset_monitors_after_fork(self) -> None:
        """Remove the monitors of all other threads, since the child process has only the thread that forked."""
        self._lock = threading.RLock()
        for thread_id in active_monitors.keys() - {threading.get_ident()}:
            del active_monitors[thread_id]
        self._disable_events_if_idle()


_instrumentation = _Instrumentation()
