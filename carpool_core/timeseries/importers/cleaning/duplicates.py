"""Resolution of several values for one sensor and time."""

import numpy as np
import pandas as pd

from carpool_core.common.arrays import DoubleArray, IntArray
from carpool_core.common.text import format_count
from carpool_core.common.time import DAY, to_datetime
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers.inference.parsed_sheet import InferredSchema, ParsedSheet
from carpool_core.timeseries.importers.notes import VEHICLE_ROWS_REMEDY, quote_text
from carpool_core.timeseries.importers.options import Duplicates
from carpool_core.timeseries.importers.questions import ReadQuestionError


class SharedSensorIdError(ReadQuestionError):
    """So many rows have the same sensor and time that several sensors seem to share an id."""


def build_separation_question(cause: str, schema: InferredSchema, title: str, *, is_speed: bool) -> ReadQuestionError:
    """Return the question that suggests adding the column `title` to the sensor id."""
    sensor = "+".join([*(schema.first_rows[0][column] for column in schema.id_columns), title])
    rule = "mean" if is_speed else "sum"
    return ReadQuestionError(
        f"{cause}; {quote_text(title)} tells these rows apart",
        f"Pass --sensor {sensor[:300]!r}, or --duplicates {rule} if they are lanes or vehicle classes to combine",
        sensor=[sensor],
        duplicates=[rule],
    )


def reject_conflicts(
    duplicates: pd.Series, times: IntArray, sensor_ids: list[str], timezone: str | None, sheet: ParsedSheet
) -> None:
    """Raise CarpoolError if `duplicates`, indexed by flat [time, sensor] position, differ."""
    ranges = duplicates.groupby(level=0).agg(["min", "max", "size"])
    conflicts = ranges[ranges["min"] < ranges["max"]]
    if conflicts.empty:
        return
    row, column = divmod(int(conflicts.index[0]), len(sensor_ids))
    timestamp = to_datetime(times[row], timezone)
    low, high, _ = conflicts.iloc[0]
    cause = f"Sensor {quote_text(sensor_ids[column])} has two different values at {timestamp}, {low:g} and {high:g}"
    cause += f", and there are {len(conflicts) - 1:,} more such duplicates" if len(conflicts) > 1 else ""
    rules = ["first", "last", "mean", "drop"]
    if (
        timezone is None
        and timestamp.weekday() == 6
        and timestamp.hour < 4
        and np.ptp(times[conflicts.index // len(sensor_ids)] % DAY) < 7200
        and np.ptp(times % DAY)
    ):
        remedy = "If the clocks went back that night, pass --timezone; otherwise --duplicates first, last or drop"
        raise ReadQuestionError(cause, remedy, timezone=[], duplicates=rules)
    if len(conflicts) == 1 or 10 * len(conflicts) <= len(times):
        raise ReadQuestionError(cause, "Pass --duplicates first, last, mean or drop", duplicates=rules)

    # So many conflicts mean that a column was missed, and choosing among the values would hide it.
    titles = [title for row in sheet.schema.first_rows[:1] for title in row if title]
    hours = {to_datetime(time, timezone).hour for time in times[:: max(1, len(times) // 5000)].tolist()}
    is_irregular = conflicts["size"].value_counts().max() < 0.8 * len(conflicts)
    if len(times) > 1 and np.diff(times).min() <= 60 and is_irregular:
        raise CarpoolError(f"{cause}, as in a file with a row per vehicle", VEHICLE_ROWS_REMEDY)
    if len(hours) == 12 and max(hours) <= 12:
        raise CarpoolError(
            f"{cause}, and the times cover only half a day", "Write them with AM and PM, or from 0 to 23"
        )
    if hours == {0} and not (times % 3600).any() and conflicts["size"].max() >= 12:
        remedy = "If a column has the time of day, pass --time DATE+TIME; if one names the sensor, pass --sensor"
        raise ReadQuestionError(f"{cause}, and no time of day", remedy, time=titles, sensor=titles)
    remedy = (
        "If columns tell the sensors apart, name them with --sensor COLUMN or --sensor FIRST+SECOND; "
        "only if later rows correct earlier ones, pass --duplicates last"
    )
    raise SharedSensorIdError(cause, remedy, sensor=titles, duplicates=["last"])


def resolve_duplicates(table: DoubleArray, duplicates: pd.Series, rule: Duplicates | None, notes: list[str]) -> int:
    """Write one value per duplicated index into `table`, and return the number of values discarded."""
    groups = duplicates.groupby(level=0)
    if rule == "sum":
        # Equal values are still separate lanes, and a total with a missing lane is unknown.
        totals = groups.sum(skipna=False)
        table[totals.index] = totals
        notes.append(f"Added up {format_count(len(duplicates), 'value')} that share a sensor and a time")
        return 0
    unique_counts = groups.nunique()
    resolved = groups.agg(rule if rule in ("last", "mean") else "first")
    table[resolved.index] = resolved.mask(unique_counts > 1) if rule == "drop" else resolved
    if copy_count := int((groups.count() - unique_counts).sum()):
        notes.append(f"Left out {format_count(copy_count, 'value')} sent more than once")
    if conflict_count := int((unique_counts > 1).sum()):
        notes.append(f"Resolved {format_count(conflict_count, 'time')} with different values by --duplicates {rule}")
    return 0 if rule == "mean" else int((unique_counts[unique_counts > 1] - 1).sum())
