"""The result of an import, with its statistics for display."""

from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from carpool_core.common.arrays import BoolArray
from carpool_core.common.time import to_datetime
from carpool_core.timeseries.importers.inference.parsed_sheet import InferredSchema
from carpool_core.timeseries.importers.notes import format_quoted_list
from carpool_core.timeseries.importers.questions import ReadQuestionError
from carpool_core.timeseries.table import Measure, ReadingTable, format_interval


@dataclass(frozen=True)
class ImportResult:
    """The imported table with its inferred schemas, notes and totals."""

    _table: ReadingTable
    # None if neither the options nor the files specify it; `table` then raises.
    measure: Measure | None
    schemas: list[InferredSchema]
    # What was dropped or assumed, with the reason.
    notes: list[str]
    # Values that were empty or dropped.
    missing_count: int
    # Decimal sum of the retained values, in the files' unit.
    sum: int | float
    # The same readings with the rows that are entirely blank, which a corrected export needs.
    _full_table: ReadingTable
    # [time, sensor] over `full_table`: whether the files have a cell there that is empty or was dropped.
    blank_mask: BoolArray

    @property
    def table(self) -> ReadingTable:
        """The imported table. Raises CarpoolError if `measure` is None."""
        if self.measure is None:
            remedy = "Pass --measure flow or --measure speed"
            raise ReadQuestionError(
                "Nothing says whether these readings are flow or speed", remedy, measure=["flow", "speed"]
            )
        return self._table

    @property
    def full_table(self) -> ReadingTable:
        """`table` with its blank rows, for storing with `blank_mask`. Raises CarpoolError if `measure` is None."""
        return replace(self._full_table, positions=self.table.positions)

    @property
    def provisional_table(self) -> ReadingTable:
        """`table` for inspection, which takes the readings as flow if `measure` is None."""
        return self._table

    def get_statistics(self) -> dict[str, int | float | str]:
        """Return the statistics of `data check`. "sensors" and "positions" count only sensors with a reading."""
        table = self._table
        minutes, has_reading = table.interval / 60, ~np.isnan(table.values).all(axis=0)
        return {
            "sensors": int(has_reading.sum()),
            "positions": int(np.count_nonzero(has_reading & ~np.isnan(table.positions[:, 0]))),
            "readings": table.reading_count,
            "missing": self.missing_count,
            "interval_minutes": int(minutes) if minutes.is_integer() else minutes,
            "start": to_datetime(table.times[0], table.timezone).isoformat(),
            "end": to_datetime(table.times[-1], table.timezone).isoformat(),
            "sum": self.sum,
        }

    def format_summary(self) -> dict[str, str]:
        """Return the statistics as display text, keyed by label."""
        table, statistics = self._table, self.get_statistics()
        unit = table.unit or "an unstated unit (--unit)"
        positioned_count, sensor_ids = (
            statistics["positions"],
            compress(table.sensor_ids, ~np.isnan(table.values).all(axis=0)),
        )
        start, end = (to_datetime(time, table.timezone).replace(tzinfo=None) for time in table.times[[0, -1]])
        return {
            "measure": f"{self.measure} in {unit}" if self.measure else "not stated (--measure)",
            "sensors": f"{statistics['sensors']:,}: {format_quoted_list(sensor_ids, 3)}"
            + (f" ({positioned_count:,} with a position)" if positioned_count else ""),
            "interval": format_interval(table.interval),
            "period": f"{start} to {end}, {table.timezone or 'on the clock as written'}",
            "readings": f"{statistics['readings']:,}, which sum to {self.sum:,}",
            "missing": f"{self.missing_count:,} empty or dropped",
            "gaps": _describe_gaps(table),
        }


def _describe_gaps(table: ReadingTable) -> str:
    steps = np.diff(table.times)
    gap_count = np.count_nonzero(steps > table.interval)
    coverage = table.reading_count / (int(steps.sum()) // table.interval + 1) / len(table.sensor_ids)
    suffix = f"{np.floor(coverage * 1000) / 10:g}% of the period is covered"
    if not gap_count:
        return f"none in which every sensor is silent; {suffix}"
    gap_start = to_datetime(table.times[steps.argmax()] + table.interval, table.timezone).replace(tzinfo=None)
    hours = (steps.max() - table.interval) / 3600
    return f"{gap_count:,} in which every sensor is silent, the longest {hours:,.2f} h from {gap_start}; {suffix}"
