"""The `texpr emulate` command."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from texpr.cli import files
from texpr.cli.binding import find_name_conflicts, split_named_path
from texpr.driver.emulate import emulate
from texpr.errors import ArgumentError
from texpr.limits import MAX_EMULATED_STEPS


def add_command(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "emulate",
        help="run a DaVinci listing or a PIM program on .npy files",
        description="Runs a listing or program and prints its report. If it writes to y.npy, the result is y.out.npy.",
    )
    parser.set_defaults(run_command=_run_emulator)
    parser.add_argument("program", type=Path, metavar="FILE", help="the listing, or the program's JSON")
    parser.add_argument("arrays", nargs="*", metavar="ARRAY", help="[NAME=]FILE.npy for each parameter, in order")
    parser.add_argument("--cores", type=int, default=1, metavar="N", help="number of DaVinci cores (default: 1)")
    parser.add_argument("--trace", type=Path, metavar="PATH", help="save a Perfetto trace")
    parser.add_argument("--in-place", action="store_true", help="overwrite each input file with its result")
    parser.add_argument("--force", action="store_true", help="replace the results and trace of an earlier run")
    max_steps_help = "the step limit of one core in one kernel (default: %(default)s)"
    parser.add_argument("--max-steps", type=int, default=MAX_EMULATED_STEPS, metavar="N", help=max_steps_help)


def _check_array_order(named_paths: Sequence[tuple[str | None, Path]], parameter_names: Sequence[str]) -> None:
    """Raise if the names in `named_paths` contradict their positional binding to `parameter_names`."""
    order_hint = f"the program takes {', '.join(parameter_names)}, in that order"
    for (name, path), parameter in zip(named_paths, parameter_names):
        if name not in (None, parameter):
            raise ArgumentError(
                f"the argument {name}={path} is at the index of the parameter {parameter}: {order_hint}"
            )
    bindings = {parameter: path for (name, path), parameter in zip(named_paths, parameter_names) if name is None}
    # A single conflict does not indicate a permutation: the output of one run is often the input of the next.
    if len(conflicts := list(find_name_conflicts(bindings))) > 1:
        parameter, other_parameter = conflicts[0]
        path = bindings[parameter]
        raise ArgumentError(
            f"the name of {path} suggests the parameter {other_parameter}, but {order_hint};"
            f" reorder the files, or write {parameter}={path}"
        )


def _run_emulator(options: argparse.Namespace) -> None:
    trace_paths = [options.trace] if options.trace else []
    named_paths = list(map(split_named_path, options.arrays))
    paths = [path for _, path in named_paths]
    input_paths = [options.program, *paths]
    files.check_output_paths(trace_paths, input_paths, options.force)
    arrays_by_path = {path.resolve(): files.load_array(path) for path in paths}
    arrays = [arrays_by_path[path.resolve()] for path in paths]
    report = emulate(options.program, arrays, options.cores, max_steps=options.max_steps)
    _check_array_order(named_paths, report.parameter_names)
    results = {paths[index]: arrays[index] for index in report.written}
    if not options.in_place:
        results = {path.with_suffix(".out.npy"): array for path, array in results.items()}
        files.check_output_paths([*results, *trace_paths], input_paths, options.force)
    file_writers: dict[Path, Callable[[Path], None]] = {
        path: partial(files.save_array, array) for path, array in results.items()
    }
    print(report)
    for path, write_file in (file_writers | dict.fromkeys(trace_paths, report.save_trace)).items():
        files.replace_file(path, write_file)
        print(f"Saved {path}")
