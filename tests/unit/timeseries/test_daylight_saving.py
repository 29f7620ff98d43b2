import random
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest

from carpool_core.common.time import to_datetime, to_datetime_index, to_local_seconds, to_seconds
from carpool_core.errors import CarpoolError

TIMEZONE = "Europe/Berlin"
DST_START, DST_END = "2024-03-31", "2024-10-27"


def build_times(day, timezone=TIMEZONE):
    return pd.date_range(day, periods=24, freq="15min", tz=timezone)


def format_rows(times, values=None):
    values = range(len(times)) if values is None else values
    return [f"{time:%Y-%m-%d %H:%M},{value}\n" for time, value in zip(times, values, strict=True)]


def assert_series_equal(table, times, values=range(24)):
    assert table.times.tolist() == [int(time.timestamp()) for time in times]
    assert table.values[:, 0].tolist() == list(values)


@pytest.mark.parametrize("day", [DST_START, DST_END])
@pytest.mark.parametrize(
    "reorder",
    [
        list,
        lambda rows: rows[::-1],
        lambda rows: sorted(rows, key=lambda row: row[:16]),
        lambda rows: rows + rows,
        lambda rows: [row for row in rows for _ in range(2)],
    ],
    ids=["forwards", "backwards", "by the clock", "file twice", "rows twice"],
)
def test_local_times_convert_to_utc_across_dst_transition(reader, day, reorder):
    result = reader("time,flow\n" + "".join(reorder(format_rows(build_times(day)))), timezone=TIMEZONE)
    assert_series_equal(result.table, build_times(day))
    assert result.missing_count == 0


def test_equal_values_in_repeated_hour_are_not_deduplicated(reader):
    result = reader("time,flow\n" + "".join(format_rows(build_times(DST_END), [0] * 24)), timezone=TIMEZONE)
    assert_series_equal(result.table, build_times(DST_END), [0] * 24)


def test_gap_in_first_fold_does_not_shift_second_fold(reader):
    rows = format_rows(build_times(DST_END))
    del rows[9]
    result = reader("time,flow\n" + "".join(rows), timezone=TIMEZONE)
    assert_series_equal(result.table, build_times(DST_END).delete(9), [n for n in range(24) if n != 9])


def test_repeated_hour_is_resolved_per_sensor(reader):
    times = build_times("2024-11-03", "America/New_York")
    rows = [f"{sensor},{row}" for row in format_rows(times) for sensor in "AB"]
    table = reader("site,time,flow\n" + "".join(rows), timezone="America/New_York").table
    assert_series_equal(table, times)
    assert table.values[:, 1].tolist() == list(range(24))


def test_repeated_hour_requires_timezone_and_ordered_rows(reader):
    rows = format_rows(build_times(DST_END))
    with pytest.raises(CarpoolError, match="--timezone"):
        reader("time,flow\n" + "".join(rows))
    shuffled = "time,flow\n" + "".join(random.Random(0).sample(rows, 24))
    with pytest.raises(CarpoolError, match="came twice"):
        reader(shuffled, timezone=TIMEZONE)
    assert reader(shuffled, timezone=TIMEZONE, duplicates="drop").get_statistics()["readings"] == 16


def test_utc_offsets_resolve_repeated_hour_in_any_row_order(reader):
    rows = [f"{time.isoformat()},{value}\n" for value, time in enumerate(build_times(DST_END))]
    assert_series_equal(reader("time,flow\n" + "".join(random.Random(0).sample(rows, 24))).table, build_times(DST_END))


def test_readings_in_skipped_hour_are_dropped_with_timezone(reader):
    content = "time,flow\n" + "".join(format_rows(build_times(DST_START, None)))
    assert reader(content).get_statistics()["readings"] == 24
    result = reader(content, timezone=TIMEZONE)
    assert (result.get_statistics()["readings"], result.missing_count) == (20, 4)


def build_daily_csv(day, values):
    return f"site,date,{','.join(f'{hour}:00' for hour in range(24))}\nA,{day},{','.join(map(str, values))}\n"


@pytest.mark.parametrize(("day", "hour_count"), [(DST_START, 23), (DST_END, 25)])
def test_dst_day_under_24_hour_header_requires_timezone(reader, day, hour_count):
    content = build_daily_csv(day, range(hour_count))
    with pytest.raises(CarpoolError, match="--timezone"):
        reader(content)
    table = reader(content, timezone=TIMEZONE, measure="flow").table
    assert_series_equal(table, pd.date_range(day, periods=hour_count, freq="h", tz=TIMEZONE), range(hour_count))


def test_daily_row_with_empty_skipped_hour_follows_header(reader):
    table = reader(build_daily_csv(DST_START, [0, 1, "", *range(2, 23)]), timezone=TIMEZONE, measure="flow").table
    assert_series_equal(table, pd.date_range(DST_START, periods=23, freq="h", tz=TIMEZONE), range(23))


def test_hourly_times_in_half_hour_timezone_round_trip(reader, store):
    times = pd.date_range("2024-01-15", periods=24, freq="h", tz="Asia/Kolkata")
    store.add_table("roads", reader("time,flow\n" + "".join(format_rows(times)), timezone="Asia/Kolkata").table)
    assert_series_equal(store.load("roads"), times)


def test_time_conversions_round_trip():
    times = np.array([int(time.timestamp()) for time in build_times(DST_END)])
    assert [to_seconds(to_datetime(time, TIMEZONE), TIMEZONE) for time in times] == times.tolist()
    assert (to_datetime_index(times, TIMEZONE) == build_times(DST_END)).all()
    assert (to_datetime_index(to_local_seconds(times, TIMEZONE), None) == build_times(DST_END).tz_localize(None)).all()
    assert to_seconds(datetime(2024, 1, 1, 1), TIMEZONE) == datetime(2024, 1, 1, tzinfo=UTC).timestamp()
