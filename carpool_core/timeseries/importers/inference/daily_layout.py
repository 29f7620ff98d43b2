"""The daily layout: conversion of one row per sensor and day to one row per reading."""

from datetime import timedelta

import numpy as np

from carpool_core.common.arrays import DoubleArray, IntArray
from carpool_core.common.time import DAY, to_datetime, to_local_seconds, to_seconds
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers.formats.sheet import Sheet
from carpool_core.timeseries.importers.inference.parsed_sheet import ParsedSheet
from carpool_core.timeseries.importers.inference.slot_columns import SlotColumns
from carpool_core.timeseries.importers.notes import quote_text
from carpool_core.timeseries.importers.options import ReadOptions
from carpool_core.timeseries.importers.parsers.times_of_day import SLOT_COUNTS
from carpool_core.timeseries.importers.questions import ReadQuestionError

# Together these cover the most common daylight saving transition dates.
_DST_TIMEZONES = ("Europe/Berlin", "America/New_York", "Australia/Sydney", "Pacific/Auckland")


def unpivot_daily_rows(parsed: ParsedSheet, slots: SlotColumns, sheet: Sheet, options: ReadOptions) -> None:
    """Reshape `parsed` in place from one row per day to one row per reading."""
    slot_count, width = len(slots.times.seconds), parsed.values.shape[1]
    times = np.zeros(parsed.values.shape, np.int64)
    times[:, :slot_count] = parsed.times[:, None] + slots.times.seconds
    is_utc = np.zeros(times.shape, bool)
    is_utc[:, :slot_count] = slots.times.is_utc
    exists = np.broadcast_to(np.arange(width) < slot_count, times.shape).copy()

    step = DAY // slot_count
    is_full_day = not slots.has_dates and slot_count in SLOT_COUNTS and (np.diff(slots.times.seconds) == step).all()
    order = np.argsort(parsed.times, kind="stable")
    days, starts = np.unique(parsed.times[order], return_index=True)
    for day, rows in zip(days.tolist(), np.split(order, starts[1:]), strict=False):
        values = parsed.values[rows]
        if is_full_day and (length := _count_dst_slots(values, day, slot_count, sheet.name, options.timezone)):
            midnight = to_seconds(to_datetime(day, None), options.timezone)
            times[rows] = midnight + slots.times.seconds[0] + step * np.arange(width)
            is_utc[rows], exists[rows] = True, np.arange(width) < length
            sheet.notes.append(
                f"{sheet.name}: {to_datetime(day, None).date()} has {length * step // 3600} hours, "
                "so its values are counted on from midnight, whatever the header says"
            )
        elif not np.isnan(values[:, slot_count:]).all():
            raise CarpoolError(
                f"In {sheet.name}, a row for {to_datetime(day, None).date()} has more values than the header "
                f"has times, which end at {quote_text(sheet.header[slots.columns[slot_count - 1]])}",
                "If the clocks went back that day, pass --timezone; otherwise name every column",
            )
    parsed.times, parsed.is_utc = times[exists], is_utc[exists]
    parsed.sensor_codes = np.broadcast_to(parsed.sensor_codes, times.shape)[exists][:, None]
    parsed.values = parsed.values[exists][:, None]


def _get_day_seconds(day: int, timezone: str) -> int:
    midnight = to_datetime(day, None)
    return to_seconds(midnight + timedelta(days=1), timezone) - to_seconds(midnight, timezone)


def _count_dst_slots(values: DoubleArray, day: int, slot_count: int, name: str, timezone: str | None) -> int | None:
    """Return the value count of a 23- or 25-hour day whose values are contiguous, else None.

    Raise CarpoolError for a contiguous 23-hour day if `timezone` is None.
    """
    filled_columns = np.flatnonzero(~np.isnan(values).all(axis=0))
    value_count = int(filled_columns[-1]) + 1 if len(filled_columns) else slot_count
    if value_count == slot_count:
        return None
    for zone in [timezone] if timezone else _DST_TIMEZONES:
        if _get_day_seconds(day, zone) * slot_count != value_count * DAY:
            continue
        if value_count > slot_count:
            return value_count if timezone else None
        # If the skipped hour is empty, the other values already match the header.
        if np.isnan(values[:, _find_skipped_slots(day, slot_count, zone)]).all():
            continue
        if timezone:
            return value_count
        raise ReadQuestionError(
            f"In {name}, {to_datetime(day, None).date()} has 23 hours of values under a 24-hour header, "
            "and clocks went forward that day",
            f"Pass the sensors' --timezone, such as {zone}, so that each value gets its right hour",
            timezone=[],
        )
    return None


def _find_skipped_slots(day: int, slot_count: int, timezone: str) -> IntArray:
    offsets = DAY // slot_count * np.arange(slot_count)
    local_times = to_local_seconds(to_seconds(to_datetime(day, None), timezone) + offsets, timezone)
    return np.flatnonzero(~np.isin(day + offsets, local_times))
