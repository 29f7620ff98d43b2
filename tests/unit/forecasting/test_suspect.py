from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from carpool_core.common.time import DAY
from carpool_core.forecasting.suspect import (
    DETECTION_DELAY,
    describe_suspect_readings,
    find_suspect_masks,
    find_suspect_readings,
    summarize_suspect_readings,
)
from tests.unit.forecasting.factories import build_table, generate_table

STEPS_PER_DAY = 96
TABLE = generate_table(28, 2, 900)


def overwrite_readings(start_day, step_count, value, table=TABLE):
    """Return a copy of `table` with `value` in a run of the first sensor, and the mask of that run."""
    mask, start = np.zeros(table.values.shape, bool), round(start_day * STEPS_PER_DAY)
    mask[start : start + step_count, 0] = True
    return replace(table, values=np.where(mask, np.float32(value), table.values)), mask


@pytest.mark.parametrize(
    ("start_day", "step_count", "value", "kind"),
    [
        (10.5, 1, 16_383, "spike"),
        (0.5, 1, 4_095, "spike"),
        (10, STEPS_PER_DAY, 9_999, "stuck"),
        (10.3, 40, 55, "stuck"),
        (5.5, 15 * STEPS_PER_DAY, 0, "zeros"),
        (0, 28 * STEPS_PER_DAY, 0, "zeros"),
    ],
)
def test_fault_is_marked_exactly_and_summarized(start_day, step_count, value, kind):
    table, expected = overwrite_readings(start_day, step_count, value)
    np.testing.assert_array_equal(mask := find_suspect_readings(table), expected)
    (period,) = summarize_suspect_readings(table, mask)
    assert (period.sensor_id, period.kind, period.reading_count) == ("road-0", kind, step_count)
    assert (period.start, period.end) == tuple(table.times[expected[:, 0]][[0, -1]])
    assert "Sensor road-0 is" in describe_suspect_readings(table, mask)[1]


@pytest.mark.parametrize("measure", ["flow", "speed"])
def test_closures_jams_and_empty_nights_are_kept(measure):
    table, _ = overwrite_readings(10.3, 60, 0, replace(TABLE, measure=measure))
    table.values[:, 1] *= table.times % DAY > DAY // 3
    table.values[20 * STEPS_PER_DAY :][30:60] *= 0.1
    assert not (mask := find_suspect_readings(table)).any()
    assert describe_suspect_readings(table, mask) == []


@pytest.mark.parametrize("noise_std", [0, 5.1])
@pytest.mark.parametrize("mean", [0.02, 0.5, 3])
def test_small_counts_are_kept(mean, noise_std):
    rng = np.random.default_rng(0)
    values = rng.poisson(mean, TABLE.values.shape) + rng.normal(0, noise_std, TABLE.values.shape).round()
    values[0] += 1
    assert not find_suspect_readings(build_table(TABLE.times, values, 900), noise_std).any()


@pytest.mark.parametrize("start_hour", range(0, 24, 3))
def test_partial_first_day_makes_no_rush_hour_suspect(start_hour):
    times = TABLE.times + 3600 * start_hour + 7200
    means = np.where((times - times[0]) % DAY < 7 * 3600, 5, 400)
    assert not find_suspect_readings(build_table(times, np.random.default_rng(0).poisson(means), 900)).any()


def test_busy_day_of_every_week_is_kept_once_it_has_recurred():
    is_sunday = np.arange(len(TABLE.times)) // STEPS_PER_DAY % 7 == 6
    table = replace(TABLE, values=TABLE.values * np.where(is_sunday, np.float32(8), np.float32(1))[:, None])
    assert not find_suspect_readings(table)[7 * STEPS_PER_DAY :].any()


def test_weekly_closure_is_kept_once_it_has_recurred():
    table = TABLE
    for week in range(4):
        table, _ = overwrite_readings(7 * week + 5, 2 * STEPS_PER_DAY, 0, table)
    assert not find_suspect_readings(table)[7 * STEPS_PER_DAY :].any()


def test_outage_and_spike_are_found_in_noisy_readings():
    table, expected = overwrite_readings(8, 7 * STEPS_PER_DAY, 0, replace(TABLE, values=5 * TABLE.values))
    table.values[2_000, 1], expected[2_000, 1] = 4_095, True
    table.values[:] += np.random.default_rng(0).normal(0, 5.1, table.values.shape).round()
    np.testing.assert_array_equal(find_suspect_readings(table, 5.1), expected)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.floats(0, 20), st.integers(1, 600), st.sampled_from([0, 55, 9_999]), st.integers(0, 300))
def test_masks_depend_only_on_readings_within_their_delay(start_day, step_count, value, offset):
    table, _ = overwrite_readings(start_day, step_count, value)
    end = round(start_day * STEPS_PER_DAY) + offset
    immediate, delayed = find_suspect_masks(replace(table, times=table.times[:end], values=table.values[:end]))
    full_immediate, full_delayed = find_suspect_masks(table)
    settled = max(end - DETECTION_DELAY // 900, 0)
    np.testing.assert_array_equal(immediate, full_immediate[:end])
    np.testing.assert_array_equal(delayed[:settled], full_delayed[:settled])
