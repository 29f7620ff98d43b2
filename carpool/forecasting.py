"""The public function `forecast`."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from carpool.event_loop import AnyPath, run_sync
from carpool_datasite.inference.client import forecast_once
from carpool_datasite.inference.request import DEFAULT_WITHIN_KM, ForecastRequest
from carpool_datasite.inference.response import Forecast


def forecast(
    home: AnyPath,
    sensor: str | Sequence[str] | None = None,
    *,
    latitude: float | None = None,
    longitude: float | None = None,
    within_km: float = DEFAULT_WITHIN_KM,
    at: datetime | str | None = None,
    as_of: datetime | str | None = None,
    study: str | None = None,
    dataset: str | None = None,
    recent: int = 0,
) -> Forecast:
    """Return the forecast of the site at `home` for `sensor`, the sensor nearest a coordinate, or all sensors.

    It uses the model of `study`, or else the active model of `dataset` or of the site's default dataset.
    The forecast covers the whole horizon, or only the time `at`. With `as_of` (a past time or "latest"),
    later readings are ignored. `recent` is the number of steps of past readings to include per sensor. Raise
    CarpoolError if the request is invalid, no study has a model or the policy forbids its use.
    """
    request = ForecastRequest.from_user_input(
        study=study,
        dataset=dataset,
        sensors=() if sensor is None else (sensor,) if isinstance(sensor, str) else sensor,
        latitude=latitude,
        longitude=longitude,
        within_km=within_km,
        at=at,
        as_of=as_of,
        recent=recent,
    )
    return run_sync(forecast_once(Path(home).expanduser(), request))
