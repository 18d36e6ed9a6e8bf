"""Run each system in its own process, which is suspended while others run because idle thread pools busy-wait."""

import importlib
import os
import signal
import socket
import statistics
import subprocess
import sys
import time
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

from benchmarks.systems import SYSTEMS
from benchmarks.workloads import ProgramWorkload

SECONDS_PER_ROUND = 0.15


def measure_median_microseconds(call):
    """Return the median time of `call`, excluding the first third of the samples as cache and thread warm-up."""
    times, start_time = [], time.perf_counter()
    while len(times) < 6 or time.perf_counter() - start_time < SECONDS_PER_ROUND:
        call_start_time = time.perf_counter()
        call()
        times.append(time.perf_counter() - call_start_time)
    return statistics.median(times[len(times) // 3 :]) * 1e6


def convert_to_arrays(result):
    """Return the outputs in `result` as NumPy arrays. bfloat16 is widened, since NumPy cannot import it."""
    outputs = result if isinstance(result, tuple | list) else [result]
    outputs = [output.float() if str(output.dtype) == "torch.bfloat16" else output for output in outputs]
    return [np.array(np.asarray(output), "float32" if str(output.dtype) == "bfloat16" else None) for output in outputs]


def _prepare_call(system, module_name, function_name, workload):
    """Return the callable to time, or None if `system` does not support `workload`, and the preparation seconds."""
    if isinstance(workload, ProgramWorkload):
        prepare_call = partial(workload.program.prepare_call, system)
    else:
        prepare_call = partial(getattr(importlib.import_module(f"benchmarks.{module_name}"), function_name), workload)
    arrays, start_time = workload.create_arrays(), time.perf_counter()
    return prepare_call(arrays), time.perf_counter() - start_time


def _serve_requests(system, module_name, function_name, connection):
    os.dup2(2, 1)  # redirect stdout to stderr, so that peer output does not appear in the table
    call = None
    while True:
        try:
            workload = connection.recv()
        except EOFError:
            return
        try:
            if workload is None:
                connection.send(measure_median_microseconds(call))
                continue
            call = None  # frees the previous workload's arrays
            call, preparation_seconds = _prepare_call(system, module_name, function_name, workload)
            connection.send(call and (convert_to_arrays(call()), preparation_seconds))
        except Exception as error:
            connection.send(RuntimeError(f"{type(error).__name__}: {error}".splitlines()[0][:160]))


class Worker:
    def __init__(self, name, systems=SYSTEMS, python=sys.executable):
        self.name, self._entry_point, self._python_executable = name, (name, *systems[name]), python
        self._start_process()

    def _start_process(self):
        # multiprocessing would give the child this interpreter's sys.path, which another Python version cannot use.
        parent_socket, child_socket = socket.socketpair()
        with child_socket:
            descriptor = child_socket.fileno()
            command = [self._python_executable, "-m", "benchmarks.runner", *self._entry_point, str(descriptor)]
            self.process = subprocess.Popen(command, cwd=Path(__file__).parent.parent, pass_fds=[descriptor])
        self.connection = Connection(parent_socket.detach())

    def send_request(self, workload):
        """Prepare `workload` and return (results, preparation seconds), or None if the system does not support it.

        If `workload` is None, time the last prepared call and return its median in microseconds.
        """
        os.kill(self.process.pid, signal.SIGCONT)
        try:
            self.connection.send(workload)
            response = self.connection.recv()
        except (EOFError, ConnectionError):
            self.close()
            self._start_process()
            raise RuntimeError("the worker process terminated") from None
        os.kill(self.process.pid, signal.SIGSTOP)
        if isinstance(response, Exception):
            raise response
        return response

    def close(self):
        self.process.kill()
        self.process.wait()
        self.connection.close()


if __name__ == "__main__":
    _serve_requests(*sys.argv[1:4], Connection(int(sys.argv[4])))
