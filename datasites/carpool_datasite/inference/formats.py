"""The serializations of a forecast, shared by the command, the Python API and the HTTP API."""

import csv
import io
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

from pydantic_core import to_json

from carpool_core.common.text import escape_csv_cell

if TYPE_CHECKING:
    from carpool_datasite.inference.response import Forecast

type ForecastFormat = Literal["json", "csv", "geojson"]

_CSV_COLUMNS = ("sensor", "time", "value", "low", "high", "unit", "source", "why", "coverage", "latitude", "longitude")
_PARTNER_COLUMNS = ("partner", "age_seconds")  # only in a partner's forecast


def serialize_forecast(forecast: Forecast, output_format: ForecastFormat, *, indent: int | None = None) -> str:
    """Return `forecast` as text that ends in a newline. JSON and GeoJSON are ASCII, and indented by `indent`."""
    if output_format == "csv":
        return _format_csv(forecast)
    if output_format == "geojson":
        return to_json(_build_feature_collection(forecast), indent=indent, ensure_ascii=True).decode() + "\n"
    return forecast.model_dump_json(indent=indent, ensure_ascii=True) + "\n"


def _iter_records(forecast: Forecast) -> Iterator[dict[str, Any]]:
    """Yield each row's fields with its unit, interval coverage and position."""
    sensors = {sensor.id: sensor for sensor in forecast.sensors}
    origin = {"partner": source.name, "age_seconds": source.age_seconds} if (source := forecast.partner) else {}
    for row in forecast.rows:
        rate, sensor = (
            forecast.coverage.model if row.source == "model" else forecast.coverage.usual,
            sensors[row.sensor],
        )
        position = {"latitude": sensor.latitude, "longitude": sensor.longitude}
        yield vars(row) | {"unit": forecast.unit, "coverage": rate and rate.share} | position | origin


def _format_csv(forecast: Forecast) -> str:
    buffer = io.StringIO()
    writer = csv.DictWriter(
        buffer, _CSV_COLUMNS + _PARTNER_COLUMNS * bool(forecast.partner), extrasaction="ignore", lineterminator="\n"
    )
    writer.writeheader()
    for record in _iter_records(forecast):
        escaped = {column: escape_csv_cell(record[column]) for column in ("sensor", "unit")}
        writer.writerow(record | escaped | {"time": record["time"].isoformat(" ")})
    return buffer.getvalue()


def _build_feature_collection(forecast: Forecast) -> dict[str, Any]:
    """Return a feature for each row, because GIS software styles and filters only by flat properties."""
    features = []
    for record in _iter_records(forecast):
        coordinates = record.pop("longitude"), record.pop("latitude")
        geometry = None if None in coordinates else {"type": "Point", "coordinates": coordinates}
        features.append({"type": "Feature", "geometry": geometry, "properties": record})
    metadata = forecast.model_dump(mode="json", exclude={"sensors", "rows"})
    return {"type": "FeatureCollection", **metadata, "features": features}
