import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from carpool_core.errors import CarpoolError
from carpool_core.forecasting.features.windows import WindowSampler
from carpool_core.forecasting.metrics import ErrorSums, compute_error_sums, compute_split_times, find_test_origins
from tests.unit.forecasting.factories import build_table

NAN = np.nan


def test_split_times_depend_on_timestamp_count_not_time_span():
    times = np.array([0, 1, 2, 3, 4, 5, 6, 7, 8, 10**9])
    assert compute_split_times(times) == (7, 8)
    assert compute_split_times(np.arange(90)) == (63, 72)  # 0.7 * 90 is just under 63 in floating point
    with pytest.raises(CarpoolError):
        compute_split_times(times[:0])


def test_origins_require_a_test_timestamp_within_horizon():
    times = 60 * np.array([0, 1, 2, 3, 4, 10, 12, 20])
    assert find_test_origins(times, 180, 2, 60).tolist() == [60, 120, 180, 600]


def test_error_sums_include_zero_and_exclude_missing_targets():
    table = build_table([0, 60, 120, 180], [5, 0, NAN, 20], interval=60)
    sums = compute_error_sums(table, table.times, np.full((4, 1, 1), 4, np.float32), 0, None)
    assert sums.count.tolist() == [2]
    assert sums.mae == 10
    assert sums.rmse == pytest.approx(136**0.5)
    assert sums.mape == 80


def test_error_sums_add_and_round_trip_as_vector():
    first = ErrorSums(*np.array([[1, 0], [10, 0], [100, 0], [5, 0], [1, 0]], float))
    second = ErrorSums(*np.array([[9, 0], [9, 0], [9, 0], [45, 0], [9, 0]], float))
    pooled = ErrorSums.from_vector((first + second + ErrorSums.create_empty(2)).to_vector())
    assert (pooled.mae, pooled.mape, pooled.mae_by_step) == (1.9, 5, [1.9, None])
    empty = ErrorSums.create_empty(2)
    assert (empty.mae, empty.rmse, empty.mape) == (None, None, None)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.sets(st.integers(0, 40)), st.integers(1, 5), st.integers(0, 40), st.integers(0, 45))
def test_error_sums_and_sampler_match_reference_implementation(steps, horizon, start, end):
    rng = np.random.default_rng(len(steps))
    times = np.array(sorted(steps), np.int64)
    values = np.where(rng.random((len(times), 3)) < 0.4, NAN, rng.integers(0, 50, (len(times), 3)))
    table = build_table(times, values, interval=1)
    origins = find_test_origins(times, start, horizon, 1)
    forecasts = rng.random((len(origins), 3, horizon), np.float32)

    errors, windows = [], set()
    for time, row in zip(times, values, strict=True):
        for sensor in np.flatnonzero(~np.isnan(row)):
            for step in range(1, horizon + 1):
                if start <= time < end and time - step in steps:
                    forecast = forecasts[origins.tolist().index(time - step), sensor, step - 1]
                    errors.append(abs(forecast - row[sensor]))
                    windows.add((time - step, sensor))

    sums = compute_error_sums(table, origins, forecasts, start, end)
    assert (sums.count.sum(), sums.absolute.sum()) == (len(errors), pytest.approx(sum(errors)))
    sampler = WindowSampler(table, times, horizon, start, end)
    all_windows = sampler.sample_stratified(10_000)
    assert (len(sampler), sampler.target_count) == (len(windows), len(errors))
    assert set(zip(all_windows.origins, all_windows.sensors, strict=True)) == windows
    assert np.count_nonzero(~np.isnan(sampler.get_targets(all_windows))) == len(errors)
