"""Parsing of numeric cells with a decimal point or a decimal comma."""

import math
import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from carpool_core.common.arrays import BoolArray, DoubleArray
from carpool_core.common.parallel import map_chunks, map_parallel
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers.formats.sheet import Sheet, dictionary_encode
from carpool_core.timeseries.importers.inference.cell_types import MISSING_VALUE_TOKENS, UNIT_SUFFIX_PATTERN
from carpool_core.timeseries.importers.inference.keywords import detect_units
from carpool_core.timeseries.importers.notes import format_quoted_list, quote_text, report_dropped
from carpool_core.timeseries.importers.options import DecimalMark
from carpool_core.timeseries.importers.questions import ReadQuestionError

_NUMBER_PATTERNS = {
    "point": r"^[-+]?(([1-9]\d{0,2}([ ',]\d{3})+|\d+)(\.\d*)?|\.\d+)(e[-+]?\d{1,3})?$",
    "comma": r"^[-+]?(([1-9]\d{0,2}([ '.]\d{3})+|\d+)(,\d*)?|,\d+)(e[-+]?\d{1,3})?$",
}
_GROUPING_PATTERNS = {"point": "[ ',+]", "comma": "[ '.+]"}


class NumericColumn(NamedTuple):
    """Parsed values of one or more columns."""

    # [row, column], NaN where a cell is not a number.
    values: DoubleArray
    # Unit suffixes in the cells, as in "54 mph".
    units: set[str]


def read_numbers(
    sheet: Sheet, columns: list[int], mark: DecimalMark | None, *, below_1000: bool, row_mask: BoolArray | None = None
) -> NumericColumn:
    """Parse `columns`, inferring the decimal mark if `mark` is None; raise CarpoolError if ambiguous.

    `below_1000` rules out a thousands separator, as for speeds and degrees.
    """
    text_columns = [sheet.get_text_column(column) for column in columns]
    if row_mask is not None and not row_mask.all():
        text_columns = [column.filter(pa.array(row_mask)) for column in text_columns]
    cells = pa.chunked_array([chunk for column in text_columns for chunk in column.chunks], pa.string())

    values, units = None, set()
    if mark == "point" or (mark is None and (sheet.raw.point_is_decimal or _has_decimal_point(cells))):
        values = _parse_plain_numbers(cells)
    if values is None:
        codes, texts = dictionary_encode(cells)
        normalized = pc.utf8_lower(pc.utf8_normalize(texts, "NFKC"))
        for symbol, replacement in (("\N{MINUS SIGN}", "-"), ("\N{RIGHT SINGLE QUOTATION MARK}", "'")):
            normalized = pc.replace_substring(normalized, symbol, replacement)
        suffixes = pc.extract_regex(normalized, f"\\d(?P<unit>{UNIT_SUFFIX_PATTERN})").drop_null().field("unit")
        units = detect_units(suffixes.unique().to_pylist())
        if len(suffixes):
            normalized = pc.replace_substring_regex(normalized, f"(\\d){UNIT_SUFFIX_PATTERN}", r"\1")
        parsed = _parse_numbers(normalized, mark or _infer_decimal_mark(sheet, normalized, below_1000))
        values = parsed[codes]
        is_missing = pc.is_in(normalized, pa.array(MISSING_VALUE_TOKENS)).to_numpy(zero_copy_only=False)
        if (invalid := np.isnan(parsed) & ~is_missing).any():
            examples = format_quoted_list(texts.filter(pa.array(invalid))[:3].to_pylist())
            report_dropped(
                sheet.notes, int(invalid[codes].sum()), "cell", f"with no number, such as {examples}", sheet.name
            )
    return NumericColumn(values.reshape(len(columns), len(text_columns[0])).T, units)


def _parse_plain_numbers(cells: pa.ChunkedArray) -> DoubleArray | None:
    """Fast path: return None unless every cell is a plain number or empty."""
    values, chunks = np.empty(len(cells)), cells.chunks
    starts = np.cumsum([0, *map(len, chunks)])

    def convert_chunk(index: int) -> None:
        chunk = chunks[index]
        if (filled := pc.not_equal(chunk, "")).false_count:
            chunk = pc.if_else(filled, chunk, None)
        values[starts[index] : starts[index + 1]] = chunk.cast(pa.float64()).to_numpy(zero_copy_only=False)

    # A wide file has thousands of short chunks, so each thread takes a batch.
    batches = np.array_split(np.arange(len(chunks)), 1 + len(cells) // 2**18)
    try:
        map_parallel(lambda batch: list(map(convert_chunk, batch.tolist())), batches)
    except pa.ArrowInvalid:
        return None
    return values


def _has_decimal_point(cells: pa.ChunkedArray) -> bool:
    return any(re.fullmatch(r"\d+\.(\d\d?|\d{4,})", cell or "") for cell in cells.slice(0, 200).to_pylist())


def _parse_numbers(texts: pa.StringArray, mark: DecimalMark) -> DoubleArray:
    numbers = pc.if_else(pc.match_substring_regex(texts, _NUMBER_PATTERNS[mark]), texts, None)
    normalized = pc.replace_substring(pc.replace_substring_regex(numbers, _GROUPING_PATTERNS[mark], ""), ",", ".")
    return np.asarray(normalized.cast(pa.float64()).to_numpy(zero_copy_only=False))


def _infer_decimal_mark(sheet: Sheet, texts: pa.StringArray, below_1000: bool) -> DecimalMark:
    """Infer the mark from cells that are valid under only one. "1,234" alone is ambiguous."""
    marked = texts.filter(pc.match_substring_regex(texts, "[.,]"))
    point, comma = (pc.match_substring_regex(marked, _NUMBER_PATTERNS[mark]) for mark in ("point", "comma"))
    only_point, only_comma = marked.filter(pc.and_not(point, comma)), marked.filter(pc.and_not(comma, point))
    both_marks = marked.filter(pc.and_(point, comma))
    if len(only_point) and len(only_comma):
        raise CarpoolError(
            f"{sheet.name} has both decimal points and decimal commas, "
            f"as in {quote_text(only_point[0].as_py())} and {quote_text(only_comma[0].as_py())}",
            "Write them one way",
        )
    if len(only_point) or len(only_comma) or not len(both_marks):
        return "comma" if len(only_comma) else "point"
    ambiguous: list[str] = both_marks.to_pylist()
    mark: DecimalMark = "point" if "." in ambiguous[0] else "comma"
    is_zero_padded = len(ambiguous) > 9 and all(text.endswith("000") for text in ambiguous)
    if below_1000 or is_zero_padded or (sheet.raw.point_is_decimal and all("." in text for text in ambiguous)):
        return mark
    raise ReadQuestionError(
        f"In {sheet.name}, the {mark} in {quote_text(ambiguous[0])} may mark decimals or thousands",
        "Name the decimal mark with --decimal point or --decimal comma",
        decimal=["point", "comma"],
    )


def compute_decimal_sum(values: DoubleArray) -> int | float:
    """Sum `values` as written in decimal, so that 0.1 + 0.2 is 0.3. NaN is ignored."""
    flat_values = values.ravel("K")

    def sum_chunk(chunk: slice) -> tuple[int, float]:
        observed = flat_values[chunk][~np.isnan(flat_values[chunk])]
        scaled = np.rint(observed * 1e6)
        is_exact = (scaled / 1e6 == observed) & (scaled < 2**45)
        return int(scaled.astype(np.int64).sum(where=is_exact)), math.fsum(observed[~is_exact].tolist())

    sums = map_chunks(sum_chunk, len(flat_values))
    total = sum(millionths for millionths, _ in sums) / 10**6
    if remainders := [remainder for _, remainder in sums if remainder]:
        # A float64 preserves 15 significant decimal digits.
        total = float(f"{math.fsum([total, *remainders]):.15g}")
    return int(total) if total.is_integer() else total
