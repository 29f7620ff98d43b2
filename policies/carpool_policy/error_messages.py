"""Explain the errors in a policy file to its owner, with their line numbers."""

import difflib
import re
import tomllib
from collections.abc import Sequence

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from carpool_core.common.text import escape_control_characters

_MAX_ERRORS = 50
_DATE_HINT = "write a date such as 2030-12-31"
# By pydantic's error type. The placeholders are keys of the error's context.
_VALUE_MESSAGES = {
    "missing": "missing",
    "bool_type": "write true or false, without quotes",
    "int_type": "write a whole number, without quotes",
    "float_type": "write a number, without quotes",
    "string_type": "write text in double quotes",
    "tuple_type": 'write a list in square brackets, such as ["a", "b"]',
    "model_type": "write it as a section, with its name in square brackets",
    "string_too_short": "it must not be empty",
    "string_too_long": "it must have at most {max_length:,} characters",
    "string_pattern_mismatch": "write the SHA-256 digest that the review shows: 64 lowercase hexadecimal digits",
    "greater_than": "it must be above {gt:,.10g}",
    "greater_than_equal": "it must be at least {ge:,.10g}",
    "less_than": "it must be below {lt:,.10g}",
    "less_than_equal": "it must be at most {le:,.10g}",
}
# By the prefix of tomllib's message.
_SYNTAX_MESSAGES = {
    "Invalid value": 'the value cannot be read: put text in straight "double quotes", write true or false in lower '
    "case, and close every list with ]",
    "Invalid date": f"there is no such date: {_DATE_HINT}",
    "Cannot overwrite": "this key is set twice",
    "Cannot declare": "this section appears twice",
    "Expected '='": "write key = value, or start a comment with #",
    "Invalid statement": "write key = value, or start a comment with #",
    "Expected ']'": "the section's name needs a closing ]",
    "Expected newline": "there is text after the value: write 0.75 and 5000 with no comma or unit, dates as "
    "2030-12-31, and start a comment with #",
    "Illegal character '\\n'": "a closing quote is missing",
    "Unterminated string": "a closing quote is missing",
    "Unclosed array": "a list on or before this line lacks a comma or its closing ]",
}
_KEY_PATTERN = re.compile(r"""[ \t]*(?:\[(?P<section>[\w .'"-]+)\]|(?P<key>[\w.'"-]+)[ \t]*=)""")


def explain_errors(model_class: type[BaseModel], content: bytes) -> list[str]:
    """Return one message per error in the TOML `content`; empty if it has none that can be located."""
    try:
        text = content.decode("utf-8-sig")
        model_class.model_validate(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        hints = (hint for prefix, hint in _SYNTAX_MESSAGES.items() if error.msg.startswith(prefix))
        return [f"line {error.lineno}: {next(hints, f'not valid TOML ({error.msg})')}"]
    except ValidationError as error:
        if not any(detail["loc"] == ("version",) for detail in error.errors()):
            line_numbers = _locate_keys(text)
            messages = [_format_error(model_class, detail, line_numbers) for detail in error.errors()[:_MAX_ERRORS]]
            return messages + ["more are not listed"] * (error.error_count() > _MAX_ERRORS)
    except ValueError, RecursionError:
        pass
    return []


def _locate_keys(text: str) -> dict[str, int]:
    """Return the first line number of each section and key, by dotted path. tomllib keeps no positions."""
    line_numbers: dict[str, int] = {}
    section = ""
    for line_number, line in enumerate(text.split("\n"), 1):
        if match := _KEY_PATTERN.match(line):
            section = match["section"] or section
            path = f"{section}.{match['key'] or ''}"
            line_numbers.setdefault(re.sub(r"""[ '"]""", "", path).strip("."), line_number)
    return line_numbers


def _format_error(model_class: type[BaseModel], detail: ErrorDetails, line_numbers: dict[str, int]) -> str:
    keys, kind = [key for key in detail["loc"] if isinstance(key, str)], detail["type"]
    path = ".".join(keys)
    line_number = line_numbers.get(path) or line_numbers.get(keys[0])
    location = f" (line {line_number})" if line_number else ""
    if kind == "extra_forbidden":
        message = f"unknown key{_suggest_key(model_class, keys)}"
    elif kind == "missing" and line_number:
        message = f"missing from [{keys[0]}]"
    elif kind.startswith("date_"):
        message = _DATE_HINT
    elif kind in _VALUE_MESSAGES:
        message = _VALUE_MESSAGES[kind].format_map(detail.get("ctx", {}))
    else:
        message = detail["msg"].removeprefix("Value error, ")
    return escape_control_characters(f"{path}: {message}{location}")


def _suggest_key(model_class: type[BaseModel], keys: Sequence[str]) -> str:
    """Return a hint with the most similar valid key, which may be in another section."""
    paths = {name: name for name in model_class.model_fields} | {
        key: f"{key} under [{name}]"
        for name, field in model_class.model_fields.items()
        for key in getattr(field.annotation, "model_fields", ())
    }
    matches = difflib.get_close_matches(keys[-1][:64].lower(), paths, n=1, cutoff=0.75)
    return f", perhaps {paths[matches[0]]}" if matches else ""
