"""Layouts and faults of published counts, each with the table that it must give."""

import random

import numpy as np
import pandas as pd
import pytest

from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers.questions import ReadQuestionError

START = pd.Timestamp("2024-01-15")


def build_counts(count, seed=0):
    return np.random.default_rng(seed).integers(10, 200, count).tolist()


def to_csv(header, rows):
    return header + "\n" + "".join(",".join(map(str, row)) + "\n" for row in rows)


def build_times(count, minutes=15, start=START):
    return pd.date_range(start, periods=count, freq=f"{minutes}min")


def assert_series(result, times, values):
    table = result.provisional_table
    assert table.times.tolist() == [time.timestamp() for time in times]
    assert table.values.tolist() == [[value] for value in values]


def format_12h(hour):
    return (hour - 1) % 12 + 1


def format_half(hour):
    return "AM" if hour % 24 < 12 else "PM"


HOUR_LABELS = {
    "half of the end": lambda h: f"{format_12h(h)}:00-{format_12h(h + 1)}:00{format_half(h + 1)}",
    "half of the start": lambda h: f"{format_12h(h)}:00 - {format_12h(h + 1)}:00 {format_half(h)}",
    "both halves": lambda h: f"{format_12h(h)}{format_half(h)} to {format_12h(h + 1)}{format_half(h + 1)}".lower(),
    "no half": lambda h: f"{format_12h(h)}-{format_12h(h + 1)}",
    "API names": lambda h: f"_{format_12h(h)}_00_{format_12h(h + 1)}_00_{format_half(h + 1).lower()}",
    "start alone": lambda h: f"{format_12h(h)} {format_half(h)}",
    "hours": lambda h: f"{h:02}-{h + 1:02}",
    "hours with unit": lambda h: f"{h}-{h + 1} Uhr",
    "HHMM range": lambda h: f"HR_{h:02}00_{h + 1:02}00",
    "inclusive range": lambda h: f"{h:02}:00-{h:02}:59",
    "numbered": lambda h: f"HOR{h + 1}",
    "hour ending": lambda h: f"HE{h + 1:02}",
    "ends to 24:00": lambda h: f"{h + 1:02}:00",
    "ends to 00:00": lambda h: f"{(h + 1) % 24:02}:00",
    "HHMM ends": lambda h: f"{h + 1:02}00",
}


@pytest.mark.parametrize("style", HOUR_LABELS)
def test_hour_labels_give_each_hour_its_value(reader, style):
    counts = build_counts(48)
    rows = [["A", f"2024-01-{15 + day}", *counts[24 * day : 24 * day + 24]] for day in (0, 1)]
    content = to_csv("site,date," + ",".join(map(HOUR_LABELS[style], range(24))), rows)
    assert_series(reader(content), build_times(48, 60), counts)


def test_daytime_ranges_are_read_without_their_total(reader):
    labels, counts = [HOUR_LABELS["half of the end"](hour) for hour in range(7, 19)], build_counts(12)
    content = to_csv(f"site,date,{','.join(labels)},7AM-7PM", [["A", "2024-01-15", *counts, sum(counts)]])
    assert_series(reader(content), build_times(12, 60, "2024-01-15 07:00"), counts)


def test_ranges_in_rows_take_the_half_of_the_day_from_their_end(reader):
    counts = build_counts(24)
    rows = [["2024-01-15", HOUR_LABELS["half of the end"](hour), counts[hour]] for hour in range(24)]
    assert_series(reader(to_csv("date,time,count", rows)), build_times(24, 60), counts)


@pytest.mark.parametrize(
    "labels",
    [[f"HOR{n}" for n in range(1, 13)], [f"{n}:00" for n in range(1, 13)], [f"q{n}x{n}" for n in range(24)]],
    ids=["numbered", "clock", "unknown"],
)
def test_partial_or_unknown_day_is_refused_without_an_option(reader, labels):
    rows = [["A", f"2024-01-{day}", half, *build_counts(len(labels))] for day in (15, 16) for half in ("am", "pm")]
    with pytest.raises(CarpoolError, match="part of a day") as error:
        reader(to_csv("site,date,half," + ",".join(labels), rows))
    assert "--" not in error.value.remedy


def test_options_cannot_turn_an_hour_column_into_a_sensor_or_a_day(reader):
    counts, rows = build_counts(24), [["A", "2024-01-15", *build_counts(24)]]
    numbered = to_csv("site,date," + ",".join(map(HOUR_LABELS["numbered"], range(24))), rows)
    for options in ({"value": "HOR1"}, {"layout": "wide"}):
        assert_series(reader(numbered, **options), build_times(24, 60), counts)
    with pytest.raises(CarpoolError, match="are times of day"):
        reader(to_csv("site,date," + ",".join(map(HOUR_LABELS["hours"], range(24))), rows), layout="wide")


@pytest.mark.parametrize(
    ("header", "pattern", "offset", "options"),
    [
        ("Interval End", "%F %T", "15min", {}),
        ("endtime", "%F %T", "15min", {}),
        ("Datum,Zeit bis", "%F,%H:%M", "15min", {}),
        ("Report Date,Time Period Ending", "%FT00:00:00,%T", "14min", {}),
        ("Local Date,Local Time", "%F,%T", "14min", {}),
        ("time", "%F %T", "899s", {}),
        ("time", "%F %T", "15min", {"timestamps": "end"}),
        ("Interval End", "%F %T", "0min", {"timestamps": "start"}),
        ("start", "%F %T", "0min", {}),
    ],
)
def test_end_timestamps_become_starts(reader, header, pattern, offset, options):
    times, counts = build_times(100), build_counts(100)
    rows = zip((times + pd.Timedelta(offset)).strftime(pattern), counts, strict=True)
    assert_series(reader(to_csv(f"{header},count", rows), **options), times, counts)


@pytest.mark.parametrize("day", ["2024-03-31", "2024-10-27"])
@pytest.mark.parametrize("clock", ["new", "old"])
def test_end_timestamps_cross_daylight_saving_transitions(reader, day, clock):
    times, counts = pd.date_range(day, periods=40, freq="15min", tz="Europe/Berlin"), build_counts(40)
    step = pd.Timedelta("15min")
    ends = (times + step).tz_localize(None) if clock == "new" else times.tz_localize(None) + step
    content = to_csv("end time,count", zip(ends, counts, strict=True))
    assert_series(reader(content, timezone="Europe/Berlin"), times, counts)


@pytest.mark.parametrize(
    ("title", "format_step"),
    [
        ("interval", lambda step: step * 900),
        ("seconds since midnight", lambda step: f"{step * 900}.0"),
        ("minute of day", lambda step: step * 15),
        ("period", lambda step: step + 1),
        ("Time Interval", lambda step: step),
        ("time", lambda step: step // 4 * 10_000 + step % 4 * 1500),
    ],
)
def test_numeric_time_of_day_is_read(reader, title, format_step):
    counts = build_counts(192)
    rows = [[f"2024-01-{15 + step // 96}", format_step(step % 96), "d1", counts[step]] for step in range(192)]
    assert_series(reader(to_csv(f"day,{title},detid,flow", rows)), build_times(192), counts)


@pytest.mark.parametrize(
    "template", ["'{}'", "'{}", "\N{LEFT SINGLE QUOTATION MARK}{}\N{RIGHT SINGLE QUOTATION MARK}", '="{}"']
)
def test_quoted_timestamps_are_read(reader, template):
    times, counts = build_times(9), build_counts(9)
    rows = [[template.format(time), template.format(count)] for time, count in zip(times, counts, strict=True)]
    assert_series(reader(to_csv("time,count", rows)), times, counts)


@pytest.mark.parametrize("format_id", [lambda n: 9000 + 7 * n, lambda n: f"r-{n:x}", lambda n: n % 50])
@pytest.mark.parametrize("repeat_count", [1, 10])
def test_record_number_is_not_the_sensor(reader, format_id, repeat_count):
    times, counts = build_times(100), build_counts(100)
    rows = [[format_id(n), times[n], counts[n]] for n in range(100)]
    assert_series(reader(to_csv("_id,time,count", rows + rows[:repeat_count])), times, counts)


def test_record_number_is_not_the_sensor_in_a_file_sent_twice(reader):
    rows = [[f"r-{n}-{site}", time, site, 5] for n, time in enumerate(build_times(30)) for site in ("A", "B")]
    assert reader(to_csv("id,time,where,count", rows * 2)).table.sensor_ids == ("A", "B")


def test_fault_codes_are_judged_for_each_sensor(reader):
    dead, spiked, busy = [9999] * 60, [65535] * 9 + [30_000] + [40] * 50, [999, *range(900, 1077, 3)]
    stuck = [999] * 30 + list(range(400, 700, 10))
    result = reader(to_csv("time,dead,spiked,busy,stuck", zip(build_times(60), dead, spiked, busy, stuck, strict=True)))
    values = result.provisional_table.values
    assert np.isnan(values).sum(axis=0).tolist() == [60, 9, 0, 30]
    assert result.format_summary()["sensors"] == "3: 'spiked', 'busy' and 'stuck'"


def test_zero_speed_is_missing_only_across_the_network(reader):
    rows = zip(build_times(4), [50, 0, 0, 51], [60, 0, 61, 62], [70, "", 0, 72], strict=True)
    content = to_csv("time,A,B,C", rows)
    speeds = reader(content, measure="speed")
    assert (speeds.table.values.tolist(), speeds.missing_count) == ([[50, 60, 70], [0, 61, 0], [51, 62, 72]], 3)
    assert reader(content, measure="flow").table.reading_count == 11


@pytest.mark.parametrize(("minutes", "interval"), [(60, 15), (1440, 60), (5, 10)])
def test_interval_option_cannot_contradict_the_times(reader, minutes, interval):
    times = build_times(7, minutes).delete(3)
    with pytest.raises(CarpoolError, match="Leave out --interval"):
        reader(to_csv("time,count", zip(times, build_counts(6), strict=True)), interval=interval)


@pytest.mark.parametrize("options", [{}, {"interval": 5}])
def test_mixed_intervals_are_refused_without_an_option(reader, options):
    rows = [[time, "A", 5] for time in build_times(200, 5)] + [[time, "B", 60] for time in build_times(16, 60)]
    with pytest.raises(CarpoolError, match="'B' reports every 60 min") as error:
        reader(to_csv("time,site,count", rows), **options)
    assert "--" not in error.value.remedy


@pytest.mark.parametrize("options", [{}, {"interval": 5}])
@pytest.mark.parametrize(
    "get_offset",
    [lambda step, _: step // 40 * 60, lambda step, _: step, lambda step, _: -step, lambda _, sensor: 60 * sensor],
    ids=["jumps", "slow clock", "fast clock", "phase per sensor"],
)
def test_drifting_offset_keeps_the_interval_and_every_reading(reader, get_offset, options):
    times, counts = build_times(120, 5), build_counts(120)
    rows = [
        [time + pd.Timedelta(seconds=get_offset(n, s)), f"s{s}", counts[n]]
        for n, time in enumerate(times)
        for s in range(3)
    ]
    table = reader(to_csv("time,site,count", rows), **options).table
    assert (table.interval, table.times[0], table.values.T.tolist()) == (300, START.timestamp(), [counts] * 3)


@pytest.mark.parametrize(
    ("total_id", "part_ids"),
    [("K9", ["K9 in", "K9 out"]), ("Bridge Total", ["Bridge East", "Bridge West"]), ("100", ["101", "102", "103"])],
)
@pytest.mark.parametrize("layout", ["wide", "long"])
def test_total_beside_its_parts_is_left_out(reader, total_id, part_ids, layout):
    parts = pd.DataFrame({name: build_counts(50, seed) for seed, name in enumerate(part_ids)}, build_times(50))
    frame = parts.assign(**{total_id: parts.sum(axis=1), "Mill": build_counts(50, 9)}).rename_axis("time")
    frame = frame if layout == "wide" else frame.melt(ignore_index=False, var_name="site", value_name="count")
    result = reader(frame.to_csv(), measure="flow")
    assert (sorted(result.table.sensor_ids), result.missing_count) == (sorted([*part_ids, "Mill"]), 0)


def test_proportional_sensors_are_not_totals(reader):
    rows = [[time, count, 2 * count, 3 * count] for time, count in zip(build_times(50), build_counts(50), strict=True)]
    assert reader(to_csv("time,A,B,C", rows), measure="flow").table.sensor_ids == ("A", "B", "C")


@pytest.mark.parametrize("stray_time", ["2060-01-01 00:00", "2160-01-01 00:07", "1970-01-01 00:00"])
def test_stray_timestamp_is_dropped(reader, stray_time):
    times, counts = build_times(30), build_counts(30)
    result = reader(to_csv("time,count", [*zip(times, counts, strict=True), (stray_time, 5)]))
    assert_series(result, times, counts)
    assert result.missing_count == 1


def test_surveys_years_apart_are_kept(reader):
    times = build_times(30, 60).union(build_times(12, 60, "2019-05-06 07:00"))
    assert reader(to_csv("time,count", zip(times, build_counts(42), strict=True))).table.reading_count == 42


@pytest.mark.parametrize("other_id", ["main st", "Main\N{NO-BREAK SPACE}St", "Main  St"])
def test_ids_that_differ_only_in_spelling_are_refused(reader, other_id):
    rows = [[time, sensor, 5] for time in build_times(3) for sensor in ("Main St", other_id)]
    with pytest.raises(CarpoolError, match="letter case"):
        reader(to_csv("time,site,count", rows))


@pytest.mark.parametrize(("pattern", "mean_gap"), [("%F %T", 40), ("%F %T", 4), ("%F %H:%M", 15)])
def test_row_per_vehicle_is_refused_without_an_option(reader, pattern, mean_gap):
    rng = random.Random(0)
    seconds = np.cumsum([1 + rng.expovariate(1 / mean_gap) for _ in range(400)])
    times = (START + pd.to_timedelta(seconds, "s")).strftime(pattern)
    with pytest.raises(CarpoolError, match="per vehicle") as error:
        reader(to_csv("time,speed", [[time, rng.randint(20, 70)] for time in times]))
    assert "--" not in error.value.remedy


def test_question_offers_only_choices_that_fit_the_file(reader):
    rows = [[time, site, 5, 7] for time in build_times(3) for site in "AB"]
    content = to_csv("time,site,cars,bikes", rows)
    with pytest.raises(ReadQuestionError) as error:
        reader(content)
    assert (error.value.choices, "--layout" in error.value.remedy) == ({"value": ["cars", "bikes"]}, False)
    assert error.value.first_rows[:2] == [["time", "site", "cars", "bikes"], ["2024-01-15 00:00:00", "A", "5", "7"]]
    assert reader(content, value="cars").sum == 30


def test_suggested_wide_layout_leaves_out_totals_and_weather(reader):
    content = to_csv("time,Speed Street,Elm Road,Total,temperature", [[time, 1, 2, 9, 20] for time in build_times(3)])
    with pytest.raises(ReadQuestionError, match="--layout wide"):
        reader(content)
    assert reader(content, layout="wide", measure="flow").table.sensor_ids == ("Speed Street", "Elm Road")


def test_missed_time_of_day_is_answered_with_time_not_duplicates(reader):
    counts = build_counts(48)
    content = to_csv("date,tod,count", [[f"2024-01-{15 + n // 24}", n % 24, counts[n]] for n in range(48)])
    with pytest.raises(ReadQuestionError, match=r"--time DATE\+TIME") as error:
        reader(content)
    assert "--duplicates" not in error.value.remedy
    assert_series(reader(content, time="date+tod"), build_times(48, 60), counts)


def test_shared_sensor_id_is_answered_with_the_column_that_separates_it(reader):
    rows = [
        [time, site, "A1", (count + offset) % 7, direction, count + offset]
        for time, count in zip(build_times(20, 60), build_counts(20), strict=True)
        for site in (51, 52)
        for direction, offset in (("N", 0), ("S", 1))
    ]
    content = to_csv("time,count_point_id,road_name,occupancy,direction,volume", rows)
    with pytest.raises(ReadQuestionError, match=r"--sensor 'count_point_id\+direction', or --duplicates sum") as error:
        reader(content)
    result = reader(content, sensor=error.value.choices["sensor"][0])
    assert (result.table.sensor_ids, result.sum) == (("51/N", "51/S", "52/N", "52/S"), sum(row[-1] for row in rows))
    summed = reader(content, duplicates="sum")
    assert (summed.table.sensor_ids, summed.sum) == (("51", "52"), result.sum)


def test_unknown_labels_of_a_whole_day_are_not_taken_for_sensors(reader):
    rows = [[f"2024-01-{day}", *build_counts(24, day)] for day in (15, 16)]
    content = to_csv("date," + ",".join(f"q{n}x{n}" for n in range(24)), rows)
    with pytest.raises(ReadQuestionError, match="If they are times of day"):
        reader(content)
    assert reader(content, layout="wide").get_statistics()["sensors"] == 24
