"""Compiles the syntax tree of a statement to a closure."""

import enum
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from pycparser import c_ast

from texpr.codegen.accelerator.memory import Fault
from texpr.codegen.davinci.emulator.calls import CallSite, bind_arguments
from texpr.codegen.davinci.emulator.core import DavinciCore
from texpr.codegen.davinci.emulator.expressions import (
    Binding,
    ExpressionCompiler,
    create_unsupported_fault,
    create_variable,
    get_arguments,
    get_scope,
)
from texpr.codegen.davinci.emulator.syntax import SyntaxNode, create_node_error, get_line
from texpr.codegen.davinci.emulator.typesystem import ArrayType, Type
from texpr.codegen.davinci.emulator.values import (
    CompiledExpression,
    compile_condition,
    convert_value,
    create_constant,
    get_numeric_type,
    require_integer,
)
from texpr.codegen.davinci.instructions import INSTRUCTIONS
from texpr.errors import EmulationError, TrapError
from texpr.ir.dtypes import INT32
from texpr.limits import MAX_REGISTER_ARRAY_ELEMENTS


class Jump(enum.Enum):
    BREAK, CONTINUE, RETURN = range(3)


type Statement = Callable[[], object]
"""A compiled statement. It returns a `Jump` if it exits early; any other return value is ignored."""
_ZERO = create_constant(INT32, 0)
_ELEMENTS_PER_STEP = 32


def _skip_statement() -> None:
    pass


def _create_sequence(statements: Sequence[tuple[Statement, int]]) -> Statement:
    """Return a statement that runs `statements` in order and reports a `Fault` in each at its paired line number."""

    def run_sequence() -> object:
        for statement, line in statements:
            try:
                result = statement()
            except Fault as fault:
                raise EmulationError(str(fault), line) from None
            if type(result) is Jump:
                return result
        return None

    return run_sequence


class StatementCompiler(ExpressionCompiler):
    """Compiles the kernels of one listing and records their call sites."""

    def __init__(self, core: DavinciCore) -> None:
        super().__init__(core)
        self.sites: list[CallSite] = []
        self.set_flag_sites: list[tuple[CallSite, tuple[int | None, ...]]] = []
        self._step_count = self._loop_depth = 0

    @contextmanager
    def enter_scope(self) -> Iterator[None]:
        self.bindings = self.bindings.new_child()
        yield
        self.bindings = self.bindings.parents

    def declare_name(self, name: str, binding: Binding) -> None:
        if name in self.bindings.maps[0]:
            raise Fault(f"{name} is already declared")
        self.bindings[name] = binding

    def compile_sequence(self, nodes: Sequence[SyntaxNode]) -> Statement:
        statements = []
        for node in nodes:
            self._step_count += 1
            try:
                statements.append((self._compile_statement(node), get_line(node)))
            except Fault as fault:
                raise create_node_error(node, str(fault)) from None
        return _create_sequence(statements)

    def compile_block(self, node: SyntaxNode) -> Statement:
        if node is None:
            return _skip_statement
        with self.enter_scope():
            return self.compile_sequence(node.block_items or () if isinstance(node, c_ast.Compound) else [node])

    def _compile_statement(self, node: SyntaxNode) -> Statement:
        match node:
            case c_ast.FuncCall(name=c_ast.ID(name=name)) if name in INSTRUCTIONS or name == "trap":
                arguments = [self.compile_expression(argument) for argument in get_arguments(node)]
                return (
                    _compile_trap(arguments, get_line(node))
                    if name == "trap"
                    else self._compile_intrinsic(name, arguments, get_line(node))
                )
            case c_ast.Decl(type=c_ast.ArrayDecl()):
                return self._declare_array(node)
            case c_ast.Decl():
                return self._declare_variable(node)
            case c_ast.DeclList():
                return self.compile_sequence(node.decls)
            case c_ast.Compound():
                return self.compile_block(node)
            case c_ast.If():
                evaluate_condition, then_body, else_body = (
                    self._compile_condition(node.cond),
                    self.compile_block(node.iftrue),
                    self.compile_block(node.iffalse),
                )
                return lambda: then_body() if evaluate_condition() else else_body()
            case c_ast.For() | c_ast.While() | c_ast.DoWhile():
                with self.enter_scope():
                    return self._compile_loop(node)
            case c_ast.Break() | c_ast.Continue() | c_ast.Return():
                return self._compile_jump(node)
            case c_ast.EmptyStatement():
                return _skip_statement
        return self.compile_expression(node).get_value

    def _compile_condition(self, node: SyntaxNode) -> Callable[[], object]:
        return compile_condition(create_constant(INT32, 1) if node is None else self.compile_expression(node))

    def _compile_jump(self, node: SyntaxNode) -> Statement:
        jump = Jump[type(node).__name__.upper()]
        if jump is Jump.RETURN and node.expr is not None:
            raise Fault(f"a kernel cannot return a value, got a return with a {type(node.expr).__name__} expression")
        if jump is not Jump.RETURN and not self._loop_depth:
            raise Fault(f"{jump.name.lower()} is outside any loop")
        return lambda: jump

    def _compile_loop(self, node: SyntaxNode) -> Statement:
        is_for_loop = isinstance(node, c_ast.For)
        initialize_loop = self.compile_sequence([node.init]) if is_for_loop and node.init else _skip_statement
        evaluate_condition, advance_loop = (
            self._compile_condition(node.cond),
            self.compile_expression(node.next).get_value if is_for_loop and node.next else _skip_statement,
        )
        initial_step_count = self._step_count
        self._loop_depth += 1
        body = self.compile_block(node.stmt)
        self._loop_depth -= 1
        steps_per_iteration, core, line = 1 + self._step_count - initial_step_count, self.core, get_line(node)
        evaluate_entry_condition = (lambda: True) if isinstance(node, c_ast.DoWhile) else evaluate_condition

        def run_loop() -> object:
            initialize_loop()
            is_running = evaluate_entry_condition()
            while is_running:
                core.remaining_steps -= steps_per_iteration
                if core.remaining_steps < 0:
                    raise core.create_step_limit_error(line)
                jump = body()
                if jump is not None and jump is not Jump.CONTINUE:
                    return jump if jump is Jump.RETURN else None
                advance_loop()
                is_running = evaluate_condition()
            return None

        return run_loop

    def _compile_intrinsic(self, name: str, arguments: list[CompiledExpression], line: int) -> Statement:
        site, (typed_instruction, getters) = CallSite(name, line), bind_arguments(INSTRUCTIONS[name], arguments)
        self.sites.append(site)
        if name == "set_flag":
            self.set_flag_sites.append(
                (site, tuple(value.get_value() if value.is_constant else None for value in arguments))
            )
        return self.core.compile_call(site, typed_instruction, getters)

    def _resolve_register_type(self, declarator: SyntaxNode) -> Type:
        if isinstance(declarator, c_ast.TypeDecl) and get_scope(declarator):
            raise Fault(
                f"{declarator.declname} has a scope qualifier, so it must be a pointer,"
                " as in __ubuf__ half* a = (__ubuf__ half*)0"
            )
        return self.resolve_type(declarator)

    def _declare_variable(self, node: SyntaxNode) -> Statement:
        type_ = self._resolve_register_type(node.type)
        initial_value = convert_value(_ZERO if node.init is None else self.compile_expression(node.init), type_)
        storage, get_initial_value = [convert_value(_ZERO, type_).get_value()], initial_value.get_value
        if "const" in node.type.quals:
            self.declare_name(
                node.name, Binding(initial_value if initial_value.is_constant else create_variable(type_, storage))
            )
        else:
            self.declare_name(node.name, Binding(create_variable(type_, storage), storage))

        def initialize_variable() -> None:
            storage[0] = get_initial_value()

        return initialize_variable

    def resolve_array_length(self, declarator: SyntaxNode, initializer_count: int, max_length: int) -> int:
        """Return the length of the array `declarator`, checked against `initializer_count` and `max_length`."""
        length = (
            create_constant(INT32, initializer_count)
            if declarator.dim is None
            else require_integer(self.compile_expression(declarator.dim))
        )
        if not length.is_constant or not 0 <= length.get_value() <= max_length:
            actual_length = length.get_value() if length.is_constant else "a run-time value"
            raise Fault(f"the array length must be a constant from 0 to {max_length:,}, got {actual_length}")
        if initializer_count > length.get_value():
            raise Fault(f"an array of length {length.get_value()} cannot hold {initializer_count} values")
        return int(length.get_value())

    def compile_initial_values(self, node: SyntaxNode, element_type: Type) -> list[CompiledExpression]:
        if node.init is not None and not isinstance(node.init, c_ast.InitList):
            raise Fault(f"the initializer of the array {node.name} must be a brace-enclosed list")
        return [
            convert_value(self.compile_expression(initializer), element_type)
            for initializer in (node.init.exprs if node.init else ())
        ]

    def _declare_array(self, node: SyntaxNode) -> Statement:
        if isinstance(node.type.type, c_ast.ArrayDecl):
            raise create_unsupported_fault(node.type.type)
        element_type = self._resolve_register_type(node.type.type)
        getters = [value.get_value for value in self.compile_initial_values(node, element_type)]
        length = self.resolve_array_length(node.type, len(getters), MAX_REGISTER_ARRAY_ELEMENTS)
        elements = [convert_value(_ZERO, element_type).get_value()] * length
        self._step_count += length // _ELEMENTS_PER_STEP
        zeros = elements[len(getters) :]
        self.declare_name(node.name, Binding(create_constant(ArrayType(element_type, length), elements)))

        def initialize_array() -> None:
            elements[:] = [getter() for getter in getters] + zeros

        return initialize_array


def _compile_trap(arguments: list[CompiledExpression], line: int) -> Statement:
    if not arguments:
        raise Fault("trap requires a code argument, optionally followed by values")
    get_code = require_integer(arguments[0]).get_value
    getters = [(float if get_numeric_type(value).is_float else int, value.get_value) for value in arguments[1:]]

    def raise_trap() -> None:
        trap_code, values = int(get_code()), tuple(python_type(getter()) for python_type, getter in getters)
        raise TrapError(
            f"the listing called trap({', '.join(map(str, (trap_code, *values)))})", line, trap_code, values
        )

    return raise_trap
