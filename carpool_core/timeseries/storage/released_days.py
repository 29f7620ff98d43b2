"""A fleet's released days: stored, because drawing one again after a withdrawal would show when that driver worked."""

from collections.abc import Callable, Iterable, Sequence
from datetime import date, datetime, time, timedelta
from sqlite3 import Connection
from typing import NamedTuple

import h3
import numpy as np
from numpy.typing import NDArray

from carpool_core.common.time import to_datetime, to_seconds
from carpool_core.timeseries.ids import normalize_id
from carpool_core.timeseries.storage import blocks
from carpool_core.timeseries.storage.database import Database
from carpool_core.timeseries.storage.datasets import Dataset
from carpool_core.timeseries.storage.h3_aggregation import Fleet, find_fleet

# A released day. `cell` is an H3 index, and `speed_sum` is in km/h from the center of the clipping range.
RELEASED_DTYPE = np.dtype([("time", "<i8"), ("cell", "<i8"), ("count", "<i4"), ("speed_sum", "<i4")])
type ReleasedCells = NDArray[np.void]
# Vehicle, slot start in epoch seconds, H3 cell, number of points with a speed, and the sum of those in km/h.
type Visits = Sequence[tuple[int, int, str, int, float]]


class ReleasedDays(NamedTuple):
    """The released days of `fleet` under one set of privacy `parameters`."""

    database: Database
    fleet: Fleet
    parameters: str

    def list_point_days(self) -> list[date]:
        """Return the local days on which a slot with GPS points starts, in order."""
        days, start = [], blocks.MIN_TIMESTAMP
        query = "SELECT min(slot) FROM points WHERE fleet = ? AND slot >= ?"
        with self.database.begin_read() as db:
            while (slot := db.execute(query, (self.fleet.speeds.id, start)).fetchone()[0]) is not None:
                days.append(self._get_day(slot))
                start = max(slot + 1, self.get_bounds(days[-1])[1])
        return days

    def get_releases(self, *, with_cells: bool = False) -> dict[date, str]:
        """Return the release id of each reserved day, or only of those drawn `with_cells`."""
        query = "SELECT start, release FROM released_days WHERE fleet = ? AND parameters = ? AND (? OR length(data))"
        with self.database.begin_read() as db:
            rows = db.execute(query, (self.fleet.speeds.id, self.parameters, not with_cells)).fetchall()
        return {self._get_day(start): release for start, release in rows}

    def reserve_days(self, releases: Iterable[tuple[date, str]]) -> None:
        """Record the release id of each day that has none, so that the day is drawn once."""
        rows = [(self.fleet.speeds.id, *self.get_bounds(day), self.parameters, release) for day, release in releases]
        with self.database.begin_write() as db:
            db.executemany("INSERT OR IGNORE INTO released_days VALUES (?, ?, ?, ?, ?, NULL)", rows)

    def load_or_draw(self, day: date, release: str, draw: Callable[[Visits, int], bytes]) -> bytes:
        """Return the stored `release` of `day`, first storing `draw(visits, day_start)` if it is only reserved.

        Return no bytes if the day was erased.
        """
        (start, end), fleet_id = self.get_bounds(day), self.fleet.speeds.id
        where, key = "fleet = ? AND start = ? AND release = ?", (fleet_id, start, release)
        # One transaction, so that a driver whose withdrawal has returned is in no later draw.
        with self.database.begin_write() as db:
            data: bytes | None
            (data,) = db.execute(f"SELECT data FROM released_days WHERE {where}", key).fetchone() or (b"",)
            if data is None:
                data = draw(_load_visits(db, fleet_id, start, end), start)
                db.execute(f"UPDATE released_days SET data = ? WHERE {where}", (data, *key))
        return data

    def get_bounds(self, day: date) -> tuple[int, int]:
        """Return the start of the local `day` and of the next, in epoch seconds."""
        midnight, timezone = datetime.combine(day, time()), self.fleet.speeds.timezone
        return to_seconds(midnight, timezone), to_seconds(midnight + timedelta(days=1), timezone)

    def _get_day(self, seconds: int) -> date:
        return to_datetime(seconds, self.fleet.speeds.timezone).date()


def _load_visits(db: Connection, fleet_id: int, start: int, end: int) -> Visits:
    # A store from format version 1 can hold one vehicle under several spellings, which must count as one.
    first_ids: dict[str, int] = {}
    devices = db.execute("SELECT id, name FROM devices WHERE dataset = ?", (fleet_id,))
    vehicles = {device: first_ids.setdefault(normalize_id(name), device) for device, name in devices}
    query = """SELECT device, slot, cell, count(*), sum(speed) FROM points
               WHERE fleet = ? AND slot >= ? AND slot < ? AND speed NOT NULL GROUP BY slot, cell, device"""
    rows = db.execute(query, (fleet_id, start, end))
    return [(vehicles[device], slot, cell, count, speed_sum) for device, slot, cell, count, speed_sum in rows]


def open_released_days(database: Database, dataset_id: int, parameters: str) -> ReleasedDays | None:
    """Return the released days of the fleet that owns the dataset, or None if no fleet does."""
    with database.begin_read() as db:
        fleet = find_fleet(db, dataset_id)
    return ReleasedDays(database, fleet, parameters) if fleet else None


def erase_released_days(
    db: Connection, dataset: Dataset, start: int, end: int, cells: tuple[str, ...], *, erase: bool = True
) -> int:
    """Count or delete the released values in [start, end) that cover any of `cells`, or all if there are none.

    `dataset` holds the fleet's speeds. A day that is erased as a whole counts at least 1, and can be released anew.
    """
    parents = [
        h3.str_to_int(h3.cell_to_parent(cell)) for cell in cells if h3.is_valid_cell(cell) and h3.get_resolution(cell)
    ]
    query = "SELECT rowid, start, end, data FROM released_days WHERE fleet = ? AND end > ? AND start < ?"
    count = 0
    for row_id, day_start, day_end, data in db.execute(query, (dataset.id, start, end)).fetchall():
        released = np.frombuffer(data or b"", RELEASED_DTYPE)
        if not cells and start <= day_start and day_end <= end:
            count += max(1, len(released))
            if erase:
                db.execute("DELETE FROM released_days WHERE rowid = ?", (row_id,))
            continue
        mask = (released["time"] + dataset.interval > start) & (released["time"] < end)
        mask &= np.isin(released["cell"], parents) if cells else True
        count += int(np.count_nonzero(mask))
        if erase and mask.any():
            db.execute("UPDATE released_days SET data = ? WHERE rowid = ?", (released[~mask].tobytes(), row_id))
    return count
