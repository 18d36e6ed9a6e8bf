"""The performance report of an emulated run."""

import base64
import json
import os
from dataclasses import dataclass, field
from html import escape
from pathlib import Path

from texpr.codegen.accelerator.timeline import Span, render_timeline_svg


@dataclass(repr=False)
class Report:
    """The cycles, instruction counts and memory use of an emulated run. Cycles come from a model."""

    cores: int
    cycles: int
    """The cycles of the slowest core, summed over the kernels."""
    pipes: dict[str, int]
    """The busy cycles of each pipe, as the maximum over all cores."""
    instructions: dict[str, int]
    """The execution count of each instruction name, summed over all cores."""
    scalar_accesses: int
    enabled_lane_count: int
    total_lane_count: int
    peak_memory: dict[str, int]
    """The end address of the highest access to each on-chip scope, in bytes."""
    written: tuple[int, ...] = ()
    """The indices of the arrays that the run wrote to."""
    spans: list[Span] = field(default_factory=list)
    is_trace_complete: bool = True
    traffic: dict[str, int] = field(default_factory=dict)
    """The bytes transferred over each link that cores share, if the machine model has such links."""
    parameter_names: tuple[str, ...] = ()

    @property
    def mask_use(self) -> float:
        """The fraction of lanes that the mask enabled, over all masked instructions."""
        return self.enabled_lane_count / self.total_lane_count if self.total_lane_count else 1.0

    def __repr__(self) -> str:
        return f"<Report: {self._format_summary()}>"

    def _format_summary(self) -> str:
        return f"{self.cycles:,} modelled cycles on {self.cores} core{'s' * (self.cores > 1)}"

    def __str__(self) -> str:
        busy_cycle_rows = {
            pipe: f"{cycles:>12,} {cycles / self.cycles:5.0%}" for pipe, cycles in self.pipes.items() if cycles
        }
        instruction_counts = sorted(self.instructions.items(), key=lambda item: (-item[1], item[0]))
        sections = {
            "Busy cycles": busy_cycle_rows,
            "Instructions": {name: f"{execution_count:>12,}" for name, execution_count in instruction_counts},
            "Peak memory, bytes": {
                scope: f"{byte_count:>12,}" for scope, byte_count in self.peak_memory.items() if byte_count
            },
            "Traffic, bytes": {link: f"{byte_count:>12,}" for link, byte_count in self.traffic.items() if byte_count},
        }
        lines = [self._format_summary()]
        for title, rows in sections.items():
            lines += [title] * bool(rows) + [f"  {name:<24}{value}" for name, value in rows.items()]
        lines.append(f"{'Scalar accesses':<26}{self.scalar_accesses:>12,}")
        return "\n".join(lines + [f"{'Mask use':<26}{self.mask_use:>12.0%}"] * bool(self.total_lane_count))

    def timeline(self) -> str:
        """Return an SVG timeline of the busy intervals of each pipe on the first cores."""
        truncation_suffix = (
            "" if self.is_trace_complete else f"; only the first {len(self.spans):,} instructions are drawn"
        )
        return render_timeline_svg(
            self.spans, list(self.pipes), self.cycles, self._format_summary() + truncation_suffix
        )

    def _repr_html_(self) -> str:
        """Return the timeline and the text. The timeline is an `<img>`, because untrusted notebooks remove `<svg>`."""
        data_url = f"data:image/svg+xml;base64,{base64.b64encode(self.timeline().encode()).decode()}"
        image_tag = f'<img alt="Timeline of the pipes" style="max-width:100%" src="{data_url}"/>'
        return f"<div>{image_tag}<pre>{escape(str(self))}</pre></div>"

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace for Perfetto to `path`, with one process per core and one microsecond per cycle."""
        events: list[dict[str, object]] = []
        for core_index in range(self.cores):
            events.append(
                {"ph": "M", "name": "process_name", "pid": core_index + 1, "args": {"name": f"core {core_index}"}}
            )
            for pipe_index, name in enumerate(self.pipes):
                events.append(
                    {
                        "ph": "M",
                        "name": "thread_name",
                        **self._get_track_ids(core_index, pipe_index),
                        "args": {"name": name},
                    }
                )
        events += [
            {
                "ph": "X",
                "name": name,
                **self._get_track_ids(core_index, pipe_index),
                "ts": start_cycle,
                "dur": end_cycle - start_cycle,
                "args": {"line": line},
            }
            for core_index, pipe_index, start_cycle, end_cycle, name, line in self.spans
        ]
        trace = {"traceEvents": events, "otherData": {"complete": self.is_trace_complete}}
        Path(path).write_text(json.dumps(trace), "utf-8")

    def _get_track_ids(self, core_index: int, pipe_index: int) -> dict[str, int]:
        # Perfetto reserves id 0, and requires thread ids to be unique across processes.
        return {"pid": core_index + 1, "tid": self.cores + 1 + core_index * len(self.pipes) + pipe_index}
