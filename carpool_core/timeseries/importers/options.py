"""Options for importing files of readings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

DateOrder = Literal["day-first", "month-first", "year-first"]
Duplicates = Literal["first", "last", "mean", "sum", "drop"]
DecimalMark = Literal["point", "comma"]
Layout = Literal["long", "wide", "daily"]
TimestampMark = Literal["start", "end"]


@dataclass(frozen=True)
class ReadOptions:
    """Overrides for the importer's inference. Each field corresponds to a command-line option."""

    measure: Literal["flow", "speed"] | None = None
    unit: str | None = None
    # Case-insensitive column names. `sensor` and `time` may join several with "+".
    value: str | None = None
    sensor: str | None = None
    time: str | None = None
    timezone: str | None = None
    date_order: DateOrder | None = None
    # How to resolve conflicting values for one sensor and time.
    duplicates: Duplicates | None = None
    sheet: str | None = None
    decimal: DecimalMark | None = None
    layout: Layout | None = None
    # The sensor id for a file that has no sensor column.
    sensor_id: str | None = None
    # In minutes, for a file with too few timestamps to infer it.
    interval: float | None = None
    # Sentinel values to treat as missing, in addition to out-of-range values.
    error_codes: tuple[float, ...] = ()
    encoding: str | None = None
    # The name of each column, as a sequence or separated by commas. "_" skips one, and a last "..." the rest.
    columns: str | Sequence[str] | None = None
    # The end of its interval that a timestamp marks.
    timestamps: TimestampMark | None = None
