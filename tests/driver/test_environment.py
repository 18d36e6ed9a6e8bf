"""Importing and building in unusual process environments."""

import os
import subprocess
import sys

import pytest

BUILD_SCRIPT = """
import numpy as np, texpr as tx
X = tx.placeholder((3,))
assert tx.build(X + 1, [X])(np.ones(3, "float32")).tolist() == [2, 2, 2]
"""


def run_script(script, **options):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120, **options)


@pytest.mark.parametrize("home_environment", [{}, {"HOME": ""}, {"HOME": "relative"}])
def test_build_without_home_directory_writes_no_cache(home_environment, tmp_path):
    excluded_variables = ("HOME", "XDG_CACHE_HOME", "TEXPR_CACHE_DIR")
    environment = {
        name: value for name, value in os.environ.items() if name not in excluded_variables
    } | home_environment
    setup_script = f"import os, pwd, texpr; os.chdir({str(tmp_path)!r}); pwd.getpwuid = pwd.getpwnam = {{}}.__getitem__"
    process = run_script(setup_script + BUILD_SCRIPT, env=environment)
    assert (process.returncode, process.stderr) == (0, "")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("platform", ["win32", "darwin"])
def test_import_names_unsupported_operating_system(platform):
    process = run_script(f"import sys; sys.platform = {platform!r}; sys.modules['numpy'] = None; import texpr")
    assert f"ImportError: texpr supports only Linux, but the operating system is {platform!r}" in process.stderr


def test_import_and_call_do_not_load_optional_modules():
    script = """
tx.build(X * 2, [X])(np.ones(6, "float32")[::2], out=np.ones(3, "float32"))
import sys
print(sorted({"numpy.ma", "torch", "optuna"} & sys.modules.keys()))
"""
    assert run_script(BUILD_SCRIPT + script).stdout == "[]\n"
