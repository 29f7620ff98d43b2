"""What an erasure selects, and its resolution to datasets, devices and epoch seconds."""

from dataclasses import dataclass
from datetime import datetime
from sqlite3 import Connection

from carpool_core.common.time import to_seconds
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.storage import blocks
from carpool_core.timeseries.storage.batches import find_device_spellings
from carpool_core.timeseries.storage.datasets import Dataset, get_dataset, list_datasets
from carpool_core.timeseries.storage.h3_aggregation import Fleet, find_fleet


@dataclass(frozen=True)
class ErasureFilter:
    """Matches the readings that meet every condition that is set, with start <= time < end.

    A naive datetime is in each dataset's own time zone. A vehicle's name also matches its other spellings.
    """

    dataset: str | None = None
    sensors: tuple[str, ...] = ()
    device: str | None = None
    start: datetime | None = None
    end: datetime | None = None


@dataclass(frozen=True)
class DatasetFilter:
    """An ErasureFilter resolved for one dataset; `start` and `end` are epoch seconds."""

    dataset: Dataset
    fleet: Fleet | None
    sensors: tuple[str, ...]
    device_id: int | None
    start: int
    end: int

    @property
    def is_unbounded(self) -> bool:
        """Whether the filter matches every time."""
        return (self.start, self.end) == (blocks.MIN_TIMESTAMP, blocks.MAX_TIMESTAMP)

    @property
    def has_all_sensors(self) -> bool:
        """Whether the filter matches every sensor and device."""
        return not self.sensors and self.device_id is None


def resolve_filter(db: Connection, erasure_filter: ErasureFilter) -> list[DatasetFilter]:
    """Return a filter for each selected dataset and device; raise CarpoolError for an invalid name or period."""
    selected = list_datasets(db) if erasure_filter.dataset is None else [get_dataset(db, erasure_filter.dataset)]
    # A fleet's two datasets derive from the same points, so either name selects both.
    datasets = {fleet.speeds if (fleet := find_fleet(db, dataset.id)) else dataset for dataset in selected}
    targets: list[tuple[Dataset, int | None]] = [(dataset, None) for dataset in sorted(datasets)]
    if erasure_filter.device is not None:
        devices = find_device_spellings(db, erasure_filter.device)
        targets = [(dataset, row.id) for dataset, _ in targets for row in devices if row.dataset_id == dataset.id]
    scopes = []
    for dataset, device_id in targets:
        start = _resolve_bound(erasure_filter.start, dataset, blocks.MIN_TIMESTAMP)
        end = _resolve_bound(erasure_filter.end, dataset, blocks.MAX_TIMESTAMP)
        if start > end:
            raise CarpoolError("The period ends before it starts", "Give the earlier time first")
        scopes.append(DatasetFilter(dataset, find_fleet(db, dataset.id), erasure_filter.sensors, device_id, start, end))
    return scopes


def _resolve_bound(bound: datetime | None, dataset: Dataset, default: int) -> int:
    return default if bound is None else to_seconds(bound, dataset.timezone) + bool(bound.microsecond)
