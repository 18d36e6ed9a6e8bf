"""Check the manual's examples and links, and that the public API is documented."""

import inspect
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest

import texpr as tx
from tests.support import ROOT
from texpr.onnx.model import Model
from texpr.schedule.stage import PRIMITIVES
from texpr.tuning.result import History, Result, Trial

PAGES = {page: page.read_text("utf-8") for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
EXAMPLE_PATTERN = re.compile(r"```python\n(.*?)```(?:\s*```text\n(.*?)```)?", re.DOTALL)
"""Matches a Python code block, and its expected output if a `text` block follows it."""


def read_text_without_code_blocks(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def collect_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", read_text_without_code_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in PAGES[page]], ids=lambda page: page.name)
def test_examples_run_and_print_expected_output(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    examples, namespace = EXAMPLE_PATTERN.findall(PAGES[page]), {}
    assert examples
    for example, expected_output in examples:
        exec(example, namespace)
        output = capsys.readouterr().out
        assert not expected_output or output.rstrip() == expected_output.rstrip(), example


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/extending/*.md")), ids=lambda page: page.name)
def test_extension_guide_runs_as_one_script(page, tmp_path):
    """Run the examples of `page` in a subprocess, since a guide may register extensions in global state."""
    examples = [example for example, _ in EXAMPLE_PATTERN.findall(page.read_text("utf-8"))]
    assert examples or page.stem in ("index", "README"), f"{page.name} has no Python code block"
    script_path = tmp_path / "guide.py"
    script_path.write_text("\n".join(examples), "utf-8")
    process = subprocess.run([sys.executable, script_path], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr


def test_links_resolve_to_files_and_headings():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
    links = [
        (page, link) for page in pages for link in re.findall(r"\]\(([^)\s]+)\)", read_text_without_code_blocks(page))
    ]
    assert links
    broken_links = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target_path = page.parent / path if path else page
        if "://" not in link and (not target_path.exists() or (anchor and anchor not in collect_anchors(target_path))):
            broken_links.append(f"{page.name}: {link}")
    assert broken_links == []


@pytest.mark.parametrize("primitive", PRIMITIVES)
def test_every_primitive_has_example_with_loop_nest(primitive):
    sections = PAGES[ROOT / "docs" / "primitives.md"].split("\n### ")
    (section,) = (text for text in sections if text.startswith(f"`{primitive}("))
    assert any(f".{primitive}(" in example and output for example, output in EXAMPLE_PATTERN.findall(section))


def test_every_operator_is_listed():
    listed_names = re.findall(r"`(\w+)[`(]", read_text_without_code_blocks(ROOT / "docs" / "operators.md"))
    assert set(tx.ops.__all__) - set(listed_names) == set()


def test_quickstart_matches_numpy(capsys):
    runpy.run_path(str(ROOT / "tutorials" / "quickstart.py"))
    output = capsys.readouterr().out
    assert output.count("equal to NumPy") == 7 and re.search(r"max pool .* vmax.*\n *argmax .* vcmax", output)
    pool_script, argmax_script = output.split("Automatic schedule:")[1:]
    assert ".vectorize(" in pool_script and ".vectorize(" in argmax_script


def collect_public_values():
    return [getattr(module, name) for module in (tx, tx.ops, tx.onnx) for name in module.__all__]


def collect_public_classes():
    X = tx.placeholder((32, 32), "float16")
    schedule, kernels = tx.Schedule(X + 1), [tx.build(X + 1, [X], target) for target in ("host", "davinci", "pim")]
    reports = [
        schedule.explain(),
        schedule.explain()["add"],
        *(kernel.profile(np.ones(X.shape, X.dtype)) for kernel in kernels),
    ]
    instances = [*kernels, *reports, tx.lower(schedule), schedule["add"], schedule["add"].axes[0]]
    return {*map(type, instances), *filter(inspect.isclass, collect_public_values()), Model, Result, History, Trial}


def test_every_public_name_has_docstring():
    assert [value for value in (*collect_public_values(), *collect_public_classes()) if not value.__doc__] == []


def test_every_public_method_and_property_has_docstring():
    undocumented_members = {
        f"{defining_class.__name__}.{name}"
        for public_class in collect_public_classes()
        for defining_class in public_class.__mro__
        if defining_class.__module__.startswith("texpr")
        for name, member in vars(defining_class).items()
        if not name.startswith("_") and hasattr(member, "__get__") and not inspect.getdoc(getattr(public_class, name))
    }
    assert undocumented_members == set()
