"""Compiles the syntax tree of an expression to a closure."""

import difflib
from collections import ChainMap
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, NoReturn

from pycparser import c_ast

from texpr.codegen.accelerator.memory import READ, WRITE, Fault
from texpr.codegen.davinci.emulator import typesystem, values
from texpr.codegen.davinci.emulator.core import DavinciCore
from texpr.codegen.davinci.emulator.predefined import CONSTANTS, FUNCTIONS
from texpr.codegen.davinci.emulator.syntax import SyntaxNode, create_node_error, get_line
from texpr.codegen.davinci.emulator.typesystem import SCOPES_BY_QUALIFIER, ArrayType, PointerType, Type, format_type
from texpr.codegen.davinci.emulator.values import (
    CompiledExpression,
    RuntimeValue,
    compile_binary_op,
    convert_value,
    create_constant,
    require_integer,
)
from texpr.codegen.davinci.instructions import INSTRUCTIONS
from texpr.codegen.davinci.machine import SCALAR_ACCESS_CYCLES
from texpr.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT64, DType

_MAX_LITERAL_DIGITS = 80
"""A digit count above that of any 64-bit literal, and below the limit of Python's string-to-integer conversion."""


class LValue(NamedTuple):
    """An assignable location.

    `compute_key` runs once per assignment; `load_value` and `store_value` take its result.
    """

    type: Type
    compute_key: Callable[[], RuntimeValue]
    load_value: Callable[[RuntimeValue], RuntimeValue]
    store_value: Callable[[RuntimeValue, RuntimeValue], object]


class Binding(NamedTuple):
    value: CompiledExpression
    storage: list[RuntimeValue] | None = None
    """A one-element list that holds the value of a mutable variable, or None if the name is not assignable."""


def create_variable(type_: Type, storage: list[RuntimeValue]) -> CompiledExpression:
    return CompiledExpression(type_, partial(storage.__getitem__, 0))


def get_scope(declarator: SyntaxNode) -> str | None:
    scopes = {
        SCOPES_BY_QUALIFIER[qualifier]
        for qualifier in getattr(declarator, "quals", ())
        if qualifier in SCOPES_BY_QUALIFIER
    }
    if len(scopes) > 1:
        raise Fault(f"a type can have only one scope qualifier, got the scopes {', '.join(sorted(scopes))}")
    return next(iter(scopes), None)


def get_arguments(call: SyntaxNode) -> list[SyntaxNode]:
    return call.args.exprs if call.args else []


def create_unsupported_fault(node: SyntaxNode) -> Fault:
    return Fault(f"the construct {type(node).__name__} is not part of the listing language")


def _compile_literal(node: SyntaxNode) -> CompiledExpression:
    text = node.value.lower()
    if node.type in ("float", "double", "long double"):
        digits = text if node.type == "double" else text[:-1]
        try:
            float_value = float.fromhex(digits) if "x" in text else float(digits)
        except OverflowError:
            float_value = float("inf")
        dtype = FLOAT32 if node.type == "float" else FLOAT64
        return create_constant(dtype, dtype.numpy.type(float_value))
    if not text[0].isdigit():
        raise Fault(
            f"strings and characters can only initialise __gm__ data, got a {node.type} literal in an expression"
        )
    digits = text.rstrip("ul")[:_MAX_LITERAL_DIGITS]
    value = int(digits, 8 if digits[0] == "0" and digits.isdigit() else 0)
    return create_constant(typesystem.infer_literal_type(value, text[len(digits) :], digits[0] != "0"), value)


def _reject_unscoped_access(*_: object) -> NoReturn:
    raise Fault("a pointer with no scope qualifier cannot be dereferenced")


class ExpressionCompiler:
    def __init__(self, core: DavinciCore) -> None:
        self.core = core
        builtin_values = CONSTANTS | {
            "block_idx": CompiledExpression(INT64, lambda: core.pipes.core_index),
            "block_num": create_constant(INT64, core.core_count),
        }
        self.bindings = ChainMap({}, {name: Binding(value) for name, value in builtin_values.items()})

    def compile_expression(self, node: SyntaxNode) -> CompiledExpression:
        try:
            return self._compile_node(node)
        except Fault as fault:
            raise create_node_error(node, str(fault)) from None

    def resolve_type(self, node: SyntaxNode) -> Type:
        match node:
            case c_ast.Typename():
                return self.resolve_type(node.type)
            case c_ast.TypeDecl(type=c_ast.IdentifierType(names=specifiers)):
                return typesystem.resolve_specifiers(specifiers)
            case c_ast.PtrDecl():
                return PointerType(get_scope(node.type), self.resolve_type(node.type))
        raise create_unsupported_fault(node)

    def _compile_node(self, node: SyntaxNode) -> CompiledExpression:
        match node:
            case c_ast.Constant():
                return _compile_literal(node)
            case c_ast.ID():
                return self._get_binding(node.name).value
            case c_ast.BinaryOp():
                return compile_binary_op(
                    node.op, self.compile_expression(node.left), self.compile_expression(node.right)
                )
            case c_ast.Cast():
                return values.cast_value(self.compile_expression(node.expr), self.resolve_type(node.to_type))
            case c_ast.ArrayRef() | c_ast.UnaryOp(op="*"):
                type_, compute_key, load_value, _ = self._compile_lvalue(node)
                return CompiledExpression(type_, lambda: load_value(compute_key()))
            case c_ast.UnaryOp():
                return self._compile_unary(node)
            case c_ast.TernaryOp():
                return values.compile_conditional(
                    self.compile_expression(node.cond),
                    self.compile_expression(node.iftrue),
                    self.compile_expression(node.iffalse),
                )
            case c_ast.Assignment():
                return self._compile_assignment(node.lvalue, node.op[:-1], self.compile_expression(node.rvalue))
            case c_ast.FuncCall(name=c_ast.ID(name=name)):
                return self._compile_function_call(
                    name, [self.compile_expression(argument) for argument in get_arguments(node)]
                )
            case c_ast.ExprList():
                operands = [self.compile_expression(operand) for operand in node.exprs]
                return values.apply_function(operands[-1].type, lambda *results: results[-1], *operands)
        raise create_unsupported_fault(node)

    def _get_binding(self, name: str) -> Binding:
        if name not in self.bindings:
            raise Fault(f"{name} is not declared")
        return self.bindings[name]

    def _compile_unary(self, node: SyntaxNode) -> CompiledExpression:
        if node.op in ("++", "--", "p++", "p--"):
            return self._compile_assignment(
                node.expr, node.op[-1], create_constant(INT32, 1), is_postfix=node.op[0] == "p"
            )
        if node.op == "sizeof":
            type_ = (
                self.resolve_type(node.expr)
                if isinstance(node.expr, c_ast.Typename)
                else self.compile_expression(node.expr).type
            )
            return create_constant(UINT64, typesystem.compute_type_size(type_))
        if node.op == "&":
            return self._compile_address_of(node.expr)
        if node.op not in ("+", "-", "~", "!"):
            raise create_unsupported_fault(node)
        return values.compile_unary_op(node.op, self.compile_expression(node.expr))

    def _compile_address_of(self, node: SyntaxNode) -> CompiledExpression:
        base, index = self._compile_base_and_index(node)
        if isinstance(base.type, PointerType):
            return compile_binary_op("+", base, index)
        if isinstance(base.type, ArrayType) and index.is_constant and index.get_value() == 0:
            return base
        raise Fault(f"the operand of & must be in memory, but {format_type(base.type)} is stored in registers")

    def _compile_function_call(self, name: str, arguments: list[CompiledExpression]) -> CompiledExpression:
        if name == "get_ctrl" and not arguments:
            return CompiledExpression(UINT64, partial(getattr, self.core.registers, "ctrl"))
        if name in INSTRUCTIONS or name == "trap":
            raise Fault(f"{name} returns no value, so it must be a separate statement")
        if name not in FUNCTIONS:
            close_matches = difflib.get_close_matches(name, [*INSTRUCTIONS, *FUNCTIONS], 1)
            raise Fault(
                f"{name} is not an intrinsic or a built-in"
                + "".join(f"; the closest name is {close_match}" for close_match in close_matches)
            )
        argument_count, function = FUNCTIONS[name]
        if len(arguments) != argument_count:
            raise Fault(f"{name} takes {argument_count} argument{'s' * (argument_count != 1)}, not {len(arguments)}")
        return function(*arguments)

    def _compile_base_and_index(self, node: SyntaxNode) -> tuple[CompiledExpression, CompiledExpression]:
        match node:
            case c_ast.ArrayRef():
                return self.compile_expression(node.name), require_integer(self.compile_expression(node.subscript))
            case c_ast.UnaryOp(op="*"):
                return self.compile_expression(node.expr), create_constant(INT32, 0)
        raise Fault(f"expected an array subscript or a pointer dereference, got {type(node).__name__}")

    def _compile_lvalue(self, node: SyntaxNode) -> LValue:
        if isinstance(node, c_ast.ID):
            value, storage = self._get_binding(node.name)
            if storage is None:
                raise Fault(f"{node.name} cannot be assigned to")
            return LValue(value.type, int, storage.__getitem__, storage.__setitem__)
        base, index = self._compile_base_and_index(node)
        if isinstance(base.type, ArrayType):
            return _compile_array_element(base.type, base, index)
        if not isinstance(base.type, PointerType) or not isinstance(dtype := base.type.element, DType):
            raise Fault(f"{format_type(base.type)} cannot be indexed")
        get_address, scope, line = compile_binary_op("+", base, index).get_value, base.type.scope, get_line(node)
        if scope is None:
            return LValue(dtype, get_address, _reject_unscoped_access, _reject_unscoped_access)
        if scope not in SCALAR_ACCESS_CYCLES:
            raise Fault(f"the scalar pipe can access only __ubuf__ and __gm__ memory, not {format_type(base.type)}")
        load_value, store_value = (
            self.core.compile_scalar_access(line, scope, dtype, access_kind) for access_kind in (READ, WRITE)
        )
        return LValue(dtype, get_address, load_value, store_value)

    def _compile_assignment(
        self, target_node: SyntaxNode, operator_symbol: str, operand: CompiledExpression, is_postfix: bool = False
    ) -> CompiledExpression:
        type_, compute_key, load_value, store_value = self._compile_lvalue(target_node)
        previous_value_storage: list[RuntimeValue] = [None]
        compute_value = convert_value(
            compile_binary_op(operator_symbol, create_variable(type_, previous_value_storage), operand)
            if operator_symbol
            else operand,
            type_,
        ).get_value

        def assign_value() -> RuntimeValue:
            result = compute_value()
            store_value(compute_key(), result)
            return result

        def update_value() -> RuntimeValue:
            key = compute_key()
            previous_value_storage[0] = load_value(key)
            result = compute_value()
            store_value(key, result)
            return previous_value_storage[0] if is_postfix else result

        return CompiledExpression(type_, update_value if operator_symbol else assign_value)


def _compile_array_element(type_: ArrayType, array: CompiledExpression, index: CompiledExpression) -> LValue:
    if not array.is_constant:
        raise Fault(f"only a named array can be indexed, got an expression of type {format_type(type_)}")
    elements, length, get_index = array.get_value(), type_.length, index.get_value

    def get_checked_index() -> RuntimeValue:
        element_index = get_index()
        if not 0 <= element_index < length:
            raise Fault(f"index {element_index} is out of range for an array of length {length}")
        return element_index

    return LValue(
        type_.element,
        values.create_expression(INT64, get_checked_index, index).get_value,
        elements.__getitem__,
        elements.__setitem__,
    )
