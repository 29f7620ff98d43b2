"""Prepares each rival's inputs and runs it. Each `forecast_*` returns [window, step] forecasts and CPU seconds."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.peers.environments import PeerEnvironment
from carpool_core.common.arrays import FloatArray, IntArray, find_rows
from carpool_core.common.time import DAY
from carpool_core.forecasting.features.builder import RECENT_STEPS, FeatureBuilder
from carpool_core.forecasting.features.windows import WindowBatch
from carpool_core.forecasting.task import ForecastTask
from carpool_core.forecasting.training.tensors import Arrays
from carpool_core.timeseries.table import ReadingTable
from carpool_core.worker.host.site_data import SiteData

_PACKAGES = ("chronos-forecasting", "lightgbm")
ENVIRONMENT = PeerEnvironment("rivals", sys.executable, _PACKAGES, _PACKAGES)

_BATCH_SIZE = 1_024


def forecast_chronos(
    table: ReadingTable, horizon: int, windows: WindowBatch, context_length: int
) -> tuple[FloatArray, float]:
    """Forecast each window from the latest `context_length` steps of its sensor."""
    grid = np.arange(table.times[0], table.times[-1] + 1, table.interval)
    grid = grid[np.isin(grid // DAY, table.times // DAY)]
    rows, has_row = find_rows(table.times, grid)
    padding = np.full((context_length, len(table.sensor_ids)), np.nan, np.float32)
    values = np.concat([padding, np.where(has_row[:, None], table.values[rows], np.float32("nan"))])
    indices = np.searchsorted(grid, windows.origins)[:, None] + 1 + np.arange(context_length)
    forecasts, cpu_seconds = _run_rival("chronos", contexts=values[indices, windows.sensors[:, None]], horizon=horizon)
    return np.maximum(forecasts, 0), cpu_seconds


def forecast_lightgbm(
    table: ReadingTable, task: ForecastTask, windows: WindowBatch, row_count: int
) -> tuple[FloatArray, float]:
    """Train on `row_count` random (window, step) pairs of one site's `table`, and forecast its `windows`."""
    data, rng = SiteData.from_table(table, task), np.random.default_rng(0)
    readings = table.times, data.local_times, table.values, task.interval, task.measure, task.horizon
    builder = FeatureBuilder(*readings, task.validation_from, data.feature_options)
    neighbors, arrays = builder.select_neighbors(), {}

    def build_rows(batch: WindowBatch, steps: IntArray) -> list[FloatArray]:
        chunks = (slice(start, start + _BATCH_SIZE) for start in range(0, len(batch), _BATCH_SIZE))
        parts = (_flatten_inputs(builder.build_inputs(batch[rows], neighbors), steps[rows]) for rows in chunks)
        return [np.concat(columns) for columns in zip(*parts, strict=True)]

    samples = ("fit", data.fit_sampler, row_count), ("validation", data.validation_sampler, row_count // 4)
    for name, sampler, count in samples:
        batch, steps = sampler.sample_random(count, rng), rng.integers(task.horizon, size=count)
        targets = sampler.get_targets(batch)[np.arange(count), steps]
        observed = np.flatnonzero(~np.isnan(targets))
        features, seasonal, scale = build_rows(batch[observed], steps[observed])
        labels = (targets[observed] - seasonal) / scale
        arrays |= {f"{name}_features": features, f"{name}_labels": labels, f"{name}_weights": scale}
    start = time.process_time()
    builder.build_inputs(windows, neighbors)  # timed once per window, although `build_rows` repeats it per step
    input_seconds = time.process_time() - start
    window_indices, steps = np.divmod(np.arange(len(windows) * task.horizon), task.horizon)
    features, seasonal, scale = build_rows(windows[window_indices], steps)
    residuals, cpu_seconds = _run_rival("lightgbm", test_features=features, **arrays)
    return np.maximum(seasonal + scale * residuals, 0).reshape(-1, task.horizon), cpu_seconds + input_seconds


def _flatten_inputs(inputs: Arrays, steps: IntArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return a row of features for each window and its step, with that step's seasonal mean and scale."""
    rows, columns = np.arange(len(steps)), RECENT_STEPS + steps
    days, traits = inputs.pop("days"), inputs.pop("day_traits")
    usual, target_days = inputs["usual"][rows, columns], days[rows, :, columns]
    residual = inputs["recent"] - inputs["usual"][:, :RECENT_STEPS]
    # Trees cannot form weighted sums, so they get means over all, same-weekday, latest and similar days.
    weights = np.stack([traits[:, 1], traits[:, 2], traits[:, 3] * traits[:, 1], np.exp(-6 * traits[:, 5])], axis=1)
    weights *= traits[:, :1]
    day_means = (weights @ target_days[:, :, None])[:, :, 0] / (weights.sum(axis=2) + 1e-6)
    derived = [steps, usual, inputs["recent"][:, -1] - usual, residual, target_days, day_means]
    features = [array.reshape(len(steps), -1) for array in (*derived, *inputs.values())]
    scale = inputs["scale"][:, 0]
    seasonal = inputs["centre"][:, 0] + scale * usual
    return np.concat(features, axis=1, dtype=np.float32), seasonal, scale * inputs["step_scale"][rows, columns]


def _run_rival(name: str, **arrays: object) -> tuple[FloatArray, float]:
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = Path(directory, "input.npz"), Path(directory, "output.npz")
        np.savez(input_path, **arrays)
        script = Path(__file__).with_name("models.py")
        subprocess.run([ENVIRONMENT.python, script, name, input_path, output_path], check=True)
        with np.load(output_path) as output:
            return output["forecasts"], float(output["cpu_seconds"])
