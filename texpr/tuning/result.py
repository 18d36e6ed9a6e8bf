"""The result and trial history of a tuning run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from itertools import accumulate
from typing import TYPE_CHECKING

from texpr.driver.database import TrialRecord
from texpr.driver.kernel import Kernel
from texpr.errors import Error
from texpr.schedule.schedule import Schedule
from texpr.tuning.parameters import ChoiceObjects, restore_choice

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure

_MAX_DETAIL_LENGTH = 120


def format_cost(cost: float | None, unit: str) -> str:
    return "" if cost is None else f"{cost * 1e6:,.2f} µs" if unit == "seconds" else f"{cost:,.0f} cycles"


@dataclass(frozen=True)
class Trial:
    """One evaluated candidate.

    `status` is "ok", "refused", "wrong", "timeout" or "crashed". `cost` is in seconds, or in cycles on an
    emulated target.
    """

    number: int
    status: str
    cost: float | None
    params: dict[str, object]
    detail: str
    schedule_json: str | None


class History(list[Trial]):
    """The trials in completion order. It prints as a table and can be passed to `pandas.DataFrame`."""

    def __init__(self, records: Sequence[TrialRecord], unit: str, choice_objects: ChoiceObjects) -> None:
        self.unit = unit
        for trial_index, record in enumerate(records):
            params = {name: restore_choice(choice_objects, name, value) for name, (value, _) in record.choices.items()}
            self.append(Trial(trial_index, record.status, record.cost, params, record.detail, record.schedule))

    def _build_table(self) -> list[list[str]]:
        """Return a header row and one row per trial, with the parameters that differ from those of the first trial."""
        table = [["trial", "status", self.unit.replace("seconds", "time"), "choices"]]
        for trial in self:
            changed_params = (
                f"{name.partition(' of ')[0]}={value}"
                for name, value in trial.params.items()
                if repr(self[0].params.get(name)) != repr(value)
            )
            choices = ", ".join(changed_params) or "automatic"
            detail = " ".join(trial.detail.split())[:_MAX_DETAIL_LENGTH]
            table.append(
                [
                    str(trial.number),
                    trial.status,
                    format_cost(trial.cost, self.unit),
                    choices + f": {detail}" * bool(detail),
                ]
            )
        return table

    def __repr__(self) -> str:
        table = self._build_table()
        column_widths = [max(map(len, column)) for column in zip(*table)]
        return "\n".join("  ".join([*map(str.rjust, row[:-1], column_widths), row[-1]]) for row in table)

    def _repr_html_(self) -> str:
        header_row, *rows = self._build_table()
        return (
            f"<table>{_format_html_row(header_row, 'th')}{''.join(_format_html_row(row, 'td') for row in rows)}</table>"
        )


def _format_html_row(cells: Sequence[str], tag: str) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"


@dataclass(frozen=True, repr=False)
class Result[KernelType: Kernel = Kernel]:
    """The best schedule and its kernel. `cost` and `automatic_cost` are measured together after the search."""

    schedule: Schedule
    kernel: KernelType
    history: History
    cost: float
    automatic_cost: float | None

    def script(self) -> str:
        """Return the best schedule as Python source."""
        return self.schedule.script()

    def __repr__(self) -> str:
        speedup_text = (
            f", {self.automatic_cost / self.cost:.2f}x the automatic schedule's speed"
            if self.automatic_cost and self.cost
            else ""
        )
        return f"<tuned in {len(self.history)} trials: {format_cost(self.cost, self.history.unit)}{speedup_text}>"

    def plot(self, axes: Axes | None = None) -> Figure | SubFigure:
        """Plot each trial's cost and the running minimum on matplotlib `axes` (default: new). Return the figure."""
        try:
            from matplotlib import pyplot
        except ModuleNotFoundError:
            raise Error('plotting needs matplotlib; install it with: pip install ".[plot]"') from None
        axes = axes or pyplot.subplots(figsize=(7, 3.5), layout="constrained")[1]
        unit_scale, axis_label = (1e6, "time, µs") if self.history.unit == "seconds" else (1, "cycles")
        costs = [math.inf if trial.cost is None else trial.cost * unit_scale for trial in self.history]
        axes.plot(costs, ".", color="0.55", label="trial")
        axes.plot(list(accumulate(costs, min)), drawstyle="steps-post", label="best so far")
        if failed_trial_numbers := [trial.number for trial in self.history if trial.cost is None]:
            axes.plot(
                failed_trial_numbers,
                [0.97] * len(failed_trial_numbers),
                "x",
                color="tab:red",
                label="failed",
                transform=axes.get_xaxis_transform(),
            )
        axes.set(xlabel="trial", ylabel=axis_label, yscale="log")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        return axes.figure
