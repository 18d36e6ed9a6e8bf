"""The reference interpreter. It evaluates a definition with NumPy, with no schedule, simplifier or compiler."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from texpr.errors import BoundsError, create_unsupported_op_error
from texpr.ir.dtypes import BOOL, FLOAT64, DType
from texpr.ir.expr import Buffer, Constant, Failure, Load, Node, Var, as_constant, collect_loads, iterate_postorder
from texpr.ir.op_table import get_op_definition
from texpr.ir.reduction import Reduce, Reduction, ReductionItem
from texpr.ir.stage import Scatter, Sort, Stage, collect_stages

type GridIndices = np.ndarray | np.integer
"""The values of one variable over a grid: an array that broadcasts to the grid, or one integer."""

type FaultCodes = np.ndarray | int

_MAX_CHUNK_TERMS = 1 << 22  # One chunk materializes at most this many reduction terms.


@dataclass(frozen=True)
class _GridValue:
    """Values over a grid of indices. Where `faults` is a nonzero fault code, using the value raises `BoundsError`."""

    data: np.ndarray
    faults: FaultCodes = 0
    reduction_results: Sequence[np.ndarray] = ()  # A `Reduce` node has one array for each accumulator.


def interpret_definition(
    outputs: Sequence[Buffer], arrays: Mapping[Buffer, np.ndarray], sizes: Mapping[Var, int]
) -> list[np.ndarray]:
    interpreter = Interpreter(dict(arrays), {var: np.int64(value) for var, value in sizes.items()})
    with np.errstate(all="ignore"):
        for stage in collect_stages(outputs):
            interpreter.run_stage(stage)
    return [np.array(interpreter.get_array(buffer)) for buffer in outputs]


def cast_array(data: ArrayLike, dtype: DType) -> np.ndarray:
    """Return `data` cast to `dtype` as by `astype`, except that a cast to an integer saturates and maps NaN to 0."""
    data = np.asarray(data)
    if not dtype.is_integer or data.dtype.kind in "biu":
        return data.astype(dtype.numpy)
    min_value, max_value = (dtype.numpy.type(limit) for limit in dtype.limits)
    float64_data = np.nan_to_num(data.astype(np.float64), nan=0.0)
    in_range_data = np.where(
        (float64_data > float(min_value)) & (float64_data < float(max_value)), float64_data, 0
    ).astype(dtype.numpy)
    return np.where(
        float64_data <= float(min_value),
        min_value,
        np.where(float64_data >= float(max_value), max_value, in_range_data),
    )


_REDUCTION_UFUNCS: dict[str, np.ufunc] = {
    **{"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum},
    **{"any": np.logical_or, "all": np.logical_and},
}


def _evaluate_op(node: Node, operands: Sequence[np.ndarray]) -> np.ndarray:
    definition = get_op_definition(node.op)
    if definition.evaluate is None:
        raise create_unsupported_op_error("the reference interpreter", node.op, node.dtype.name)
    if definition.is_math_function:
        operands = [cast_array(operand, FLOAT64) for operand in operands]
    result = definition.evaluate(*operands)
    has_result_dtype = definition.is_builtin and not definition.is_math_function
    return np.asarray(result) if has_result_dtype else cast_array(result, node.dtype)


def _select_first_fault(*faults: FaultCodes) -> FaultCodes:
    result: FaultCodes = 0
    for fault in faults:
        if np.any(fault):
            result = np.where(result, result, fault)
    return result


class Interpreter:
    """Evaluates expressions over a grid of points. `arrays` holds the data of the buffers that are not constants."""

    def __init__(self, arrays: dict[Buffer, np.ndarray], sizes: dict[Var, GridIndices]) -> None:
        self.arrays = arrays
        self.sizes = sizes
        self.fault_descriptions: list[str] = []

    def get_array(self, buffer: Buffer) -> np.ndarray:
        array = self.arrays.get(buffer)
        return buffer.constant_data if array is None else array

    def evaluate_extents(self, axes: Sequence[Var]) -> list[int]:
        return [int(self.evaluate_nodes([axis.extent], {})[0].data) for axis in axes]

    def create_grid(self, axes: Sequence[Var]) -> dict[Var, GridIndices]:
        return dict(zip(axes, np.indices(self.evaluate_extents(axes), sparse=True)))

    def evaluate_with_bounds_check(self, roots: Sequence[Node], point: Mapping[Var, GridIndices]) -> list[np.ndarray]:
        """Return the values of `roots` over the grid `point`. Raise `BoundsError` if any of them has a fault."""
        shape = np.broadcast_shapes(*map(np.shape, point.values()))
        values = self.evaluate_nodes(roots, point)
        faults = np.broadcast_to(_select_first_fault(*(value.faults for value in values)), shape)
        if faults.any():
            raise BoundsError(f"{self.fault_descriptions[faults[faults != 0][0] - 1]} out of bounds")
        return [np.broadcast_to(value.data, shape) for value in values]

    def run_stage(self, stage: Stage) -> None:
        shape = self.evaluate_extents(stage.axes)
        self.arrays.update(
            {output_buffer: np.zeros(shape, output_buffer.dtype.numpy) for output_buffer in stage.outputs}
        )
        if 0 in shape:
            return
        if isinstance(stage, Sort):
            self.run_sort(stage)
        elif isinstance(stage, Scatter):
            self.run_scatter(stage)
        else:
            self.run_compute_stage(stage)

    def run_compute_stage(self, stage: Stage) -> None:
        """Compute the outputs of `stage`, iterating serially only over the axes that carry a recurrence."""
        recurrent_indices = [load.args for load in collect_loads(stage.body) if load.buffer in stage.outputs]
        serial_axes = [
            axis for dim, axis in enumerate(stage.axes) if any(index[dim] is not axis for index in recurrent_indices)
        ]
        point = self.create_grid([axis for axis in stage.axes if axis not in serial_axes])
        for serial_indices in itertools.product(*map(range, self.evaluate_extents(serial_axes))):
            point.update(zip(serial_axes, map(np.int64, serial_indices)))
            output_index = tuple(int(point[axis]) if axis in serial_axes else slice(None) for axis in stage.axes)
            for output_buffer, data in zip(stage.outputs, self.evaluate_with_bounds_check(stage.body, point)):
                self.arrays[output_buffer][output_index] = data

    def create_slice_grid(self, stage: Sort | Scatter) -> dict[Var, GridIndices]:
        return self.create_grid([stage.slice_axis if dim == stage.dim else axis for dim, axis in enumerate(stage.axes)])

    def run_sort(self, stage: Sort) -> None:
        (keys,) = self.evaluate_with_bounds_check(stage.body, self.create_slice_grid(stage))
        comparable_keys = keys.astype(stage.body[0].dtype.arithmetic_dtype.numpy)
        if stage.descending:
            reversed_sorted_indices = np.argsort(np.flip(comparable_keys, stage.dim), stage.dim, kind="stable")
            sorted_indices = keys.shape[stage.dim] - 1 - np.flip(reversed_sorted_indices, stage.dim)
        else:
            sorted_indices = np.argsort(comparable_keys, stage.dim, kind="stable")
        for output_buffer, field in zip(stage.outputs, stage.fields):
            self.arrays[output_buffer] = (
                sorted_indices if field == "indices" else np.take_along_axis(keys, sorted_indices, stage.dim)
            )

    def run_scatter(self, stage: Scatter) -> None:
        (output_buffer,) = stage.outputs
        data = self.evaluate_with_bounds_check(stage.body[:1], self.create_grid(stage.axes))[0].astype(
            output_buffer.dtype.arithmetic_dtype.numpy
        )
        update_mask, scatter_indices, updates = self.evaluate_with_bounds_check(
            stage.body[1:], self.create_slice_grid(stage)
        )
        target_indices = list(np.nonzero(update_mask))
        target_indices[stage.dim] = scatter_indices[update_mask]
        if stage.accumulate:
            data = data.astype(np.float64) if output_buffer.dtype.is_float else data
            np.add.at(data, tuple(target_indices), updates[update_mask])
        else:
            for *index, update in zip(*target_indices, updates[update_mask]):
                data[tuple(index)] = update
        self.arrays[output_buffer] = data.astype(output_buffer.dtype.numpy)

    def evaluate_nodes(self, roots: Sequence[Node], point: Mapping[Var, GridIndices]) -> list[_GridValue]:
        node_values: dict[Node, _GridValue] = {}

        def should_visit(node: Node) -> bool:
            if isinstance(node, Reduce):
                node_values[node] = self.evaluate_reduction(Reduction.from_node(node), point)
            return not isinstance(node, Reduce)

        for node in iterate_postorder(roots, should_visit):
            node_values[node] = self.evaluate_node(node, [node_values[arg] for arg in node.args], point)
        return [node_values[root] for root in roots]

    def evaluate_node(self, node: Node, args: list[_GridValue], point: Mapping[Var, GridIndices]) -> _GridValue:
        op, data = node.op, [arg.data for arg in args]
        if isinstance(node, Constant):
            return _GridValue(np.asarray(node.dtype.numpy.type(node.value)))
        if isinstance(node, Var):
            return _GridValue(np.asarray(point[node] if node in point else self.sizes[node]))
        if op == "select":
            branch_faults = np.where(data[0], args[1].faults, args[2].faults)
            return _GridValue(np.where(data[0], data[1], data[2]), _select_first_fault(args[0].faults, branch_faults))
        faults = _select_first_fault(*(arg.faults for arg in args))
        if isinstance(node, Load):
            return self.evaluate_load(node.buffer, data, faults)
        if isinstance(node, Failure):
            return _GridValue(
                np.zeros((), node.dtype.numpy),
                _select_first_fault(faults, self.get_fault_code(node.access_description)),
            )
        if isinstance(node, ReductionItem):
            return _GridValue(args[0].reduction_results[node.index], faults)
        if op == "cast":
            return _GridValue(cast_array(data[0], node.dtype), faults)
        if op == "bitcast":  # Only schedule rewrites create `bitcast`.
            return _GridValue(data[0].view(node.dtype.numpy), faults)
        return _GridValue(_evaluate_op(node, data), faults)

    def get_fault_code(self, access_description: str) -> int:
        if access_description not in self.fault_descriptions:
            self.fault_descriptions.append(access_description)
        return self.fault_descriptions.index(access_description) + 1

    def evaluate_load(self, buffer: Buffer, indices: list[np.ndarray], faults: FaultCodes) -> _GridValue:
        array = self.get_array(buffer)
        clamped_indices = [np.clip(index, 0, max(extent - 1, 0)) for index, extent in zip(indices, array.shape)]
        for dim, (index, extent) in enumerate(zip(indices, array.shape)):
            if np.any(is_out_of_bounds := (index < 0) | (index >= extent)):
                faults = _select_first_fault(
                    faults, is_out_of_bounds * self.get_fault_code(f"axis {dim} of {buffer.name} is read")
                )
        return _GridValue(
            np.asarray(array[tuple(clamped_indices)] if array.size else buffer.dtype.numpy.type(0)), faults
        )

    def evaluate_reduction(self, reduction: Reduction, point: Mapping[Var, GridIndices]) -> _GridValue:
        """Evaluate `reduction` over the grid `point`, with its terms in chunks along a new leading axis."""
        extents = self.evaluate_extents(reduction.axes)
        rank = max(map(np.ndim, point.values()), default=0)
        variable_shapes = (np.shape(point[var]) for var in reduction.to_node().free_variables if var in point)
        shape = np.broadcast_shapes((1,) * rank, *variable_shapes)
        chunk_size = max(_MAX_CHUNK_TERMS // max(math.prod(shape), 1), 1)
        identity_values = self.evaluate_nodes(reduction.identity, point)
        accumulators = [np.broadcast_to(identity.data, shape) for identity in identity_values]
        faults = _select_first_fault(*(identity.faults for identity in identity_values))
        for chunk_start in range(0, math.prod(extents), chunk_size):
            flat_indices = np.arange(chunk_start, min(chunk_start + chunk_size, math.prod(extents)))
            indices = (index.reshape(-1, *(1,) * rank) for index in np.unravel_index(flat_indices, extents))
            chunk_indices = dict(zip(reduction.axes, indices))
            chunk_point = {**point, **chunk_indices}
            mask_value, *terms = self.evaluate_nodes([reduction.where, *reduction.terms], chunk_point)
            term_mask, *items = (
                np.broadcast_to(grid_value.data, (len(flat_indices), *shape)) for grid_value in (mask_value, *terms)
            )
            term_faults = _select_first_fault(mask_value.faults, *(term.faults * mask_value.data for term in terms))
            if np.any(term_faults):
                faults = _select_first_fault(faults, np.broadcast_to(term_faults, term_mask.shape).max(axis=0))
            if reduction.reducer.kind != "custom":
                accumulators = _combine_builtin_terms(reduction, accumulators, term_mask, items)
                continue
            for k in range(len(flat_indices)):
                term_point = {**point, **{axis: indices[k] for axis, indices in chunk_indices.items()}}
                term_point.update(zip(reduction.reducer.accumulators, accumulators))
                term_point.update(zip(reduction.reducer.items, (item[k] for item in items)))
                combined_values = self.evaluate_nodes(reduction.combine, term_point)
                accumulators = [
                    np.where(term_mask[k], updated_accumulator.data, previous_accumulator)
                    for updated_accumulator, previous_accumulator in zip(combined_values, accumulators)
                ]
                faults = _select_first_fault(
                    faults, *(updated_accumulator.faults * term_mask[k] for updated_accumulator in combined_values)
                )
        results = [cast_array(data, identity.dtype) for data, identity in zip(accumulators, reduction.identity)]
        return _GridValue(results[0], faults, results)


def _combine_builtin_terms(
    reduction: Reduction, accumulators: list[np.ndarray], term_mask: np.ndarray, items: list[np.ndarray]
) -> list[np.ndarray]:
    kind, identity = reduction.reducer.kind, reduction.identity[0]
    terms = np.where(term_mask, items[0], identity.dtype.numpy.type(as_constant(identity).value))
    if not reduction.reducer.is_arg_reduction:
        dtype = FLOAT64 if identity.dtype.is_float else BOOL if kind in ("any", "all") else identity.dtype
        return [
            _REDUCTION_UFUNCS[kind](accumulators[0], _REDUCTION_UFUNCS[kind].reduce(terms, axis=0, dtype=dtype.numpy))
        ]
    terms = np.concatenate([accumulators[0][None], terms])
    term_indices = np.concatenate([accumulators[1][None], np.where(term_mask, items[1], -1)])
    extremum = _REDUCTION_UFUNCS[kind.removeprefix("arg")].reduce(terms, axis=0)
    is_extremum = ((terms == extremum) | (terms != terms)) & (term_indices >= 0)
    first_index = is_extremum.argmax(axis=0)[None]
    return [np.take_along_axis(data, first_index, axis=0)[0] for data in (terms, term_indices)]
