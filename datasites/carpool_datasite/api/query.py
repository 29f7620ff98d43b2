"""Parsing of the query string and the Accept header of `GET /v1/forecasts`."""

import re
from functools import lru_cache
from typing import Annotated, Any, Literal
from urllib.parse import parse_qs

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from carpool_core.common.serialization import format_validation_errors
from carpool_core.errors import CarpoolError
from carpool_datasite.http_server.requests import RejectionError
from carpool_datasite.inference.formats import ForecastFormat
from carpool_datasite.inference.request import DEFAULT_WITHIN_KM, ForecastRequest

MEDIA_TYPES: dict[ForecastFormat, str] = {
    "json": "application/json",
    "csv": "text/csv",
    "geojson": "application/geo+json",
}
# An unescaped + in a query string decodes to a space.
_OFFSET_SIGN_PATTERN = re.compile(r"(:\d\d(?:\.\d+)?) (\d\d:?\d\d)$")


def _describe_parameter(description: str, *names: str) -> Any:
    return Field(description=description, validation_alias=AliasChoices(*names) if names else None)


class ForecastQuery(BaseModel):
    """The query parameters, named like the options of `carpool site forecast`. The OpenAPI document lists them."""

    model_config = ConfigDict(extra="forbid")

    sensor: Annotated[tuple[str, ...], _describe_parameter("A sensor's id. Repeat it for more. Default: all.")] = ()
    lat: Annotated[float | None, _describe_parameter("With lon: the nearest sensor.", "lat", "latitude")] = None
    lon: Annotated[float | None, _describe_parameter("Goes with lat.", "lon", "longitude")] = None
    within: Annotated[float, _describe_parameter("How far that sensor may be, in km.")] = DEFAULT_WITHIN_KM
    at: Annotated[str | None, _describe_parameter("One time to forecast, in ISO 8601. Default: the horizon.")] = None
    as_of: Annotated[str | None, _describe_parameter("Use no reading after this time, or latest. Default: now.")] = None
    study: Annotated[str | None, _describe_parameter("A name or digest prefix. Default: the active model.")] = None
    dataset: Annotated[str | None, _describe_parameter("The dataset whose active model is used.")] = None
    format: Annotated[
        Literal["json", "csv", "geojson"] | None, _describe_parameter("json, csv or geojson. Overrides Accept.")
    ] = None


@lru_cache(maxsize=64)
def parse_query(query_string: bytes, accept_header: str) -> tuple[ForecastRequest, ForecastFormat]:
    """Return the request and the format of its response; raise RejectionError with status 406 or 422."""
    remedy = "See /docs for the parameters"
    try:
        values = parse_qs(query_string.decode(), keep_blank_values=True, errors="strict")
    except UnicodeDecodeError:
        raise RejectionError(422, "The query string is not UTF-8", "Percent-encode the UTF-8 bytes") from None
    if repeated := [name for name, items in values.items() if name != "sensor" and len(items) > 1]:
        raise RejectionError(422, f"The parameter {repeated[0][:60]!r} is repeated", remedy)
    try:
        fields = {name: items if name == "sensor" else items[0] for name, items in values.items()}
        query = ForecastQuery.model_validate(fields)
        request = ForecastRequest.from_user_input(
            **query.model_dump(include={"study", "dataset"}, exclude_none=True),
            sensors=query.sensor,
            latitude=query.lat,
            longitude=query.lon,
            within_km=query.within,
            at=query.at and _OFFSET_SIGN_PATTERN.sub(r"\1+\2", query.at),
            as_of=query.as_of and _OFFSET_SIGN_PATTERN.sub(r"\1+\2", query.as_of),
        )
    except ValidationError as error:
        raise RejectionError(422, f"A parameter is invalid ({format_validation_errors(error)[0]})", remedy) from None
    except CarpoolError as error:
        raise RejectionError(422, error.cause, error.remedy) from None
    return request, query.format or _negotiate_format(accept_header)


def _negotiate_format(accept_header: str) -> ForecastFormat:
    """Return the format of highest quality. A tie goes to the more specific media range, then to JSON."""
    qualities = {}
    for item in (accept_header or "*/*").lower().split(","):
        quality = re.search(r";\s*q=([01](?:\.\d*)?)", item)
        qualities[item.partition(";")[0].strip()] = float(quality[1]) if quality else 1.0

    def rank_format(output_format: ForecastFormat) -> tuple[float, int]:
        media_type = MEDIA_TYPES[output_format]
        ranges = enumerate((media_type, f"{media_type.partition('/')[0]}/*", "*/*"))
        return next(((qualities[name], -index) for index, name in ranges if name in qualities), (0, 0))

    best = max(MEDIA_TYPES, key=rank_format)
    if not rank_format(best)[0]:
        remedy = f"Accept one of {', '.join(MEDIA_TYPES.values())}, or add the parameter `format`"
        raise RejectionError(406, "The Accept header allows no available format", remedy)
    return best
