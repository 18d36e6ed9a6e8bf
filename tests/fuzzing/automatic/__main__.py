"""Run each case in a forked process, so that a crash or a timeout fails only that case."""

import argparse
import faulthandler
import multiprocessing
import os
import sys
import traceback
from collections import Counter
from multiprocessing.connection import wait

os.environ.update(TEXPR_CACHE_BYTES="0", TEXPR_VERIFY_IR="1", OPENBLAS_NUM_THREADS="1")

import texpr as tx
from tests.fuzzing.automatic.case import check_case
from tests.fuzzing.automatic.profiles import PROFILES

TIMEOUT_SECONDS = 180


def run_case(seed, target_name, connection):
    faulthandler.enable()
    faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True)
    try:
        outcome = check_case(seed, target_name)
    except Exception:
        connection.send(("failed", 0, traceback.format_exc()))
        return
    status = f"rejected ({outcome.rejection_reason})" if outcome.rejection_reason else "passed"
    connection.send((status, outcome.build_seconds, ""))


def iterate_results(seeds, target_name, job_count):
    """Yield (seed, status, build_seconds, error_message) as cases finish."""
    context, pending_seeds, running_cases = multiprocessing.get_context("fork"), list(reversed(seeds)), {}
    while pending_seeds or running_cases:
        while pending_seeds and len(running_cases) < job_count:
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(target=run_case, args=(pending_seeds[-1], target_name, sender))
            process.start()
            sender.close()
            running_cases[receiver] = pending_seeds.pop(), process
        for receiver in wait(list(running_cases)):
            seed, process = running_cases.pop(receiver)
            try:
                yield seed, *receiver.recv()
            except EOFError:
                yield seed, "failed", 0, f"the process crashed or exceeded the timeout of {TIMEOUT_SECONDS} s"
            process.join()


def main():
    parser = argparse.ArgumentParser(description="Fuzz whole programs under the automatic schedule.")
    parser.add_argument("case_count", type=int)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--target", choices=list(PROFILES), default="host")
    parser.add_argument("--jobs", type=int, default=os.process_cpu_count())
    parser.add_argument("--max-build-seconds", type=float, default=10, help="the build time above which a case fails")
    arguments = parser.parse_args()
    # The compiler's modules load on first use. This build loads them once for all cases.
    x = tx.placeholder((8, 8))
    tx.build(x + 1, [x], arguments.target)
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.case_count)
    status_counts, build_times = Counter(), []
    for seed, status, build_seconds, error_message in iterate_results(seeds, arguments.target, arguments.jobs):
        if build_seconds > arguments.max_build_seconds:
            status, error_message = (
                "failed",
                f"build time {build_seconds:.1f} s exceeds --max-build-seconds {arguments.max_build_seconds}",
            )
        status_counts[status] += 1
        build_times.append((build_seconds, seed))
        if status == "failed":
            print(f"FAILED seed {seed}: {error_message}", flush=True)
        if status_counts.total() % 100 == 0 or status_counts.total() == len(seeds):
            print(dict(status_counts), flush=True)
    build_times.sort(reverse=True)
    slowest_builds = ", ".join(f"{build_seconds:.1f} s (seed {seed})" for build_seconds, seed in build_times[:8])
    print(f"median build {build_times[len(build_times) // 2][0]:.2f} s; slowest {slowest_builds}")
    return status_counts["failed"] > 0


sys.exit(main())
