"""Check that the installed texpr has every module of the source directory in argv[1], and runs on every target."""

import importlib.util
import sys
from pathlib import Path

import numpy as np

import texpr as tx

for package in ("texpr", "texpr.schedule", "texpr.codegen"):
    source_directory = Path(sys.argv[1], package.removeprefix("texpr."))
    (installed_directory,) = importlib.import_module(package).__path__
    paths = [path.relative_to(source_directory) for path in source_directory.rglob("*.py")]
    missing_paths = [path for path in paths if not Path(installed_directory, path).is_file()]
    assert paths and not missing_paths, f"{package} lacks {missing_paths}"
assert Path(tx.__file__).with_name("py.typed").is_file()
assert not any(map(importlib.util.find_spec, ("schedule", "codegen", "tests", "benchmarks")))

x = np.arange(64, dtype="float32").reshape(4, 16)
for target in ("host", "davinci", "pim"):
    np.testing.assert_array_equal(tx.jit(lambda x: (x + x).max(1), target=target)(x), (x + x).max(1))
