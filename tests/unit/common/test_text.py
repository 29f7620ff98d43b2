import pytest
from hypothesis import given
from hypothesis import strategies as st

from carpool_core.common.text import escape_control_characters, escape_csv_cell, format_list
from tests.unit.secure_aggregation.protocol_harness import build_settings

BIDIRECTIONAL_CODE_POINTS = [0x5D0, 0x202E, 0x2066]
CONTROL_CODE_POINTS = [0, 0x0A, 0x1B, 0x7F, 0x9B, 0x2028, 0xDC80]
INVISIBLE_CODE_POINTS = [0xA0, 0xAD, 0x34F, 0x17B4, 0x180B, 0x200B, 0x2800, 0x3164, 0xFE0F, 0xFEFF, 0xE0041]
FORMULA_SIGNS = "=+-@\uff1d\uff0b\uff0d\uff20"  # ASCII, then full-width
WHITESPACE = [character for character in map(chr, range(0x3001)) if character.isspace()]


@pytest.mark.parametrize("code_point", BIDIRECTIONAL_CODE_POINTS + CONTROL_CODE_POINTS + INVISIBLE_CODE_POINTS)
def test_invisible_and_bidirectional_characters_are_escaped(code_point):
    assert escape_control_characters(f"a{chr(code_point)}b") == f"a<U+{code_point:04X}>b"


def test_printable_unicode_is_not_escaped():
    assert escape_control_characters("Zürich 東京\n\tx", allowed="\n\t") == "Zürich 東京\n\tx"


@build_settings(100, 5000)
@given(st.text())
def test_escaping_is_idempotent_and_printable(text):
    assert escape_control_characters(text).isprintable()
    assert escape_control_characters(escape_control_characters(text)) == escape_control_characters(text)


@pytest.mark.parametrize("sign", FORMULA_SIGNS)
@pytest.mark.parametrize("padding", ["", " ", '"', ' " "'])
def test_csv_formula_is_prefixed_at_start_and_after_each_semicolon(sign, padding):
    formula = f"{padding}{sign}1+1"
    assert escape_csv_cell(formula) == f"'{formula}"
    assert escape_csv_cell(f"a;{formula};b;;{formula}") == f"a;'{formula};b;;'{formula}"


@pytest.mark.parametrize("whitespace", WHITESPACE, ids=lambda character: f"U+{ord(character):04X}")
def test_leading_whitespace_does_not_hide_csv_formula(whitespace):
    expected = "' =1" if whitespace == " " else f"<U+{ord(whitespace):04X}>=1"
    assert escape_csv_cell(f"{whitespace}=1;{whitespace}=1") == f"{expected};{expected}"


@pytest.mark.parametrize("cell", ["", " ", ";", "a=1", "a-b; c+d", "2026-01-05", "ann@example.org", '"a"', "Zürich"])
def test_csv_cell_without_formula_is_unchanged(cell):
    assert escape_csv_cell(cell) == cell


@build_settings(200, 5000)
@given(st.text(st.sampled_from([*FORMULA_SIGNS, *";\"' a\t\r\n\xa0\u3000"])))
def test_no_part_of_escaped_csv_cell_starts_a_formula(cell):
    escaped = escape_csv_cell(cell)
    assert escaped.isprintable()
    assert not any(part.lstrip(' "').startswith(tuple(FORMULA_SIGNS)) for part in escaped.split(";"))
    assert escape_csv_cell(escaped) == escaped


@pytest.mark.parametrize(
    ("items", "options", "expected"),
    [
        ("", {}, ""),
        ("", {"default": "none"}, "none"),
        ("a", {"default": "none"}, "a"),
        ("ab", {}, "a and b"),
        ("abc", {}, "a, b and c"),
        ("abc", {"conjunction": "or"}, "a, b or c"),
        ("abc", {"limit": 3}, "a, b and c"),
        ("abc", {"limit": 2}, "a, b and 1 more"),
        ("abc", {"limit": 0}, "3 more"),
        pytest.param("a" * 1201, {"limit": 1}, "a and 1,200 more", id="thousands separator"),
    ],
)
def test_format_list_joins_items(items, options, expected):
    assert format_list(iter(items), **options) == expected


def test_format_list_does_not_modify_its_argument():
    items = ["a", "b", "c"]
    format_list(items, limit=1)
    assert items == ["a", "b", "c"]
