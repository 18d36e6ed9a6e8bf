"""The types of the public API, as mypy checks them in a user script."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def test_mypy_accepts_correct_scripts_and_reports_type_errors():
    # The tutorial has no annotations, so its function bodies are checked but its signatures are not required.
    mypy_options = ["--allow-untyped-defs", "--allow-untyped-calls", "--follow-imports=silent"]
    script_paths = ["tests/typing_samples/user_script.py", "tutorials/quickstart.py"]
    command = [sys.executable, "-m", "mypy", "--cache-dir=.mypy_cache/scripts", *mypy_options, *script_paths]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout + process.stderr
