"""Conversion of a site's forecasts into what a partner receives. Sensor ids and notes stop here."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from carpool_core.common.time import to_seconds
from carpool_core.errors import CarpoolError
from carpool_datasite.inference.response import CoverageRate, Forecast, ForecastRow
from carpool_datasite.sharing.messages import MAX_GRID_SIZE, MAX_SENSORS, MAX_STEPS, ForecastGrid, SharedDataset


def encode_dataset(current: Forecast, latest: Forecast, is_shared: Callable[[str], bool]) -> SharedDataset:
    """Return the forecasts of the sensors that have a position and whose id `is_shared` accepts.

    `current` is as of now and `latest` as of the latest reading. Raise CarpoolError if there is no such sensor,
    or more than MAX_SENSORS.
    """
    in_latest = {sensor.id for sensor in latest.sensors}
    located = sorted(  # by position, because the stored order may follow the ids
        (sensor.latitude, sensor.longitude, sensor.id)
        for sensor in current.sensors
        if None not in (sensor.latitude, sensor.longitude) and sensor.id in in_latest and is_shared(sensor.id)
    )
    if not located:
        remedy = "Add positions with `carpool site add-data FILE --sensors FILE`"
        raise CarpoolError("No shared sensor has both a position and recent readings", remedy)
    if len(located) > MAX_SENSORS:
        raise CarpoolError(f"{len(located):,} sensors are shared", f"List at most {MAX_SENSORS:,} in sharing.sensors")
    sensor_ids, timezone = [sensor_id for *_, sensor_id in located], getattr(current.as_of.tzinfo, "key", None)
    current_grid, latest_grid = (_encode_grid(forecast, sensor_ids, timezone) for forecast in (current, latest))
    return SharedDataset(
        measure=current.measure,
        unit=current.unit,
        interval=round(current.interval_minutes * 60),
        timezone=timezone,
        model_coverage=_encode_coverage(current.coverage.model),
        usual_coverage=_encode_coverage(current.coverage.usual),
        positions=np.array([position for *position, _ in located], "<f8").tobytes(),
        current=current_grid,
        latest=None if latest_grid == current_grid else latest_grid,
    )


def _encode_coverage(rate: CoverageRate | None) -> tuple[float, int] | None:
    return (rate.share, rate.checked) if rate else None


def _encode_grid(forecast: Forecast, sensor_ids: list[str], timezone: str | None) -> ForecastGrid:
    rows_by_sensor = defaultdict[str, list[ForecastRow]](list)
    for row in forecast.rows:
        rows_by_sensor[row.sensor].append(row)
    step_count = min(forecast.horizon, MAX_STEPS, MAX_GRID_SIZE // len(sensor_ids))
    rows = [row for sensor_id in sensor_ids for row in rows_by_sensor[sensor_id][:step_count]]
    reading_times = {sensor.id: to_seconds(sensor.latest, timezone) for sensor in forecast.sensors}
    return ForecastGrid(
        start=to_seconds(rows[0].time, timezone),
        step_count=step_count,
        values=np.array([(row.value, row.low, row.high) for row in rows], "<f4").tobytes(),
        model_mask=bytes(row.source == "model" for row in rows),
        reading_times=np.array([reading_times[sensor_id] for sensor_id in sensor_ids], "<i8").tobytes(),
    )
