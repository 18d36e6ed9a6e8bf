"""The error for a loop nest that does not match the instruction that it is tensorized with."""

from collections.abc import Iterable

from texpr.errors import ScheduleError
from texpr.ir.expr import Var
from texpr.ir.statements import TileAssign


def format_axis_names(axes: Iterable[Var]) -> str:
    return f"({', '.join(var.name for var in axes)})"


def create_tensorize_error(tile: TileAssign, reason: str) -> ScheduleError:
    stage_name = tile.targets[0].buffer.name.removesuffix(".acc")
    return ScheduleError(
        f"cannot tensorize {stage_name} with {tile.instruction}\n  {reason}\n  Legal instead: vectorize the axis."
    )
