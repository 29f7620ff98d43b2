"""List a site's datasets with their suspect readings."""

from dataclasses import asdict
from typing import Any

from carpool_core.common.time import to_datetime
from carpool_core.forecasting import suspect
from carpool_datasite.home import SiteHome

# Only the latest this many values of a dataset are searched for suspect readings.
_MAX_CHECKED_CELLS = 20_000_000


def list_dataset_records(site: SiteHome) -> tuple[list[dict[str, Any]], list[str]]:
    """Return each dataset's `site datasets --json` record, and notes that name the suspect readings."""
    records, notes = [], []
    for dataset in site.store.list_datasets():
        times = dataset.start, dataset.end
        start, end = (None if time is None else to_datetime(time, dataset.timezone).isoformat() for time in times)
        checked_start = (dataset.end or 0) - _MAX_CHECKED_CELLS // max(1, dataset.sensors) * dataset.interval
        table = site.store.load(dataset.name, start=max(checked_start, dataset.start or 0))
        suspect_mask = suspect.find_suspect_readings(table)
        is_partial = checked_start > (dataset.start or 0)
        scope = f" since {to_datetime(checked_start, dataset.timezone):%Y-%m-%d}" if is_partial else ""
        notes += [f"{dataset.name}{scope}: {line}" for line in suspect.describe_suspect_readings(table, suspect_mask)]
        records.append(asdict(dataset) | {"start": start, "end": end, "suspect": int(suspect_mask.sum())})
    return records, notes
