"""A file's cells as string columns, before and after header detection."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from carpool_core.common.arrays import BoolArray
from carpool_core.common.parallel import map_parallel
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers import limits
from carpool_core.timeseries.importers.inference.cell_types import CellType, classify_cell, classify_column
from carpool_core.timeseries.importers.inference.keywords import has_keyword, is_same_name
from carpool_core.timeseries.importers.notes import format_quoted_list, quote_text
from carpool_core.timeseries.importers.questions import ReadQuestionError

Codes = NDArray[np.integer]


@dataclass(frozen=True)
class RawSheet:
    """All rows of a file or worksheet, before header detection."""

    name: str
    # Strings, optionally dictionary-encoded. Null where a row ends before this column.
    columns: list[pa.ChunkedArray]
    # True if the format implies that the point in "1.234" is a decimal mark.
    point_is_decimal: bool
    ends_with_newline: bool = True
    # Set only by formats that store them, such as Parquet.
    header: list[str] | None = None
    timezone: str | None = None


class EncodedColumn(NamedTuple):
    """A column as per-row indices into its unique texts, so that each text is parsed once."""

    codes: Codes
    texts: pa.StringArray


@dataclass
class Sheet:
    """A header, the `preamble` rows above it, and the data columns below it."""

    raw: RawSheet
    preamble: list[list[str]]
    header: list[str]
    columns: list[pa.ChunkedArray]
    # The 1-based number in the file of the first row below the header.
    first_row_number: int
    # The header's length; further columns come from rows with extra cells.
    width: int
    notes: list[str] = field(default_factory=list)
    # Whether the header comes from the `columns` option.
    has_given_header: bool = False
    _encoded_columns: dict[int, EncodedColumn] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """The file name, with the title for a worksheet."""
        return self.raw.name

    @property
    def height(self) -> int:
        """The number of rows below the header."""
        return len(self.columns[0])

    def format_location(self, row: int | np.integer) -> str:
        """Return the sheet name and the 1-based file row of data row `row`, for messages."""
        return f"{self.name}, row {self.first_row_number + int(row)}"

    def format_header(self, max_items: int = 8) -> str:
        """Return the first `max_items` non-empty titles as a quoted list, for messages."""
        return format_quoted_list([title for title in self.header if title], max_items)

    def has_keyword(self, column: int, keywords: frozenset[str]) -> bool:
        """Return whether any word in the title of `column` is in `keywords`."""
        return has_keyword(self.header[column], keywords)

    def get_cell(self, row: int | np.integer, column: int) -> str:
        """Return the stripped text of one cell, or "" if it is null."""
        return str(self.columns[column][int(row)].as_py() or "").strip()

    def get_text_column(self, column: int) -> pa.ChunkedArray:
        """Return `column` as plain strings, without dictionary encoding."""
        return self.columns[column].cast(pa.string())

    def get_titles(self, columns: Iterable[int]) -> list[str]:
        """Return the header cells of `columns`."""
        return [self.header[column] for column in columns]

    @cached_property
    def samples(self) -> list[list[str]]:
        """Non-empty cells of each column, from up to four evenly spaced blocks of rows."""
        starts = range(0, self.height, max(16, self.height // 4 + 1))
        samples = []
        for column in self.columns:
            cells = [cell for start in starts for cell in column.slice(start, 16).to_pylist() if cell]
            if len(cells) < 8 and self.height > 64:
                cells = column.filter(pc.not_equal(column, "")).slice(0, 64).to_pylist()
            samples.append(cells)
        return samples

    @cached_property
    def column_types(self) -> list[CellType]:
        """The most common cell type in each column's sample."""
        return [classify_column(cells) for cells in self.samples]

    def find_columns_of_type(self, *cell_types: CellType) -> list[int]:
        """Return the indices of the columns under the header whose type is in `cell_types`."""
        return [column for column in range(self.width) if self.column_types[column] in cell_types]

    def can_be_numeric(self, column: int) -> bool:
        """Return whether `column` is empty or has any sampled number, even among error texts."""
        return self.column_types[column] == "empty" or "number" in map(classify_cell, self.samples[column])

    def encode_column(self, column: int) -> EncodedColumn:
        """Return `column` dictionary-encoded; the result is cached."""
        if column not in self._encoded_columns:
            self._encoded_columns[column] = dictionary_encode(self.columns[column])
        return self._encoded_columns[column]

    def get_filled_mask(self, column: int) -> BoolArray:
        """Return a mask of the rows in which `column` is not blank."""
        lengths = pc.binary_length(pc.utf8_trim_whitespace(self.get_text_column(column))).fill_null(0)
        return np.asarray(lengths.to_numpy() > 0)

    def get_cells(self, rows: Codes, column: int) -> pa.ChunkedArray:
        """Return the stripped cells of `column` at `rows`, with "" for null."""
        return pc.utf8_trim_whitespace(self.columns[column].take(rows).cast(pa.string()).fill_null(""))

    def count_numeric_cells(self, rows: Codes, columns: Iterable[int]) -> Codes:
        """Return, for each of `rows`, the number of cells in `columns` that start with a number."""
        counts = np.zeros(len(rows), dtype=np.int64)
        for column in columns if len(rows) else ():
            counts += pc.match_substring_regex(self.get_cells(rows, column), r"^-?\d").to_numpy()
        return counts

    def resolve_columns(self, requested: str, option: str) -> list[int]:
        """Return the columns named by `requested`, a title or several joined with "+".

        Raise CarpoolError if a title matches no column or several; `option` is the flag shown in the remedy.
        """
        full_matches = self._match_title(requested)
        match_lists = [full_matches] if full_matches else [self._match_title(part) for part in requested.split("+")]
        if all(len(matches) == 1 for matches in match_lists):
            return [matches[0] for matches in match_lists]
        if all(match_lists):
            raise CarpoolError(f"{self.name} has several columns called {quote_text(requested)}", "Rename all but one")
        raise ReadQuestionError(
            f"{self.name} has no column called {quote_text(requested)}",
            f"Give {option} one of {self.format_header(12)}",
            **{option.removeprefix("--"): [title for title in self.header if title]},
        )

    def _match_title(self, requested: str) -> list[int]:
        exact = [column for column, title in enumerate(self.header) if title == requested.strip()]
        return exact or [column for column, title in enumerate(self.header) if is_same_name(title, requested)]

    def reject_extra_cells(self, start: int | None = None) -> None:
        """Raise CarpoolError if a row has more cells than the header, since any may be misaligned."""
        for column in range(self.width if start is None else start, len(self.columns)):
            rows = np.flatnonzero(self.get_filled_mask(column))
            if len(rows) and not self.get_cell(rows[0], 0).startswith("#"):
                raise CarpoolError(
                    f"{self.format_location(rows[0])} has more cells than the header's {self.width}",
                    "Put quotation marks around any value that holds the separator, or name every column",
                )


def get_first_rows(columns: list[pa.ChunkedArray], row_count: int = 5) -> list[list[str]]:
    """Return the stripped cells of the first `row_count` rows."""
    cells = [column.slice(0, row_count).to_pylist() for column in columns]
    return [[(cell or "").strip() for cell in row] for row in zip(*cells, strict=True)]


def dictionary_encode(column: pa.ChunkedArray) -> EncodedColumn:
    """Dictionary-encode `column`, stripping whitespace and treating null as ""."""
    encoded = column.unify_dictionaries() if pa.types.is_dictionary(column.type) else column.dictionary_encode()
    # Nulls take the code of an appended empty string.
    dictionary = pa.concat_arrays([*(chunk.dictionary for chunk in encoded.chunks[:1]), pa.array([""])])
    indices = [chunk.indices.fill_null(len(dictionary) - 1).to_numpy() for chunk in encoded.chunks]
    # The dictionary may include unused texts from the header and the rows above it.
    used = np.zeros(len(dictionary), dtype=bool)
    for chunk_indices in indices:
        used[chunk_indices] = True
    merged = pc.utf8_trim_whitespace(dictionary.filter(pa.array(used))).dictionary_encode()
    code_map = np.zeros(len(dictionary), dtype=np.int32)
    code_map[used] = merged.indices.to_numpy()
    codes = np.empty(len(column), dtype=np.int32)
    ends = list(accumulate(map(len, indices)))

    def recode_chunk(chunk: int) -> None:
        codes[ends[chunk] - len(indices[chunk]) : ends[chunk]] = code_map[indices[chunk]]

    map_parallel(recode_chunk, range(len(indices)))
    return EncodedColumn(codes, merged.dictionary)


def transpose_rows(name: str, batches: Iterable[Sequence[Sequence[str]]], max_cells: int) -> list[pa.ChunkedArray]:
    """Convert batches of rows to null-padded columns, checking `max_cells` before each batch."""
    chunks: list[list[pa.Array]] = []
    height = 0
    for rows in batches:
        width = max(len(chunks), *map(len, rows))
        limits.check_shape(name, height + len(rows), width, max_cells)
        chunks += [[pa.nulls(height, pa.string())] for _ in range(width - len(chunks))]
        for index, column in enumerate(chunks):
            column.append(pa.array([row[index] if index < len(row) else None for row in rows], pa.string()))
        height += len(rows)
    return [pa.chunked_array(column) for column in chunks]
