"""Run a trial as a task on any executor. The task delegates to a child process and enforces timeouts."""

import fcntl
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from texpr.tuning.worker import IDLE_TIMEOUT_SECONDS

_STARTUP_TIMEOUT_SECONDS = 120
_TIMING_SECONDS = 0.012
_MAX_POLL_SECONDS = 2**31 // 1000
"""`poll` takes a 32-bit count of milliseconds, so a longer timeout is treated as infinite."""


@dataclass(frozen=True)
class TrialJob:
    problem_key: str  # The key identifies `pickled_problem`, so that each worker loads it only once.
    pickled_problem: bytes
    thread_count: int | None
    is_timed: bool
    schedule_jsons: list[str]
    round_count: int
    build_timeout: float
    run_timeout: float


@dataclass(frozen=True)
class TrialOutcome:
    status: str
    machine_identity: str = ""
    costs: tuple[float, ...] = ()
    detail: str = ""


class _TrialError(Exception):
    """A failed trial. `args` is (status, detail)."""


class _WorkerProcess:
    def __init__(self) -> None:
        parent_socket, child_socket = socket.socketpair()
        for endpoint in (parent_socket, child_socket):
            endpoint.setblocking(True)  # `Connection` needs blocking mode, which socket.setdefaulttimeout disables.
        # Avoid multiprocessing, which would execute a script without a `__main__` guard a second time.
        command = [sys.executable, "-P", "-m", "texpr.tuning.worker", str(child_socket.fileno())]
        python_path = os.pathsep.join(os.path.abspath(path) for path in sys.path)
        environment = {**os.environ, "PYTHONPATH": python_path, "TEXPR_CACHE_BYTES": "0"}
        with child_socket:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                env=environment,
                pass_fds=[child_socket.fileno()],
                start_new_session=True,
            )
        self.connection = Connection(parent_socket.detach())
        self.problem_key = self.machine_identity = ""
        self.last_used_time = time.monotonic()

    def send_request(self, timeout: float, request: str, *args: object) -> Any:
        """Return the worker's response. Its type is `Any` because `Connection.recv` returns an unpickled object."""
        try:
            self.connection.send((request, args))
            if not self.connection.poll(timeout if timeout < _MAX_POLL_SECONDS else None):
                self.terminate_process()
                raise _TrialError("timeout", f"the worker's {request} request timed out after {timeout:.3g} s")
            status, response = self.connection.recv()
        except EOFError, OSError:
            self.terminate_process()
            exit_code = self.process.returncode
            cause = signal.Signals(-exit_code).name if exit_code < 0 else f"status {exit_code}"
            raise _TrialError("crashed", f"the worker exited with {cause} during a {request} request") from None
        self.last_used_time = time.monotonic()
        if status != "ok":
            raise _TrialError(status, response)
        return response

    def terminate_process(self) -> None:
        self.process.kill()
        self.process.wait()


_idle_workers: list[_WorkerProcess] = []
_busy_workers: dict[_WorkerProcess, str] = {}
os.register_at_fork(after_in_child=_idle_workers.clear)
os.register_at_fork(after_in_child=_busy_workers.clear)


def terminate_workers(problem_key: str) -> None:
    """Terminate this process's idle workers and those that are running jobs for `problem_key`."""
    for worker in [worker for worker, worker_key in list(_busy_workers.items()) if worker_key == problem_key]:
        worker.process.kill()
    with suppress(IndexError):
        while True:
            _idle_workers.pop().terminate_process()


def _pop_idle_worker() -> _WorkerProcess | None:
    """Remove and return a live worker that is not close to its idle timeout, or return None."""
    with suppress(IndexError):  # Another thread may pop the last worker at any time.
        while True:
            worker = _idle_workers.pop()
            if worker.process.poll() is None and time.monotonic() - worker.last_used_time <= IDLE_TIMEOUT_SECONDS / 2:
                return worker
            worker.terminate_process()
    return None


@contextmanager
def _acquire_worker(problem_key: str) -> Iterator[_WorkerProcess]:
    worker = _pop_idle_worker() or _WorkerProcess()
    _busy_workers[worker] = problem_key
    try:
        yield worker
    finally:
        del _busy_workers[worker]
        _idle_workers.append(worker)


@contextmanager
def _lock_machine(is_exclusive: bool) -> Iterator[None]:
    """Hold the machine-wide lock: shared for builds, and exclusive (`is_exclusive`) for timing.

    The lock is on the temporary directory, which the tuners of all users can open.
    """
    descriptor = os.open(tempfile.gettempdir(), os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if is_exclusive else fcntl.LOCK_SH)
        yield
    finally:
        os.close(descriptor)


def run_job(job: TrialJob) -> TrialOutcome:
    with _acquire_worker(job.problem_key) as worker:
        try:
            return TrialOutcome("ok", *_measure_costs(worker, job))
        except _TrialError as error:
            return TrialOutcome(error.args[0], worker.machine_identity, detail=error.args[1])


def _measure_costs(worker: _WorkerProcess, job: TrialJob) -> tuple[str, tuple[float, ...]]:
    with _lock_machine(is_exclusive=False):
        if worker.problem_key != job.problem_key:
            worker.machine_identity, worker.problem_key = (
                worker.send_request(_STARTUP_TIMEOUT_SECONDS, "load", job.pickled_problem, job.thread_count),
                job.problem_key,
            )
        worker.send_request(job.build_timeout * max(len(job.schedule_jsons), 1), "build", job.schedule_jsons)
        if mismatch := worker.send_request(job.run_timeout * max(len(job.schedule_jsons), 1), "check"):
            raise _TrialError("wrong", mismatch)
    kernel_indices = range(len(job.schedule_jsons))
    with _lock_machine(job.is_timed):
        costs_by_round = [
            [worker.send_request(job.run_timeout, "measure", index, _TIMING_SECONDS) for index in kernel_indices]
            for _ in range(job.round_count)
        ]
    worker.send_request(_STARTUP_TIMEOUT_SECONDS, "release")
    return worker.machine_identity, tuple(map(statistics.median, zip(*costs_by_round)))
