"""Measure the tuner's trial rate, and compare a short search with a long one. Run `python -m benchmarks.tuning`."""

import argparse
import statistics
import time
from functools import partial

import texpr as tx
from benchmarks import runner, workloads
from benchmarks.systems.definitions import define_workload

SHORT_TRIAL_COUNT = 64


def measure_trial_rate():
    X, start_time = tx.placeholder((1, 16, 56, 56)), time.perf_counter()
    history = tx.tune(tx.ops.max_pool(X, (3, 3), 2, 1), [X], trials=SHORT_TRIAL_COUNT, progress=False).history
    return len(history), len(history) / (time.perf_counter() - start_time)


def compare_searches(workload, seed, long_trial_count):
    """Tune `workload` with a short and a long search, and return a table row and the gain from tuning.

    The searches use different seeds. Their best kernels and the automatic schedule are timed in interleaved rounds.
    """
    arrays = workload.create_arrays()
    outputs, inputs = define_workload(workload, arrays)
    arrays = arrays[: len(inputs)]
    short_search, long_search = (
        tx.tune(outputs, inputs, trials=trial_count, seed=seed + trial_count, arrays=arrays, progress=False)
        for trial_count in (SHORT_TRIAL_COUNT, long_trial_count)
    )
    calls = [
        partial(kernel, *arrays) for kernel in (tx.build(outputs, inputs), short_search.kernel, long_search.kernel)
    ]
    automatic_time, short_time, long_time = map(
        min, zip(*([runner.measure_median_microseconds(call) for call in calls] for _ in range(3)))
    )
    first_trial, best_trial = (
        long_search.history[0],
        next(t for t in long_search.history if t.schedule_json == long_search.schedule.to_json()),
    )
    changed_parameters = [
        f"{name.partition(' of ')[0]}={value}"
        for name, value in best_trial.params.items()
        if first_trial.params.get(name) != value
    ]
    failure_count = sum(trial.status != "ok" for trial in long_search.history)
    gain = automatic_time / min(short_time, long_time)
    row = (
        f"| {workload.name} | {automatic_time:.1f} | {short_time:.1f} | {long_time:.1f}"
        f" | {len(long_search.history)} | {failure_count}"
        f" | {long_time / short_time:.0%} |"
        f" {gain:.2f} | {', '.join(changed_parameters)} |"
    )
    return row, gain


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tuning", description=__doc__)
    parser.add_argument("--count", type=int, default=10, help="number of random workloads")
    parser.add_argument("--trials", type=int, default=300, help="number of trials in the long search")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print(
        "A small pool: {} checked trials, {:.1f} per second, including start-up and final timing\n".format(
            *measure_trial_rate()
        )
    )
    column_titles = (
        "Automatic µs",
        f"{SHORT_TRIAL_COUNT} trials",
        f"Up to {arguments.trials}",
        "Trials",
        "Failed",
        "Share reached",
        "Gain",
        "Changes",
    )
    print(f"| Workload | {' | '.join(column_titles)} |\n" + "|---" * (len(column_titles) + 1) + "|")
    gains = []
    for workload in workloads.sample_workloads(arguments.count, arguments.seed):
        row, gain = compare_searches(workload, arguments.seed, arguments.trials)
        print(row, flush=True)
        gains.append(gain)
    print(f"\nGain: geometric mean {statistics.geometric_mean(gains):.2f}, largest {max(gains):.2f}")


if __name__ == "__main__":
    main()
