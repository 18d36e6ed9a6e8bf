"""Serializes definitions as flat tables of JSON values, for content hashing and for transfer between processes."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import get_args

import numpy as np

from texpr.errors import IRError
from texpr.ir.decomposition import decompose_op, is_extension_op
from texpr.ir.dtypes import DTYPES_BY_NAME, DType
from texpr.ir.expr import (
    Buffer,
    Constant,
    Load,
    Node,
    Var,
    VariableRole,
    assume_range,
    create_axis,
    create_const,
    create_failure,
    create_node,
    create_value_variable,
    get_size_variable,
    is_size,
)
from texpr.ir.op_table import get_op_definition
from texpr.ir.reduction import Reduce, Reducer, create_reduce, create_reduction_item
from texpr.ir.stage import Precondition, Scatter, Sort, Stage, collect_stages

type EncodedRow = Sequence[object]
"""A JSON array that encodes a node, buffer or stage. Its first item determines the types of the others."""

_STAGE_CLASSES: dict[str, type[Stage]] = {stage_class.__name__: stage_class for stage_class in (Stage, Sort, Scatter)}
_VARIABLE_ROLES: dict[str, VariableRole] = {role: role for role in get_args(VariableRole.__value__)}
_STAGE_OPTIONS = ("dim", "descending", "fields", "accumulate")


class DefinitionEncoding:
    """A definition as a table whose rows refer to earlier rows by index.

    The data of constants is stored separately and is excluded from the digest.
    """

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self.rows: list[list[object]] = []
        self.constants: list[Buffer] = []
        self._row_indices: dict[Node | Buffer, int] = {}
        stages = collect_stages(buffers)
        for stage in stages:
            slice_axes = [stage.slice_axis] if isinstance(stage, Sort | Scatter) else []
            conds = [precondition.cond for precondition in stage.preconditions]
            item_groups: list[Sequence[Node | Buffer]] = [stage.outputs, stage.axes, stage.body, slice_axes, conds]
            options = {name: getattr(stage, name) for name in _STAGE_OPTIONS if hasattr(stage, name)}
            messages = [precondition.message for precondition in stage.preconditions]
            self.rows.append(
                ["stage", type(stage).__name__, stage.name, options, messages, *map(self._encode_items, item_groups)]
            )
        self.rows.append(["roots", self._encode_items(buffers), self._sort_variable_rows()])

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.rows).encode()).hexdigest()

    def describe_extension_ops(self) -> list[str] | None:
        """Return the properties of the definition's extension ops that affect generated code, which `digest` omits.

        Return None if they include a Python function, whose behavior cannot be hashed.
        """
        signatures = dict.fromkeys(
            (item.op, item.dtype, tuple(arg.dtype for arg in item.args))
            for item in self._row_indices
            if isinstance(item, Node) and is_extension_op(item.op)
        )
        descriptions = []
        for op, dtype, operand_types in signatures:
            parameters = [create_value_variable("x", operand_type) for operand_type in operand_types]
            definition, decomposition = get_op_definition(op), decompose_op(op, dtype, parameters)
            if decomposition is None or definition.range_rule is not None:
                return None
            decomposition_digest = DefinitionEncoding([Buffer(op, (*parameters, decomposition), dtype)]).digest
            descriptions.append(f"{decomposition_digest} {definition.is_math_function} {definition.cost}")
        return descriptions

    def _sort_variable_rows(self) -> list[int]:
        """Return the row indices of variables in creation order.

        Canonical forms sort variables by creation order, so the decoder must create them in the same order.
        """
        variables = (item for item in self._row_indices if isinstance(item, Var) and not is_size(item))
        return [self._row_indices[var] for var in sorted(variables, key=lambda var: var.creation_index)]

    def _encode_items(self, items: Iterable[Node | Buffer]) -> list[int]:
        items = list(items)
        stack = items[::-1]
        while stack:
            if stack[-1] in self._row_indices:
                stack.pop()
            elif unencoded_dependencies := [
                dependency for dependency in _get_dependencies(stack[-1]) if dependency not in self._row_indices
            ]:
                stack += unencoded_dependencies[::-1]
            else:
                self.rows.append(self._encode_row(stack[-1]))
                self._row_indices[stack.pop()] = len(self.rows) - 1
        return [self._row_indices[item] for item in items]

    def _encode_row(self, item: Node | Buffer) -> list[object]:
        if isinstance(item, Buffer):
            self.constants += [item] * item.is_constant
            return ["buffer", item.name, item.dtype.name, self._encode_items(item.shape), item.is_constant]
        return [item.op, item.dtype.name, self._encode_items(item.args), self._encode_payload(item)]

    def _encode_payload(self, node: Node) -> object:
        match node:
            case Var():
                references = (node.optional_extent, node.origin)
                reference_rows = [
                    None if reference is None else self._row_indices[reference] for reference in references
                ]
                bounds = node.dtype.limits if node.role == "value" else (node.lo, node.hi)
                return [node.name, node.role, *bounds, *reference_rows]
            case Reduce(reducer=reducer):
                bound_variable_rows = map(self._encode_items, (reducer.axes, reducer.accumulators, reducer.items))
                return [reducer.kind, *bound_variable_rows, reducer.associative, reducer.commutative]
            case Load():
                return self._row_indices[node.buffer]
            case Constant(value=float() as value):
                return value.hex()
        return node.payload


def _get_dependencies(item: Node | Buffer) -> Sequence[Node | Buffer]:
    match item:
        case Buffer():
            return item.shape
        case Var():
            return [reference for reference in (item.optional_extent, item.origin) if reference is not None]
        case Reduce(reducer=reducer):
            return [*reducer.axes, *reducer.accumulators, *reducer.items, *item.args]
        case Load():
            return [item.buffer, *item.args]
    return item.args


def decode_definition(rows: Sequence[EncodedRow], constants: Iterable[np.ndarray]) -> list[Buffer]:
    """Return the buffers encoded in `rows`, using `constants` as the data of the constant buffers."""
    decoder = _Decoder(rows, constants)
    _, root_rows, variable_rows = rows[-1]
    decoder.get_items(variable_rows, Var)
    decoder.get_items(range(len(rows) - 1), object)
    return list(decoder.get_items(root_rows, Buffer))


def _check_type[T](value: object, expected_type: type[T]) -> T:
    if not isinstance(value, expected_type):
        raise IRError(f"expected a {expected_type.__name__} in a serialized definition, got {value!r}")
    return value


class _Decoder:
    def __init__(self, rows: Sequence[EncodedRow], constants: Iterable[np.ndarray]) -> None:
        row_indices = [row_index for row_index, row in enumerate(rows) if row[0] == "buffer" and row[-1]]
        self.rows, self.constant_arrays = rows, dict(zip(row_indices, constants, strict=True))
        self.decoded_items: dict[int, Node | Buffer | Stage] = {}

    def get_item[T](self, row_index: int, item_type: type[T]) -> T:
        if row_index not in self.decoded_items:
            self.decoded_items[row_index] = self._decode_row(row_index)
        return _check_type(self.decoded_items[row_index], item_type)

    def get_items[T](self, row_indices: object, item_type: type[T]) -> tuple[T, ...]:
        if not isinstance(row_indices, Sequence):
            raise IRError(f"row_indices must be a sequence, got {row_indices!r}")
        return tuple([self.get_item(row_index, item_type) for row_index in row_indices])

    def _decode_row(self, row_index: int) -> Node | Buffer | Stage:
        match self.rows[row_index]:
            case ["stage", *fields]:
                return self._decode_stage(fields)
            case ["buffer", str(name), str(dtype_name), shape_rows, _]:
                shape = self.get_items(shape_rows, Node)
                return Buffer(name, shape, DTYPES_BY_NAME[dtype_name], self.constant_arrays.get(row_index))
            case [str(op), str(dtype_name), operand_rows, payload]:
                return self._decode_node(op, DTYPES_BY_NAME[dtype_name], self.get_items(operand_rows, Node), payload)
        raise IRError(f"row {row_index} of a serialized definition is malformed: {self.rows[row_index]!r}")

    def _decode_node(self, op: str, dtype: DType, args: tuple[Node, ...], payload: object) -> Node:
        match payload:
            case None:
                return create_node(op, dtype, args)
            case str(hex_text) if op == "const":
                return create_const(float.fromhex(hex_text), dtype)
            case int(value) if op == "const":
                return create_const(value, dtype)
            case int(buffer_row) if op == "load":
                return self.get_item(buffer_row, Buffer)[args]
            case int(result_index) if op == "item":
                return create_reduction_item(dtype, args[0], result_index)
            case str(access_description) if op == "fail":
                return create_failure(dtype, args[0], args[1], access_description)
            case [int(lo), int(hi)] if op == "within":
                return assume_range(args[0], lo, hi)
            case [str(name), str(role), _, _, int(extent_row), origin_row] if op == "var":
                extent = self.get_item(extent_row, Node)
                origin = None if origin_row is None else self.get_item(_check_type(origin_row, int), Var)
                return create_axis(name, extent, _VARIABLE_ROLES[role], origin)
            case [str(name), str(role), _, _, None, _] if op == "var":
                return get_size_variable(name) if role == "size" else create_value_variable(name, dtype)
            case [str(kind), *variable_rows, bool(is_associative), bool(is_commutative)] if op == "reduce":
                axes, accumulators, items = (self.get_items(row_indices, Var) for row_indices in variable_rows)
                return create_reduce(Reducer(kind, axes, accumulators, items, is_associative, is_commutative), args)
        raise IRError(f"the payload of a serialized {op!r} node is malformed: {payload!r}")

    def _decode_stage(self, fields: Sequence[object]) -> Stage:
        class_name, name, options, messages, output_rows, axis_rows, body_rows, slice_axis_rows, cond_rows = fields
        outputs, axes = self.get_items(output_rows, Buffer), self.get_items(axis_rows, Var)
        body, slice_axes = self.get_items(body_rows, Node), self.get_items(slice_axis_rows, Var)
        preconditions = tuple(map(Precondition, self.get_items(cond_rows, Node), _check_type(messages, list)))
        stage_options = {**_check_type(options, dict), **dict(zip(["slice_axis"], slice_axes))}
        stage = _STAGE_CLASSES[_check_type(class_name, str)](
            name=_check_type(name, str),
            outputs=outputs,
            axes=axes,
            body=body,
            preconditions=preconditions,
            **stage_options,
        )
        for output_buffer in outputs:
            output_buffer.data_source = stage
        return stage
