"""Syntax highlighting of untrusted Python code and diffs, with control characters escaped."""

import io
import keyword
import re
import tokenize
from collections import defaultdict
from contextlib import suppress

from markupsafe import Markup, escape

from carpool_core.common.text import escape_control_characters

_STRING_TOKENS = (tokenize.STRING, tokenize.FSTRING_START, tokenize.FSTRING_MIDDLE, tokenize.FSTRING_END)
_TOKEN_CSS_CLASSES = {tokenize.COMMENT: "comment", tokenize.NUMBER: "number"} | dict.fromkeys(_STRING_TOKENS, "string")
_DIFF_CSS_CLASSES = {"+": "added", "-": "removed", "@": "comment"}


def highlight_python(code: str) -> Markup:
    """Return `code` as numbered HTML lines. Python's own tokenizer decides what is a comment or string."""
    spans = defaultdict(list)
    with suppress(tokenize.TokenError, SyntaxError, ValueError):  # the remainder is not highlighted
        for token in tokenize.generate_tokens(io.StringIO(code, newline=None).readline):
            is_keyword = token.type == tokenize.NAME and keyword.iskeyword(token.string)
            if css_class := "keyword" if is_keyword else _TOKEN_CSS_CLASSES.get(token.type):
                (first_row, start), (last_row, end) = token.start, token.end
                for row in range(first_row, last_row + 1):
                    spans[row].append((start if row == first_row else 0, end if row == last_row else None, css_class))
    lines = []
    for row, line in enumerate(_split_lines(code), 1):
        fragments, offset = [], 0
        for start, stop, css_class in spans.get(row, ()):
            fragments += [_escape_text(line[offset:start]), _render_span(css_class, line[start:stop])]
            offset = len(line) if stop is None else stop
        lines.append(f"<span>{''.join(fragments)}{_escape_text(line[offset:])}\n</span>")
    return _render_block("numbered", lines)


def highlight_diff(diff: str) -> Markup:
    """Return a unified diff as HTML, with a CSS class on added, removed and hunk header lines."""
    rows = [(_DIFF_CSS_CLASSES.get(row[:1], ""), line) for row in diff.split("\n") for line in _split_lines(row)]
    return _render_block("", [_render_span(css_class, line, "\n") for css_class, line in rows])


def _split_lines(text: str) -> list[str]:
    """Split at LF and, as Python does, after a lone CR, which is kept so that it can be displayed."""
    return re.split(r"\n|(?<=\r)(?!\n)", text.removesuffix("\n"))


def _escape_text(text: str) -> str:
    return str(escape(escape_control_characters(text, allowed="\t")))


def _render_span(css_class: str, text: str, suffix: str = "") -> str:
    return f'<span class="{css_class}">{_escape_text(text)}{suffix}</span>'


def _render_block(css_class: str, lines: list[str]) -> Markup:
    return Markup(f'<pre class="listing {css_class}">{"".join(lines)}</pre>')
