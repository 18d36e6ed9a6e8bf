"""Run the notebooks and the tuning script, which contain their own assertions."""

import json
import re
import runpy
import subprocess
import sys

import nbformat
import pytest

from tests.support import ROOT

TUTORIAL_DIRECTORY = ROOT / "tutorials"
parametrize_notebooks = pytest.mark.parametrize(
    "path", sorted(TUTORIAL_DIRECTORY.glob("*.ipynb")), ids=lambda path: path.stem
)


def get_code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def collect_output_types(notebook):
    """Return the stream names and MIME types of each code cell. stderr is omitted, since it depends on the machine."""
    return [
        {output_type for output in cell.outputs for output_type in output.get("data") or [output.name]} - {"stderr"}
        for cell in get_code_cells(notebook)
    ]


@parametrize_notebooks
def test_notebook_runs_in_empty_directory_with_stored_output_types(path):
    executed_notebook = runpy.run_path(str(TUTORIAL_DIRECTORY / "execute.py"))["execute_notebook"](path)
    assert collect_output_types(executed_notebook) == collect_output_types(nbformat.read(path, as_version=4))
    # IPython overrides the warning filters for code in cells, so it prints warnings instead of raising them.
    stderr_messages = [
        output.text
        for cell in get_code_cells(executed_notebook)
        for output in cell.outputs
        if output.get("name") == "stderr"
    ]
    assert [text for text in stderr_messages if re.search(r"(Deprecation|Future)Warning", text)] == []


@parametrize_notebooks
def test_stored_notebook_is_executed_and_within_size_limit_without_errors_or_paths(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    cells = get_code_cells(notebook)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert any("assert " in cell.source for cell in cells)
    assert path.stat().st_size < 100_000
    outputs = [output for cell in cells for output in cell.outputs]
    assert not [output for output in outputs if output.output_type == "error" or output.get("name") == "stderr"]
    assert not re.search(r"[\s\"'](/[\w.-]+){2}|site-packages", json.dumps(outputs))


@parametrize_notebooks
def test_stored_images_are_visible_in_untrusted_notebook(path):
    """JupyterLab does not display untrusted SVG outputs, and removes `<svg>` and `<style>` from untrusted HTML."""
    cells = get_code_cells(nbformat.read(path, as_version=4))
    for mime_bundle in (output.get("data", {}) for cell in cells for output in cell.outputs):
        html = mime_bundle.get("text/html", "")
        assert "<svg" not in html and "<style" not in html
        assert "image/svg+xml" not in mime_bundle or "<img" in html


@parametrize_notebooks
def test_notebook_links_resolve_to_files(path):
    markdown_text = "\n".join(
        cell.source for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "markdown"
    )
    links = re.findall(r"\]\((?!https:)([^)#]+)", markdown_text)
    assert links and [link for link in links if not (TUTORIAL_DIRECTORY / link).exists()] == []


def test_tuning_script_writes_database(tmp_path):
    command = [sys.executable, TUTORIAL_DIRECTORY / "autotune.py", "--trials", "3"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    assert "tuned in 3 trials" in process.stdout and "agrees with NumPy" in process.stdout
    assert (tmp_path / "tuning.db").exists()
