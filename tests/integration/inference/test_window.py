from dataclasses import replace
from datetime import datetime

import numpy as np
import pytest

from carpool_core.common.time import to_datetime, to_seconds
from carpool_core.forecasting.features.builder import FeatureBuilder
from carpool_core.forecasting.features.windows import WindowBatch
from carpool_core.timeseries.storage.datasets import Dataset, DatasetTimeRange
from carpool_core.timeseries.storage.store import ErasureFilter
from carpool_core.timeseries.synthetic import generate_synthetic_dataset
from carpool_datasite.authorization import authorize
from carpool_datasite.data import operations
from carpool_datasite.data.snapshot import DataAccess
from carpool_datasite.inference.input_window import ForecastTimes, load_since, load_window
from carpool_datasite.inference.request import ForecastRequest
from carpool_datasite.inference.seasonal_fallback import SeasonalFallback


async def test_window_yields_same_features_as_full_history(site):
    history = generate_synthetic_dataset(1, days=120)[0].select_sensors(range(4))
    weekday_mask = np.array([to_datetime(time, None).weekday() < 5 for time in history.times])
    history = replace(history, times=history.times[weekday_mask], values=history.values[weekday_mask])
    operations.erase_readings(site, ErasureFilter(dataset="flow"))
    operations.import_readings(site, "flow", history)
    with authorize(site, site.list_study_stores()[0], "forecast") as authorization:
        access = DataAccess.authorize_and_log(authorization)
    last_step = int(history.times[-4 * 96 + 1])
    window, _ = await load_window(access, site.store.get_time_range("flow"), last_step)

    def build_features(table):
        origins = np.repeat([last_step, last_step - 3 * 900], 4)
        builder = FeatureBuilder(table.times, table.times, table.values, 900, "flow", 4, None)
        return builder.build_inputs(
            WindowBatch(origins, origins, np.tile(np.arange(4), 2)), np.tile(np.arange(8) % 4, (4, 1))
        )

    assert window.times[-1] == last_step
    assert len(window.times) < len(history.times) / 2
    for origin, first_time in ((last_step, window.times[0]), (0, history.times[0])):
        loaded, _ = await load_since(access, site.store.get_time_range("flow"), origin)
        np.testing.assert_array_equal(loaded.times, history.times[history.times >= first_time])
    expected = build_features(history)
    for name, array in build_features(window).items():
        np.testing.assert_allclose(array, expected[name], atol=1e-3, err_msg=name)


@pytest.mark.parametrize(
    ("as_of", "stored_interval", "is_fleet", "expected"),
    [
        ("08:00", 900, False, "08:00"),
        ("08:14", 900, False, "08:00"),
        ("08:09", 300, False, "07:45"),  # the 08:00 step includes the subinterval at 08:10
        ("08:10", 300, False, "08:00"),
        ("08:14", 900, True, "07:45"),  # a point at 08:14:30 belongs to the 08:00 step
        ("08:15", 900, True, "08:00"),
    ],
)
def test_last_step_excludes_incomplete_step(site, as_of, stored_interval, is_fleet, expected):
    timezone, data_config = "Europe/Berlin", site.list_study_stores()[0].load_grant()[1].spec.data
    time_range = DatasetTimeRange(
        Dataset(1, "flow", "flow", "vehicles", stored_interval, 0, timezone), is_fleet, 0, 2**33
    )
    times = ForecastTimes.from_request(
        ForecastRequest.from_user_input(as_of=f"2026-07-01 {as_of}"), data_config, time_range
    )
    assert times.last_step == to_seconds(datetime.fromisoformat(f"2026-07-01 {expected}+02:00"), timezone)


def test_fallback_interval_covers_about_80_percent_of_later_readings():
    table = generate_synthetic_dataset(2, days=42)[0]
    split_index = 28 * 96
    history = replace(table, times=table.times[:split_index], values=table.values[:split_index])
    _, low, high = SeasonalFallback(history).predict(table.times[split_index:])
    targets = table.values[split_index:]
    assert 0.74 < np.sum((low <= targets) & (targets <= high)) / np.sum(~np.isnan(targets)) < 0.86


def test_fallback_with_single_reading_returns_that_reading():
    table = generate_synthetic_dataset(2, days=1)[0].select_sensors([0])
    single_row = replace(table, times=table.times[:1], values=np.float32([[40]]))
    assert SeasonalFallback(single_row).predict(single_row.times + 9000).ravel().tolist() == [40, 0, 80]
