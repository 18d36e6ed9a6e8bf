"""Run the notebooks and store their outputs: `python tutorials/execute.py [NOTEBOOK...]`."""

import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

TUTORIAL_DIRECTORY = Path(__file__).parent


def execute_notebook(path: Path) -> nbformat.NotebookNode:
    """Return the notebook at `path` with new outputs, and without timestamps or the Python version.

    The notebook runs in an empty directory, so it fails if it depends on another file in `tutorials/`.
    """
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(notebook, timeout=600, record_timing=False, coalesce_streams=True)
    with tempfile.TemporaryDirectory() as working_directory:
        client.execute(cwd=working_directory)
    notebook.metadata.language_info = {"name": "python"}
    return notebook


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or sorted(TUTORIAL_DIRECTORY.glob("*.ipynb"))):
        print(path.name, flush=True)
        nbformat.write(execute_notebook(path), path)
