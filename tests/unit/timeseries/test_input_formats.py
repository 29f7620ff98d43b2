"""The same readings give the same table in every supported layout and file format."""

import gzip
import random
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pytest

from carpool_core.common.time import to_seconds
from carpool_core.timeseries.importers.options import ReadOptions
from carpool_core.timeseries.importers.readings import read_readings

SENSOR_IDS = ("007", "0970", "1e3")
TIMESTAMPS = [datetime(2024, 1, 12) + timedelta(minutes=15 * step) for step in range(192)]
VALUES = np.array([[(7 * row + 31 * column) % 1200 / 10 for column in range(3)] for row in range(192)])
VALUES[5, 1] = np.nan


def format_cell(value):
    return "" if np.isnan(value) else f"{value:g}"


def build_long_rows(format_time=str):
    return [
        [format_time(timestamp), sensor, format_cell(value)]
        for timestamp, row in zip(TIMESTAMPS, VALUES, strict=True)
        for sensor, value in zip(SENSOR_IDS, row, strict=True)
    ]


def build_wide_rows(format_time=str):
    return [[format_time(timestamp), *map(format_cell, row)] for timestamp, row in zip(TIMESTAMPS, VALUES, strict=True)]


def build_daily_rows():
    return [
        [sensor, str(TIMESTAMPS[start].date()), *map(format_cell, VALUES[start : start + 96, column])]
        for start in (0, 96)
        for column, sensor in enumerate(SENSOR_IDS)
    ]


TIMES_OF_DAY = [f"{timestamp.hour}:{timestamp.minute:02}" for timestamp in TIMESTAMPS[:96]]
LAYOUTS = {
    "long": [["timestamp", "sensor_id", "speed"], *build_long_rows()],
    "wide": [["timestamp", *SENSOR_IDS], *build_wide_rows()],
    "daily": [["sensor", "date", *TIMES_OF_DAY], *build_daily_rows()],
}


def to_csv(rows, separator=",", end="\n"):
    return "".join(separator.join(row) + end for row in rows)


def assert_expected_table(result):
    table = result.table
    order = [table.sensor_ids.index(sensor) for sensor in SENSOR_IDS]
    assert len(table.sensor_ids) == 3
    assert table.times.tolist() == [to_seconds(timestamp, None) for timestamp in TIMESTAMPS]
    np.testing.assert_array_equal(table.values[:, order], VALUES.astype(np.float32))
    assert (table.interval, result.missing_count, result.sum) == (900, 1, round(np.nansum(VALUES), 1))


def shuffle_rows(rows):
    return [rows[0], *random.Random(0).sample(rows[1:], len(rows) - 1)]


def use_decimal_commas(rows):
    return [[field.replace(".", ",") for field in row] for row in rows]


def quote_fields(rows):
    return [[f'"{field}"' for field in row] for row in rows]


SERIALIZERS = {
    "plain": to_csv,
    "semicolons": lambda rows: to_csv(rows, ";"),
    "tabs": lambda rows: to_csv(rows, "\t"),
    "bars": lambda rows: to_csv(rows, "|"),
    "spaces": lambda rows: to_csv(quote_fields(rows), " "),
    "space after comma": lambda rows: to_csv(quote_fields(rows), ", "),
    "decimal commas": lambda rows: to_csv(use_decimal_commas(rows), ";"),
    "quoted decimal commas": lambda rows: to_csv(quote_fields(use_decimal_commas(rows))),
    "decimal commas under titles": lambda rows: "A, B, C\nD, E\n" + to_csv(use_decimal_commas(rows), ";"),
    "byte-order mark": lambda rows: "\ufeff" + to_csv(quote_fields(rows), end="\r\n"),
    "old Mac line ends": lambda rows: to_csv(rows, end="\r"),
    "no last line end": lambda rows: to_csv(rows).rstrip("\n"),
    "titles": lambda rows: "Road counts\nFrom,2024-01-12\nSites,3\n\n" + to_csv(rows),
    "a dated title": lambda rows: "2024-02-01 10:00,export,3\n" + to_csv(rows),
    "comments": lambda rows: "sep=,\n# Exported: 2024-02-01 10:00\n" + to_csv(rows) + "# end, 3 sensors\n",
    "empty rows": lambda rows: "\n" + to_csv(rows, end="\n\n") + ",,\n",
    "trailing separator": lambda rows: to_csv(rows, end=",\n"),
    "trailing separator under the header only": lambda rows: to_csv(rows[:1]) + to_csv(rows[1:], end=",\n"),
    "capitals": lambda rows: to_csv([[t if t in SENSOR_IDS else t.upper() for t in rows[0]], *rows[1:]]),
    "shuffled": lambda rows: to_csv(shuffle_rows(rows)),
    "sent twice": lambda rows: to_csv(rows + rows[1:]),
    "two files in one": lambda rows: to_csv(rows[:4] + rows[:1] + rows[4:]),
    "columns reversed": lambda rows: to_csv([row[::-1] for row in rows]),
    "remarks": lambda rows: to_csv([[*rows[0], "Remarks"], *([*row, '"seen,\nfine"'] for row in rows[1:])]),
    "row numbers": lambda rows: to_csv([[str(n or ""), *row] for n, row in enumerate(rows)]),
    "totals": lambda rows: to_csv([*rows, ["Total", *["99"] * (len(rows[0]) - 1)]]),
    "gzip": lambda rows: gzip.compress(to_csv(rows).encode()),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("variant", SERIALIZERS)
def test_file_variants_give_same_table(reader, layout, variant):
    assert_expected_table(reader(SERIALIZERS[variant](LAYOUTS[layout]), measure="speed"))


@pytest.mark.parametrize(
    "pattern",
    [
        *("%Y-%m-%dT%H:%M", "%Y-%m-%d %H:%M:%S.000", "%Y/%m/%d %-H:%M", "%d/%m/%Y %H:%M", "%-m/%-d/%Y %-I:%M %p"),
        *("%d.%m.%Y %H:%M:%S", "%d.%m.%y %H:%M", "%d-%m-%Y %H.%M", "%d %b %Y %H:%M", "%d-%b-%y %I:%M:%S %p"),
        *("%B %-d, %Y %H:%M", "%a, %d %b %Y %H:%M:%S", "%a %b %d %H:%M:%S %Y", "%d janv. %Y %Hh%M", "%Y%m%d%H%M"),
        *("%Y%m%d%H%M%S", "%Y%m%dT%H%M%S", "%Y%m%d %H:%M", "%Y年%-m月%-d日 %H:%M", "%H:%M %d/%m/%Y", "%m/%d/%y %H:%M"),
    ],
)
def test_timestamp_formats_give_same_table(reader, pattern):
    rows = build_wide_rows(lambda timestamp: timestamp.strftime(pattern))
    assert_expected_table(reader(to_csv([["when", *SENSOR_IDS], *rows], ";"), measure="speed"))


@pytest.mark.parametrize(
    "format_time",
    [
        lambda timestamp: str(to_seconds(timestamp, None)),
        lambda timestamp: str(to_seconds(timestamp, None) * 1000),
        lambda timestamp: f"{to_seconds(timestamp, None) / 86400 + 25569:.6f}",
        lambda timestamp: f"{timestamp.isoformat()}Z",
        lambda timestamp: f"{timestamp + timedelta(hours=5.5)}+0530",
        lambda timestamp: f"{timestamp - timedelta(hours=5):%Y-%m-%d %H:%M}-05:00",
        lambda timestamp: f"{timestamp + timedelta(hours=1)} CET",
        lambda timestamp: f"{timestamp:%Y-%m-%d %H:%M} - {timestamp + timedelta(minutes=15):%H:%M}",
        lambda timestamp: str(timestamp + timedelta(seconds=random.Random(str(timestamp)).randint(-9, 9))),
    ],
)
def test_numeric_offset_and_jittered_timestamps_give_same_table(reader, format_time):
    assert_expected_table(reader(to_csv([["time", "detector", "speed"], *build_long_rows(format_time)])))


def test_per_sensor_jitter_is_aligned_to_grid(reader):
    rng = random.Random(1)
    rows = build_long_rows(lambda timestamp: str(timestamp + timedelta(seconds=rng.randint(-20, 20))))
    assert_expected_table(reader(to_csv([["time", "where", "speed"], *rows])))


@pytest.mark.parametrize(
    ("header", "pattern"),
    [
        ("Date,Time", "%d/%m/%Y,%H:%M:%S"),
        ("Time,Date", "%I:%M %p,%Y-%m-%d"),
        ("Datum,Uhrzeit", "%Y%m%d,%H%M"),
        ("date,time", "%Y-%m-%d 00:00:00,%-H%M"),
        ("date,time", "%Y-%m-%d,1899-12-30 %H:%M:%S"),
        ("date,hour,minute", "%Y-%m-%d,%-H,%-M"),
        ("Year,Month,Day,Hour,Minute", "%Y,%-m,%-d,%-H,%-M"),
        ("exported,weekday,start,end time", "2024-02-01 09:00,%A,%Y-%m-%d %H:%M,%Y-%m-%d %H:%M:59"),
    ],
)
def test_timestamp_split_across_columns_is_combined(reader, header, pattern):
    assert_expected_table(
        reader(to_csv([[header, "site", "speed"], *build_long_rows(lambda timestamp: timestamp.strftime(pattern))]))
    )
    assert_expected_table(
        reader(
            to_csv([[header, *SENSOR_IDS], *build_wide_rows(lambda timestamp: timestamp.strftime(pattern))]),
            measure="speed",
        )
    )


@pytest.mark.parametrize(
    "slot_names",
    [
        [f"V{number:02}" for number in range(96)],
        [str(number) for number in range(1, 97)],
        [f"{timestamp:%H%M}" for timestamp in TIMESTAMPS[:96]],
        [f"{timestamp:%H:%M}-{timestamp + timedelta(minutes=15):%H:%M}" for timestamp in TIMESTAMPS[:96]],
        [f"{timestamp:%I:%M %p}" for timestamp in TIMESTAMPS[:96]],
    ],
)
def test_daily_layout_column_names_are_recognized(reader, slot_names):
    rows = [[*row, "12345"] for row in build_daily_rows()]
    assert_expected_table(reader(to_csv([["station", "day", *slot_names, "Total"], *rows]), measure="speed"))


def test_transposed_layout_gives_same_table(reader):
    rows = [[sensor, *map(format_cell, VALUES[:, column])] for column, sensor in enumerate(SENSOR_IDS)]
    assert_expected_table(reader(to_csv([["road", *map(str, TIMESTAMPS)], *rows]), measure="speed"))


def test_empty_rows_are_ignored_when_date_is_in_header(reader):
    result = reader("Name / Date: 2024_01_15;0:00;1:00;2:00\nA;1;2;3;\n\n;;;\nB;4;;6;\n\n")
    assert (result.get_statistics()["end"], result.missing_count, result.sum) == ("2024-01-15T02:00:00", 1, 16)


def build_frame():
    return pd.DataFrame(VALUES, index=pd.DatetimeIndex(TIMESTAMPS, name="timestamp"), columns=SENSOR_IDS)


def test_parquet_gives_same_table_and_timezone(tmp_path, reader):
    long_frame = build_frame().astype("float32").reset_index().melt("timestamp", var_name="sensor", value_name="speed")
    assert_expected_table(reader(long_frame.astype({"sensor": "category"}).to_parquet(), "export.parquet"))
    assert_expected_table(reader(build_frame().rename_axis(None).to_parquet(), "speed.parquet"))
    localized = reader(build_frame().tz_localize("UTC").tz_convert("Asia/Tokyo").to_parquet(), "speed.parquet")
    assert_expected_table(localized)
    assert localized.table.timezone == "Asia/Tokyo"


def test_workbook_notes_sheet_and_offset_rows_are_skipped(tmp_path):
    with pd.ExcelWriter(tmp_path / "speed.xlsx") as writer:
        pd.DataFrame({"About": ["Sites", "Made"], "": [3, 2024]}).to_excel(writer, sheet_name="Notes", index=False)
        build_frame().to_excel(writer, sheet_name="Data", startrow=3, startcol=1)
    assert_expected_table(read_readings([tmp_path / "speed.xlsx"], ReadOptions()))


def test_directory_of_overlapping_files_is_merged(tmp_path):
    (tmp_path / "later").mkdir()
    (tmp_path / "first.tsv").write_text(to_csv(LAYOUTS["wide"][:120], "\t"))
    (tmp_path / "later" / "rest.csv").write_text(to_csv(LAYOUTS["long"][:1] + LAYOUTS["long"][300:]))
    (tmp_path / "sensors.csv").write_text("id,lat,lon\n007,1,2\n")
    (tmp_path / "README.txt").write_text("Counts from the ring road.")
    (tmp_path / ".hidden.csv").write_text("?")
    assert_expected_table(read_readings([tmp_path, tmp_path / "first.tsv"], ReadOptions()))


def test_date_order_is_inferred_across_files(tmp_path):
    rows = build_wide_rows(lambda timestamp: f"{timestamp:%d/%m/%Y %H:%M}")
    (tmp_path / "a.csv").write_text(to_csv([["time", *SENSOR_IDS], *rows[:96]]))
    (tmp_path / "b.csv").write_text(to_csv([["time", *SENSOR_IDS], *rows[96:]]))
    assert_expected_table(read_readings([tmp_path], ReadOptions(measure="speed")))
