"""Matches sums of products of run-time data and constant weights, which map to crossbars."""

from collections.abc import Iterator, Set
from dataclasses import dataclass

import numpy as np

from texpr.analysis.contraction import find_dependent_operands, match_sum_of_products, strip_widening_casts
from texpr.codegen.accelerator.patterns import Array
from texpr.codegen.pim.constant_evaluator import ConstantEvaluator
from texpr.codegen.pim.instruction_selection.grid import LaneGrid, get_extent
from texpr.ir.expr import Node, Var, create_conjunction, create_select, split_conjuncts
from texpr.ir.reduction import Reduction


@dataclass(frozen=True)
class CrossbarProduct:
    data: Node
    """The run-time factor, which is 0 for a masked term."""
    weight: Node
    row_predicate: Node
    """The condition on the reduction axes and weight indices under which a term has a row in the weight matrix."""
    is_masked: bool
    axes: tuple[Var, ...]
    """The reduction axes, longest last, because one instruction gathers each 1-D slice of the last axis."""

    @staticmethod
    def from_reduction(reduction: Reduction, evaluator: ConstantEvaluator) -> CrossbarProduct | None:
        if (product := match_sum_of_products(reduction, _strip_term_casts, allow_guards=True)) is None:
            return None
        term = product.value
        if sum(arg in evaluator for arg in term.args) != 1:
            return None
        conds = [cond for guard in (reduction.where, *product.guards) for cond in split_conjuncts(guard)]
        data, weight = sorted(map(strip_widening_casts, term.args), key=evaluator.__contains__)
        if weight.dtype.name in ("bool", "bfloat16"):
            weight = weight.cast(term.dtype)
        weight_conds = [cond for cond in conds if cond.free_variables <= weight.free_variables.union(reduction.axes)]
        data_conds = [cond for cond in conds if cond not in weight_conds]
        data = create_select(create_conjunction(data_conds), data, 0) if data_conds else data
        return CrossbarProduct(
            data,
            weight,
            create_conjunction(weight_conds),
            bool(data_conds),
            tuple(sorted(reduction.axes, key=get_extent)),
        )

    def is_column_index_set(self, lane_variables: Set[Var]) -> bool:
        """Return whether `lane_variables` index the weight columns and affect neither `data` nor `row_predicate`."""
        operand_variables = self.weight.free_variables, self.data.free_variables, self.row_predicate.free_variables
        return find_dependent_operands(lane_variables, operand_variables) == {0}

    def iterate_matrices(self, grid: LaneGrid, evaluator: ConstantEvaluator) -> Iterator[tuple[Array, Array, Array]]:
        """Yield, for each weight matrix in `grid`, the grid rows that use it, its mask of terms, and its weights."""
        selector_values = [
            np.zeros((), int),
            *(grid.point[var] for var in self.weight.free_variables - grid.lane_variables - set(self.axes)),
        ]
        matrix_keys = np.hstack([np.broadcast_to(values, (len(grid.active_mask), 1)) for values in selector_values])
        matrix_indices = np.where(
            grid.active_mask.any(1), np.unique(matrix_keys, axis=0, return_inverse=True)[1].ravel(), -1
        )
        for matrix_index in np.unique(matrix_indices[matrix_indices >= 0]):
            row_indices = np.flatnonzero(matrix_indices == matrix_index)
            term_grid = grid.select_rows(row_indices[:1]).repeat_rows(self.axes)
            weights, row_predicate = (
                np.broadcast_to(values, term_grid.shape)
                for values in evaluator.evaluate_nodes([self.weight, self.row_predicate], term_grid.point)
            )
            yield row_indices, row_predicate[:, 0], weights[row_predicate[:, 0]]


def _strip_term_casts(term: Node) -> Node:
    """Return the integer `term` without its widening casts, unless the narrower operation may overflow."""
    stripped_term = strip_widening_casts(term)
    is_exact = not term.dtype.is_float and all(
        (node.lo, node.hi) != node.dtype.limits for node in (term, stripped_term)
    )
    return stripped_term if is_exact else term
