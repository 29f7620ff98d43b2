"""Value filtering, ambiguity errors and size limits of `read_readings`."""

import gzip
import io
import random
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers.options import ReadOptions
from carpool_core.timeseries.importers.readings import read_readings


def build_csv(*values, header="time,flow", minutes=15, separator=",", start="2024-01-15"):
    times = pd.date_range(start, periods=len(values), freq=f"{minutes}min")
    return header + "\n" + "".join(f"{time}{separator}{value}\n" for time, value in zip(times, values, strict=True))


def get_column(result, index=0):
    return result.table.values[:, index].tolist()


def test_zero_is_kept_and_invalid_values_count_as_missing(reader):
    result = reader(build_csv(0, "", 12, -1, "n/a", "broken", "inf", 9999, 7, 88), error_codes=(88,))
    assert get_column(result) == [0, 12, 7]
    assert (result.missing_count, result.sum) == (7, 19)
    assert all(any(cause in note for note in result.notes) for cause in ("below zero", "'broken'", "9999", "88"))


def test_mostly_invalid_value_column_is_read(reader):
    table = reader(build_csv("x", "x", 1, "x", "x", "x", 2, "x")).table
    assert (table.sensor_ids, table.values.tolist()) == (("export",), [[1], [2]])


def test_corrupt_first_row_is_not_detected_as_header(reader):
    result = reader("time,sensor,flow\n1705276800,A,broken\n1705277100,A,2\n1705277400,A,3\n")
    assert (get_column(result), result.missing_count) == ([2, 3], 1)


def test_999_near_other_values_is_not_a_fault_code(reader):
    assert get_column(reader(build_csv(950, 999, 870))) == [950, 999, 870]


def test_max_valid_speed_depends_on_unit(reader):
    assert get_column(reader(build_csv(60, 200, 255, header="time,speed (km/h)"))) == [60, 200]
    assert get_column(reader(build_csv(60, 200, 55, header="time,speed_mph"))) == [60, 55]


@pytest.mark.parametrize(
    ("content", "unit", "first_value"),
    [
        (build_csv(50, 60, header="time,Speed [MPH]"), "mph", 50),
        (build_csv("50 km/h", "60 km/h", header="time,value"), "km/h", 50),
        (build_csv(50, 60, header="time,speed\n,km/h"), "km/h", 50),
        (build_csv("50,mph", "60,mph", header="time,speed,unit"), "mph", 50),
        (build_csv(10, 20, header="time,speed (m/s)"), "km/h", 36),
        (build_csv(50, 60, header="time,speed"), "", 50),
        (build_csv(400, 800, header="time,flow (veh/h)"), "vehicles", 100),
    ],
)
def test_unit_is_detected_and_converted(reader, content, unit, first_value):
    table = reader(content).table
    assert (table.unit, table.values[0, 0]) == (unit, first_value)


def test_sum_has_no_floating_point_error(reader):
    assert reader(build_csv(0.1, 0.2)).sum == 0.3
    assert reader(build_csv(*[64.7] * 3000)).sum == 194_100
    assert reader(build_csv(0.12345678901, 0.2)).sum == 0.32345678901


def test_empty_sensor_is_kept_but_not_counted(reader):
    result = reader(build_csv("1,,5", "2,,6", header="time,A,B,C"), measure="flow")
    assert result.table.sensor_ids == ("A", "B", "C")
    assert (result.get_statistics()["sensors"], result.missing_count) == (2, 2)


def test_totals_and_calendar_columns_are_not_sensors(reader):
    result = reader(build_csv("1,5,6,0", "2,6,8,0", header="time,North,South,Total,weekday"), measure="flow")
    assert result.table.sensor_ids == ("North", "South")


def test_inline_positions_are_read(reader):
    result = reader(build_csv("A,48.1,11.5,3", "A,48.1,11.5,4", header="time,site,lat,lon,count"))
    assert result.table.positions.tolist() == [[48.1, 11.5]]


def test_hours_1_to_24_start_at_midnight(reader):
    result = reader("date,hour,count\n" + "".join(f"2024-01-15,{hour},{hour}\n" for hour in range(1, 25)))
    assert (result.get_statistics()["start"], result.get_statistics()["end"]) == (
        "2024-01-15T00:00:00",
        "2024-01-15T23:00:00",
    )


@pytest.mark.parametrize("seconds", [10, 30, 60, 300, 420, 3600, 86400])
def test_interval_is_inferred(reader, seconds):
    assert reader(build_csv(*range(40), minutes=seconds / 60)).table.interval == seconds


def test_grid_phase_is_preserved(reader):
    assert reader(build_csv(1, 2, 3, start="2024-01-15 00:07")).get_statistics()["start"] == "2024-01-15T00:07:00"


def test_off_grid_and_invalid_timestamps_are_dropped(reader):
    result = reader(build_csv(*range(30)) + "2024-01-15 01:07:00,500\n2024-02-30 00:00:00,600\n")
    assert (result.table.interval, result.sum, result.missing_count) == (900, sum(range(30)), 2)


def test_interval_is_inferred_from_sparse_readings(reader):
    header, *rows = build_csv(*range(2000), minutes=5).splitlines(keepends=True)
    assert reader(header + "".join(random.Random(0).sample(rows, 300))).table.interval == 300


def test_truncated_last_row_is_dropped(reader):
    result = reader(build_csv("10,20", "11,21", "1", header="time,A,B").rstrip(), measure="flow")
    assert (get_column(result), result.missing_count) == ([10, 11], 1)


CONFLICT_CSV = build_csv(1, 2) + "2024-01-15 00:15:00,8\n"
AMBIGUOUS_DATE_CSV = "time,flow\n01/02/2024 00:00,1\n01/02/2024 00:15,2\n"
LANES_CSV = "time,site,lane,flow\n" + "".join(
    f"2024-01-15 00:{minute},A,{lane},{lane}\n" for minute in ("00", "15") for lane in (1, 2)
)
TWO_ID_COLUMNS_CSV = LANES_CSV.replace("site,lane", "id,name")
NUMBERED_COLUMNS_CSV = (
    "date," + ",".join(f"s{n}" for n in range(24)) + "\n2024-01-15" + ",1" * 24 + "\n2024-01-16" + ",1" * 24
)


@pytest.mark.parametrize(
    ("content", "option", "overrides", "expected"),
    [
        (AMBIGUOUS_DATE_CSV, "--date-order", {"date_order": "day-first"}, {"start": "2024-02-01T00:00:00"}),
        (AMBIGUOUS_DATE_CSV, "--date-order", {"date_order": "month-first"}, {"start": "2024-01-02T00:00:00"}),
        (
            "day,flow\n24/01/13,1\n24/01/14,2\n",
            "--date-order",
            {"date_order": "year-first"},
            {"start": "2024-01-13T00:00:00"},
        ),
        (build_csv("1,50", "2,60", header="time,flow,speed"), "--value", {"value": "SPEED"}, {"sum": 110}),
        (build_csv("1,50", "2,60", header="time,flow,speed"), "--value", {"measure": "flow"}, {"sum": 3}),
        (build_csv("1,5", "2,6", header="time,Speed Street,Elm Road"), "--layout", {"layout": "wide"}, {"sum": 14}),
        (CONFLICT_CSV, "--duplicates", {"duplicates": "first"}, {"sum": 3, "missing": 1}),
        (CONFLICT_CSV, "--duplicates", {"duplicates": "last"}, {"sum": 9, "missing": 1}),
        (CONFLICT_CSV, "--duplicates", {"duplicates": "mean"}, {"sum": 6, "missing": 0}),
        (CONFLICT_CSV, "--duplicates", {"duplicates": "drop"}, {"sum": 1, "missing": 2}),
        (LANES_CSV, "--sensor", {"sensor": "site+lane"}, {"sensors": 2}),
        (LANES_CSV, "--duplicates", {"duplicates": "sum"}, {"readings": 2, "sum": 6}),
        (TWO_ID_COLUMNS_CSV, "--sensor", {"sensor": "name"}, {"sensors": 2}),
        (build_csv("1.234", 987, header="time;flow", separator=";"), "--decimal", {"decimal": "comma"}, {"sum": 2221}),
        (build_csv('"1,234"', 987), "--decimal", {"decimal": "point"}, {"sum": 2221}),
        (
            LANES_CSV.replace(",A,", ",").replace("site,lane,flow", "zst,q"),
            "--sensor",
            {"sensor": "zst"},
            {"sensors": 2},
        ),
        (build_csv(5), "--interval", {"interval": 5}, {"interval_minutes": 5}),
        (NUMBERED_COLUMNS_CSV, "--layout", {"layout": "daily"}, {"sensors": 1, "interval_minutes": 60}),
        (NUMBERED_COLUMNS_CSV, "--layout", {"layout": "wide"}, {"sensors": 24, "interval_minutes": 1440}),
        (
            "a,b,flow\n2024-01-15 01:00,2024-01-15 00:00,1\n2024-01-15 02:00,2024-01-15 01:00,1\n",
            "--time",
            {"time": "b"},
            {"start": "2024-01-15T00:00:00"},
        ),
        (
            "time,flow\n2024-01-15 00:00Z,1\n2024-01-15 02:00,2\n",
            "--timezone",
            {"timezone": "Europe/Paris"},
            {"interval_minutes": 60},
        ),
        (build_csv(1, 2, header="time,Débit").encode("cp1252"), "--encoding", {"encoding": "cp1252"}, {"sum": 3}),
        (build_csv(1, 2).encode("utf-16"), "--encoding", {"encoding": "utf-16"}, {"sum": 3}),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("--") else "",
)
def test_ambiguity_error_names_option_that_resolves_it(reader, content, option, overrides, expected):
    with pytest.raises(CarpoolError) as error:
        reader(content)
    assert option in error.value.remedy
    assert expected.items() <= reader(content, **overrides).get_statistics().items()


def test_unknown_measure_allows_statistics_but_not_table(reader):
    result = reader(build_csv("1,2", "3,4", header="time,A,B"))
    assert result.get_statistics()["sum"] == 10
    with pytest.raises(CarpoolError, match="--measure"):
        _ = result.table


def test_measure_option_overrides_filename_hint(reader):
    content = build_csv("1,2", "3,4", header="time,A,B")
    assert reader(content, "speeds.csv").table.measure == "speed"
    assert reader(content, "speeds.csv", measure="flow").table.measure == "flow"


def test_files_without_sensor_column_use_filename_or_sensor_id(tmp_path):
    for name, start in (("north", "2024-01-15"), ("south", "2024-01-15"), ("later", "2024-02-15")):
        (tmp_path / f"{name}.csv").write_text(build_csv(1, 2, 3, start=start))
    north, south, later = (tmp_path / f"{name}.csv" for name in ("north", "south", "later"))
    assert read_readings([north, south], ReadOptions()).table.sensor_ids == ("north", "south")
    with pytest.raises(CarpoolError, match="--sensor-id"):
        read_readings([north, later], ReadOptions())
    assert read_readings([north, later], ReadOptions(sensor_id="A1")).table.sensor_ids == ("A1",)
    assert read_readings([north, later], ReadOptions(sensor="filename")).table.sensor_ids == ("later", "north")


def test_multiple_data_sheets_require_sheet_option(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "counts.xlsx") as writer:
        for name, start in (("Jan", "2024-01-15"), ("Feb", "2024-02-15")):
            times = pd.date_range(start, periods=3, freq="h")
            rows = pd.DataFrame({"date": times.date, "time": times.time, "site": 970, "flow": [1, 2, 3]})
            rows.to_excel(writer, sheet_name=name, index=False)
    with pytest.raises(CarpoolError, match="--sheet"):
        read_readings([path], ReadOptions())
    assert read_readings([path], ReadOptions(sheet="feb")).get_statistics()["start"] == "2024-02-15T00:00:00"
    table = read_readings([path], ReadOptions(sheet="all")).table
    assert (table.sensor_ids, table.reading_count) == (("970",), 6)


MIXED_INTERVAL_CSV = build_csv(*range(30), minutes=5) + build_csv(*range(30), header="", start="2024-01-16")


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ("", {}, "is empty"),
        ("time,flow\n", {}, "no row of column names"),
        (build_csv(1, 2, 3, header="").lstrip(), {}, "no row of column names"),
        ("a,b\n1,2\n3,4\n", {}, "no column of dates"),
        (build_csv("", ""), {}, "No reading is left"),
        (build_csv(1, "2,5", 3), {}, "row 3 has more cells"),
        (build_csv(*range(400), "2,5", 3), {}, "row 402 has more cells"),
        (build_csv("1,ok", '2,"6 inch', "3,ok", header="time,flow,note"), {}, "line 3"),
        (build_csv("1,2", "3,4", header="time,A,"), {}, "has numbers and no name"),
        (build_csv("1,5", "2,5", header="time,flow,"), {}, "has numbers and no name"),
        (build_csv("1,5", "2.5", header="time;flow", separator=";"), {}, "both decimal points and decimal commas"),
        ("time,flow\n13/01/2024 00:00,1\n01/14/2024 00:00,2\n", {}, "different orders"),
        (MIXED_INTERVAL_CSV, {}, "reports every 15 min"),
        (build_csv(1, 2), {"value": "volume"}, "no column called 'volume'"),
        (build_csv(1, 2), {"timezone": "Mars/Olympus"}, "no time zone"),
        (build_csv(1, 2), {"encoding": "morse"}, "no text encoding"),
        (build_csv(1, 2), {"measure": "speed"}, "calls its readings flow"),
        (build_csv(1, 2, header="time,mph"), {"unit": "km/h"}, "gives its unit as 'mph'"),
        (build_csv(*range(200, 900, 7), header="time,A"), {"measure": "speed"}, "which no speed reaches"),
        (gzip.compress(build_csv(*range(99)).encode())[:-20], {}, "unfinished gzip"),
        (b"PAR1 and nothing", {}, "as Parquet"),
        (b"PK\x03\x04 and nothing", {}, "as a workbook"),
        (b"\xd0\xcf\x11\xe0 and nothing", {}, "as a workbook"),
    ],
    ids=lambda value: value[:25] if isinstance(value, str) else "",
)
def test_invalid_file_is_rejected_with_one_line_error(reader, content, options, cause):
    with pytest.raises(CarpoolError, match=cause) as error:
        reader(content, **options)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("content", "reason"),
    [(build_csv("", ""), "every value is empty"), (build_csv(-1, -2), "dropped 2 values below zero, such as -2, -1")],
)
def test_import_without_readings_cites_last_drop_note(reader, content, reason):
    """Another note quotes the file name, which must not make it a drop note."""
    with pytest.raises(CarpoolError) as error:
        reader(content, "dropped or set aside.csv")
    assert error.value.cause == f"No reading is left: {reason}"


def test_missing_file_and_empty_directory_are_rejected(tmp_path):
    with pytest.raises(CarpoolError, match="There is no file"):
        read_readings([tmp_path / "absent.csv"], ReadOptions())
    with pytest.raises(CarpoolError, match="holds no CSV"):
        read_readings([tmp_path], ReadOptions())


def build_workbook(sheet_xml):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
        archive.writestr("xl/worksheets/sheet1.xml", sheet_xml)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        lambda: gzip.compress(b"0" * 2**20) * 200,
        lambda: build_workbook(b" " * 70 * 2**20),
        lambda: build_workbook('<row r="1048576"><c r="XFD1048576"/></row>'),
        lambda: "," * 10_000 + "\n" * 100_000,
        lambda: pd.DataFrame({"site": pd.Categorical.from_codes([0] * 10**5, ["x" * 10**5])}).to_parquet(),
        lambda: build_csv(*(f"s{n},1" for n in range(9000)), header="time,sensor,flow"),
    ],
    ids=["gzip", "zip", "far cell", "empty lines", "parquet dictionary", "a sensor per time"],
)
def test_small_file_that_expands_past_limits_is_rejected(reader, content):
    with pytest.raises(CarpoolError, match="limit"):
        reader(content())


FUZZ_SEEDS = [
    build_csv("1,2.5", "3,4", "5,", "7,8", header="time,A,B"),
    LANES_CSV.replace(",A,", ",A"),
    "Date;Time;Site;Speed\n13.01.2024;8:00;x;1,5\n13.01.2024;8:05;x;2\n13.01.2024;8:10;y;3\n",
    "name 2024-03-31,0:00,1:00,2:00\nA,1,2,3\nB,4,5,\n",
    "epoch,id,count\n1705276800,1,5\n1705277100,1,6\n1705276800,2,7\n",
]
FUZZ_TOKENS = ["", ",", ";", "\n", '"', " ", ":", "-", ".", "0", "99", "Z", "+01", "\0", "é", "1e999", "٣", "\t", "#"]


@settings(derandomize=True, max_examples=300, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.sampled_from(FUZZ_SEEDS),
    st.lists(st.tuples(st.floats(0, 1), st.integers(0, 25), st.sampled_from(FUZZ_TOKENS)), max_size=4),
    st.sampled_from([None, "Europe/Berlin"]),
)
def test_mutated_file_gives_valid_table_or_one_line_error(reader, content, edits, timezone):
    for fraction, length, token in edits:
        offset = int(fraction * len(content))
        content = content[:offset] + token + content[offset + length * (length % 2) :]
    try:
        table = reader(content, measure="flow", timezone=timezone).table
    except CarpoolError as error:
        assert str(error).isprintable()
    else:
        assert (np.diff(table.times) > 0).all()
        assert not (np.diff(table.times) % table.interval).any()
        assert np.nanmin(table.values) >= 0
