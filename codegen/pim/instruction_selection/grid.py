"""The iteration points of a statement, arranged as rows of lanes. Each row maps to one vector."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from texpr.codegen.accelerator.patterns import Array
from texpr.ir.expr import Var


def get_extent(var: Var) -> int:
    return var.extent.hi


def count_points(axes: Sequence[Var]) -> int:
    return math.prod(map(get_extent, axes))


def enumerate_points(axes: Sequence[Var]) -> dict[Var, Array]:
    """Return the value of each of `axes` at every point of their iteration space, in row-major order."""
    return dict(zip(axes, np.indices([get_extent(var) for var in axes]).reshape(len(axes), count_points(axes))))


@dataclass(frozen=True, eq=False)
class LaneGrid:
    point: Mapping[Var, Array]
    """Each variable's value: a scalar, or an array that broadcasts to `active_mask`.

    The values of reducer variables are virtual addresses.
    """
    active_mask: Array
    lane_variables: frozenset[Var]
    """The variables whose values differ between the lanes of a row."""

    @staticmethod
    def from_axes(axes: Sequence[Var], outer_values: Mapping[Var, Array]) -> LaneGrid:
        """Return the grid over `axes`, with the last axis as the lanes. `outer_values` binds the enclosing loops."""
        return LaneGrid(outer_values, np.ones((1, 1), bool), frozenset()).expand_lanes(axes[-1:]).repeat_rows(axes[:-1])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.active_mask), self.active_mask.shape[1]

    def _map_point(self, transform: Callable[[Array], Array]) -> dict[Var, Array]:
        return {var: transform(values) if np.ndim(values) else values for var, values in self.point.items()}

    def apply_mask(self, cond: Array) -> LaneGrid:
        return self if (cond | ~self.active_mask).all() else replace(self, active_mask=self.active_mask & cond)

    def bind_variables(self, values: Mapping[Var, Array]) -> LaneGrid:
        return LaneGrid({**self.point, **values}, self.active_mask, self.lane_variables.union(values))

    def select_rows(self, row_indices: Array) -> LaneGrid:
        point = self._map_point(lambda values: values[row_indices] if len(values) > 1 else values)
        return LaneGrid(point, self.active_mask[row_indices], self.lane_variables)

    def remove_inactive_elements(self) -> LaneGrid:
        """Return this grid without the rows and lanes that have no active element."""
        grid, is_lane_active = self.select_rows(np.flatnonzero(self.active_mask.any(1))), self.active_mask.any(0)
        point = grid._map_point(lambda values: values[:, is_lane_active] if values.shape[1] > 1 else values)
        return LaneGrid(point, grid.active_mask[:, is_lane_active], self.lane_variables)

    def repeat_rows(self, axes: Sequence[Var]) -> LaneGrid:
        """Return a grid in which each row is repeated once for each point of `axes`."""
        row_count = len(self.active_mask)
        grid = self.select_rows(np.repeat(np.arange(row_count), count_points(axes)))
        axis_values = {var: np.tile(values, row_count)[:, None] for var, values in enumerate_points(axes).items()}
        return replace(grid, point={**grid.point, **axis_values})

    def expand_lanes(self, axes: Sequence[Var]) -> LaneGrid:
        """Return a grid with one row per element of this grid, whose lanes are the points of `axes`."""
        point = self._map_point(lambda values: np.broadcast_to(values, self.shape).reshape(-1, 1))
        point.update({var: values[None] for var, values in enumerate_points(axes).items()})
        return LaneGrid(point, np.repeat(self.active_mask.reshape(-1, 1), count_points(axes), 1), frozenset(axes))

    def collapse_lanes(self) -> LaneGrid:
        """Return a single-lane grid, for evaluating expressions that are uniform across lanes."""
        return LaneGrid(
            self._map_point(lambda values: values[:, :1]), np.reshape(self.active_mask.any(1), (-1, 1)), frozenset()
        )
