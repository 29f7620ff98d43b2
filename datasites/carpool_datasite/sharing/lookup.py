"""Forecasts from the partners' copies: the one nearest a position, or all of them for a map."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import h3
import numpy as np

from carpool_core.common.text import format_count
from carpool_core.common.time import to_datetime, to_seconds
from carpool_core.errors import AuditLogWriteError, CarpoolError
from carpool_datasite.home import SiteHome
from carpool_datasite.inference.request import ForecastRequest
from carpool_datasite.inference.response import (
    CoverageRate,
    Forecast,
    ForecastRow,
    IntervalCoverage,
    PartnerSource,
    SensorHistory,
)
from carpool_datasite.sharing.copies import load_usable_copies
from carpool_datasite.sharing.messages import ForecastGrid, SharedDataset

_TIE_KM = 0.001  # the site's own sensor is preferred unless a partner's is nearer by more than this


@dataclass(frozen=True)
class _Selection:
    """The steps of one shared dataset that answer a request; none if the copy does not cover its time."""

    source: PartnerSource
    dataset: SharedDataset
    grid: ForecastGrid
    steps: range


def list_partner_forecasts(site: SiteHome, request: ForecastRequest | None = None) -> list[Forecast]:
    """Return a forecast of all sensors for each shared dataset that covers the `at` and `as_of` of `request`."""
    selections = _select_steps(site, request or ForecastRequest())
    return [_build_forecast(item, range(len(item.dataset.get_positions()))) for item in selections if item.steps]


async def forecast_with_partners(
    site: SiteHome, request: ForecastRequest, forecast_own: Callable[[ForecastRequest], Awaitable[Forecast]]
) -> Forecast:
    """Answer a request for a position from the nearest sensor, the site's own or a partner's.

    Any other request, and one that names a study or a dataset, goes to `forecast_own` unchanged.
    """
    if request.latitude is None or request.study or request.dataset:
        return await forecast_own(request)
    point = request.latitude, request.longitude
    candidates = await asyncio.to_thread(  # partners choose the size of the copies that this parses and searches
        lambda: [(*_find_nearest(item.dataset, point), item) for item in _select_steps(site, request)]
    )
    candidates.sort(key=lambda candidate: candidate[0])
    match = next((item for item in candidates if item[0] <= request.within_km and item[2].steps), None)
    try:
        within_km = min(request.within_km, match[0] + _TIE_KM) if match else request.within_km
        return await forecast_own(request.replace(within_km=within_km))
    except AuditLogWriteError:
        raise
    except CarpoolError as error:
        if match:
            distance_km, index, selection = match
            return _build_forecast(selection, [index], round(distance_km, 3))
        if not candidates:
            raise
        distance_km, _, selection = candidates[0]
        cause = f"{error.cause}. The nearest sensor that {selection.source.name} shares is {distance_km:,.2f} km away"
        if distance_km > request.within_km:
            raise type(error)(cause, "Check the position, or allow more with --within") from None
        cause += f", and its forecast, {format_age(selection.source.age_seconds)} old, does not cover that time"
        raise type(error)(cause, "Only its newest forecast is stored: see it with --as-of latest") from None


def format_age(seconds: int) -> str:
    """Format an age in whole seconds, minutes or hours."""
    if seconds < 120:
        return format_count(seconds, "second")
    return format_count(seconds // 60, "minute") if seconds < 7200 else format_count(seconds // 3600, "hour")


def _find_nearest(dataset: SharedDataset, point: tuple[float, float | None]) -> tuple[float, int]:
    positions = dataset.get_positions().tolist()
    return min((h3.great_circle_distance(point, position), index) for index, position in enumerate(positions))


def _select_steps(site: SiteHome, request: ForecastRequest) -> list[_Selection]:
    selections = []
    for name, copy in load_usable_copies(site).items():
        made_at = copy.header.made_at
        age_seconds = max(0, int(time.time()) - made_at)
        source = PartnerSource(name=name, made_at=datetime.fromtimestamp(made_at, UTC), age_seconds=age_seconds)
        for dataset in copy.datasets:
            grid = (dataset.latest or dataset.current) if request.as_of == "latest" else dataset.current
            selections.append(_Selection(source, dataset, grid, _find_steps(dataset, grid, source, request)))
    return selections


def _find_steps(dataset: SharedDataset, grid: ForecastGrid, source: PartnerSource, request: ForecastRequest) -> range:
    def get_step(timestamp: datetime) -> int:
        return (to_seconds(timestamp, dataset.timezone) - grid.start) // dataset.interval

    first_step = 0
    if isinstance(request.as_of, datetime):
        if to_seconds(request.as_of, dataset.timezone) < _to_dataset_seconds(dataset, source.made_at):
            return range(0)  # the copy may depend on later readings
        first_step = get_step(request.as_of)
    elif request.as_of is None:
        first_step = get_step(datetime.now(UTC).astimezone())
    if request.at is None:
        return range(max(first_step, 0), grid.step_count)
    step = get_step(request.at)
    return range(step, step + 1) if 0 <= step < grid.step_count else range(0)


def _to_dataset_seconds(dataset: SharedDataset, timestamp: datetime) -> int:
    """Convert an aware `timestamp`. A dataset without a time zone is taken to be in this machine's."""
    return to_seconds(timestamp.astimezone(), dataset.timezone)


def _build_forecast(selection: _Selection, indices: Sequence[int], distance_km: float | None = None) -> Forecast:
    source, dataset, grid, timezone = selection.source, selection.dataset, selection.grid, selection.dataset.timezone
    positions, reading_times = dataset.get_positions(), grid.get_reading_times()
    values, model_mask = grid.get_values().astype(np.float64).round(2), grid.get_model_mask()
    times = {step: to_datetime(grid.start + step * dataset.interval, timezone) for step in selection.steps}
    sensors, rows = [], list[ForecastRow]()
    for index in indices:
        (latitude, longitude), latest = positions[index].tolist(), to_datetime(int(reading_times[index]), timezone)
        label = f"{source.name}#{index + 1}"
        sensors.append(
            SensorHistory(id=label, latitude=latitude, longitude=longitude, latest=latest, distance_km=distance_km)
        )
        for step, timestamp in times.items():
            (value, low, high), is_model = values[index, step].tolist(), model_mask[index, step]
            row = ForecastRow(sensor=label, time=timestamp, value=value, low=low, high=high, source="model")
            rows.append(row if is_model else row.replace(source="usual", why="stale readings"))
    model, usual = (
        CoverageRate(share=rate[0], checked=rate[1]) if rate else None
        for rate in (dataset.model_coverage, dataset.usual_coverage)
    )
    as_of = grid.start - dataset.interval if grid is dataset.latest else _to_dataset_seconds(dataset, source.made_at)
    latest_reading = to_datetime(int(reading_times[list(indices)].max()), timezone)
    location = "" if distance_km is None else f" for a sensor {distance_km:,.2f} km away"
    note = (
        f"This is {source.name}'s forecast{location}. It is {format_age(source.age_seconds)} old, "
        f"and uses readings up to {latest_reading:%Y-%m-%d %H:%M}"
    )
    return Forecast(
        study="",
        digest="",
        partner=source,
        measure=dataset.measure,
        unit=dataset.unit,
        interval_minutes=dataset.interval / 60,
        horizon=grid.step_count,
        as_of=to_datetime(as_of, timezone),
        coverage=IntervalCoverage(measured_on=source.made_at.date(), model=model, usual=usual),
        notes=(note,),
        sensors=tuple(sensors),
        rows=tuple(rows),
    )
