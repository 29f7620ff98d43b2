"""Import, replacement, erasure and retention of a site's readings. Each operation is logged before it runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import UTC, datetime, time

from carpool_core.common.arrays import BoolArray
from carpool_core.common.serialization import check_name
from carpool_core.common.time import to_datetime, to_seconds
from carpool_core.errors import CarpoolError
from carpool_core.identity.audit_events import (
    AuditEvent,
    DataChangeFailed,
    ReadingsAdded,
    ReadingsAdding,
    ReadingsErased,
    ReadingsReplaced,
    ReadingsReplacing,
)
from carpool_core.timeseries.ids import normalize_id
from carpool_core.timeseries.storage.batches import find_device_spellings
from carpool_core.timeseries.storage.datasets import is_fleet
from carpool_core.timeseries.storage.store import ErasureFilter, ErasureResult, InsertResult, ReplacementResult
from carpool_core.timeseries.table import ReadingTable
from carpool_datasite.home import LoadedPolicy, SiteHome
from carpool_datasite.models.scores import delete_scores
from carpool_policy.evaluator import get_retention_start


class ErasureChangedError(CarpoolError):
    """An erasure matches other counts than the owner confirmed."""

    def __init__(self) -> None:
        super().__init__(
            "The matching readings changed after the preview, so nothing was erased",
            "Check the new count. If a device keeps sending, remove it first or give an end time",
        )


@contextmanager
def log_change(site: SiteHome, intent: AuditEvent) -> Iterator[None]:
    """Log `intent`, and log its failure if the block raises. The caller must hold the decision lock."""
    site.log.append(intent)
    try:
        yield
    except BaseException:
        site.log.append(DataChangeFailed(action=intent.kind))  # without the cause, which may name ids and values
        raise


def import_readings(
    site: SiteHome, dataset: str, table: ReadingTable, *, blank_mask: BoolArray | None = None
) -> InsertResult:
    """Insert `table` into `dataset` as `ReadingStore.add_table` does, and log the intent and the outcome."""
    check_name(dataset, "a dataset")
    intent = ReadingsAdding(dataset=dataset, sensors=len(table.sensor_ids), readings=table.reading_count)
    with site.lock_decisions_and_notify():
        with log_change(site, intent):
            result = site.store.add_table(dataset, table, blank_mask)
        site.log.append(ReadingsAdded(dataset=dataset, readings=result.new_count, unchanged=result.unchanged_count))
    return result


def preview_replacement(
    site: SiteHome, dataset: str, table: ReadingTable, *, blank_mask: BoolArray | None = None
) -> ReplacementResult:
    """Count what `replace_readings` would add, change and remove."""
    check_name(dataset, "a dataset")
    return site.store.preview_replacement(dataset, table, blank_mask)


def replace_readings(
    site: SiteHome,
    dataset: str,
    table: ReadingTable,
    *,
    blank_mask: BoolArray | None = None,
    expected: ReplacementResult | None = None,
) -> ReplacementResult:
    """Log and run `ReadingStore.replace_table`. Running studies discard their snapshots, as after an erasure.

    Raise CarpoolError if the counts differ from `expected`, the preview that the owner confirmed.
    """
    with site.lock_decisions_and_notify():
        preview = preview_replacement(site, dataset, table, blank_mask=blank_mask)
        if expected not in (None, preview):
            raise CarpoolError("The stored readings changed after the preview, so nothing was replaced", "Try again")
        start, end = (str(to_datetime(seconds, table.timezone)) for seconds in (preview.start, preview.end))
        with log_change(site, ReadingsReplacing(dataset=dataset, sensors=preview.sensor_count, start=start, end=end)):
            if preview.changed_count or preview.removed_count:
                _delete_derived_files(site)
            result = site.store.replace_table(dataset, table, blank_mask)
        counts = {"added": result.added_count, "changed": result.changed_count, "removed": result.removed_count}
        site.log.append(ReadingsReplaced(dataset=dataset, **counts))
    return result


def preview_erasure(site: SiteHome, erasure_filter: ErasureFilter) -> ErasureResult:
    """Count what `erase_readings` would delete.

    Raise CarpoolError if the filter is empty, names an unknown sensor or matches nothing.
    """
    if erasure_filter == ErasureFilter():
        raise CarpoolError("Nothing was chosen to erase", "Name a dataset, a sensor, a device or a period")
    if erasure_filter.sensors:
        stored = {sensor for dataset in site.store.get_schemas() for sensor in site.store.get_sensor_ids(dataset)}
        if unknown := [sensor for sensor in erasure_filter.sensors if sensor not in stored]:
            raise CarpoolError(f"There is no sensor {unknown[0]!r}, so nothing was erased", "Check its spelling")
    if not (matches := site.store.preview_erasure(erasure_filter)):
        raise CarpoolError(
            "No stored reading matches, so nothing was erased",
            "Check the spelling and the dates against `carpool site datasets`",
        )
    return matches


def erase_readings(
    site: SiteHome, erasure_filter: ErasureFilter, *, expected: ErasureResult | None = None
) -> ErasureResult:
    """Log and delete the matching readings. Running studies discard their snapshots before their next step.

    Raise ErasureChangedError if the counts differ from `expected`, the preview that the owner confirmed.
    """
    with site.lock_decisions_and_notify():
        if expected not in (None, matches := preview_erasure(site, erasure_filter)):
            raise ErasureChangedError
        return _log_and_erase(site, erasure_filter, matches, initiator="owner")


def get_retention_filter(policy: LoadedPolicy, now: datetime | None = None) -> ErasureFilter | None:
    """Return a filter for readings older than `data.keep_days` at `now` (default: the clock), or None if unset."""
    retention_start = get_retention_start(policy.pseudonymized, (now or datetime.now(UTC)).date())
    return ErasureFilter(end=datetime.combine(retention_start, time())) if retention_start else None


def load_retention_filter(site: SiteHome) -> ErasureFilter | None:
    """Return the active policy's retention filter, or None. The caller must hold the decision lock."""
    # Also without a policy: the retention loop's calls keep the trusted time current.
    site.log.clock.find_jump()
    try:
        site.read_policy()
    except CarpoolError:
        return None  # without a valid policy the retention period is unknown, so nothing expires
    policy = site.get_active_policy()
    return get_retention_filter(policy, site.log.clock.get_trusted_time()) if policy.original.data.keep_days else None


def get_retention_cutoff(site: SiteHome, timezone: str | None) -> int | None:
    """Return the end of `load_retention_filter` in epoch seconds, reading it in `timezone`, or None."""
    retention_filter = load_retention_filter(site)
    return to_seconds(retention_filter.end, timezone) if retention_filter and retention_filter.end else None


def enforce_retention(site: SiteHome) -> ErasureResult | None:
    """Erase expired readings. Return None if there are none or the policy cannot be read."""
    with site.lock_decisions():
        if (expired := load_retention_filter(site)) and (matches := site.store.preview_erasure(expired)):
            return _log_and_erase(site, expired, matches, initiator="retention")
        return None


def _log_and_erase(site: SiteHome, criteria: ErasureFilter, matches: ErasureResult, initiator: str) -> ErasureResult:
    fields = asdict(criteria) | {"sensors": tuple(map(site.keys.pseudonymize, criteria.sensors))}
    fields = {key: str(value) if isinstance(value, datetime) else value for key, value in fields.items() if value}
    fields |= {"by": initiator, "readings": matches.reading_count}
    if criteria.device is not None:
        with site.store.database.begin_read() as db:
            devices = find_device_spellings(db, criteria.device)
            if any(is_fleet(db, device.dataset_id) for device in devices):
                del fields["readings"]
        fields["device"] = site.keys.pseudonymize(criteria.device)
        if not (criteria.sensors or criteria.start or criteria.end):
            fields["normalized_device"] = site.keys.pseudonymize(normalize_id(criteria.device))
            if other_names := [device.name for device in devices if device.name != criteria.device]:
                fields["other_spellings"] = tuple(map(site.keys.pseudonymize, other_names))
    with log_change(site, ReadingsErased.model_validate(fields)):
        _delete_derived_files(site)
        return site.store.erase(criteria)


def _delete_derived_files(site: SiteHome) -> None:
    """Delete the models' scores and the saved output of failed workers, which may reveal readings."""
    delete_scores(site)
    for study_store in site.list_all_study_stores():
        if study_store.worker_output_path.exists():
            study_store.worker_output_path.unlink()
