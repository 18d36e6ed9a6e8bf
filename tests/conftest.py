import gc
import os
import runpy
from pathlib import Path

import pytest

STARTUP_DIRECTORY = Path(__file__).parent / "startup"


def pytest_configure(config):
    """Enable the IR verifier and the warning filters of `startup/sitecustomize.py`, in subprocesses too."""
    os.environ.setdefault("TEXPR_VERIFY_IR", "1")
    for action, message, category, module in runpy.run_path(str(STARTUP_DIRECTORY / "sitecustomize.py"))["FILTERS"]:
        config.addinivalue_line("filterwarnings", f"{action}:{message}:{category.__name__}:{module}")
    import_paths = [str(STARTUP_DIRECTORY), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, import_paths))


def pytest_collection_finish():
    """Move the ONNX test case objects to the permanent generation, so that full garbage collections skip them."""
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def isolate_cache_directory(tmp_path_factory):
    """Set TEXPR_CACHE_DIR to a temporary directory, so that tests never access the user's cache."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("TEXPR_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
