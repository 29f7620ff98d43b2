"""Decoding of Excel worksheets into string columns."""

import io
import itertools
import re
from datetime import timedelta

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum

from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers import limits
from carpool_core.timeseries.importers.formats import archives
from carpool_core.timeseries.importers.formats.sheet import RawSheet, transpose_rows
from carpool_core.timeseries.importers.notes import quote_text


def read_workbook(name: str, data: bytes, max_size: int) -> dict[str, RawSheet]:
    """Return the worksheets by title. Raise CarpoolError if `data` is invalid, encrypted or too large."""
    max_cells = min(limits.MAX_WORKBOOK_CELLS, max_size // 3)
    if data.startswith(archives.ZIP_SIGNATURE):
        _check_archive(name, data, max_size, max_cells)
    try:
        with CalamineWorkbook.from_filelike(io.BytesIO(data)) as workbook:
            titles = [sheet.name for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
            return {t: _read_worksheet(f"{name}, sheet {quote_text(t)}", workbook, t, max_cells) for t in titles}
    except (CalamineError, OSError, RuntimeError) as error:
        raise CarpoolError(
            f"{name} cannot be read as a workbook ({quote_text(str(error))})",
            "Save it again with no password, as .xlsx or CSV",
        ) from None
    except BaseException as error:
        # Calamine panics for some such cells, and pyo3's exception class cannot be imported.
        if not isinstance(error, OverflowError) and type(error).__name__ != "PanicException":
            raise
        raise CarpoolError(
            f"{name} has a cell that is formatted as a duration or a date and is too large for one",
            "Correct that cell or format it as a number, or save the sheet as CSV",
        ) from None


def _check_archive(name: str, data: bytes, max_size: int, max_cells: int) -> None:
    with archives.open_zip(name, data, max_size) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            raise CarpoolError(f"{name} is an archive inside another", "Extract the outer one, and name its files")
        for member in archive.infolist():
            # Calamine allocates every cell up to the farthest reference, even in a sparse sheet.
            content = archives.read_zip_member(name, archive, member)
            column_names = set(re.findall(rb"""\sr\s*=\s*["']([A-Za-z]{1,9})\d""", content))
            row_numbers = re.findall(rb"""\sr\s*=\s*["'][A-Za-z]*(\d{1,12})""", content)
            width = max(map(_parse_column_name, column_names), default=0)
            limits.check_shape(name, max(map(int, set(row_numbers)), default=0), width, max_cells)


def _parse_column_name(column_name: bytes) -> int:
    return sum((code - 64) * 26**exponent for exponent, code in enumerate(reversed(column_name.upper())))


def _read_worksheet(name: str, workbook: CalamineWorkbook, title: str, max_cells: int) -> RawSheet:
    sheet = workbook.get_sheet_by_name(title, load_merged_cells=False)
    rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    texts = ([_format_cell(cell) for cell in row] for row in rows)
    columns = transpose_rows(name, itertools.batched(texts, 2000, strict=False), max_cells)
    return RawSheet(name, columns, point_is_decimal=True)


def _format_cell(cell: object) -> str:
    if isinstance(cell, float):
        # Excel displays 15 digits. A numeric sensor id must not gain a ".0".
        return f"{cell:.15g}"
    if isinstance(cell, timedelta):
        minutes, seconds = divmod(round(cell.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(getattr(cell, "value", cell))
