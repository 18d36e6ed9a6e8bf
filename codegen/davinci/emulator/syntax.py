"""Parses a listing to a C syntax tree, preserving line and column numbers."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from pycparser import c_lexer, c_parser

from texpr.codegen.davinci.emulator.typesystem import NAMED_TYPES, SCOPES_BY_QUALIFIER
from texpr.errors import EmulationError

type SyntaxNode = Any
"""A node of the C syntax tree. pycparser is untyped."""

_STRING = r'"(?:[^"\\\n]++|\\.)*+"'
_COMMENT = r"//[^\n]*+|/\*[\s\S]*?\*/"
_PREPROCESSED_TEXT = re.compile(
    rf"""{_COMMENT}
    | (?P<unclosed_comment>/\*)
    | ^[ \t]*\#[ \t]*(?P<directive>\w*)(?:\\\n|{_COMMENT}|[^\n])*+
    | \bextern\s*"C" | \b__(?:global|aicore|restrict)__\b | \b__attribute__\s*\(\((?:[^()]|\([^()]*\))*\)\)
    | (?P<strings>{_STRING}(?:(?:\s|{_COMMENT})*+{_STRING})*+)""",
    re.MULTILINE | re.VERBOSE,
)
_ESCAPE = re.compile(rb"\\(?:x([0-9a-fA-F]+)|([0-7]{1,3})|(.))")
_SIMPLE_ESCAPES = dict(zip(b"abfnrtv\\'\"?", b"\a\b\f\n\r\t\v\\'\"?"))
_LOCATED_MESSAGE = re.compile(r":(\d+):(\d+): (.*)", re.DOTALL)
_STATEMENT_AT_LINE_END = re.compile(r";[ \t]*(?:\n|//|\Z)")


@dataclass(frozen=True)
class SyntaxTree:
    declarations: list[SyntaxNode]
    strings: list[bytes]
    """Each sequence of adjacent string literals, concatenated. The tree holds a literal with its index in this list."""


def _get_location(node: SyntaxNode) -> tuple[int, int]:
    """Return the line and column of `node`, or of its first descendant that has a location."""
    node_stack = [node]
    while node_stack:
        node = node_stack.pop()
        if getattr(node.coord, "line", 0):
            return node.coord.line, node.coord.column
        node_stack += reversed(list(node))
    return 1, 1


def get_line(node: SyntaxNode) -> int:
    return _get_location(node)[0]


def create_node_error(node: SyntaxNode, message: str) -> EmulationError:
    return EmulationError(message, *_get_location(node))


def _create_offset_error(text: str, offset: int, message: str) -> EmulationError:
    line, column = text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset)
    return EmulationError(f"syntax error: {message}", line, column)


def _decode_escape(match: re.Match[bytes]) -> bytes:
    hex_digits, octal_digits, escape_character = match.groups()
    return bytes(
        [
            _SIMPLE_ESCAPES[escape_character[0]]
            if escape_character
            else int(hex_digits, 16)
            if hex_digits
            else int(octal_digits, 8)
        ]
    )


def _decode_literals(literals: str) -> bytes:
    chunks = []
    for literal_text in (token[1:-1] for token in re.findall(f"{_COMMENT}|{_STRING}", literals) if token[0] == '"'):
        if literal_text.count("\\x") * 4 == len(literal_text) and literal_text[::4] == "\\" * (len(literal_text) // 4):
            chunks.append(bytes.fromhex(literal_text.replace("\\x", "")))
        else:
            chunks.append(_ESCAPE.sub(_decode_escape, literal_text.encode()))
    return b"".join(chunks)


def _replace_with_whitespace(text: str) -> str:
    return "\n" * text.count("\n") + " " * (len(text) - text.rfind("\n") - 1)


def _preprocess_text(text: str, strings: list[bytes]) -> str:
    """Replace comments, directives and non-standard keywords in `text` with whitespace.

    String literals are decoded and appended to `strings`, because the lexer is too slow for megabytes of data.
    """
    chunks, offset, conditional_depth = [], 0, 0
    for match in _PREPROCESSED_TEXT.finditer(text):
        code, replacement = text[offset : match.start()], _replace_with_whitespace(match[0])
        if conditional_depth and code.strip():
            raise _create_offset_error(
                text, match.start() - len(code.lstrip()), "directives are not evaluated, so #if cannot hold code"
            )
        if match["unclosed_comment"]:
            raise _create_offset_error(text, match.start(), "the block comment is never closed with */")
        if directive := match["directive"]:
            conditional_depth = max(conditional_depth + directive.startswith("if") - (directive == "endif"), 0)
        if match["strings"]:
            try:
                strings.append(_decode_literals(match[0]))
            except KeyError, ValueError:
                raise _create_offset_error(
                    text, match.start(), "the string literal has an escape sequence that is not one byte"
                ) from None
            replacement = '""' + (replacement if "\n" in replacement else replacement[2:])
            replacement = replacement.rstrip(" ") if _STATEMENT_AT_LINE_END.match(text, match.end()) else replacement
        chunks += [code, replacement]
        offset = match.end()
    return "".join([*chunks, text[offset:]])


class _Lexer(c_lexer.CLexer):  # type: ignore[misc]
    """Lexes type names and scope qualifiers as C keywords with their original text, and indexes string literals."""

    string_count = 0
    location = (1, 1)

    def token(self) -> Any:
        """Return the next token, or None at the end of the input. pycparser, which is untyped, names this method."""
        token = super().token()
        if token is None:
            return None
        self.location = (token.lineno, token.column)
        if token.type == "STRING_LITERAL":
            token.value = f'"{self.string_count}"'
            self.string_count += 1
        elif token.type == "ID" and token.value in SCOPES_BY_QUALIFIER:
            token.type = "VOLATILE"
        elif token.type == "ID" and token.value in NAMED_TYPES:
            token.type = "INT"
        return token


def _convert_parse_error(message: str, last_location: tuple[int, int]) -> EmulationError:
    location_match = _LOCATED_MESSAGE.match(message)
    cause = location_match[3] if location_match else message.partition(": ")[2]
    cause = cause.replace("before: ", "unexpected ").replace("At end", "unexpected end")
    line, column = (int(location_match[1]), int(location_match[2])) if location_match else last_location
    return EmulationError(f"syntax error: {cause[:1].lower()}{cause[1:200]}", line, column)


@lru_cache(8)
def parse_listing(listing: str) -> SyntaxTree:
    strings: list[bytes] = []
    text = _preprocess_text(re.sub(r"\r\n?", "\n", listing.removeprefix("\ufeff")), strings)
    parser = c_parser.CParser(lexer=_Lexer)
    try:
        return SyntaxTree(parser.parse(text).ext, strings)
    except c_parser.ParseError as error:
        raise _convert_parse_error(str(error), parser.clex.location) from None
    except ValueError as error:
        raise _convert_parse_error(f": {error}", parser.clex.location) from None
    except RecursionError:
        raise EmulationError("the listing nests too deeply", *parser.clex.location) from None
