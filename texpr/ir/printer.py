"""Formats expressions and loop nests in Python-like syntax."""

import keyword
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import assert_never

import numpy as np

from texpr.ir.affine import AffineForm, extract_affine_constraint
from texpr.ir.dtypes import BOOL, FLOAT32
from texpr.ir.expr import TRUE, ZERO, Buffer, Constant, Load, Node, RangeAssumption, Var, iterate_postorder
from texpr.ir.op_table import (
    ATOM_PRECEDENCE,
    COMPARISON_PRECEDENCE,
    NOT_PRECEDENCE,
    UNARY_PRECEDENCE,
    get_op_definition,
)
from texpr.ir.reduction import Reduce, Reduction, ReductionItem
from texpr.ir.statements import (
    Allocate,
    Assign,
    Block,
    BoundsCheck,
    For,
    If,
    Prefetch,
    Program,
    SortStatement,
    Stmt,
    TargetStatement,
    TileAssign,
    While,
    get_expressions,
)

_MAX_SHARED_CHARS, _MAX_LINE_CHARS, _MAX_MESSAGE_CHARS = 30, 120, 200


def sanitize_identifier(name: str) -> str:
    """Return `name` as a dotted Python identifier, so that it cannot be mistaken for code."""
    components = (re.sub(r"\W|^(?=\d)|^$", "_", component) for component in name.split("."))
    return ".".join(component + "_" * keyword.iskeyword(component) for component in components)


def format_element(name: str, indices: Sequence[int | None]) -> str:
    return f"{name}[{', '.join('?' if index is None else str(index) for index in indices) or '()'}]"


def format_expression(node: Node) -> str:
    """Format `node` on one line for a message, with "..." for subexpressions longer than `_MAX_MESSAGE_CHARS`."""
    return _Printer().format_nodes([node], lambda text, _: "..." if len(text) > _MAX_MESSAGE_CHARS else None)[0]


def format_program(program: Program) -> str:
    printer = _Printer()
    parameters = [printer.declare_buffer(buffer) for buffer in (*program.sources, *program.outputs)]
    printer.lines.append(f"def kernel({', '.join(parameters)}):")
    printer.print_block(program.body, 1)
    return "\n".join(printer.lines)


def format_block(block: Block) -> str:
    printer = _Printer()
    printer.print_block(block, 0)
    return "\n".join(printer.lines)


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[Var | Buffer, str] = {}
        self.names_in_scope: set[str] = set()
        self.temporary_count = 0

    def bind_name(self, key: Var | Buffer, requested_name: str) -> str:
        name = base_name = sanitize_identifier(requested_name)
        suffix = 0
        while name in self.names_in_scope:
            suffix += 1
            name = f"{base_name}_{suffix}"
        self.names_in_scope.add(name)
        self.names[key] = name
        return name

    def get_name(self, key: Var | Buffer) -> str:
        return self.names.get(key) or sanitize_identifier(key.name)

    def declare_buffer(self, buffer: Buffer) -> str:
        shape_text = f"[{', '.join(map(format_expression, buffer.shape))}]" if buffer.shape else ""
        return f"{self.bind_name(buffer, buffer.name)}: {buffer.dtype}{shape_text}"

    def print_block(self, block: Block, indent_level: int) -> None:
        for stmt in block:
            self.print_statement(stmt, indent_level)
        if not block:
            self.lines.append("    " * indent_level + "pass")
        self.names_in_scope -= {self.names[stmt.buffer] for stmt in block if isinstance(stmt, Allocate)}

    def print_statement(self, stmt: Stmt, indent_level: int) -> None:
        def emit_line(text: str) -> None:
            self.lines.append("    " * indent_level + text)

        def extract_temporary(text: str, is_shared: bool) -> str | None:
            if isinstance(stmt, While) or len(text) <= (_MAX_SHARED_CHARS if is_shared else _MAX_LINE_CHARS):
                return None
            self.temporary_count += 1
            emit_line(f"t{self.temporary_count} = {text}")
            return f"t{self.temporary_count}"

        expression_texts = self.format_nodes(get_expressions(stmt), extract_temporary)
        match stmt:
            case Assign():
                target_count = len(stmt.targets)
                emit_line(
                    f"{', '.join(expression_texts[:target_count])} = {', '.join(expression_texts[target_count:])}"
                )
            case Allocate():
                scope = stmt.buffer.scope
                emit_line(self.declare_buffer(stmt.buffer) + ("" if scope in ("global", "local") else f"  # {scope}"))
            case For():
                bounds_text = ", ".join(expression_texts[stmt.start is ZERO :])
                iterable_text = f"{'range' if stmt.kind == 'serial' else stmt.kind}({bounds_text})"
                name = self.bind_name(stmt.var, stmt.var.name)
                emit_line(f"for {name} in {f'speculated({iterable_text})' if stmt.speculate else iterable_text}:")
                self.print_block(stmt.body, indent_level + 1)
                self.names_in_scope.remove(name)
            case While() | If():
                emit_line(f"{'while' if isinstance(stmt, While) else 'if'} {expression_texts[0]}:")
                self.print_block(stmt.body, indent_level + 1)
                if isinstance(stmt, If) and stmt.else_body:
                    emit_line("else:")
                    self.print_block(stmt.else_body, indent_level + 1)
            case BoundsCheck():
                emit_line(
                    f"if {expression_texts[0]}: raise BoundsError({stmt.access_description!r}, {expression_texts[1]})"
                )
            case Prefetch():
                emit_line(f"prefetch({expression_texts[0]})")
            case SortStatement():
                keys_text = (
                    f"{expression_texts[0]} for {self.get_name(stmt.slice_axis)} in range({stmt.slice_axis.hi + 1})"
                )
                order_argument = ", descending" * stmt.descending
                emit_line(
                    f"{', '.join(expression_texts[1:])} ="
                    f" sort({keys_text}{order_argument})[{self.get_name(stmt.position)}]"
                )
            case TileAssign():
                values_start = 1 + len(stmt.targets)
                axes_text = ", ".join(f"{self.get_name(axis)} < {format_expression(axis.extent)}" for axis in stmt.axes)
                filter_clause = "" if stmt.cond is TRUE else f" if {expression_texts[0]}"
                assignment = (
                    f"{', '.join(expression_texts[1:values_start])} = {', '.join(expression_texts[values_start:])}"
                )
                emit_line(f"{stmt.instruction or 'tile'}({axes_text}){filter_clause}: {assignment}")
            case TargetStatement():
                name, operands, body = stmt.describe_statement()
                nodes = [operand for operand in operands if isinstance(operand, Node)]
                node_texts = iter(self.format_nodes(nodes, extract_temporary))
                arguments = ", ".join(
                    next(node_texts) if isinstance(operand, Node) else operand for operand in operands
                )
                emit_line(f"with {name}({arguments}):" if body else f"{name}({arguments})")
                if body:
                    self.print_block(body, indent_level + 1)
            case _:
                assert_never(stmt)

    def format_nodes(self, roots: Sequence[Node], abbreviate_text: Callable[[str, bool], str | None]) -> list[str]:
        nodes = list(iterate_postorder(roots))
        use_counts = Counter(arg for node in nodes for arg in node.args)
        formatted_nodes: dict[Node, tuple[str, int]] = {}
        for node in nodes:
            formatted_nodes[node] = self.format_node(node, formatted_nodes)
            can_abbreviate = use_counts[node] and not (isinstance(node, Load) and node in roots)
            if can_abbreviate and (abbreviation := abbreviate_text(formatted_nodes[node][0], use_counts[node] > 1)):
                formatted_nodes[node] = abbreviation, ATOM_PRECEDENCE
        return [formatted_nodes[root][0] for root in roots]

    def format_node(self, node: Node, formatted_nodes: dict[Node, tuple[str, int]]) -> tuple[str, int]:
        def format_operand(arg: Node, min_precedence: int) -> str:
            text, operand_precedence = formatted_nodes[arg]
            return text if operand_precedence >= min_precedence else f"({text})"

        op, args = node.op, node.args
        argument_text = ", ".join(formatted_nodes[arg][0] for arg in args)
        if isinstance(node, Constant):
            text = str(np.float32(node.value) if node.dtype is FLOAT32 else node.value)
            return text, UNARY_PRECEDENCE if text.startswith("-") else ATOM_PRECEDENCE
        if isinstance(node, Var):
            return self.get_name(node), ATOM_PRECEDENCE
        if isinstance(node, Load):
            return self.get_name(node.buffer) + (f"[{argument_text}]" if args else ""), ATOM_PRECEDENCE
        if isinstance(node, RangeAssumption):
            return formatted_nodes[args[0]]
        if op in ("ne", "eq") and args[0] is args[1] and args[0].dtype.is_float:
            text = f"isnan({formatted_nodes[args[0]][0]})"
            return (text, ATOM_PRECEDENCE) if op == "ne" else (f"not {text}", NOT_PRECEDENCE)
        if (
            node.cached_simplification is True
            and not node.has_load
            and (form := extract_affine_constraint(node)) is not None
        ):
            return self.format_comparison(form), COMPARISON_PRECEDENCE
        definition = get_op_definition(op)
        if syntax := (node.dtype is BOOL and definition.bool_syntax) or definition.syntax:
            symbol, precedence = syntax
            if len(args) == 1:
                return symbol + format_operand(args[0], precedence), precedence
            lhs = format_operand(args[0], precedence + (precedence == COMPARISON_PRECEDENCE))
            return f"{lhs} {symbol} {format_operand(args[1], precedence + (precedence > NOT_PRECEDENCE))}", precedence
        if op == "select":
            return f"{format_operand(args[1], 1)} if {format_operand(args[0], 1)} else {format_operand(args[2], 0)}", 0
        if isinstance(node, Reduce):
            reduction = Reduction.from_node(node)
            for_clauses = "".join(
                f" for {self.get_name(axis)} in range({format_expression(axis.extent)})" for axis in reduction.axes
            )
            filter_clause = "" if reduction.where is TRUE else f" if {format_operand(reduction.where, 1)}"
            return (
                f"{reduction.reducer.kind}({format_operand(reduction.terms[0], 1)}{for_clauses}{filter_clause})",
                ATOM_PRECEDENCE,
            )
        if isinstance(node, ReductionItem):
            subscript = f"[{node.index}]" if len(node.reduce_node.reducer.accumulators) > 1 else ""
            return formatted_nodes[args[0]][0] + subscript, ATOM_PRECEDENCE
        if op == "bitcast":
            return f"bitcast({argument_text}, {node.dtype})", ATOM_PRECEDENCE
        return f"{node.dtype if op == 'cast' else op}({argument_text})", ATOM_PRECEDENCE

    def format_comparison(self, form: AffineForm) -> str:
        """Format `form >= 0` with the loop variables on the left-hand side, as in `i + 1 < n`."""
        size_terms, dependent_terms = form.partition_terms(
            lambda atom, _: all(var.role == "size" for var in atom.free_variables)
        )
        if not dependent_terms.terms:
            dependent_terms, size_terms = form.partition_terms(lambda _, coefficient: coefficient > 0)
        size_terms, dependent_terms = size_terms + dependent_terms.offset, AffineForm(dependent_terms.terms)
        if max(dependent_terms.terms.values(), default=0) > 0:
            lhs, symbol, rhs = dependent_terms, ">=", -size_terms
        else:
            lhs, symbol, rhs = -dependent_terms, "<", size_terms + 1
        operand_texts = self.format_nodes([lhs.to_node(), rhs.to_node()], lambda *_: None)
        return f"{operand_texts[0]} {symbol} {operand_texts[1]}"
