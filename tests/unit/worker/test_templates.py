import runpy
from dataclasses import replace

import numpy as np
import pytest
import torch

from carpool_core.common.time import DAY
from carpool_core.forecasting.features.builder import get_input_shapes
from carpool_core.forecasting.features.options import FeatureOptions
from carpool_core.forecasting.holiday_calendar import get_calendar_day_type
from tests.unit.forecasting.factories import MONDAY, generate_table
from tests.unit.forecasting.test_feature_builder import build_inputs


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_forecast_is_independent_of_the_number_of_empty_reference_days(name):
    template = runpy.run_module(f"carpool_core.study.templates.{name}.model")
    torch.manual_seed(0)
    model = template["build"](4, 3, get_input_shapes(3600, "flow", 3, 2))
    for parameter in model.parameters():
        torch.nn.init.uniform_(parameter, -0.2, 0.2)
    arrays = build_inputs(generate_table(), MONDAY + 10 * DAY + DAY // 2, 3, options=FeatureOptions(2))
    inputs = {key: torch.from_numpy(array) for key, array in arrays.items()}
    without_empty_days = inputs | {"days": inputs["days"][:, :10], "day_traits": inputs["day_traits"][:, :, :10]}
    with torch.no_grad():
        forecasts = [template["predict"](model, batch) for batch in (inputs, without_empty_days)]
    np.testing.assert_allclose(*forecasts, rtol=1e-4)


@pytest.mark.parametrize("flip_rate", [0, 1])
def test_augmentation_scales_input_and_target_residuals_by_one_factor(flip_rate):
    template = runpy.run_module("carpool_core.study.templates.lstm.model")
    arrays = build_inputs(generate_table(), MONDAY + 10 * DAY + DAY // 2, 3, options=FeatureOptions(2))
    inputs = {key: torch.tensor(array) for key, array in arrays.items()}
    seasonal_mean = inputs["centre"] + inputs["scale"] * inputs["usual"][:, 12:]
    targets = seasonal_mean + torch.tensor([10, torch.nan, -20])
    torch.manual_seed(0)
    augmented, augmented_targets, magnitude = template["augment_batch"](inputs, targets, flip_rate)
    factor = -magnitude if flip_rate else magnitude
    assert len(magnitude.unique()) == len(targets) > 1
    np.testing.assert_allclose(augmented_targets - seasonal_mean, factor * (targets - seasonal_mean), atol=1e-3)
    residuals = [batch["recent"] - batch["usual"][:, :12] for batch in (inputs, augmented)]
    np.testing.assert_allclose(residuals[1], factor * residuals[0], atol=1e-5)
    np.testing.assert_allclose(augmented["days"], factor[:, None] * inputs["days"])
    for name, array in arrays.items():
        np.testing.assert_array_equal(inputs[name], array)


@pytest.mark.parametrize(
    ("day", "shares", "expected"),
    [(9, [0, 0], 100), (9, [1, 0], 160), (9, [0.25, 0.5], 125), (10, [1, 1], 160), (12, [1, 1], 100)],
    ids=["untrained", "working day", "blend", "no holiday", "holiday on a Saturday"],
)
def test_weekday_holiday_mean_is_a_blend_of_the_day_types(day, shares, expected):
    template = runpy.run_module("carpool_core.study.templates.lstm.model")
    model = template["build"](4, 3, get_input_shapes(3600, "flow", 3, 2))
    table, options = generate_table(), FeatureOptions(2, MONDAY // DAY + np.array([9, 12]))
    levels = np.float32([160, 120, 100])[get_calendar_day_type(table.times, options.holidays)]
    table = replace(table, values=np.repeat(levels[:, None], 4, axis=1))
    arrays = build_inputs(table, MONDAY + day * DAY + DAY // 2, 3, options=options)
    inputs = {key: torch.from_numpy(array) for key, array in arrays.items()}
    with torch.no_grad():
        before = template["predict"](model, inputs)
        model.holiday_shares += torch.tensor(shares)
        difference = template["predict"](model, inputs) - before
        shifted = model.shift_holiday_mean(inputs)
    np.testing.assert_allclose(shifted["centre"] + shifted["scale"] * shifted["usual"], expected, atol=0.5)
    assert (difference > 0 if day == 9 and any(shares) else difference == 0).all()


@pytest.mark.parametrize("factor", [0.4, 1, 1.5])
def test_analog_follows_a_day_with_the_shape_of_another_day_type_at_any_level(factor):
    template = runpy.run_module("carpool_core.study.templates.lstm.model")
    table, day_start = generate_table(), MONDAY + 9 * DAY
    hours = table.times % DAY / 3600
    weekday_counts, weekend_counts = 800 + 1000 * np.exp(-((hours - 8) ** 2) / 4), 300 + 100 * hours
    counts = np.where(get_calendar_day_type(table.times, np.empty(0)) > 0, weekend_counts, weekday_counts)
    counts = np.where(table.times >= day_start, factor * weekend_counts, counts)
    table = replace(table, values=np.repeat(np.float32(counts)[:, None], 4, axis=1))
    arrays = build_inputs(table, day_start + DAY // 2, 3, options=FeatureOptions(2))
    inputs = {key: torch.from_numpy(array) for key, array in arrays.items()}
    attention, encoding = template["AnalogAttention"](10), torch.zeros(4, template["RNN_SIZE"])
    with torch.no_grad():
        residuals, correction, _ = attention(inputs, encoding, *template["fit_reference_days"](inputs))
    analog = inputs["centre"] + inputs["scale"] * (inputs["usual"] + residuals)[:, 12:]
    np.testing.assert_allclose(analog, factor * np.tile([1600, 1700, 1800], (4, 1)), rtol=0.03)
    assert (inputs["scale"] * correction.abs() < 0.03 * analog).all()


@pytest.mark.parametrize(("measure", "level"), [("speed", 55), ("speed", 5), ("flow", 55), ("flow", 28.95)])
def test_speeds_are_told_from_counts_even_at_the_same_center_or_scale(measure, level):
    is_speed = runpy.run_module("carpool_core.study.templates.lstm.model")["is_speed"]
    table = generate_table()
    table = replace(table, measure=measure, values=np.full_like(table.values, level))
    arrays = build_inputs(table, MONDAY + 10 * DAY, 3, options=FeatureOptions(2))
    assert is_speed(
        {key: torch.from_numpy(array).round(decimals=2) for key, array in arrays.items() if key != "sensor"}
    ) == (measure == "speed")


@pytest.mark.parametrize(("scale", "expected"), [(10, 4), (12, 5)], ids=["speed", "flow"])
def test_loss_skips_missing_targets_and_is_smoothed_only_for_counts(scale, expected):
    compute_loss = runpy.run_module("carpool_core.study.templates.lstm.model")["compute_loss"]
    forecasts, targets = torch.tensor([[54.0, 99.0]], requires_grad=True), torch.tensor([[50, torch.nan]])
    loss = compute_loss(
        forecasts, targets, {"centre": torch.tensor([[55]]), "scale": torch.tensor([[scale]])}, torch.ones(1, 1)
    )
    loss.backward()
    assert loss.item() == pytest.approx(expected)
    np.testing.assert_allclose(forecasts.grad, [[4 / expected, 0]], rtol=1e-6)
