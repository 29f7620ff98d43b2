"""Decoding of Parquet files and DataFrames into string columns, so that all formats share the inference rules."""

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from carpool_core.common.time import DAY
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers import limits
from carpool_core.timeseries.importers.formats.sheet import RawSheet
from carpool_core.timeseries.importers.notes import quote_text


def read_parquet(name: str, data: bytes, max_size: int) -> RawSheet:
    """Return the non-nested columns as strings. Raise CarpoolError if `data` is invalid or too large."""
    try:
        return _parse_parquet(name, data, max_size)
    except (pa.ArrowException, OSError, ValueError) as error:
        detail = quote_text(str(error))
        raise CarpoolError(f"{name} cannot be read as Parquet ({detail})", "Export or copy it again") from None


def read_frame(name: str, frame: pd.DataFrame) -> RawSheet:
    """Return the columns of `frame` as strings, after its index unless that only numbers the rows."""
    limits.check_shape(name, *frame.shape)
    if frame.columns.nlevels > 1:
        raise CarpoolError(f"The {name} has several levels of column names", "Select one measure, as in frame['flow']")
    index, series = frame.index, [(str(title), column) for title, column in frame.items()]
    if not (isinstance(index, pd.RangeIndex) and index.name is None):
        default_title = "timestamp" if isinstance(index, pd.DatetimeIndex) else "index"
        levels = [(title, index.get_level_values(n)) for n, title in enumerate(index.names) if title not in frame]
        series[:0] = [(str(title or default_title), pd.Series(level)) for title, level in levels]
    columns = []
    for _, column in series:
        column = column.dt.to_timestamp() if isinstance(column.dtype, pd.PeriodDtype) else column
        # Arrow refuses a column of mixed Python types.
        array = pa.array(column if column.dtype.kind in "iufmM" else column.astype("str"), from_pandas=True)
        columns.append(pa.chunked_array(array.chunks if isinstance(array, pa.ChunkedArray) else [array], array.type))
    return _build_sheet(name, [title for title, _ in series], columns)


def _parse_parquet(name: str, data: bytes, max_size: int) -> RawSheet:
    metadata = pq.read_metadata(pa.BufferReader(data))
    limits.check_shape(name, metadata.num_rows, metadata.num_columns)
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    value_count = sum(group.column(index).num_values for group in groups for index in range(metadata.num_columns))
    limits.check_decompressed_size(name, max(value_count, sum(group.total_byte_size for group in groups)), max_size)

    # One dictionary entry may be used by every row, so check the decoded size before decoding.
    fields = [field for field in metadata.schema.to_arrow_schema() if not pa.types.is_nested(field.type)]
    names = [field.name for field in fields]
    table = pq.ParquetFile(pa.BufferReader(data), read_dictionary=names).read(names)
    chunks = [chunk for column in table.columns for chunk in column.chunks if pa.types.is_dictionary(chunk.type)]
    limits.check_decompressed_size(name, sum(map(_compute_decoded_size, chunks)) // 10, max_size)
    header = ["index" if title.startswith("__index_level_") else title for title in table.column_names]
    return _build_sheet(name, header, table.columns)


def _build_sheet(name: str, header: list[str], columns: list[pa.ChunkedArray]) -> RawSheet:
    zones = {column.type.tz for column in columns if getattr(column.type, "tz", None)}
    zone = zones.pop() if len(zones) == 1 else ""
    texts = [_cast_to_text(column) for column in columns]
    return RawSheet(name, texts, point_is_decimal=True, header=header, timezone=zone if "/" in zone else None)


def _compute_decoded_size(chunk: pa.DictionaryArray) -> int:
    if pa.types.is_primitive(chunk.type.value_type):
        return 0
    return int(pc.sum(pc.binary_length(chunk.dictionary).take(chunk.indices)).as_py() or 0)


def _cast_to_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_duration(column.type):
        seconds = column.cast(pa.duration("s"), safe=False).cast(pa.int64())
        is_time_of_day = pc.and_(pc.greater_equal(seconds, 0), pc.less(seconds, DAY))
        times = pc.if_else(is_time_of_day, seconds, None).cast(pa.int32()).cast(pa.time32("s")).cast(pa.string())
        return pc.if_else(pc.equal(seconds, DAY), "24:00:00", times).fill_null("")
    if pa.types.is_temporal(column.type):
        unique_values = column.unique()
        if getattr(column.type, "tz", None):
            # Written in UTC: Arrow formats a zone only with the system's zone file, which may be absent.
            naive_texts = unique_values.cast(pa.int64()).cast(pa.timestamp(column.type.unit)).cast(pa.string())
            texts = pc.binary_join_element_wise(naive_texts, "Z", "")
        else:
            texts = unique_values.cast(pa.string())
        return texts.take(pc.index_in(column, unique_values)).fill_null("")
    if pa.types.is_binary(getattr(column.type, "value_type", column.type)):
        # Binary data, such as a geometry, may not be UTF-8.
        try:
            return column.cast(pa.string()).fill_null("")
        except pa.ArrowInvalid:
            return pa.chunked_array([pa.repeat("", len(column))])
    return column.cast(pa.string()).fill_null("")
