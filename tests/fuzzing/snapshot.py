"""Write the compiler output for fixed programs, so that `diff -r` can check a refactoring.

Run `python -m tests.fuzzing.snapshot OUTPUT_DIRECTORY [host] [davinci] [pim]`.
"""

import argparse
import os
import random
from collections import Counter
from contextlib import suppress
from pathlib import Path

import texpr as tx
from benchmarks import davinci, pim
from benchmarks.systems import definitions
from benchmarks.workloads import STANDARD_WORKLOADS
from tests.fuzzing import programs
from tests.fuzzing.automatic.profiles import PROFILES
from tests.fuzzing.automatic.program import Program
from tests.fuzzing.davinci import DaVinciProgram
from tests.fuzzing.run import generate_schedule
from texpr.driver.compile_request import CompileRequest

SEEDS = range(40)


def iterate_benchmark_definitions(target_name):
    """Yield the outputs and the inputs of each benchmark workload."""
    if target_name == "host":
        yield from (definitions.define_workload(workload, workload.create_arrays()) for workload in STANDARD_WORKLOADS)
    elif target_name == "davinci":
        for workload in davinci.WORKLOADS:
            inputs = [tx.placeholder(shape, "float16") for shape in workload.shapes]
            yield workload.define(*inputs), inputs
    else:
        for _, define, shape, dtype in pim.WORKLOADS:
            yield define(x := tx.placeholder(shape, dtype)), [x]


def iterate_cases(target_name, targets):
    """Yield a name, a schedule, its inputs and its target."""
    for index, (outputs, inputs) in enumerate(iterate_benchmark_definitions(target_name)):
        target = targets[index % len(targets)]
        yield f"benchmark_{index}", tx.auto_schedule(outputs, target), inputs, target
    for seed in SEEDS:
        rng, target = random.Random(seed), targets[seed % len(targets)]
        program = Program(rng, PROFILES[target_name])
        outputs = [value.tensor for value in program.outputs]
        yield f"automatic_{seed}", tx.auto_schedule(outputs, target), list(program.arrays), target
        if target_name != "pim":
            is_host = target_name == "host"
            program = programs.Program(rng) if is_host else DaVinciProgram(rng)
            schedule = generate_schedule(rng, program, Counter(), Counter(), "host" if is_host else target)
            yield f"random_{seed}", schedule, list(program.arrays), target


def write_snapshot(output_directory, schedule, inputs, target):
    output_directory.mkdir(parents=True)
    (output_directory / "key").write_text(
        f"{CompileRequest.from_outputs_or_schedule(schedule, inputs, target).encoding.digest}\n{target.identity}\n"
    )
    (output_directory / "schedule.json").write_text(schedule.to_json())
    with suppress(tx.ScheduleError):  # If `schedule` is rejected, the remaining files are not written.
        (output_directory / "loops").write_text(tx.lower(schedule))
        kernel = tx.build(schedule, inputs, target)
        (output_directory / "listing").write_text(kernel.listing())
        if isinstance(target, tx.PIM):
            kernel.export(output_directory / "program.json")
            (output_directory / "program.weights.npz").unlink(missing_ok=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("target_names", nargs="*", choices=list(PROFILES))
    arguments = parser.parse_args()
    os.environ.update(TEXPR_CACHE_BYTES="0", TEXPR_NUM_THREADS="4")
    targets = {
        "host": [tx.Host(cpu="x86-64-v3"), tx.Host(cpu="x86-64-v4"), tx.Host(triple="aarch64-unknown-linux-gnu")],
        "davinci": [tx.DaVinci(4), tx.DaVinci(32)],
        "pim": [tx.PIM(16), tx.PIM(64)],
    }
    for target_name in arguments.target_names or targets:
        for name, *case in iterate_cases(target_name, targets[target_name]):
            write_snapshot(arguments.output_directory / target_name / name, *case)


if __name__ == "__main__":
    main()
