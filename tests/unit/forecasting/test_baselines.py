from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from carpool_core.common.time import DAY, HOUR, to_local_seconds
from carpool_core.forecasting.baselines import forecast_persistence, forecast_seasonal_mean
from carpool_core.forecasting.metrics import compute_error_sums, compute_split_times, find_test_origins
from tests.unit.forecasting.factories import MONDAY, build_table

DATA_DIRECTORY = Path(__file__).parents[4] / "shared" / "data"
NAN = np.nan


def test_persistence_repeats_zero_and_skips_missing_readings():
    table = build_table([0, 60, 120], [[4, 8, NAN], [0, NAN, NAN], [9, 9, 9]], interval=60)
    assert forecast_persistence(table, np.array([60]), 2, 120).tolist() == [[[0, 0], [8, 8], [5, 5]]]


def test_seasonal_mean_uses_local_time_and_ignores_later_readings():
    times = MONDAY + HOUR * np.arange(14 * 24)  # New York's clocks go forward on the first Sunday
    hours = to_local_seconds(times, "America/New_York") % DAY // HOUR
    table = build_table(times, np.where(times < times[144], hours, 999), timezone="America/New_York")
    assert forecast_seasonal_mean(table, times[[240]], 3, times[144])[0, 0].tolist() == hours[241:244].tolist()


@pytest.mark.parametrize("baseline", [forecast_persistence, forecast_seasonal_mean])
@pytest.mark.parametrize("rows", [0, 3])
def test_baselines_forecast_zero_without_readings(baseline, rows):
    table = build_table(HOUR * np.arange(rows), np.full((rows, 2), NAN))
    assert baseline(table, np.array([-HOUR, HOUR]), 3, HOUR).tolist() == np.zeros((2, 2, 3)).tolist()


@pytest.mark.skipif(not DATA_DIRECTORY.exists(), reason="needs the real data sets")
@pytest.mark.parametrize(
    ("file", "interval", "horizon", "expected"),
    [("pemsd7m/speed.csv.gz", 300, 12, (3.70, 4.55)), ("boroondara/flow.csv.gz", 900, 4, (20.68, 10.94))],
)
def test_baseline_errors_match_reference_values_on_real_data(file, interval, horizon, expected):
    frame = pd.read_csv(DATA_DIRECTORY / file, index_col=0, parse_dates=True)
    table = build_table(frame.index.as_unit("s").astype("int64"), frame, interval)
    validation_from, test_from = compute_split_times(table.times)
    origins = find_test_origins(table.times, test_from, horizon, interval)
    errors = [
        compute_error_sums(table, origins, baseline(table, origins, horizon, validation_from), test_from, None).mae
        for baseline in (forecast_persistence, forecast_seasonal_mean)
    ]
    assert errors == pytest.approx(expected, abs=0.005)
