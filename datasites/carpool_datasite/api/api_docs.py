"""The read-only API's OpenAPI document and its HTML page."""

from typing import Any

from carpool_datasite.api.limits import ApiLimits
from carpool_datasite.api.query import MEDIA_TYPES, ForecastQuery
from carpool_datasite.http_server.docs_page import render_docs_page
from carpool_datasite.http_server.requests import ErrorResponse
from carpool_datasite.inference.response import Forecast

_SECURITY: dict[str, list[dict[str, list[str]]]] = {"security": [{"token": []}]}
_ERROR_DESCRIPTIONS = {
    401: "The token is missing, unknown or removed.",
    403: "The study's grant or the site's policy does not allow the forecast.",
    404: "The site has no model for this request.",
    406: "The Accept header allows no available format.",
    414: "The query string is too long.",
    422: "A parameter is invalid, or names an unknown sensor, study or dataset.",
    429: "Too many requests. Try again after Retry-After seconds.",
    503: "The site has a fault, which its own output describes.",
}


def describe_api(limits: ApiLimits) -> str:
    """Return the API's description in Markdown: authentication and `limits`."""
    requests, uncached, unknown = limits.request_rate, limits.uncached_rate, limits.unknown_token_rate
    return (
        "Send a token from `carpool site token add NAME` as `Authorization: Bearer TOKEN`.\n\n"
        f"A token may send {requests.per_minute:,} requests a minute, {requests.burst:,} of them at once. Of those, "
        f"{uncached.per_minute:,} a minute, {uncached.burst} at once, may be new or changed forecasts, or metrics. "
        f"An address may try {unknown.per_minute} unknown tokens a minute, {unknown.burst} at once. A query string "
        f"holds at most {limits.max_query_bytes:,} bytes, and a request ends after {limits.timeout_seconds:g} seconds."
    )


def describe_forecast_route() -> dict[str, Any]:
    """Return the `FastAPI.get` options that document /v1/forecasts."""
    parameters = [
        {"name": name, "in": "query", "description": schema["description"], "schema": schema}
        for name, schema in ForecastQuery.model_json_schema()["properties"].items()
    ]
    content = {
        MEDIA_TYPES["csv"]: {"schema": {"type": "string"}},
        MEDIA_TYPES["geojson"]: {"schema": {"type": "object"}},
    }
    description = "A row for each sensor and time: the value and its 80% interval, from low to high."
    success = {"model": Forecast, "description": description, "content": content}
    return {
        "operation_id": "get_forecasts",
        "summary": "Forecasts as JSON, CSV or GeoJSON",
        "responses": {200: success} | _describe_errors(*_ERROR_DESCRIPTIONS),
        "openapi_extra": {"parameters": parameters} | _SECURITY,
    }


def describe_metrics_route() -> dict[str, Any]:
    """Return the `FastAPI.get` options that document /metrics."""
    return {
        "operation_id": "get_metrics",
        "summary": "Metrics in Prometheus's text format",
        "responses": _describe_errors(401, 429, 503),
        "openapi_extra": _SECURITY,
    }


def add_components(openapi: dict[str, Any]) -> dict[str, Any]:
    """Return `openapi` with the security scheme that its routes name."""
    schemes = {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}}
    return openapi | {"components": openapi["components"] | schemes}


def render_api_docs(openapi: dict[str, Any]) -> str:
    """Return a self-contained HTML page that describes the `openapi` document."""
    return render_docs_page("carpool_datasite.api", openapi)


def _describe_errors(*statuses: int) -> dict[int, dict[str, Any]]:
    return {status: {"model": ErrorResponse, "description": _ERROR_DESCRIPTIONS[status]} for status in statuses}
