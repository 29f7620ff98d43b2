"""The ingestion API's OpenAPI document and its HTML page."""

import json
import re
from typing import Any

from carpool_core.timeseries.storage.devices import MAX_BATCH_SIZE
from carpool_datasite.http_server.docs_page import render_docs_page
from carpool_datasite.http_server.requests import ErrorResponse
from carpool_datasite.ingestion import schemas
from carpool_datasite.ingestion.batch_ingestor import IngestionResult
from carpool_datasite.ingestion.limits import IngestionLimits

# Public name by class name. Generated clients depend on the public names, so they must not change.
_SCHEMA_NAMES = {
    IngestionResult.__name__: "Tally",
    ErrorResponse.__name__: "Problem",
    schemas.ReadingsRequest.__name__: "Readings",
    schemas.ReadingPayload.__name__: "SentReading",
    schemas.PointsRequest.__name__: "Points",
    schemas.PointPayload.__name__: "SentPoint",
}
_ERROR_DESCRIPTIONS = {
    401: "The token is missing or unknown, or its device was removed.",
    413: "The body is too large. Split the batch.",
    422: "The batch is invalid. None of it was stored.",
    429: "Too many requests. Send it again after Retry-After seconds.",
    503: "The site cannot store anything now. Keep the batch and send it again.",
}


def describe_api(limits: IngestionLimits) -> str:
    """Return the API's description in Markdown: authentication, retries and `limits`."""
    return (
        "Send the device's token as `Authorization: Bearer TOKEN`. Keep each batch until it is answered "
        "with 200. Late, repeated and out-of-order batches are fine.\n\n"
        f"A batch holds at most {MAX_BATCH_SIZE:,} items in {limits.max_body_bytes:,} bytes, and must be done "
        f"within {limits.timeout_seconds:g} seconds. A device may send {limits.batch_rate.per_minute:,} batches "
        f"a minute, {limits.batch_rate.burst} of them at once. An address may try "
        f"{limits.unknown_token_rate.per_minute} unknown tokens a minute, {limits.unknown_token_rate.burst} at once."
    )


def describe_route(operation_id: str, request_type: type[schemas.BatchRequest]) -> dict[str, Any]:
    """Return the `FastAPI.post` options that document a route whose body is a `request_type`."""
    content = {"application/json": {"schema": request_type.get_inlined_schema()}}
    errors = {code: {"model": ErrorResponse, "description": text} for code, text in _ERROR_DESCRIPTIONS.items()}
    return {
        "operation_id": operation_id,
        "response_description": "The batch is on disk.",
        "responses": errors,
        "openapi_extra": {"requestBody": {"required": True, "content": content}},
    }


def rename_schemas(openapi: dict[str, Any]) -> Any:
    """Return a copy of `openapi` with each class name replaced by its public name."""
    return json.loads(re.sub("|".join(_SCHEMA_NAMES), lambda match: _SCHEMA_NAMES[match[0]], json.dumps(openapi)))


def render_api_docs(openapi: dict[str, Any]) -> str:
    """Return a self-contained HTML page that describes the `openapi` document."""
    return render_docs_page("carpool_datasite.ingestion", openapi, format_example=_format_example)


def _format_example(key: str, item_schema: dict[str, Any]) -> str:
    return json.dumps({key: [{name: field["examples"][0] for name, field in item_schema["properties"].items()}]})
