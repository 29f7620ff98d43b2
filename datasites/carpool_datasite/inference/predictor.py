"""Predictor: forecasts from one window of readings and one model."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache, cached_property, partial

import numpy as np

from carpool_core.common.arrays import BoolArray, FloatArray, IntArray
from carpool_core.common.text import format_list
from carpool_core.common.time import to_datetime, to_seconds
from carpool_core.study.task_builder import build_task
from carpool_core.timeseries.table import ReadingTable, format_interval
from carpool_core.transport.messages import RequestRefusedError
from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_datasite.data.model_runtime import ModelRuntime
from carpool_datasite.data.snapshot import DataAccess
from carpool_datasite.inference.input_window import ForecastTimes
from carpool_datasite.inference.request import ForecastRequest
from carpool_datasite.inference.response import FallbackReason, Forecast, ForecastRow, IntervalCoverage, SensorHistory
from carpool_datasite.inference.seasonal_fallback import SeasonalFallback
from carpool_datasite.inference.sensor_selection import get_sensor_location, select_sensors
from carpool_datasite.study_store import SiteStudyStore

_MAX_NAMED_SENSORS = 10
_FUTURE_READINGS_NOTE = (
    "Readings stamped later than now were not used. Check the clocks, or use them with --as-of latest"
)


@dataclass
class Predictor:
    """Starts a worker on first use, and caches the model's predictions by origin."""

    store: SiteStudyStore
    model: bytes
    access: DataAccess
    table: ReadingTable
    series: ReadingTable
    fork_server: ForkServerClient
    _runtime: ModelRuntime | None = None
    _predictions: dict[int, FloatArray] = field(default_factory=dict)  # by origin: [(value, low, high), sensor, step]

    async def close(self) -> None:
        """Stop the worker, if one is running. The next forecast starts a new one."""
        runtime, self._runtime = self._runtime, None
        if runtime:
            await runtime.trainer.close()

    @cached_property
    def _to_datetime(self) -> Callable[[int], datetime]:
        """`to_datetime` in the table's time zone, cached because all sensors share the same times."""
        return cache(partial(to_datetime, timezone=self.table.timezone))

    @cached_property
    def _fallback(self) -> SeasonalFallback:
        return SeasonalFallback(self.series, build_task(self.access.study.spec, self.series.timezone).holidays)

    @cached_property
    def _latest_times(self) -> IntArray:
        """Time of each sensor's latest reading, which is its forecast origin."""
        return np.asarray(self.table.times[-1 - np.argmax(~np.isnan(self.table.values[::-1]), axis=0)])

    async def build_forecast(
        self, request: ForecastRequest, resolved: ForecastTimes, coverage: IntervalCoverage
    ) -> Forecast:
        """Use the model up to `horizon` steps after each sensor's latest reading, and the fallback beyond."""
        table, study = self.table, self.access.study
        interval, horizon, latest_time = table.interval, study.spec.data.horizon, int(table.times[-1])
        as_of, current_step = (
            (latest_time, latest_time) if request.as_of == "latest" else (resolved.as_of, resolved.current_step)
        )
        upcoming_steps = max(latest_time + interval, current_step) + interval * np.arange(horizon)
        times = upcoming_steps if resolved.target_step is None else np.array([resolved.target_step])
        selection = select_sensors(request, table)
        columns, origins = selection.columns, self._latest_times[selection.columns]
        steps = (times - origins[:, None]) // interval  # [sensor, time]
        model_mask = steps <= horizon

        outputs = np.empty((3, *steps.shape), np.float32)
        if not model_mask.all():
            fallback = await asyncio.to_thread(lambda: self._fallback.predict(times))
            outputs[:] = fallback[:, :, columns].transpose(0, 2, 1)
        await self._run_model(origins[model_mask.any(axis=1)])
        for row in np.flatnonzero(model_mask.any(axis=1)):
            predictions = self._predictions[int(origins[row])][:, columns[row]]
            outputs[:, row, model_mask[row]] = predictions[:, steps[row, model_mask[row]] - 1]

        reason: FallbackReason = "beyond the horizon" if times[0] > upcoming_steps[-1] else "stale readings"
        notes = self._build_notes(reason, np.array(columns, np.int64)[~model_mask.all(axis=1)], bool(model_mask.any()))
        return Forecast(
            study=study.spec.name,
            digest=study.digest,
            measure=table.measure,
            unit=table.unit,
            interval_minutes=interval / 60,
            horizon=horizon,
            as_of=to_datetime(as_of, table.timezone),
            coverage=coverage,
            notes=(*selection.notes, *notes, *[_FUTURE_READINGS_NOTE] * resolved.has_future_readings),
            sensors=tuple(self._build_history(column, selection.distance_km, request.recent) for column in columns),
            rows=self._build_rows(columns, times, outputs, model_mask, reason),
        )

    async def _run_model(self, origins: IntArray) -> None:
        if not (missing := np.setdiff1d(origins, np.array(list(self._predictions), np.int64))).size:
            return None
        if self._runtime:
            with suppress(RequestRefusedError):
                return await self._predict_origins(self._runtime, missing)
            await self.close()  # the worker may have died while idle; retry with a new one
        self._runtime = await ModelRuntime.from_snapshot(
            self.store, self.access, self.table, self.series, self.fork_server
        )
        return await self._predict_origins(self._runtime, missing)

    async def _predict_origins(self, runtime: ModelRuntime, origins: IntArray) -> None:
        with runtime.use_trainer() as trainer:
            values = await trainer.forecast(self.model, origins)
            bounds = await trainer.compute_interval(self.model, origins, values)
        predictions = np.stack([values, *bounds], axis=1)
        self._predictions.update(zip(origins.tolist(), predictions, strict=True))

    def _build_rows(
        self, columns: list[int], times: IntArray, outputs: FloatArray, model_mask: BoolArray, reason: FallbackReason
    ) -> tuple[ForecastRow, ...]:
        timestamps = [to_datetime(time, self.table.timezone) for time in times]
        rounded = outputs.astype(np.float64).round(2).transpose(1, 2, 0).tolist()
        return tuple(
            ForecastRow(
                sensor=self.table.sensor_ids[column],
                time=timestamp,
                value=value,
                low=low,
                high=high,
                source="model" if is_model else "usual",
                why=None if is_model else reason,
            )
            for column, sensor_outputs, sensor_mask in zip(columns, rounded, model_mask.tolist(), strict=True)
            for timestamp, (value, low, high), is_model in zip(timestamps, sensor_outputs, sensor_mask, strict=True)
        )

    def _build_history(self, column: int, distance_km: float | None, step_count: int) -> SensorHistory:
        table, end = self.table, int(self._latest_times[column])
        rows = slice(*np.searchsorted(table.times, [end - step_count * table.interval, end], side="right"))
        pairs = zip(table.times[rows].tolist(), table.values[rows, column].tolist(), strict=True)
        recent = tuple((self._to_datetime(time), round(value, 2)) for time, value in pairs if not np.isnan(value))
        location = dict(get_sensor_location(table, column))
        return SensorHistory(**location, latest=self._to_datetime(end), distance_km=distance_km, recent=recent)

    def _build_notes(self, reason: FallbackReason, fallback_columns: IntArray, used_model: bool) -> list[str]:
        table, data, notes = self.table, self.access.study.spec.data, []
        horizon_text = f"The model sees {format_interval(data.horizon * data.interval)} ahead"
        if len(fallback_columns):
            latest_text = f"{self._to_datetime(int(self._latest_times[fallback_columns].max())):%Y-%m-%d %H:%M}"
            sensors_text = format_list(
                (repr(table.sensor_ids[column]) for column in fallback_columns), limit=_MAX_NAMED_SENSORS
            )
            notes.append(
                f"{horizon_text}, so beyond that you get the usual value for the time and kind of day"
                if reason == "beyond the horizon"
                else f"The readings of {sensors_text} are stale (the latest is of {latest_text}). {horizon_text}, "
                "so after that you get the usual value for the time and kind of day"
            )
        if reason == "stale readings" and not used_model:
            notes.append("Add fresh readings, or see the model at work on the old ones with --as-of latest")
        if used_model and table.times[-1] + data.interval < to_seconds(data.test_from, table.timezone):
            notes.append(
                f"The model learned from readings up to {data.test_from:%Y-%m-%d %H:%M}, "
                "so an earlier forecast may look better than a real one would"
            )
        return notes
