"""Test-period errors of the site model and the two baselines."""

import asyncio
from collections.abc import Callable

from carpool_core.common.arrays import FloatArray, IntArray
from carpool_core.forecasting.baselines import forecast_persistence, forecast_seasonal_mean
from carpool_core.forecasting.metrics import ErrorSums, compute_error_sums, find_test_origins
from carpool_core.forecasting.task import ForecastTask
from carpool_core.queries.evaluation import EVALUATED_MODELS
from carpool_core.timeseries.table import ReadingTable
from carpool_core.worker.host.trainer import LocalTrainer

_FORECAST_BATCH_SIZE = 1 << 24


async def compute_test_errors(
    trainer: LocalTrainer,
    model: bytes,
    series: ReadingTable,
    task: ForecastTask,
    baseline: bytes | None = None,
    on_forecasts: Callable[[IntArray, FloatArray], None] = lambda origins, forecasts: None,
) -> dict[str, ErrorSums]:
    """Forecast the test period with the site `model`, and return the error sums by model name.

    If `baseline` is given, it must be the local baseline that `model` was built with, and is scored as "local".
    `on_forecasts` receives each batch of origins, and the forecasts of `model` for them.
    """
    origins = find_test_origins(series.times, task.test_from, task.horizon, task.interval)
    batch_size = max(1, _FORECAST_BATCH_SIZE // (len(series.sensor_ids) * task.horizon))
    totals = dict.fromkeys([*EVALUATED_MODELS, *["local"] * bool(baseline)], ErrorSums.create_empty(task.horizon))
    for start in range(0, len(origins), batch_size):
        batch = origins[start : start + batch_size]
        if baseline:
            forecasts, local = await trainer.forecast_with_baseline(model, baseline, batch)
        else:
            forecasts, local = await trainer.forecast(model, batch), None
        on_forecasts(batch, forecasts)
        sums = await asyncio.to_thread(score_with_baselines, series, task, batch, forecasts)
        if local is not None:
            sums["local"] = await asyncio.to_thread(compute_error_sums, series, batch, local, task.test_from, None)
        totals = {name: total + sums[name] for name, total in totals.items()}
    return totals


def score_with_baselines(
    series: ReadingTable, task: ForecastTask, origins: IntArray, forecasts: FloatArray
) -> dict[str, ErrorSums]:
    """Return error sums by model name for `forecasts`, persistence and the seasonal mean."""
    arguments = series, origins, task.horizon, task.validation_from
    by_model = forecasts, forecast_persistence(*arguments), forecast_seasonal_mean(*arguments)
    return {
        name: compute_error_sums(series, origins, predictions, task.test_from, None)
        for name, predictions in zip(EVALUATED_MODELS, by_model, strict=True)
    }
