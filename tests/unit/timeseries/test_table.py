from dataclasses import replace

import numpy as np
import pytest

from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers.options import ReadOptions
from carpool_core.timeseries.importers.readings import read_readings
from carpool_core.timeseries.mock import generate_mock_files
from carpool_core.timeseries.synthetic import generate_synthetic_dataset
from carpool_core.timeseries.table import ReadingTable

NAN = np.nan
FLOW = ReadingTable(
    times=np.array([0, 300, 600, 900, 1500, 1800]),
    values=np.array([[1, 1], [2, NAN], [3, 3], [4, 4], [6, 6], [7, NAN]], dtype=np.float32),
    sensor_ids=("a", "b"),
    positions=np.array([[1.0, 2.0], [3.0, 4.0]]),
    interval=300,
    timezone=None,
    measure="flow",
    unit="vehicles",
)
SPEED = replace(FLOW, measure="speed", unit="mph")


def test_select_sensors_drops_empty_rows():
    table = FLOW.select_sensors([1])
    assert (table.sensor_ids, table.positions.tolist()) == (("b",), [[3, 4]])
    assert table.times.tolist() == [0, 600, 900, 1500]


def test_flow_is_summed_only_over_complete_intervals():
    table = FLOW.resample_and_convert(900, "vehicles")
    assert table.times.tolist() == [0]
    np.testing.assert_array_equal(table.values, [[6, NAN]])


def test_speed_is_averaged_and_converted():
    table = SPEED.resample_and_convert(900, "km/h")
    np.testing.assert_allclose(table.values / 1.609344, [[2, 2], [5, 5], [7, NAN]], rtol=1e-6)


@pytest.mark.parametrize(
    ("table", "interval", "unit"),
    [
        (FLOW, 450, "vehicles"),
        (FLOW, 60, "vehicles"),
        (FLOW, 300, "mph"),
        (SPEED, 300, ""),
        (replace(SPEED, unit=""), 300, "mph"),
    ],
)
def test_invalid_interval_or_unit_conversion_raises(table, interval, unit):
    with pytest.raises(CarpoolError):
        table.resample_and_convert(interval, unit)


@pytest.mark.parametrize("interval", [30, 300, 420, 3600, 86400])
@pytest.mark.parametrize(
    ("measure", "unit"), [("flow", "vehicles"), ("speed", "km/h"), ("speed", "mph"), ("speed", "")]
)
def test_mock_files_import_with_their_schema(tmp_path, measure, unit, interval):
    files = generate_mock_files(measure, unit, interval)
    assert files == generate_mock_files.__wrapped__(measure, unit, interval)
    assert 15_000 < sum(map(len, files.values())) < 25_000
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    imported = read_readings([tmp_path / "readings.csv"], ReadOptions(), sensors_path=tmp_path / "sensors.csv")
    assert (imported.table.measure, imported.table.unit, imported.table.interval) == (measure, unit, interval)
    assert imported.notes == []


def test_synthetic_dataset_depends_only_on_seed():
    (table, sites), (same_seed, _), (different_seed, _) = (
        generate_synthetic_dataset(3),
        generate_synthetic_dataset(3),
        generate_synthetic_dataset(4),
    )
    assert table.values.tobytes() == same_seed.values.tobytes() != different_seed.values.tobytes()
    assert sorted(index for columns in sites.values() for index in columns) == list(range(len(table.sensor_ids)))
    assert len({len(columns) for columns in sites.values()}) == 5


def test_synthetic_dataset_has_seasonality_and_autocorrelation():
    weekdays = generate_synthetic_dataset(0)[0].values.reshape(4, 7, 96, -1)[:, :5]
    seasonal_mean = np.tile(np.nanmean(weekdays[:3], axis=(0, 1)), (5, 1))
    actual = weekdays[3].reshape(seasonal_mean.shape)
    combined = seasonal_mean[4:] * ((actual[:-4] + 20) / (seasonal_mean[:-4] + 20)) ** 0.8
    errors = [np.nanmean(abs(actual[4:] - forecast)) for forecast in (combined, seasonal_mean[4:], actual[:-4])]
    assert errors[0] < 0.85 * min(errors[1:])
