"""Descriptions of an import's outcome, shared by the command line and the console."""

from carpool_core.common.text import format_count
from carpool_core.forecasting import suspect
from carpool_core.timeseries.storage.store import InsertResult, ReplacementResult
from carpool_core.timeseries.table import ReadingTable


def describe_insertion(result: InsertResult, dataset: str) -> str:
    """Return a sentence, without its period, on the readings that were new to `dataset` and those that were not."""
    unchanged_text = f"; {result.unchanged_count:,} were there already" if result.unchanged_count else ""
    return f"Added {format_count(result.new_count, 'reading')} to {dataset}{unchanged_text}"


def describe_replacement(result: ReplacementResult) -> str:
    """Return the number of readings with each outcome, as a phrase."""
    device_text = f" ({result.device_reading_count:,} of them from devices)" if result.device_reading_count else ""
    return (
        f"{format_count(result.changed_count, 'reading')} changed and {result.removed_count:,} removed{device_text}, "
        f"{result.added_count:,} added, {result.unchanged_count:,} the same"
    )


def describe_suspect_readings(table: ReadingTable) -> list[str]:
    """Return lines that name the sensors and periods of `table` with suspect readings; empty if there are none."""
    return suspect.describe_suspect_readings(table, suspect.find_suspect_readings(table))
