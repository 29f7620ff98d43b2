"""Size limits on imported files. Each is checked before the memory is allocated."""

from carpool_core.errors import CarpoolError

MIB = 2**20
MAX_FILE_BYTES = 1024 * MIB
MAX_COMPRESSION_RATIO = 100
RATIO_EXEMPT_BYTES = 64 * MIB
MAX_CELLS = 200_000_000
MAX_WORKBOOK_CELLS = 20_000_000
MAX_JSON_VALUES = 20_000_000
MAX_JSON_DEPTH = 32
MAX_COLUMNS = 20_000
MAX_FILES = 10_000


def get_max_size(compressed_size: int) -> int:
    """Return the maximum number of bytes that a file of `compressed_size` bytes may expand to."""
    return min(MAX_FILE_BYTES, max(RATIO_EXEMPT_BYTES, MAX_COMPRESSION_RATIO * compressed_size))


def get_max_cells(size: int, max_size: int) -> int:
    """Return the maximum number of cells, padding included, in `size` bytes of a file limited to `max_size`."""
    return min(MAX_CELLS, max(max_size // 4, size))


def check_file_count(name: str, file_count: int) -> None:
    """Raise CarpoolError if the directory or archive `name` has more than MAX_FILES files."""
    if file_count > MAX_FILES:
        raise CarpoolError(f"{name} holds more than the limit of {MAX_FILES:,} files", "Add them a directory at a time")


def check_decompressed_size(name: str, decompressed_size: int, max_size: int) -> None:
    """Raise CarpoolError if `decompressed_size` exceeds `max_size`."""
    if decompressed_size > max_size:
        raise CarpoolError(
            f"{name} holds more than {max_size / MIB:,.4g} MiB, the limit for a file of its size",
            f"Give it as uncompressed CSV files of at most {MAX_FILE_BYTES // MIB:,} MiB, a few at a time",
        )


def check_shape(name: str, row_count: int, column_count: int, max_cells: int = MAX_CELLS) -> None:
    """Raise CarpoolError if the table exceeds MAX_COLUMNS or `max_cells`."""
    if column_count > MAX_COLUMNS or row_count * column_count > max_cells:
        raise CarpoolError(
            f"{name} has {row_count:,} rows of {column_count:,} columns, "
            f"past the limit of {MAX_COLUMNS:,} columns and {max_cells:,} cells",
            "Split it by period or by sensor",
        )
