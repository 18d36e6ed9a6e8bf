"""Print expressions as C code for the scalar pipe."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np

from texpr.codegen import math_functions
from texpr.codegen.davinci.legalization import legalize_expressions
from texpr.codegen.davinci.machine import C_NAMES
from texpr.errors import create_unsupported_op_error
from texpr.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType
from texpr.ir.expr import Constant, Node, RangeAssumption, collect_unconditional_nodes, iterate_postorder

LARGE_ANGLE_TRAP_CODE = 0
"""The trap code for an angle that `sin` and `cos` cannot reduce."""
_ATOM_PRECEDENCE, _UNARY_PRECEDENCE, _TERNARY_PRECEDENCE = 15, 14, 3
"""C operator precedence levels. `_INFIX_OPERATORS` and `_LOGICAL_OPERATORS` hold (symbol, precedence) pairs."""
_INFIX_OPERATORS = {"mul": ("*", 13), "div": ("/", 13), "quotient": ("/", 13), "remainder": ("%", 13), "add": ("+", 12)}
_INFIX_OPERATORS |= {"sub": ("-", 12), "left": ("<<", 11), "right": (">>", 11), "lt": ("<", 10), "le": ("<=", 10)}
_INFIX_OPERATORS |= {"eq": ("==", 9), "ne": ("!=", 9), "and": ("&", 8), "xor": ("^", 7), "or": ("|", 6)}
_LOGICAL_OPERATORS = {"and": ("&&", 5), "or": ("||", 4), "xor": ("!=", 9)}
_C_FUNCTIONS = {**{name: name for name in ("min", "max", "abs", "sqrt", "floor", "ceil", "fma")}, "round": "rint"}
_MAX_EXPRESSION_CHARS = 100
"""The maximum length of an inline expression. A longer expression is assigned to a temporary."""


def get_c_type(dtype: DType) -> str:
    return C_NAMES[dtype.name]


def format_literal(node: Constant) -> tuple[str, int]:
    value, dtype = node.value, node.dtype
    if dtype is BOOL:
        return str(value).lower(), _ATOM_PRECEDENCE
    if dtype.is_float:
        sign = "-" * (math.copysign(1, value) < 0)
        digits = np.format_float_scientific(abs(value) if dtype is FLOAT64 else np.float32(abs(value)), trim="0")
        text = (
            "NAN"
            if math.isnan(value)
            else sign + ("INFINITY" if math.isinf(value) else digits + "f" * (dtype is not FLOAT64))
        )
        is_typed = dtype is FLOAT32 or (dtype is FLOAT64 and math.isfinite(value))
        return text if is_typed else f"({get_c_type(dtype)}){text}", _UNARY_PRECEDENCE
    if dtype in (INT32, INT64) and abs(value) < 2**31:
        return str(value), _UNARY_PRECEDENCE if value < 0 else _ATOM_PRECEDENCE
    digits = str(value) if abs(value) < 2**31 else "-1" if value == 2**64 - 1 else f"{value % 2**64:#x}ULL"
    return f"({get_c_type(dtype)}){digits}", _UNARY_PRECEDENCE


class ExpressionWriter:
    """Prints expressions, with separate statements for common subexpressions and for loads in `select` branches."""

    def __init__(self, lines: list[str], format_reference: Callable[[Node, list[str]], str]) -> None:
        """Append output to `lines`. `format_reference` formats a variable, or a load with the given indices."""
        self.lines, self.format_reference, self.indent_level, self.temporary_count = lines, format_reference, 0, 0

    def emit_line(self, text: str) -> None:
        self.lines.append("  " * self.indent_level + text)

    @contextmanager
    def emit_braces(self, header: str) -> Iterator[None]:
        self.emit_line(f"{header} {{".lstrip())
        self.indent_level += 1
        yield
        self.indent_level -= 1
        self.emit_line("}")

    def declare_temporary(self, dtype: DType, text: str = "") -> str:
        self.temporary_count += 1
        self.emit_line(f"{get_c_type(dtype)} t{self.temporary_count}{f' = {text}' * bool(text)};")
        return f"t{self.temporary_count}"

    def format_expressions(self, roots: Sequence[Node]) -> list[str]:
        roots = legalize_expressions(roots)
        self.use_counts = Counter(arg for node in iterate_postorder(roots) for arg in node.args) + Counter(roots)
        formatted_nodes: dict[Node, tuple[str, int]] = {}
        self._format_nodes_postorder(roots, formatted_nodes)
        return [formatted_nodes[root][0] for root in roots]

    def _format_nodes_postorder(self, roots: Sequence[Node], formatted_nodes: dict[Node, tuple[str, int]]) -> None:
        stack = [(root, False) for root in reversed(roots)]
        while stack:
            node, is_expanded = stack.pop()
            if node not in formatted_nodes and not is_expanded:
                stack += [(node, True), *((arg, False) for arg in reversed(_get_unconditional_operands(node)))]
            elif node not in formatted_nodes:
                text, precedence = self._format_node(node, formatted_nodes)
                is_shared = (
                    self.use_counts[node] > 1
                    and (node.has_load or len(text) > _MAX_EXPRESSION_CHARS // 3)
                    and bool(node.args)
                )
                formatted_nodes[node] = (
                    (self.declare_temporary(node.dtype, text), _ATOM_PRECEDENCE)
                    if is_shared or len(text) > _MAX_EXPRESSION_CHARS
                    else (text, precedence)
                )

    def _format_node(self, node: Node, formatted_nodes: dict[Node, tuple[str, int]]) -> tuple[str, int]:
        op, dtype, args = node.op, node.dtype, node.args
        format_operand = partial(_format_operand, formatted_nodes)
        if isinstance(node, Constant):
            return format_literal(node)
        if op in ("var", "load"):
            return self.format_reference(node, [formatted_nodes[arg][0] for arg in args]), _ATOM_PRECEDENCE
        if isinstance(node, RangeAssumption):
            return formatted_nodes[args[0]]
        if op == "select":
            return self._format_select(node, formatted_nodes)
        if op == "cast":
            return f"({get_c_type(dtype)}){format_operand(args[0], _UNARY_PRECEDENCE)}", _UNARY_PRECEDENCE
        if op == "bitcast":
            return (
                f"as_{get_c_type(dtype).removesuffix('_t')}"
                f"(({get_c_type(args[0].dtype)}){format_operand(args[0], _UNARY_PRECEDENCE)})",
                _ATOM_PRECEDENCE,
            )
        if op in ("fmod", "angle"):
            operand_names = [self.declare_temporary(dtype, formatted_nodes[arg][0]) for arg in args]
            return self._emit_fmod(dtype, *operand_names) if op == "fmod" else self._emit_angle_check(
                *operand_names
            ), _ATOM_PRECEDENCE
        text, precedence = _format_operation(node, format_operand)
        needs_truncation = dtype.is_integer and (dtype.bits < 32 or (dtype is INT32 and op in _C_FUNCTIONS))
        return (
            (f"({get_c_type(dtype)})({text})", _UNARY_PRECEDENCE)
            if needs_truncation or (dtype is BOOL and op in _C_FUNCTIONS)
            else (text, precedence)
        )

    def _format_select(self, node: Node, formatted_nodes: dict[Node, tuple[str, int]]) -> tuple[str, int]:
        cond, branches = _format_operand(formatted_nodes, node.args[0], _TERNARY_PRECEDENCE + 1), []
        for branch in node.args[1:]:
            start_line_index, branch_formatted_nodes = (
                len(self.lines),
                dict(formatted_nodes) if branch not in formatted_nodes else formatted_nodes,
            )
            self.indent_level += 1
            self._format_nodes_postorder([branch], branch_formatted_nodes)
            self.indent_level -= 1
            branches.append(
                (
                    self.lines[start_line_index:],
                    _format_operand(branch_formatted_nodes, branch, _TERNARY_PRECEDENCE + 1),
                )
            )
            del self.lines[start_line_index:]
        if not any(lines for lines, _ in branches):
            return f"{cond} ? {branches[0][1]} : {branches[1][1]}", _TERNARY_PRECEDENCE
        result_variable = self.declare_temporary(node.dtype)
        for header, (lines, text) in zip((f"if ({cond})", "else"), branches):
            with self.emit_braces(header):
                self.lines += lines
                self.emit_line(f"{result_variable} = {text};")
        return result_variable, _ATOM_PRECEDENCE

    def _emit_fmod(self, dtype: DType, a: str, b: str) -> str:
        """Emit C's `fmod(a, b)` as a sequence of exact subtractions, and return the result variable."""
        remainder = self.declare_temporary(dtype, f"abs({a}) < INFINITY && abs({b}) > 0 ? abs({a}) : NAN")
        with self.emit_braces(f"while ({remainder} >= abs({b}))"):
            subtrahend = self.declare_temporary(dtype, f"abs({b})")
            self.emit_line(f"while ({subtrahend} + {subtrahend} <= {remainder}) {subtrahend} += {subtrahend};")
            self.emit_line(f"{remainder} -= {subtrahend};")
        return self.declare_temporary(dtype, f"{a} < 0 ? -{remainder} : {remainder}")

    def _emit_angle_check(self, x: str) -> str:
        self.emit_line(
            f"if (abs({x}) > {math_functions.MAX_REDUCED_ANGLE:.0f} && abs({x}) < INFINITY)"
            f" trap({LARGE_ANGLE_TRAP_CODE}, {x});"
        )
        return x


def _get_unconditional_operands(node: Node) -> list[Node]:
    """Return the subexpressions to evaluate unconditionally before `node`.

    A `select` branch that reads memory is deferred, except for the parts that both branches always evaluate.
    """
    if node.op != "select":
        return list(node.args)
    cond, a, b = node.args
    common_nodes = (
        collect_unconditional_nodes([a]) & collect_unconditional_nodes([b]) if a.has_load and b.has_load else set()
    )
    return [
        cond,
        *(branch for branch in (a, b) if not branch.has_load),
        *sorted(common_nodes, key=lambda common_node: common_node.creation_index),
    ]


def _format_operand(formatted_nodes: dict[Node, tuple[str, int]], node: Node, precedence: int) -> str:
    text, operand_precedence = formatted_nodes[node]
    return text if operand_precedence >= precedence else f"({text})"


def _format_operation(node: Node, format_operand: Callable[[Node, int], str]) -> tuple[str, int]:
    op, dtype, args = node.op, node.dtype, node.args
    if op in _C_FUNCTIONS:
        return f"{_C_FUNCTIONS[op]}({', '.join(format_operand(arg, 0) for arg in args)})", _ATOM_PRECEDENCE
    if op in ("neg", "not"):
        return (
            f"{'-' if op == 'neg' else '!' if dtype is BOOL else '~'}{format_operand(args[0], _ATOM_PRECEDENCE)}",
            _UNARY_PRECEDENCE,
        )
    if op not in _INFIX_OPERATORS:
        raise create_unsupported_op_error("the DaVinci back end", op, args[0].dtype.name)
    symbol, precedence = _LOGICAL_OPERATORS[op] if dtype is BOOL and op in _LOGICAL_OPERATORS else _INFIX_OPERATORS[op]
    left_operand = format_operand(args[0], precedence)
    if dtype is INT64 and _is_int64_cast_required(node):
        left_operand = f"(int64_t){format_operand(args[0], _UNARY_PRECEDENCE)}"
    return f"{left_operand} {symbol} {format_operand(args[1], precedence + 1)}", precedence


def _is_int64_cast_required(node: Node) -> bool:
    """Return whether `node` needs an int64 operand: small literals, and expressions of only those, are C ints."""
    if node.op in ("left", "right"):
        return True
    may_be_int = all(arg.op not in ("var", "load", "cast") for arg in node.args)
    return may_be_int and node.op in ("add", "sub", "mul") and max(-node.lo, node.hi) >= 2**31
