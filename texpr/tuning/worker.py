"""The worker process that builds and runs candidates, which isolates the tuner from hangs and crashes."""

import os
import pickle
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

from texpr.codegen.backend import get_backend
from texpr.driver.backends import create_kernel
from texpr.driver.kernel import Kernel, measure_kernel_cost
from texpr.driver.runtime import set_thread_count_override
from texpr.errors import Error
from texpr.tuning.problem import Problem

IDLE_TIMEOUT_SECONDS = 60
"""A worker without kernels exits after this idle time, because a pool in another process may never terminate it."""


class _Worker:
    """Handles the requests of the parent process, with one method per request."""

    def __init__(self) -> None:
        self.kernels: list[Kernel] = []

    def load_problem(self, pickled_problem: bytes, thread_count: int | None) -> str:
        problem: Problem = pickle.loads(pickled_problem)
        self.problem, target = problem, problem.request.target
        self.release_kernels()
        if get_backend(target).cost_unit == "seconds":
            set_thread_count_override(thread_count)  # An earlier problem may have set another thread count.
        return target.identity

    def build_kernels(self, schedule_jsons: list[str]) -> None:
        request = self.problem.request
        self.kernels = [create_kernel(request.replace_schedule(schedule_json)) for schedule_json in schedule_jsons]

    def check_kernels(self) -> str:
        return next(
            filter(None, (self.problem.describe_mismatch(kernel(*self.problem.arrays)) for kernel in self.kernels)), ""
        )

    def measure_cost(self, kernel_index: int, budget_seconds: float) -> float:
        return measure_kernel_cost(self.kernels[kernel_index], self.problem.arrays, budget_seconds)

    def release_kernels(self) -> None:
        self.kernels = []


def _monitor_parent_process(parent_pid: int) -> None:
    """Exit when process `parent_pid` ends, even if a kernel is hanging in the main thread."""
    while os.getppid() == parent_pid:
        time.sleep(0.5)
    os._exit(0)


def serve_requests(descriptor: int) -> None:
    threading.Thread(target=_monitor_parent_process, args=(os.getppid(),), daemon=True).start()
    connection, worker = Connection(descriptor), _Worker()
    handlers: dict[str, Callable[..., object]] = {
        "load": worker.load_problem,
        "build": worker.build_kernels,
        "check": worker.check_kernels,
        "measure": worker.measure_cost,
        "release": worker.release_kernels,
    }
    while connection.poll(None if worker.kernels else IDLE_TIMEOUT_SECONDS):
        try:
            request, args = connection.recv()
        except EOFError:
            return
        try:
            connection.send(("ok", handlers[request](*args)))
        except Error as error:
            connection.send(("refused" if request == "build" else "wrong", str(error)))
        except Exception as error:
            connection.send(("crashed", f"{type(error).__name__}: {error}"))


if __name__ == "__main__":
    serve_requests(int(sys.argv[1]))
