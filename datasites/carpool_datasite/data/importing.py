"""Store an imported table at its owner's request: add or replace, then enforce retention."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from carpool_core.common.text import format_count
from carpool_core.common.time import to_datetime
from carpool_core.timeseries.storage.store import ErasureFilter, ErasureResult, InsertResult, ReplacementResult
from carpool_datasite.data import import_messages, operations
from carpool_datasite.home import SiteHome

if TYPE_CHECKING:  # imports pandas, which `site policy` does not need
    from carpool_core.timeseries.importers.result import ImportResult

# Receives a description of a permanent loss, and raises to prevent it.
type ConfirmCallback = Callable[[str], None]


@dataclass(frozen=True)
class StoredImport:
    """The outcome of `store_import`."""

    dataset: str
    counts: InsertResult | ReplacementResult
    summary: str
    warnings: list[str]


def store_import(
    site: SiteHome, imported: ImportResult, dataset: str | None, *, replace: bool, confirm: ConfirmCallback
) -> StoredImport:
    """Store `imported` in `dataset` (default: its measure). `replace` overwrites its period, after `confirm`."""
    dataset, warnings = dataset or imported.table.measure, []
    counts: InsertResult | ReplacementResult
    if replace:
        counts, summary = _replace_period(site, dataset, imported, confirm)
    else:
        counts = operations.import_readings(site, dataset, imported.full_table, blank_mask=imported.blank_mask)
        summary = import_messages.describe_insertion(counts, dataset)
        if counts.kept_device_count:
            count = format_count(counts.kept_device_count, "reading")
            warnings.append(
                f"The file disagrees with the store: it has blanks for {count} from devices. "
                "They were kept; --replace removes them."
            )
    return StoredImport(dataset, counts, summary, warnings + erase_expired(site))


def _replace_period(
    site: SiteHome, dataset: str, imported: ImportResult, confirm: ConfirmCallback
) -> tuple[ReplacementResult, str]:
    table, blank_mask = imported.full_table, imported.blank_mask
    preview = operations.preview_replacement(site, dataset, table, blank_mask=blank_mask)
    start, end = (f"{to_datetime(time, table.timezone):%Y-%m-%d %H:%M}" for time in (preview.start, preview.end))
    period = f"{format_count(preview.sensor_count, 'sensor')} of {dataset} from {start} to {end}"
    if preview.changed_count or preview.removed_count:
        confirm(f"This replaces {period} permanently: {import_messages.describe_replacement(preview)}")
    result = operations.replace_readings(site, dataset, table, blank_mask=blank_mask, expected=preview)
    return result, f"Replaced {period}: {import_messages.describe_replacement(result)}"


def erase_expired(site: SiteHome) -> list[str]:
    """Enforce the policy's retention period, and return a line on the erased readings, if there are any."""
    erased = operations.enforce_retention(site)
    return [f"Erased {erased.reading_count:,} readings that are older than the policy keeps"] if erased else []


def erase_after_confirmation(
    site: SiteHome, erasure_filter: ErasureFilter, confirm: ConfirmCallback | None
) -> ErasureResult:
    """Describe what `erasure_filter` matches to `confirm`, and erase it unless the counts have changed since.

    If `confirm` is None, erase whatever matches.
    """
    if confirm is None:
        return operations.erase_readings(site, erasure_filter)
    counts = operations.preview_erasure(site, erasure_filter)
    summary = f"{format_count(counts.reading_count, 'reading')} of {format_count(counts.sensor_count, 'sensor')}"
    if counts.device_count:
        summary += f", and the registration of {format_count(counts.device_count, 'device')},"
    confirm(f"This erases {summary} permanently")
    return operations.erase_readings(site, erasure_filter, expected=counts)
