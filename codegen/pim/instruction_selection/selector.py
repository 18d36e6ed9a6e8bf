"""Selects the instructions that compute an expression at every point of a grid."""

from collections.abc import Callable, Mapping, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from texpr.codegen.accelerator.patterns import Array
from texpr.codegen.pim.constant_evaluator import ConstantEvaluator
from texpr.codegen.pim.instruction_selection import trees
from texpr.codegen.pim.instruction_selection.grid import LaneGrid, count_points
from texpr.codegen.pim.instruction_selection.products import CrossbarProduct
from texpr.codegen.pim.instruction_selection.storage import GlobalBuffer, LocalBuffer
from texpr.codegen.pim.instruction_selection.vectors import VectorEmitter
from texpr.codegen.pim.legality import create_unsupported_error
from texpr.codegen.pim.legalization import INSTRUCTIONS_BY_OP, find_clamp_bound
from texpr.codegen.pim.semantics import encode_clamp_bound
from texpr.ir.dtypes import DType
from texpr.ir.expr import Buffer, Load, Node, RangeAssumption, Var
from texpr.ir.layout import compute_row_major_strides
from texpr.ir.reduction import Reduction, ReductionItem
from texpr.limits import MAX_PIM_TILE_TERMS

_SIGN_AGNOSTIC_OPS = ("add", "sub", "mul", "shl")
"""Operations whose result bits are the same for signed and unsigned integers."""
_CUSTOM_OPERAND_OPS = ("select", "load", "item", "var")


def check_tile_size(stage_name: str, point_count: int) -> None:
    if point_count > MAX_PIM_TILE_TERMS:
        cause = f"One tile of the stage has {point_count:,} elements or terms; the limit is {MAX_PIM_TILE_TERMS:,}."
        raise create_unsupported_error(stage_name, cause, "split its axes, and vectorize an inner axis")


def compute_flat_indices(load: Load, grid: LaneGrid, evaluator: ConstantEvaluator) -> Array:
    """Return the row-major buffer index that `load` reads at each active point of `grid`."""
    shape = [extent.hi for extent in load.buffer.shape]
    indices = evaluator.evaluate_nodes(load.args, grid.point)
    flat_indices = sum(
        index.astype(np.int64).clip(0, extent - 1) * stride
        for index, extent, stride in zip(indices, shape, compute_row_major_strides(shape))
    )
    element_indices: Array = np.broadcast_to(flat_indices, grid.shape)[grid.active_mask]
    return element_indices


class InstructionSelector:
    """Lowers each expression to an array of virtual addresses, which is 0 exactly where the grid is inactive."""

    def __init__(
        self, emitter: VectorEmitter, evaluator: ConstantEvaluator, buffers: Mapping[Buffer, GlobalBuffer | LocalBuffer]
    ) -> None:
        self.emitter, self.evaluator, self.buffers = emitter, evaluator, buffers
        self._require_format = emitter.resources.require_format
        self._results_by_grid: WeakKeyDictionary[LaneGrid, dict[Node, Array]] = WeakKeyDictionary()

    def emit_nodes(self, roots: Sequence[Node], grid: LaneGrid) -> list[Array]:
        addresses_by_node, stack = self._results_by_grid.setdefault(grid, {}), list(roots)
        if not grid.active_mask.any():
            return [np.zeros(grid.shape, np.int64) for _ in roots]
        while stack:
            node = stack[-1]
            if pending_operands := [arg for arg in self._get_operands(node) if arg not in addresses_by_node]:
                stack += pending_operands
            elif stack.pop() not in addresses_by_node:
                addresses_by_node[node] = self._emit_operation(node, grid, addresses_by_node)
        return [addresses_by_node[root] for root in roots]

    def emit_node(self, node: Node, grid: LaneGrid) -> Array:
        return self.emit_nodes([node], grid)[0]

    def _get_operands(self, node: Node) -> Sequence[Node]:
        if node.op in _CUSTOM_OPERAND_OPS or node in self.evaluator:
            return ()
        if (relu_operand := self._match_relu(node)) is not None and isinstance(relu_operand, ReductionItem):
            return ()
        return [arg for arg in node.args if arg is not find_clamp_bound(node)]

    def _match_relu(self, node: Node) -> Node | None:
        """Return `x` if `node` is `max(x, 0)`, or else None."""
        clamp_bound = find_clamp_bound(node)
        if node.op != "max" or clamp_bound is None or clamp_bound.value != 0:
            return None
        operand = node.args[node.args[0] is clamp_bound]
        while isinstance(operand, RangeAssumption):
            operand = operand.args[0]
        return operand

    def _emit_operation(self, node: Node, grid: LaneGrid, addresses_by_node: dict[Node, Array]) -> Array:
        if node in self.evaluator:
            return self.emitter.emit_constant(self.evaluator.evaluate_node(node, grid.point), grid.active_mask)
        if isinstance(node, Var):
            return np.where(grid.active_mask, grid.point[node], 0)
        if isinstance(node, Load):
            return self._emit_load(node, grid)
        if node.op == "select":
            cond = self.evaluator.evaluate_node(node.args[0], grid.point)
            selected_addresses: Array = self.emit_node(node.args[1], grid.apply_mask(cond)) + self.emit_node(
                node.args[2], grid.apply_mask(~cond)
            )
            return selected_addresses
        if isinstance(node, ReductionItem):
            reduction = Reduction.from_node(node.reduce_node)
            addresses_by_node.update(zip(reduction.create_results(), self._emit_reduction(reduction, grid)))
            return addresses_by_node[node]
        if (relu_operand := self._match_relu(node)) is not None and isinstance(relu_operand, ReductionItem):
            return self._emit_relu_of_sum(relu_operand, grid, addresses_by_node)
        return self._emit_elementwise_op(node, [addresses_by_node[arg] for arg in self._get_operands(node)])

    def _emit_load(self, load: Load, grid: LaneGrid) -> Array:
        addresses = np.zeros(grid.shape, np.int64)
        if load.buffer.element_count:
            addresses[grid.active_mask] = self.buffers[load.buffer].load_elements(
                self.emitter, compute_flat_indices(load, grid, self.evaluator)
            )
        # A rounded-up region may read uncomputed elements. Substitute 0, since they affect only unused results.
        return self._fill_missing_elements(addresses, load.coerce_operand(0), grid)

    def _fill_missing_elements(self, addresses: Array, default_value: Node, grid: LaneGrid) -> Array:
        is_absent = grid.active_mask & (addresses == 0)
        return addresses + self.emit_node(default_value, grid.apply_mask(is_absent)) if is_absent.any() else addresses

    def _emit_elementwise_op(self, node: Node, operands: Sequence[Array]) -> Array:
        if isinstance(node, RangeAssumption):
            return operands[0]
        if node.op == "cast":
            return self._emit_cast(operands[0], node.args[0].dtype, node.dtype)
        bit_width = self._require_format(node.dtype, node.op not in _SIGN_AGNOSTIC_OPS)
        if (clamp_bound := find_clamp_bound(node)) is None:
            return self.emitter.emit_row_instructions(INSTRUCTIONS_BY_OP[node.op], operands, (bit_width, bit_width))
        if self._match_relu(node) is not None:
            return self.emitter.emit_row_instructions("vrelu", operands, (bit_width, bit_width))
        fields = {"rs2": encode_clamp_bound(clamp_bound.value, node.dtype.numpy)}
        return self.emitter.emit_row_instructions(
            "vrsl" if node.op == "max" else "vrsu", operands, (bit_width, bit_width), fields
        )

    def _emit_cast(self, value: Array, source_dtype: DType, target_dtype: DType) -> Array:
        if source_dtype.is_integer and target_dtype.is_integer and target_dtype.bits <= source_dtype.bits:
            return value  # Memory is little-endian, so truncation does not change the address.
        lower_bound = encode_clamp_bound(
            -np.inf if source_dtype.is_float else source_dtype.limits[0], source_dtype.numpy
        )
        bit_widths = self._require_format(source_dtype), self._require_format(target_dtype, source_dtype.is_float)
        return self.emitter.emit_row_instructions("vrsl", [value], bit_widths, {"rs2": lower_bound})

    def _emit_relu_of_sum(
        self, reduction_item: ReductionItem, grid: LaneGrid, addresses_by_node: dict[Node, Array]
    ) -> Array:
        if (
            reduction_item not in addresses_by_node
            and (
                sum_addresses := self._emit_crossbar_product(
                    Reduction.from_node(reduction_item.reduce_node), grid, applies_relu=True
                )
            )
            is not None
        ):
            return sum_addresses
        return self._emit_elementwise_op(
            reduction_item.max(0),
            [
                addresses_by_node[reduction_item]
                if reduction_item in addresses_by_node
                else self._emit_operation(reduction_item, grid, addresses_by_node)
            ],
        )

    def _emit_reduction(self, reduction: Reduction, grid: LaneGrid) -> Sequence[Array]:
        if (sum_addresses := self._emit_crossbar_product(reduction, grid)) is not None:
            return [sum_addresses]
        term_count = count_points(reduction.axes)
        check_tile_size(self.emitter.code.stage_name, grid.active_mask.size * term_count)
        if not term_count:
            return self.emit_nodes(reduction.identity, grid)
        if reduction.reducer.kind == "custom":
            return self._emit_sequential_reduction(reduction, grid)
        if trees.should_reduce_across_lanes(grid.shape[1], term_count):
            result_addresses = self._emit_cross_lane_reduction(
                reduction, self._mask_terms(reduction, grid.expand_lanes(reduction.axes))
            )
        else:
            leaf_addresses = self.emit_node(
                reduction.terms[0], self._mask_terms(reduction, grid.repeat_rows(reduction.axes))
            )
            result_addresses = trees.reduce_balanced_tree(
                leaf_addresses.reshape(len(grid.active_mask), term_count, -1), self._create_combiner(reduction)
            )
        return [self._fill_missing_elements(result_addresses.reshape(grid.shape), reduction.identity[0], grid)]

    def _mask_terms(self, reduction: Reduction, term_grid: LaneGrid) -> LaneGrid:
        return term_grid.apply_mask(self.evaluator.evaluate_node(reduction.where, term_grid.point))

    def _create_combiner(self, reduction: Reduction) -> Callable[[Array, Array], Array]:
        variables = *reduction.reducer.accumulators, *reduction.reducer.items

        def combine_terms(left_addresses: Array, right_addresses: Array) -> Array:
            has_both_operands = (left_addresses != 0) & (right_addresses != 0)
            pair_grid = LaneGrid(
                dict(zip(variables, (left_addresses, right_addresses))), has_both_operands, frozenset(variables)
            )
            return np.where(
                has_both_operands, self.emit_node(reduction.combine[0], pair_grid), left_addresses + right_addresses
            )

        return combine_terms

    def _emit_cross_lane_reduction(self, reduction: Reduction, term_grid: LaneGrid) -> Array:
        term, active_mask = reduction.terms[0], term_grid.active_mask
        is_contiguous = (np.diff(active_mask, prepend=False, append=False).sum(1) <= 2).all()
        if reduction.reducer.kind == "sum" and term.op == "mul" and is_contiguous:
            bit_width = self._require_format(term.dtype, is_sign_sensitive=False)
            return self.emitter.emit_row_instructions(
                "vvdmul", self.emit_nodes(term.args, term_grid), (bit_width, bit_width), result_length=1
            )
        return trees.reduce_lanes_by_halving(self.emit_node(term, term_grid), self._create_combiner(reduction))

    def _emit_sequential_reduction(self, reduction: Reduction, grid: LaneGrid) -> Sequence[Array]:
        accumulators, reducer = self.emit_nodes(reduction.identity, grid), reduction.reducer
        term_grid = self._mask_terms(reduction, grid.repeat_rows(reduction.axes))
        term_addresses, term_count = self.emit_nodes(reduction.terms, term_grid), count_points(reduction.axes)
        for term_index in range(term_count):
            row_indices = np.arange(term_index, len(term_grid.active_mask), term_count)
            bindings = dict(
                zip(
                    (*reducer.accumulators, *reducer.items),
                    (*accumulators, *(reduction_item[row_indices] for reduction_item in term_addresses)),
                )
            )
            step_grid = term_grid.select_rows(row_indices).bind_variables(bindings)
            accumulators = [
                np.where(step_grid.active_mask, updated_accumulator, previous_accumulator)
                for updated_accumulator, previous_accumulator in zip(
                    self.emit_nodes(reduction.combine, step_grid), accumulators
                )
            ]
        return accumulators

    def _emit_crossbar_product(self, reduction: Reduction, grid: LaneGrid, applies_relu: bool = False) -> Array | None:
        """Emit `reduction` as `mvmul` instructions and return the result addresses, or None if it does not match.

        With `applies_relu`, also return None if the sum requires more than one `mvmul`.
        """
        product, term_count = CrossbarProduct.from_reduction(reduction, self.evaluator), count_points(reduction.axes)
        if product is None or not term_count or not product.is_column_index_set(grid.lane_variables):
            return None
        if applies_relu and term_count > self.emitter.resources.machine.rows:
            return None
        check_tile_size(self.emitter.code.stage_name, max(grid.shape) * term_count)
        matrices = list(product.iterate_matrices(grid, self.evaluator))
        # A masked term is a zero input, and zero times an infinite weight is NaN.
        if product.is_masked and not all(np.isfinite(matrix).all() for _, _, matrix in matrices):
            return None
        sum_addresses = np.zeros(grid.shape, np.int64)
        for row_indices, row_predicate, matrix in matrices:
            if len(matrix):
                inputs = self.emit_node(
                    product.data,
                    grid.select_rows(row_indices).collapse_lanes().expand_lanes(product.axes).apply_mask(row_predicate),
                )
                partial_sums = self._emit_partial_products(
                    inputs[:, row_predicate], matrix, product.data.dtype, reduction.terms[0].dtype, applies_relu
                )
                sum_addresses[row_indices] = trees.reduce_balanced_tree(partial_sums, self._create_combiner(reduction))
        return self._fill_missing_elements(np.where(grid.active_mask, sum_addresses, 0), reduction.identity[0], grid)

    def _emit_partial_products(
        self, inputs: Array, matrix: Array, source_dtype: DType, target_dtype: DType, applies_relu: bool
    ) -> Array:
        """Emit one `mvmul` per `machine.rows` rows of `matrix`, and return the partial sums stacked on axis 1."""
        resources, partial_sums = self.emitter.resources, []
        bit_widths = (
            self._require_format(source_dtype, source_dtype.bits < target_dtype.bits),
            self._require_format(target_dtype, applies_relu),
        )
        for start_row in range(0, len(matrix), resources.machine.rows):
            row_slice = slice(start_row, start_row + resources.machine.rows)
            group_index = resources.assign_array_group(self.emitter.core, matrix[row_slice])
            fields = {"mbiw": 8 * matrix.itemsize, "relu": int(applies_relu), "group": group_index}
            partial_sums.append(
                self.emitter.emit_row_instructions(
                    "mvmul", [inputs[:, row_slice]], bit_widths, fields, result_length=matrix.shape[1]
                )
            )
        return np.stack(partial_sums, 1)
