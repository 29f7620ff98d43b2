"""Resolution of a request's sensor ids or coordinates to table columns."""

from dataclasses import dataclass

import h3
import numpy as np

from carpool_core.common.arrays import BoolArray
from carpool_core.common.time import to_datetime
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.table import ReadingTable
from carpool_datasite.home import SiteHome
from carpool_datasite.inference.request import ForecastRequest
from carpool_datasite.inference.response import DatasetSensor, SensorLocation


@dataclass(frozen=True)
class SensorSelection:
    """Column indices, the distance from any requested coordinates, and notes for the user."""

    columns: list[int]
    distance_km: float | None = None
    notes: tuple[str, ...] = ()


def get_sensor_location(table: ReadingTable, column: int) -> SensorLocation:
    """Return the id and position of the sensor in `column`."""
    latitude, longitude = (None if np.isnan(degrees) else degrees for degrees in table.positions[column].tolist())
    return SensorLocation(id=table.sensor_ids[column], latitude=latitude, longitude=longitude)


def list_stored_sensors(site: SiteHome, dataset: str | None = None) -> list[DatasetSensor]:
    """Return every stored sensor of `dataset` (default: each), whatever the policy offers. No reading is loaded."""
    tables = {
        name: site.store.load(name, start=0, end=0) for name in ([dataset] if dataset else site.store.get_schemas())
    }
    return [
        DatasetSensor(**dict(get_sensor_location(table, column)), dataset=name)
        for name, table in tables.items()
        for column in range(len(table.sensor_ids))
    ]


def select_sensors(request: ForecastRequest, table: ReadingTable) -> SensorSelection:
    """Select the named sensors, the nearest one, or all; raise CarpoolError if one is unavailable.

    Sensors without a reading in `table` are never selected, because they have no seasonal mean either.
    """
    observed: BoolArray = np.asarray(~np.isnan(table.values).all(axis=0))
    first, last = (to_datetime(time, table.timezone) for time in table.times[[0, -1]])
    no_data_text = f"no reading from {first:%Y-%m-%d} to {last:%Y-%m-%d}"
    if request.latitude is not None:
        return _select_nearest_sensor(request, table, observed)
    if not request.sensors:
        omitted_count = np.sum(~observed)
        notes = (f"Left out {omitted_count:,} of the sensors, which have {no_data_text}",) if omitted_count else ()
        return SensorSelection(np.flatnonzero(observed).tolist(), notes=notes)
    columns = {sensor: column for column, sensor in enumerate(table.sensor_ids)}
    for sensor in request.sensors:
        if sensor not in columns:
            raise CarpoolError(
                f"There is no sensor {sensor[:60]!r} that the policy lets this study use",
                "List them with `carpool site sensors`",
            )
        if not observed[columns[sensor]]:
            raise CarpoolError(f"Sensor {sensor!r} has {no_data_text}", "Add its readings, or give an earlier --as-of")
    return SensorSelection([columns[sensor] for sensor in dict.fromkeys(request.sensors)])


def _select_nearest_sensor(request: ForecastRequest, table: ReadingTable, observed: BoolArray) -> SensorSelection:
    candidates = np.flatnonzero(observed & ~np.isnan(table.positions).any(axis=1)).tolist()
    if not candidates:
        raise CarpoolError(
            "No sensor with recent readings has a position",
            "Ask by --sensor, or add positions with `carpool site add-data FILE --sensors FILE`",
        )
    point = request.latitude, request.longitude
    distance_km, column = min((h3.great_circle_distance(point, table.positions[index]), index) for index in candidates)
    note = f"The nearest sensor with recent readings, {table.sensor_ids[column]!r}, is {distance_km:,.2f} km away"
    if distance_km > request.within_km:
        raise CarpoolError(
            f"{note}, which is more than {request.within_km:g} km",
            "Check that the latitude and longitude are not swapped, or allow more with --within",
        )
    return SensorSelection([column], round(distance_km, 3), (note,))
