"""Syntax highlighting of loop nests and listings as HTML."""

import re
from itertools import groupby
from typing import TYPE_CHECKING, ClassVar

from pygments.lexer import Lexer, RegexLexer, bygroups
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Keyword, Name, Number, String, Text, is_token_subtype

from texpr.visualization.svg import GRAY, escape_text

if TYPE_CHECKING:
    from pygments.token import _TokenType

MAX_LINES = 2000
MAX_LINE_LENGTH = 2000

# Mid-tone colors are legible on light and dark backgrounds. Styles are inline because many viewers drop style sheets.
_PURPLE, _BLUE, _GREEN, _ORANGE, _PINK = "#a05fd6", "#2f81d6", "#2e9155", "#c4691c", "#d6497a"
_TOKEN_COLORS = (
    (Comment, GRAY),
    (Keyword.Type, _GREEN),
    (Keyword, _PURPLE),
    (Name.Builtin, _BLUE),
    (Name.Function, _BLUE),
    (Name.Label, _PINK),
    (Number, _ORANGE),
    (String, _GREEN),
)
_TYPE_NAME_PATTERN = r"bool|half|b?float\d+|u?int\d+(_t)?|__(gm|ubuf|cbuf|ca|cb|cc)__"
_SCHEDULING_CALL_PATTERN = (
    r"parallel|vectorized|unrolled|speculated|set_flag|wait_flag|pipe_barrier|sync|wait|send|recv"
)
_HTML_TEMPLATE = '<pre style="max-height:40em;overflow:auto;line-height:1.3;white-space:{white_space}">{content}</pre>'


class _PimLexer(RegexLexer):
    tokens: ClassVar[dict[str, list[tuple[str, object]]]] = {
        "root": [
            (r";.*", Comment),
            (r'"(\\.|[^"\\])*"', String),
            (r"^\.\w+", Keyword),
            (r"^\w+:", Name.Label),
            (r"^( *\d+ +)(\w+)", bygroups(Comment, Name.Function)),  # type: ignore[no-untyped-call]
            (r"-?\d+", Number),
            (r"\w+", Name),
            (r".|\n", Text),
        ]
    }


def highlight_code(code: str) -> str:
    """Return `code` from `lower`, `listing` or `assembly` as highlighted HTML. Its first line selects the lexer."""
    lines = code.strip("\n").split("\n")
    truncated_lines = (
        line if len(line) <= MAX_LINE_LENGTH else line[:MAX_LINE_LENGTH] + "…" for line in lines[:MAX_LINES]
    )
    truncation_note = f"\n… and {len(lines) - MAX_LINES:,} more lines, which print() shows" * (len(lines) > MAX_LINES)
    return _HTML_TEMPLATE.format(
        white_space="pre", content=_colorize_code("\n".join(truncated_lines), _select_lexer(lines[0])) + truncation_note
    )


def highlight_formulas(code: str) -> str:
    return _HTML_TEMPLATE.format(white_space="pre-wrap", content=_colorize_code(code, get_lexer_by_name("python")))


def _select_lexer(first_line: str) -> Lexer:
    if first_line.startswith("; PIM("):
        return _PimLexer()
    languages_by_prefix = {"def ": "python", "\t.": "gas", "#": "cpp", "/": "cpp", "extern": "cpp"}
    return get_lexer_by_name(
        next((name for prefix, name in languages_by_prefix.items() if first_line.startswith(prefix)), "llvm")
    )


def _colorize_code(code: str, lexer: Lexer) -> str:
    tokens = [(token_type, text) for _, token_type, text in lexer.get_tokens_unprocessed(code + "\n")]
    next_texts = [text for _, text in tokens[1:]] + [""]
    colored_tokens = [
        (_get_token_color(token_type, text, next_text), text)
        for (token_type, text), next_text in zip(tokens, next_texts)
    ]
    fragments = []
    for color, token_group in groupby(colored_tokens, key=lambda token: token[0]):
        text = re.sub(r"[^\n\t]+", lambda match: escape_text(match[0]), "".join(text for _, text in token_group))
        fragments.append(f'<span style="color:{color}">{text}</span>' if color else text)
    return re.sub(r"\n(?=(</span>)?\Z)", "", "".join(fragments))


def _get_token_color(token_type: _TokenType, text: str, next_text: str) -> str | None:
    """Return the color of a Pygments token, with extra rules for type names, calls, loop kinds and synchronization."""
    if is_token_subtype(token_type, Name) and re.fullmatch(_TYPE_NAME_PATTERN, text):
        return _GREEN
    if is_token_subtype(token_type, Name) and (next_text == "(" or is_token_subtype(token_type, Name.Function)):
        return _PINK if re.fullmatch(_SCHEDULING_CALL_PATTERN, text) else _BLUE
    return next((color for parent_type, color in _TOKEN_COLORS if is_token_subtype(token_type, parent_type)), None)
