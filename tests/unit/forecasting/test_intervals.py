import numpy as np
import pytest

from carpool_core.forecasting.intervals import calibrate_quantiles, compute_bounds


def generate_forecasts(seed):
    rng = np.random.default_rng(seed)
    forecasts = rng.uniform(20, 500, (8_000, 2)).astype(np.float32)
    return forecasts, forecasts * rng.normal(1, [0.05, 0.2], forecasts.shape).astype(np.float32)


def test_interval_coverage_is_80_percent_for_low_and_high_forecasts():
    forecasts, targets = generate_forecasts(1)
    low, high = compute_bounds(calibrate_quantiles(*generate_forecasts(0)), forecasts)
    covered = (low <= targets) & (targets <= high)
    for step in range(2):
        for mask in (forecasts[:, step] < 150, forecasts[:, step] > 350):
            assert covered[mask, step].mean() == pytest.approx(0.8, abs=0.04)


def test_step_without_targets_uses_errors_of_other_steps():
    forecasts, targets = generate_forecasts(0)
    targets[:, 1] = np.nan
    low, high = compute_bounds(calibrate_quantiles(forecasts, targets), forecasts)
    assert ((low < forecasts) & (forecasts < high)).all()


def test_uncalibrated_interval_spans_zero_to_twice_the_forecast():
    empty = np.empty((0, 1), np.float32)
    low, high = compute_bounds(calibrate_quantiles(empty, empty), np.float32([[30]]))
    assert (low.item(), high.item()) == (0, 60)
