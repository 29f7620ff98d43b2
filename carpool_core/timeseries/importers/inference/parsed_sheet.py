"""The readings of one sheet, independent of its layout."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from carpool_core.common.arrays import BoolArray, DoubleArray, IntArray
from carpool_core.timeseries.importers.formats.sheet import Codes
from carpool_core.timeseries.importers.options import DateOrder, Layout
from carpool_core.timeseries.table import Measure


@dataclass(frozen=True)
class InferredSchema:
    """The detected layout and columns of a file, shown to its owner for confirmation."""

    file: str
    layout: Layout
    time: str
    sensor: str
    value: str
    time_columns: tuple[int, ...] = ()
    id_columns: tuple[int, ...] = ()
    value_columns: tuple[int, ...] = ()
    # The header and the rows below it, as text.
    first_rows: list[list[str]] = field(default_factory=list, compare=False, repr=False)


@dataclass
class ParsedSheet:
    """One sheet's readings, which the cleaning stages modify in place."""

    schema: InferredSchema
    # [row] epoch seconds: UTC where `is_utc`, otherwise naive local time.
    times: IntArray
    is_utc: BoolArray
    # [row, column]
    values: DoubleArray
    # Indices into `sensor_ids`: [row, 1] with one value column, else [1, column].
    sensor_codes: Codes
    sensor_ids: list[str]
    # Number of values in the rows dropped so far.
    dropped_count: int = 0
    id_from_filename: bool = False
    positions: dict[str, tuple[float, float]] = field(default_factory=dict)
    # Metadata taken from the file.
    measure: Measure | None = None
    units: set[str] = field(default_factory=set)
    timezone: str | None = None
    date_order: DateOrder | None = None
    # Whether `times` are still the ends of their intervals.
    has_end_times: bool = False

    def get_unique_times(self) -> IntArray:
        """Return the unique times. Adjacent duplicates are removed first, which is faster than hashing."""
        return pd.unique(self.times[np.concatenate([[True], self.times[1:] != self.times[:-1]])[: len(self.times)]])

    def filter_rows(self, row_mask: BoolArray) -> int:
        """Drop the rows outside `row_mask`, and return the number of non-NaN values dropped."""
        if row_mask.all():
            return 0
        reading_count = int(np.count_nonzero(~np.isnan(self.values[~row_mask])))
        self.dropped_count += self.values[~row_mask].size
        if len(self.sensor_codes) == len(row_mask) and self.values.shape[1] == 1:
            self.sensor_codes = self.sensor_codes[row_mask]
        self.times, self.is_utc, self.values = (self.times[row_mask], self.is_utc[row_mask], self.values[row_mask])
        return reading_count
