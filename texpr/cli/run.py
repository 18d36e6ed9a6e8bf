"""The `texpr run` command."""

import argparse
import sys
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

import texpr.onnx
from texpr.cli import files
from texpr.cli.binding import find_name_conflicts, split_named_path
from texpr.driver.signature import Array
from texpr.errors import ArgumentError

_NamedPath = tuple[str | None, Path]
"""The input name from the command line, or None, and the path of the input file."""


def add_command(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run an ONNX model on .npy or .npz files",
        description="Compiles an ONNX model for the shapes of its inputs, runs it, and prints or saves the outputs.",
    )
    parser.set_defaults(run_command=_run_model)
    parser.add_argument("program", type=Path, metavar="MODEL", help="the .onnx file")
    inputs_help = "an .npz of named arrays, NAME=FILE.npy, or a .npy, bound by file name or else by position"
    parser.add_argument("inputs", nargs="*", metavar="INPUT", help=inputs_help)
    parser.add_argument("--target", default="host", help="host, davinci or pim (default: host)")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="save to an .npz, or one output to a .npy")
    parser.add_argument("--force", action="store_true", help="replace the output file if it exists")
    parser.add_argument("--profile", action="store_true", help="print each stage's time, or an accelerator's report")


def _run_model(options: argparse.Namespace) -> None:
    model = texpr.onnx.compile(options.program, options.target, progress=sys.stderr.isatty())
    named_paths = list(map(split_named_path, options.inputs))
    if options.output:
        _check_output_path(options, [path for _, path in named_paths], model.outputs)
    arrays = _load_inputs(named_paths, model.inputs, model.optional_inputs)
    results = dict(zip(model.outputs, model(**arrays)))
    for name, result in results.items():
        print(f"{name!r}: {result.dtype}{list(result.shape)}")
        if not options.output:
            print(np.array2string(result, threshold=100))
    if options.output:
        _save_results(results, options.output)
    if options.profile:
        print(model.profile(**arrays))


def _check_output_path(options: argparse.Namespace, input_paths: Sequence[Path], output_names: Sequence[str]) -> None:
    suffix = options.output.suffix.lower()
    if suffix != ".npz" and (suffix != ".npy" or len(set(output_names)) > 1):
        raise ArgumentError(f"--output must be an .npz file for the outputs {list(output_names)}, got {options.output}")
    files.check_output_paths([options.output], [options.program, *input_paths], options.force)


def _load_inputs(
    named_paths: Sequence[_NamedPath], required_names: Sequence[str], optional_names: Sequence[str]
) -> dict[str, Array]:
    named_arrays: list[tuple[str, Array]] = []
    positional_paths: list[Path] = []
    for name, path in named_paths:
        if name is None and path.suffix.lower() == ".npz":
            named_arrays += _load_npz(path).items()
        elif name is not None or path.stem in (*required_names, *optional_names):
            named_arrays.append((path.stem if name is None else name, files.load_array(path)))
        else:
            positional_paths.append(path)
    names = [name for name, _ in named_arrays]
    if duplicate_names := [name for name in names if names.count(name) > 1]:
        raise ArgumentError(f"the input {duplicate_names[0]!r} is specified more than once")
    remaining_names = [name for name in required_names if name not in names]
    if len(positional_paths) > len(remaining_names):
        raise ArgumentError(
            f"no unbound input for the file {positional_paths[len(remaining_names)]};"
            f" the model inputs are {list(required_names)}"
        )
    bindings = dict(zip(remaining_names, positional_paths))
    unbound_names = [name for name in (*remaining_names, *optional_names) if name not in bindings and name not in names]
    for name, other_name in find_name_conflicts(bindings, unbound_names):
        path = bindings[name]
        raise ArgumentError(
            f"the name of {path} suggests the input {other_name!r}, but its position binds it to {name!r};"
            f" write {other_name}={path} or {name}={path}"
        )
    return dict([*named_arrays, *((name, files.load_array(path)) for name, path in bindings.items())])


def _load_npz(path: Path) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = [zipfile.Path(archive, name) for name in archive.namelist()]
            return {member.at.removesuffix(".npy"): files.load_array(member) for member in members}
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ArgumentError(f"{path} is not an .npz file, or it is corrupt: {error}") from None


def _save_results(results: Mapping[str, Array], path: Path) -> None:
    if path.suffix.lower() == ".npy":
        (result,) = results.values()
        files.replace_file(path, partial(files.save_array, result))
    else:
        files.replace_file(path, partial(_save_npz, results))
    print(f"Saved {path}")


def _save_npz(arrays: Mapping[str, Array], path: Path) -> None:
    """Write `arrays` to the .npz file `path`. `np.savez` would interpret some array names as its keyword arguments."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array)
