"""Conversions between carpool's records and DataFrames."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, fields
from os import PathLike
from typing import Any

import pandas as pd

from carpool.event_loop import AnyPath, to_path
from carpool_core.forecasting.metrics import ErrorMetrics
from carpool_core.timeseries.importers.formats.discovery import ReadInput

type TableSource = AnyPath | pd.DataFrame

ERROR_COLUMNS = ["mae", "rmse", "mape", "scored"]


def to_read_input(source: TableSource) -> ReadInput:
    """Return a DataFrame unchanged, and anything else as a path."""
    return source if isinstance(source, pd.DataFrame) else to_path(source)


def to_read_inputs(sources: TableSource | Sequence[TableSource]) -> list[ReadInput]:
    """Return one or several paths and DataFrames as a list for the importers."""
    if isinstance(sources, str | PathLike | pd.DataFrame):
        return [to_read_input(sources)]
    return [to_read_input(source) for source in sources]


def build_frame(records: Iterable[Mapping[str, Any]], columns: Sequence[str]) -> pd.DataFrame:
    """Return the `columns` of `records`. A frame without rows still has those columns."""
    return pd.DataFrame(list(records), columns=list(columns))


def build_dataclass_frame(items: Iterable[Any], item_type: type[Any]) -> pd.DataFrame:
    """Return a row for each of `items`, and a column for each field of the dataclass `item_type`."""
    return build_frame(map(asdict, items), [field.name for field in fields(item_type)])


def build_error_frame(errors: Mapping[str, ErrorMetrics]) -> pd.DataFrame:
    """Return a row of test errors for each model in `errors`."""
    return build_frame(
        ({"model": model, **dict(metrics)} for model, metrics in errors.items()), ["model", *ERROR_COLUMNS]
    )


def to_tuple(names: str | Iterable[str] | None) -> tuple[str, ...]:
    """Return no name, one name or several as a tuple."""
    return () if names is None else (names,) if isinstance(names, str) else tuple(names)
