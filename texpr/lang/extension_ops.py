"""Applies an op that an extension has added to the op table."""

from functools import partial

from texpr.errors import DefinitionError
from texpr.ir.dtypes import BOOL
from texpr.ir.expr import create_node
from texpr.ir.op_table import OpDefinition, get_op_definition
from texpr.lang.scalar import Expr, as_expr, coerce_to_dtype, infer_common_type
from texpr.lang.tensor import Tensor, apply_elementwise


def apply_op(op: str, *operands: Tensor | Expr | float) -> Tensor | Expr:
    """Apply the registered op named `op` to `operands`, elementwise with broadcasting if any operand is a tensor.

    The operands are converted to their common type, or to a float type if the op's type rule requires one. The result
    has that type, or is a bool.
    """
    definition = get_op_definition(op)
    if definition.is_builtin:
        raise DefinitionError(f"apply_op takes an extension op, but {op!r} is built in; use its operator or function")
    if len(operands) != definition.arity:
        raise DefinitionError(f"{op} takes {definition.arity} operands, got {len(operands)}")
    result: Tensor | Expr = apply_elementwise(op, partial(_apply_to_elements, definition), *operands)
    return result


def _apply_to_elements(definition: OpDefinition, *operands: Expr) -> Expr:
    for dtype, weak_kind in (infer_common_type(operands), infer_common_type((*operands, as_expr(1.0)))):
        for result_dtype in (dtype, BOOL):
            if definition.type_rule(result_dtype.arithmetic_dtype, [dtype.arithmetic_dtype] * len(operands)):
                args = tuple(coerce_to_dtype(operand, dtype) for operand in operands)
                return Expr(create_node(definition.name, result_dtype.arithmetic_dtype, args), result_dtype, weak_kind)
    operand_types = ", ".join(operand.ir_dtype.name for operand in operands)
    raise DefinitionError(f"{definition.name} is not defined for operands of type {operand_types}")
