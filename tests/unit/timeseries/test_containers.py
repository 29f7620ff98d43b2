"""Archives, JSON, DataFrames and files with no header, and the formats that are refused by name."""

import gzip
import io
import json
import pickle
import tarfile
import zipfile
from datetime import timedelta

import numpy as np
import openpyxl
import pandas as pd
import pytest

from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers.options import ReadOptions
from carpool_core.timeseries.importers.questions import ReadQuestionError
from carpool_core.timeseries.importers.readings import read_readings

WIDE = pd.DataFrame({"007": [1, 2, 3], "B": [4, 5, 6.5]}, pd.date_range("2024-01-15", periods=3, freq="15min"))
LONG = WIDE.rename_axis("time").melt(ignore_index=False, var_name="sensor", value_name="flow").reset_index()
RECORDS = LONG.astype({"time": str}).to_dict("records")
LONG_CSV = LONG.to_csv(index=False)


def assert_expected_table(result):
    table = result.provisional_table
    assert (table.sensor_ids, table.values.tolist()) == (("007", "B"), WIDE.to_numpy().tolist())
    assert table.times.tolist() == [time.timestamp() for time in WIDE.index]


def build_zip(contents, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        for name, content in contents.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def serialize(write):
    write(buffer := io.BytesIO())
    return buffer.getvalue()


CONTENTS = {
    "list": lambda: json.dumps(RECORDS),
    "lines": lambda: "\ufeff" + "\r\n".join(map(json.dumps, RECORDS)) + "\r\n\r\n",
    "envelope": lambda: json.dumps({"result": {"fields": [{"id": "time", "type": "text"}], "records": RECORDS}}),
    "nested": lambda: json.dumps({"features": [{"attributes": record, "bins": [1, 2]} for record in RECORDS]}),
    "epoch": lambda: json.dumps([r | {"time": int(pd.Timestamp(r["time"]).timestamp()) * 1000} for r in RECORDS]),
    "gzip": lambda: gzip.compress(json.dumps(RECORDS).encode()),
    "zip": lambda: build_zip(
        {"a/1.csv": LONG[:3].to_csv(index=False), "b/1.csv": LONG[3:].to_csv(index=False), "a/empty.csv": ""}
        | {"__MACOSX/._1.csv": "\0", "README.txt": "Counts.", "meta.json": "{}", "at.csv": "id,lat,lon\nB,1,2\n"}
    ),
    "zip of JSON": lambda: build_zip({"a.json": json.dumps(RECORDS)}),
    "zip of gzip": lambda: build_zip({"a.txt.gz": gzip.compress(LONG_CSV.encode())}),
    "zip of workbook": lambda: build_zip({"a.xlsx": serialize(lambda file: LONG.to_excel(file, index=False))}),
}


@pytest.mark.parametrize("variant", CONTENTS)
def test_container_gives_same_table(reader, variant):
    assert_expected_table(reader(CONTENTS[variant]()))


def test_json_list_per_sensor_is_read_with_the_suggested_option(reader):
    content = json.dumps({name: [{"time": str(t), "flow": v} for t, v in WIDE[name].items()] for name in WIDE})
    with pytest.raises(ReadQuestionError, match="--sheet all"):
        reader(content)
    assert_expected_table(reader(content, sheet="all"))


@pytest.mark.parametrize(
    "frame",
    [
        WIDE,
        WIDE.to_period("15min"),
        WIDE.rename_axis("when").reset_index(),
        WIDE.astype({"007": "Int64", "B": object}),
        WIDE.T.rename_axis("sensor"),
        LONG,
        LONG.sample(frac=1, random_state=0).astype({"sensor": "category"}),
        LONG.set_index(["sensor", "time"]),
        LONG.set_index("time", drop=False),
    ],
)
def test_data_frame_gives_same_table(frame):
    assert_expected_table(read_readings(frame, ReadOptions()))


def test_data_frames_keep_time_zone_and_positions_and_are_checked():
    positions = pd.DataFrame({"lat": [48.1, 48.2], "lon": [11.5, 11.6]}, ["007", "B"])
    frame = WIDE.tz_localize("UTC").tz_convert("Asia/Tokyo")
    result = read_readings([frame], ReadOptions(measure="flow"), sensors_path=positions)
    assert_expected_table(result)
    assert (result.table.timezone, result.table.positions.tolist()) == ("Asia/Tokyo", positions.to_numpy().tolist())
    assert read_readings(WIDE.replace(5, -1), ReadOptions()).missing_count == 1
    with pytest.raises(CarpoolError, match="no time column"):
        read_readings(WIDE.reset_index(drop=True), ReadOptions())


def test_parquet_times_need_no_zone_file_of_the_system(reader):
    """Arrow fails for a zone that the system lacks, as for one that does not exist."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.Table.from_pandas(LONG).replace_schema_metadata()
    table = table.set_column(0, "time", table["time"].cast(pa.int64()).cast(pa.timestamp("us", "Absent/Zone")))
    assert_expected_table(reader(serialize(lambda file: pq.write_table(table, file)), timezone="Europe/Berlin"))


@pytest.mark.parametrize("days", [1e9, 1e12, -1e12])
def test_huge_duration_cell_gives_an_error_or_is_skipped(reader, days):
    workbook = openpyxl.Workbook()
    for row in [["time", "sensor", "flow", "took"], *([*record.values(), timedelta(minutes=1)] for record in RECORDS)]:
        workbook.active.append(row)
    workbook.active["D3"] = days
    try:
        result = reader(serialize(workbook.save))
    except CarpoolError as error:
        assert "too large" in error.cause
    else:
        assert_expected_table(result)


@pytest.mark.parametrize(
    "columns", ["time,sensor,_,flow,_,_", "time, sensor, _, flow, ...", ("time", "sensor", "_", "flow", "_", "_")]
)
def test_file_without_header_is_read_with_the_suggested_option(reader, columns):
    content = "".join(f"{record['time']},{record['sensor']},ML,{record['flow']},.04,\n" for record in RECORDS)
    with pytest.raises(ReadQuestionError, match="--columns") as error:
        reader(content)
    assert (error.value.has_header, error.value.first_rows[0][1]) == (False, "007")
    assert_expected_table(reader(content, columns=columns))
    assert_expected_table(reader("a,b,c,d,e,f\n" + content, columns=columns))
    with pytest.raises(CarpoolError, match="has 5 columns, and --columns has 3 names"):
        reader(content, columns="time,sensor,flow")


def build_tar():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.csv"))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("build_content", "cause"),
    [
        (lambda: b"\x89HDF\r\n\x1a\n\0\0", "HDF5"),
        (lambda: serialize(lambda file: np.savez(file, data=np.ones(3))), "NumPy"),
        (lambda: serialize(lambda file: np.save(file, np.ones(3))), "NumPy"),
        (lambda: pickle.dumps([1]), "pickle"),
        (lambda: '<?xml version="1.0"?>\n<pms><pm id="1"/></pms>', "XML"),
        (lambda: "\ufeff<pms>\n<pm>1</pm></pms>", "XML"),
        (lambda: '<?xml version="1.0"?>\n<gpx version="1.1">', "GPX"),
        (lambda: "<!DOCTYPE html><html>Not found</html>", "HTML"),
        (build_tar, "tar archive"),
        (lambda: build_zip({"a.shp": "", "a.dbf": ""}), "shapefile"),
        (lambda: build_zip({"a.zip": build_zip({"a.csv": LONG_CSV})}), "another archive"),
        (lambda: build_zip({"a.csv": LONG_CSV}, zipfile.ZIP_BZIP2), "other than Deflate"),
        (lambda: "61.2,63.1,58.0\n60.3,62.2,57.5\n", "no time column"),
        (lambda: '{"time": [1, 2], "flow": [3, 4]}', "no list of records"),
        (lambda: json.dumps(RECORDS)[:-9], "not valid JSON at line 1"),
    ],
)
def test_unsupported_file_is_named(reader, build_content, cause):
    with pytest.raises(CarpoolError, match=cause) as error:
        reader(build_content())
    assert "--" not in error.value.remedy


@pytest.mark.parametrize(
    "build_content",
    [
        lambda: build_zip({f"{n}.csv": b"0" * 2**20 for n in range(70)}),
        lambda: build_zip({f"{n}.csv.gz": gzip.compress(b"0" * 2**22, 1) for n in range(20)}),
        lambda: build_zip({f"{n}.csv": "" for n in range(10_001)}),
        lambda: "[" * 500_000,
        lambda: '[{"a":' + '{"a":' * 40 + "1" + "}" * 41 + "]",
        lambda: gzip.compress(b"[" + b"[]," * 2**22 + b"[]]", 1),
        lambda: json.dumps([{f"k{n}": 1} for n in range(15_000)]),
    ],
    ids=["zip", "gzip in zip", "members", "open lists", "deep objects", "empty lists", "a key per record"],
)
def test_container_past_a_limit_is_refused(reader, build_content):
    with pytest.raises(CarpoolError, match="limit"):
        reader(build_content())
