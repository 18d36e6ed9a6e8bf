"""Time each workload on texpr and on peer systems, and print the fastest peer's time divided by texpr's."""

import argparse
import os
import re
import shutil
import statistics
import sys
from contextlib import ExitStack, closing

import numpy as np
from tqdm import tqdm

import texpr as tx
from benchmarks import workloads
from benchmarks.runner import Worker, convert_to_arrays
from benchmarks.systems import PEERS, PROGRAM_ONLY_SYSTEMS
from benchmarks.systems.definitions import define_workload

ROUND_COUNT = 3
MAX_REPEATED_SLOWDOWN = 3
"""A peer that is this many times slower than the fastest peer is timed in one round only."""


def is_result_correct(workload, system, results, expected_results):
    """Return whether `results` match `expected_results`. Only systems other than texpr may break ties differently."""
    for actual, expected in zip(results, expected_results, strict=True):
        if actual.shape != expected.shape:
            return False
        if (
            workload.family == "order"
            and system != "texpr"
            and expected.dtype == np.int64
            and workload.kind != "argmax"
        ):
            actual, expected = (
                np.take_along_axis(workload.create_arrays()[0], indices.astype(int), -1)
                for indices in (actual, expected)
            )
        if workload.kind == "nearest":
            is_close = (actual == expected).mean() > 0.999
        elif workload.family == "order" or workload.kind == "max_pool":
            is_close = np.array_equal(actual, expected)
        else:
            is_close = np.abs(actual - expected).max() <= 1e-4 * np.abs(expected).max()
        if not is_close:
            return False
    return True


def _compute_expected_results(workload):
    arrays = workload.create_arrays()
    outputs, inputs = define_workload(workload, arrays)
    return convert_to_arrays(tx.evaluate(outputs, dict(zip(inputs, arrays))))


def _can_run_workload(system, workload):
    if isinstance(workload, workloads.ProgramWorkload):
        return workload.program.has_implementation(system)
    return system not in PROGRAM_ONLY_SYSTEMS


def _prepare_workers(workload, workers, notes):
    """Return each worker that supports `workload`, with its results and its preparation time in seconds."""
    responses = {}
    for worker in (worker for worker in workers if _can_run_workload(worker.name, workload)):
        try:
            responses[worker] = worker.send_request(workload)
        except RuntimeError as error:
            if worker.name == "texpr":
                raise
            notes.append(f"{worker.name} did not run {workload.name}: {error}")
    return {worker: response for worker, response in responses.items() if response}


def _check_results(workload, responses, notes):
    """Return the workers whose results are correct. A program's results must agree between texpr and every peer."""
    if isinstance(workload, workloads.ProgramWorkload):
        (texpr_results, _), *_ = responses.values()
        for worker, (results, _) in responses.items():
            for actual, expected in zip(texpr_results, results, strict=True):
                tolerance = workload.program.tolerance * np.nanmax(np.abs(expected.astype("float64")))
                np.testing.assert_allclose(actual, expected, 0, tolerance, err_msg=f"{workload.name}, {worker.name}")
        return list(responses)
    expected_results, correct_workers = _compute_expected_results(workload), []
    for worker, (results, _) in responses.items():
        if worker.name == "stream" or is_result_correct(workload, worker.name, results, expected_results):
            correct_workers.append(worker)
        elif worker.name == "texpr":
            raise RuntimeError(f"texpr's result for {workload.name} differs from the reference interpreter's")
        else:
            notes.append(f"{worker.name} did not run {workload.name}: its result is wrong")
    return correct_workers


def measure_workload(workload, workers, notes):
    """Return each system's lowest median time in microseconds, and texpr's build time in seconds."""
    responses = _prepare_workers(workload, workers, notes)
    times = {worker: worker.send_request(None) for worker in _check_results(workload, responses, notes)}
    for _ in range(ROUND_COUNT - 1):
        fastest_peer_time = min((time for worker, time in times.items() if worker.name in PEERS), default=0)
        for worker, time in times.items():
            if worker.name not in PEERS or time <= MAX_REPEATED_SLOWDOWN * fastest_peer_time:
                times[worker] = min(time, worker.send_request(None))
    return {worker.name: time for worker, time in times.items()}, responses[workers[0]][1]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a regular expression on family and workload names")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--fresh", type=int, metavar="N", help="sample N random workloads instead of the standard set")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--every-peer", action="store_true", help="also list each peer's time")
    parser.add_argument(
        "--halide-python", default=".venv-halide/bin/python", metavar="PATH", help="an interpreter that has Halide"
    )
    arguments = parser.parse_args()
    interpreters = dict.fromkeys(("texpr", "stream", *arguments.peers), sys.executable)
    if "Halide" in interpreters:
        if not (halide_python := shutil.which(arguments.halide_python)):
            parser.error(
                f"--halide-python {arguments.halide_python} does not exist; run make bench to create it,"
                " or leave Halide out of --peers"
            )
        interpreters["Halide"] = os.path.abspath(halide_python)
    selected_workloads = (
        workloads.sample_workloads(arguments.fresh, arguments.seed) if arguments.fresh else workloads.list_workloads()
    )
    selected_workloads = [
        workload for workload in selected_workloads if re.search(arguments.only, f"{workload.family} {workload.name}")
    ]
    print(
        "| Family | Workload | texpr µs | Fastest peer | Its µs | Ratio | Stream µs | Build ms |\n" + "|---" * 8 + "|"
    )
    ratios, notes = {}, []
    with ExitStack() as stack:
        workers = [stack.enter_context(closing(Worker(name, python=python))) for name, python in interpreters.items()]
        # Warm up the texpr worker; `benchmarks.overheads` measures startup time.
        workers[0].send_request(workloads.create_pool_workload("max_pool", (1, 1, 8, 8), 3, 2, 1))
        for workload in tqdm(selected_workloads, leave=False, disable=None):
            times, build_seconds = measure_workload(workload, workers, notes)
            texpr_time, stream_time = times.pop("texpr"), times.pop("stream", None)
            fastest_peer = min(times, key=times.get, default=None)
            peer_columns = (
                f"{fastest_peer} | {times[fastest_peer]:.1f} | {times[fastest_peer] / texpr_time:.2f}"
                if fastest_peer
                else "none | |"
            )
            tqdm.write(
                f"| {workload.family} | {workload.name} | {texpr_time:.1f} | {peer_columns}"
                f" | {f'{stream_time:.1f}' if stream_time else ''} | {build_seconds * 1e3:.0f} |"
            )
            sys.stdout.flush()
            if fastest_peer:
                ratios.setdefault(workload.family, []).append(times[fastest_peer] / texpr_time)
            if arguments.every_peer:
                notes.append(f"{workload.name}: " + ", ".join(f"{name} {time:.0f}" for name, time in times.items()))
    print()
    for family, family_ratios in ratios.items():
        print(
            f"{family}: geometric mean {statistics.geometric_mean(family_ratios):.2f}, worst {min(family_ratios):.2f}"
        )
    print(*notes, sep="\n")


if __name__ == "__main__":
    main()
