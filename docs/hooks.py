"""MkDocs hooks that give the site the layout of the repository, so that the same relative links work in both."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.plugins import event_priority
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page
from pygments.formatters import HtmlFormatter

import texpr as tx

REPOSITORY_ROOT = Path(__file__).resolve().parent.parent
LINK_PATTERN = re.compile(r"\[(?P<text>[^\[\]]*)\]\((?P<path>[^():#\s]+)(#[^)\s]*)?\)")
"""A relative link to a file or a directory."""

type Navigation = list[str | dict[str, str | Navigation]]


def expand_navigation(entries: Navigation) -> Navigation:
    """Replace each glob pattern in `entries` with the pages that match it, index pages first."""
    expanded_entries: Navigation = []
    for entry in entries:
        if isinstance(entry, dict):
            ((title, value),) = entry.items()
            expanded_entries.append({title: expand_navigation(value) if isinstance(value, list) else value})
        elif "*" in entry:
            paths = sorted(REPOSITORY_ROOT.glob(entry), key=lambda path: (path.stem not in ("index", "README"), path))
            expanded_entries += [path.relative_to(REPOSITORY_ROOT).as_posix() for path in paths]
        else:
            expanded_entries.append(entry)
    return expanded_entries


def iterate_linked_files(page: Path) -> Iterator[Path]:
    """Yield the files of the repository that `page` links to. MkDocs reports the links to missing files."""
    for link in LINK_PATTERN.finditer(page.read_text("utf-8")):
        linked_path = (page.parent / link["path"]).resolve()
        if linked_path.is_file() and linked_path.is_relative_to(REPOSITORY_ROOT):
            yield linked_path


@cache
def collect_result_types() -> dict[str, type]:
    """Return the types of the objects that the public API returns, by their labels in `docs/api`.

    The types are read from sample objects, because their module paths are internal and may change.
    """
    input_tensor = tx.placeholder((16, 16), "float16")
    output = input_tensor + 1
    schedule, array = tx.Schedule(output), np.ones(input_tensor.shape, input_tensor.dtype)
    stage, explanation = schedule[output], schedule.explain()
    kernels = {target_name: tx.build(output, [input_tensor], target_name) for target_name in ("host", "davinci")}
    tuning_result = tx.tune(output, [input_tensor], "davinci", trials=1, workers=1, progress=False)
    model_text = '<ir_version: 10, opset_import: ["": 21]> relu (float[1] x) => (float[1] y) { y = Relu(x) }'
    sample_objects = {
        "explanation": explanation,
        "explanation_row": explanation[stage.name],
        "order_picture": schedule.draw_order(output),
        "footprint_picture": schedule.draw_footprint(output, stage.axes[0]),
        "host_profile": kernels["host"].profile(array),
        "emulator_report": kernels["davinci"].profile(array),
        "tuning_result": tuning_result,
        "tuning_history": tuning_result.history,
        "tuning_trial": tuning_result.history[0],
        "onnx_model": tx.onnx.compile(onnx.parser.parse_model(model_text)),
    }
    return {label: type(sample) for label, sample in sample_objects.items()}


def on_config(config: MkDocsConfig) -> None:
    """Expand the patterns in the navigation."""
    config.nav = expand_navigation(config.nav)


@event_priority(100)
def on_files(files: Files, config: MkDocsConfig) -> None:
    """Move each file of `docs/` to its path in the repository, and add the top-level pages and all linked files."""
    paths = sorted(REPOSITORY_ROOT.glob("*.md"))
    for file in list(files):
        if file.src_dir == config.docs_dir:
            files.remove(file)
            if file.inclusion.is_included():
                paths.append(Path(file.abs_src_path).resolve())
    paths += [linked_path for path in paths if path.suffix == ".md" for linked_path in iterate_linked_files(path)]
    for path in dict.fromkeys(paths):
        files.append(
            File(
                path.relative_to(REPOSITORY_ROOT).as_posix(),
                str(REPOSITORY_ROOT),
                config.site_dir,
                config.use_directory_urls,
            )
        )
    files.append(File.generated(config, "pygments.css", content=HtmlFormatter().get_style_defs(".highlight")))


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Resolve the labels in `::: {label}` directives, and convert the GitHub syntax that MkDocs does not support."""

    def resolve_label(directive: re.Match[str]) -> str:
        result_type = collect_result_types()[directive[1]]
        return f"::: {result_type.__module__}.{result_type.__qualname__}"

    def unlink_directory(link: re.Match[str]) -> str:
        return link["text"] if (Path(page.file.abs_src_path).parent / link["path"]).is_dir() else link[0]

    def unescape_pipes(table_row: re.Match[str]) -> str:
        return re.sub(r"`[^`]*`", lambda code: code[0].replace(r"\|", "|"), table_row[0])

    markdown = re.sub(r"^::: \{(\w+)\}", resolve_label, markdown, flags=re.MULTILINE)
    return re.sub(r"^\|.*", unescape_pipes, LINK_PATTERN.sub(unlink_directory, markdown), flags=re.MULTILINE)
