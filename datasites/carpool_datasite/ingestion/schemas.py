"""JSON request and response bodies of the ingestion API."""

from datetime import datetime
from math import nan
from typing import Annotated, Any, NotRequired, Self, TypedDict

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from carpool_core.common.serialization import format_validation_errors
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.storage.batches import Reading
from carpool_core.timeseries.storage.devices import MAX_BATCH_SIZE
from carpool_core.timeseries.storage.gps_points import GpsPoint

_TIME_DESCRIPTION = "ISO 8601. With no offset, it is in the dataset's time zone."
_BATCH_FIELD = Field(max_length=MAX_BATCH_SIZE, fail_fast=True)


def _describe_field(description: str, example: object) -> Any:
    return Field(description=description, examples=[example])


class BatchRequest(BaseModel):
    """Base class of request bodies that hold one list of items."""

    # Do not coerce `true` to a count or 20260301 to a time, or treat a misspelled key as a missing one.
    model_config = ConfigDict(strict=True, extra="forbid")

    @classmethod
    def from_json(cls, content: bytes) -> Self:
        """Parse `content`; raise CarpoolError with the first validation error."""
        try:
            return cls.model_validate_json(content)
        except ValidationError as error:
            raise CarpoolError(
                f"The batch is invalid ({format_validation_errors(error)[0][:200]})",
                "Nothing of it was stored; see /docs for its form",
            ) from None

    @classmethod
    def get_inlined_schema(cls) -> dict[str, Any]:
        """Return the JSON schema with `$defs` inlined, as its `$ref`s would not resolve in OpenAPI."""
        schema = cls.model_json_schema()
        (item_schema,), (batch_schema,) = schema.pop("$defs").values(), schema["properties"].values()
        batch_schema["items"] = item_schema
        return schema


class ReadingPayload(TypedDict):  # validates much faster than a BaseModel
    sensor: Annotated[str, _describe_field("One of the sensors that the unit is registered for.", "A12")]
    time: Annotated[datetime, _describe_field(f"The interval's start. {_TIME_DESCRIPTION}", "2026-03-01T08:15:00Z")]
    value: Annotated[float | None, _describe_field("In the dataset's unit; a null value is dropped.", 212)]


class PointPayload(TypedDict):
    time: Annotated[datetime, _describe_field(_TIME_DESCRIPTION, "2026-03-01T08:15:20Z")]
    latitude: Annotated[float, _describe_field("Degrees north.", 51.9625)]
    longitude: Annotated[float, _describe_field("Degrees east.", 7.6256)]
    speed_kmh: NotRequired[
        Annotated[float | None, _describe_field("If omitted, derived from the distance to the previous point.", 38.5)]
    ]


class ReadingsRequest(BatchRequest):
    readings: Annotated[list[ReadingPayload], _BATCH_FIELD]


class PointsRequest(BatchRequest):
    points: Annotated[list[PointPayload], _BATCH_FIELD]


def parse_readings(body: bytes) -> list[Reading]:
    """Return the readings in the JSON `body`, with NaN for null values; raise CarpoolError if it is invalid."""
    items = ReadingsRequest.from_json(body).readings
    return [Reading(item["sensor"], item["time"], nan if item["value"] is None else item["value"]) for item in items]


def parse_points(body: bytes) -> list[GpsPoint]:
    """Return the points in the JSON `body`; raise CarpoolError if it is invalid."""
    items = PointsRequest.from_json(body).points
    return [GpsPoint(item["time"], item["latitude"], item["longitude"], item.get("speed_kmh")) for item in items]
