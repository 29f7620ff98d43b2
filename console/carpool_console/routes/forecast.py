"""The route that shows the sensor map and one sensor's recent readings and forecast."""

import asyncio
from collections.abc import Sequence
from datetime import datetime, timedelta
from urllib.parse import quote, urlencode

from fastapi import APIRouter, Response
from markupsafe import Markup

from carpool_console.partner_forecasts import list_partner_sensors
from carpool_console.request_context import ConsoleState, ContextDependency
from carpool_core.common.time import to_seconds
from carpool_core.errors import CarpoolError
from carpool_core.reporting import study_charts
from carpool_core.reporting.axes import build_time_axis
from carpool_core.reporting.charts import BandSeries, LineSeries, render_line_chart
from carpool_core.reporting.maps import MapMarker, render_map
from carpool_datasite.inference.model_lookup import find_study_with_model, list_studies_with_models
from carpool_datasite.inference.request import ForecastRequest
from carpool_datasite.inference.response import Forecast, SensorLocation
from carpool_datasite.inference.service import list_sensors

router = APIRouter()

_RECENT_STEPS = 24
_FORECAST_TIMEOUT_SECONDS = 0.1


@router.get("/forecast")
async def show_forecast(
    context: ContextDependency,
    study: str = "",
    sensor: str = "",
    shared: str = "",
    as_of: str = "latest",
    wait: bool = False,
) -> Response:
    """Render the map and the forecast for `sensor`, or else for the partner's sensor `shared`.

    Without `wait`, a slow forecast loads later.
    """
    site, result, page_error, is_pending = context.site, None, None, False
    sensors: Sequence[SensorLocation] = []
    if stores := list_studies_with_models(site):
        try:
            study = find_study_with_model(site, study or None).digest
            sensors = await asyncio.to_thread(list_sensors, site, study)
            if sensor:
                request = ForecastRequest.from_user_input(
                    study=study, sensors=[sensor], as_of=None if as_of == "now" else as_of, recent=_RECENT_STEPS
                )
                result = await _request_forecast(context.state, request, None if wait else _FORECAST_TIMEOUT_SECONDS)
                is_pending = result is None
        except CarpoolError as error:
            page_error = error

    partner_sensors = await asyncio.to_thread(list_partner_sensors, site, as_of)
    shared = "" if sensor else shared
    if shared in partner_sensors:
        result = partner_sensors[shared].get_forecast()
    elif shared:
        page_error = CarpoolError("That partner's forecast is withdrawn or too old", "Choose another sensor")

    url = f"{context.state.auth.root_path}/forecast?{urlencode({'study': study, 'as_of': as_of})}"
    link = f"?study={quote(study[:16])}" + "&as_of=now" * (as_of == "now")
    markers = [
        MapMarker(
            item.latitude, item.longitude, item.id, "selected" * (item.id == sensor), f"{link}&sensor={quote(item.id)}"
        )
        for item in sensors
        if item.latitude is not None and item.longitude is not None
    ]
    unlocated_count = len(sensors) - len(markers)
    markers += [
        MapMarker(latitude, longitude, item.label, "selected" if key == shared else "c2", f"{link}&shared={quote(key)}")
        for key, item in partner_sensors.items()
        if (latitude := item.sensor.latitude) is not None and (longitude := item.sensor.longitude) is not None
    ]
    return context.render_page(
        "forecast.html",
        page_error,
        studies=[(store.digest, str(store)) for store in reversed(stores)],
        study=study,
        sensors=[(location.id, location.id) for location in sensors],
        sensor=sensor,
        as_of=as_of,
        map=render_map("Map of the sensors", markers),
        unlocated_count=unlocated_count,
        shared=shared,
        partner_sensors=[(key, item.label) for key, item in partner_sensors.items()],
        forecast=result,
        chart=result and _plot_forecast(result),
        pending_url=is_pending and f"{url}&sensor={quote(sensor)}&wait=1",
    )


async def _request_forecast(state: ConsoleState, request: ForecastRequest, timeout: float | None) -> Forecast | None:
    """Return the forecast, or None after `timeout` seconds. The task continues, so a retry is fast."""
    forecast_task = asyncio.create_task(state.forecast_client.forecast(request))

    def discard_task(task: asyncio.Task[Forecast]) -> None:
        state.forecast_tasks.discard(task)
        if not task.cancelled():
            task.exception()  # mark it as retrieved; a retry reports the error

    state.forecast_tasks.add(forecast_task)
    forecast_task.add_done_callback(discard_task)
    await asyncio.wait([forecast_task], timeout=timeout)
    return forecast_task.result() if forecast_task.done() else None


def _plot_forecast(forecast: Forecast) -> Markup:
    """Plot at the UTC offset of `forecast.as_of`, so that a DST change cannot make times overlap."""
    offset = forecast.as_of.utcoffset() or timedelta()

    def to_axis_seconds(timestamp: datetime) -> int:
        return to_seconds(timestamp.replace(tzinfo=None) - (timestamp.utcoffset() or timedelta()) + offset, None)

    interval = round(forecast.interval_minutes * 60)
    times = [to_axis_seconds(row.time) for row in forecast.rows]
    earliest = times[0] - 2 * _RECENT_STEPS * interval  # older readings would compress the forecast
    recent = ((to_axis_seconds(time), value) for time, value in forecast.sensors[0].recent)
    readings = {time: value for time, value in recent if time >= earliest}
    past_times = range(min(readings, default=times[0]), times[0], interval)
    label = "forecast" if any(row.source == "model" for row in forecast.rows) else "usual value"
    values, lows, highs = zip(*((row.value, row.low, row.high) for row in forecast.rows), strict=True)
    past_line = LineSeries("readings", "truth", past_times, [readings.get(time) for time in past_times])
    return render_line_chart(
        "Recent readings and the forecast",
        [past_line, LineSeries(label, "federated", times, values)],
        build_time_axis(min([*readings, *times]), times[-1], None),
        bands=[BandSeries("80% interval", "federated", times, lows, highs)],
        x_label="time",
        y_label=study_charts.format_quantity_label(forecast.measure, forecast.unit, interval),
    )
