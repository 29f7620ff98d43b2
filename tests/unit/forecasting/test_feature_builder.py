import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from carpool_core.common.time import DAY, HOUR, to_local_seconds
from carpool_core.forecasting.features.builder import RECENT_STEPS, FeatureBuilder, get_input_shapes
from carpool_core.forecasting.features.neighbors import NEIGHBOR_COUNT, NO_SENSOR
from carpool_core.forecasting.features.options import FeatureOptions
from carpool_core.forecasting.features.windows import WindowBatch
from tests.unit.forecasting.factories import MONDAY, build_table, generate_table


def create_builder(table, horizon, lookahead_until=None, options=None):
    local_times = to_local_seconds(table.times, table.timezone)
    return FeatureBuilder(
        table.times, local_times, table.values, table.interval, table.measure, horizon, lookahead_until, options
    )


def build_inputs(table, origin, horizon, lookahead_until=None, options=None):
    """Return the inputs of every sensor at `origin`, each with the preceding sensor as its neighbor."""
    sensors = np.arange(len(table.sensor_ids))
    neighbors = np.full((len(sensors), NEIGHBOR_COUNT), NO_SENSOR)
    neighbors[:, 0] = np.roll(sensors, 1)
    origins = np.full(len(sensors), origin)
    windows = WindowBatch(origins, to_local_seconds(origins, table.timezone), sensors)
    return create_builder(table, horizon, lookahead_until, options).build_inputs(windows, neighbors)


def denormalize_input(inputs, name):
    return inputs["centre"] + inputs["scale"] * inputs[name]


def edit_table(table, retained_rows=slice(None), changed_rows=slice(0)):
    values = table.values.copy()
    values[changed_rows] += 37
    return build_table(table.times[retained_rows], values[retained_rows], table.interval, table.measure, table.timezone)


def assert_inputs_close(first, second):
    for name in first:
        np.testing.assert_allclose(first[name], second[name], atol=1e-4, equal_nan=False, err_msg=name)


OPTIONS = st.sampled_from([FeatureOptions(1), FeatureOptions(2, MONDAY // DAY + np.array([3, 9]))])
DATA_CONFIGS = st.tuples(
    st.sampled_from([420, 900, HOUR, 6 * HOUR, DAY]),
    st.sampled_from([1, 4, 24, 30]),
    st.sampled_from([None, "America/New_York"]),
    st.sampled_from(["flow", "speed"]),
    st.floats(0, 0.99),
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(DATA_CONFIGS, st.booleans(), OPTIONS)
def test_inputs_are_independent_of_values_and_rows_after_origin(data_config, lookahead, options):
    interval, horizon, timezone, measure, origin_fraction = data_config
    table = generate_table(12, 3, interval, measure, timezone, missing_fraction=0.2)
    origin = table.times[int(origin_fraction * len(table.times))]
    table = edit_table(table, retained_rows=(table.times // DAY % 5 != 0))
    lookahead_until = origin + horizon * interval if lookahead else None
    expected = build_inputs(table, origin, horizon, lookahead_until, options)
    assert_inputs_close(
        expected,
        build_inputs(edit_table(table, changed_rows=table.times > origin), origin, horizon, lookahead_until, options),
    )
    assert_inputs_close(
        expected,
        build_inputs(edit_table(table, retained_rows=table.times <= origin), origin, horizon, lookahead_until, options),
    )


@settings(derandomize=True, max_examples=60, deadline=None)
@given(DATA_CONFIGS, OPTIONS)
def test_training_inputs_are_independent_of_targets_and_validation_period(data_config, options):
    interval, horizon, timezone, measure, origin_fraction = data_config
    table = generate_table(16, 3, interval, measure, timezone)
    lookahead_until = MONDAY + 13 * DAY
    origin = table.times[int(origin_fraction * np.searchsorted(table.times, lookahead_until))]
    targets = (table.times > origin) & (table.times <= origin + horizon * interval)
    changed = edit_table(table, changed_rows=targets | (table.times >= lookahead_until))
    assert_inputs_close(
        build_inputs(table, origin, horizon, lookahead_until, options),
        build_inputs(changed, origin, horizon, lookahead_until, options),
    )


def test_first_training_day_computes_seasonal_mean_from_later_days():
    times = MONDAY + HOUR * np.arange(5 * 24)
    table = build_table(times, np.where(times < MONDAY + DAY, 50, 10))
    np.testing.assert_allclose(denormalize_input(build_inputs(table, times[14], 2, times[-1]), "usual"), 10, atol=1e-3)
    np.testing.assert_allclose(denormalize_input(build_inputs(table, times[14], 2), "usual"), 50, atol=1e-3)


@settings(derandomize=True, max_examples=80, deadline=None)
@given(st.sets(st.integers(0, 300), max_size=40), st.integers(-50, 350))
def test_windows_stay_aligned_to_timestamps_across_gaps(hours, origin):
    table = build_table([MONDAY + HOUR * hour for hour in sorted(hours)], [hour / 10 for hour in sorted(hours)])
    inputs = build_inputs(table, MONDAY + HOUR * origin, 3)
    window_hours = np.arange(origin - RECENT_STEPS + 1, origin + 1)
    observed = np.isin(window_hours, list(hours))
    assert inputs["seen"][0].tolist() == observed.tolist()
    np.testing.assert_allclose(denormalize_input(inputs, "recent")[0, observed], window_hours[observed] / 10, atol=1e-3)
    assert all(np.isfinite(array).all() for array in inputs.values())


def test_seasonal_mean_uses_local_time_across_dst_change():
    times = MONDAY + HOUR * np.arange(10 * 24)
    hours = to_local_seconds(times, "America/New_York") % DAY // HOUR
    inputs = build_inputs(build_table(times, hours, timezone="America/New_York"), times[8 * 24 + 20], 3)
    np.testing.assert_allclose(denormalize_input(inputs, "usual")[0], hours[8 * 24 + 9 : 8 * 24 + 24], atol=0.01)


def test_inputs_distinguish_zero_from_missing():
    times = MONDAY + HOUR * np.arange(4 * 24)
    values = np.full((len(times), 2), 30.0)
    values[24:48] = values[-1] = 0, np.nan
    inputs = build_inputs(build_table(times, values), times[-1], 1)
    assert inputs["seen"][:, -1].tolist() == [1, 0]
    np.testing.assert_allclose(denormalize_input(inputs, "recent")[:, -1], [0, 30], atol=1e-3)
    np.testing.assert_allclose(denormalize_input(inputs, "usual")[:, RECENT_STEPS - 1], [20, 30], atol=1e-3)


def test_recurring_peak_after_low_readings_is_not_clipped():
    times = MONDAY + HOUR * np.arange(3 * 24)
    inputs = build_inputs(build_table(times, np.where(times % DAY == 8 * HOUR, 3_000, 20)), times[2 * 24 + 8], 1)
    assert denormalize_input(inputs, "recent")[0, -1] == pytest.approx(3_000)


def test_memory_usage_is_independent_of_time_span():
    table = build_table([0, 60, 50 * 365 * DAY], np.ones((3, 10)), interval=1)
    tracemalloc.start()
    build_inputs(table, 60, 12)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5_000_000


def test_neighbors_are_selected_by_correlation_before_validation():
    rng = np.random.default_rng(0)
    first, second = rng.normal(0, 5, (2, 20 * 24, 1))
    values = 50 + np.hstack([first, second, first, second]) + rng.normal(0, 1, (20 * 24, 4))
    values[7 * 24 :] = values[7 * 24 :, [0, 2, 1, 3]]
    table = build_table(MONDAY + HOUR * np.arange(20 * 24), values)
    neighbors = create_builder(table, 2, MONDAY + 7 * DAY).select_neighbors()
    assert neighbors[:, 0].tolist() == [2, 3, 0, 1]
    assert (neighbors[:, 3:] == NO_SENSOR).all()


@pytest.mark.parametrize("measure", ["flow", "speed"])
def test_input_shapes_are_independent_of_site(measure):
    inputs = build_inputs(generate_table(sensor_count=11, measure=measure), MONDAY + 9 * DAY, 5)
    assert {name: array.shape[1:] for name, array in inputs.items()} == get_input_shapes(HOUR, measure, 5)


def build_weekly_table(holiday_indices=()):
    """Return 21 hourly days of 100 on working days, 60 on Saturdays, and 20 on Sundays and holidays."""
    daily = np.resize([100.0] * 5 + [60, 20], 21)
    daily[list(holiday_indices)] = 20
    return build_table(MONDAY + HOUR * np.arange(21 * 24), np.repeat(daily, 24))


@pytest.mark.parametrize(
    ("day", "expected", "flags"), [(17, 20, [1, 0, 0, 1]), (18, 100, [0, 1, 1, 0]), (19, 20, [1, 0, 0, 0])]
)
def test_holiday_counts_as_a_sunday_and_feeds_no_working_day(day, expected, flags):
    options = FeatureOptions(2, MONDAY // DAY + np.array([9, 17, 19]))
    inputs = build_inputs(build_weekly_table([9, 17, 19]), MONDAY + day * DAY + 14 * HOUR, 2, options=options)
    np.testing.assert_allclose(denormalize_input(inputs, "usual"), expected, atol=0.5)
    assert [*inputs["holiday"][0], *inputs["weekday_holiday"][0]] == flags
    assert inputs["weekday"][0].argmax() == (6 if flags[0] else 4)


def test_version_2_matches_the_day_type_of_each_step():
    inputs = build_inputs(build_weekly_table(), MONDAY + 14 * DAY - HOUR, 2, options=FeatureOptions(2))
    np.testing.assert_allclose(denormalize_input(inputs, "usual")[0], [20] * RECENT_STEPS + [100] * 2, atol=0.5)


def test_version_2_seasonal_mean_resists_an_outlier():
    table = build_weekly_table()
    table.values[6 * 24 + 12] = table.values[9 * 24 + 12] = 340
    means = [
        denormalize_input(build_inputs(table, MONDAY + 18 * DAY + 11 * HOUR, 1, options=FeatureOptions(n)), "usual")
        for n in (1, 2)
    ]
    assert means[0][0, -1] > 115
    assert means[1][0, -1] == pytest.approx(100, abs=1.5)


def test_swapped_window_has_another_day_type_and_leaves_the_cache_unchanged():
    builder = create_builder(build_weekly_table(), 2, options=FeatureOptions(2))
    origins = np.full(2, MONDAY + 20 * DAY + 14 * HOUR)
    windows, neighbors = WindowBatch(origins, origins, np.zeros(2, int)), builder.select_neighbors()
    for is_swapped, expected in (([True, False], [100, 20]), ([False, False], [20, 20]), ([False, True], [20, 100])):
        inputs = builder.build_inputs(windows, neighbors, np.array(is_swapped))
        np.testing.assert_allclose(denormalize_input(inputs, "usual")[:, -1], expected, atol=1)
        assert (inputs["site"][:, -1] < -1).tolist() == is_swapped
