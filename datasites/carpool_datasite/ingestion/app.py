"""HTTP routes for ingestion. A request's token, rate and size are checked before its body is parsed."""

import asyncio
import hashlib
import logging
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Annotated

from fastapi import Depends, FastAPI, Request
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.exceptions import HTTPException

from carpool_core.errors import AuditLogWriteError, CarpoolError
from carpool_core.timeseries.storage.database import StoreAccessError
from carpool_core.timeseries.storage.devices import DeviceKind, UnknownDeviceError
from carpool_datasite.http_server.rate_limit import RateLimiter
from carpool_datasite.http_server.requests import RejectionError, handle_rejection, read_body
from carpool_datasite.ingestion import api_docs, schemas
from carpool_datasite.ingestion.batch_ingestor import BatchIngestor, IngestionResult
from carpool_datasite.ingestion.limits import IngestionLimits

log = logging.getLogger(__name__)

_PATHS: dict[DeviceKind, str] = {"roadside": "/v1/readings", "vehicle": "/v1/points"}

Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def create_ingestion_app(ingestor: BatchIngestor, executor: Executor, limits: IngestionLimits) -> FastAPI:
    """Return the FastAPI application. Blocking `ingestor` calls run on `executor`."""
    validator = _RequestValidator(ingestor, executor, limits)
    app = FastAPI(
        title="carpool device intake",
        version="1",
        description=api_docs.describe_api(limits),
        docs_url=None,
        redoc_url=None,
    )
    readings_options = api_docs.describe_route("readings_v1_readings_post", schemas.ReadingsRequest)
    points_options = api_docs.describe_route("points_v1_points_post", schemas.PointsRequest)

    @app.post(_PATHS["roadside"], summary="A roadside unit's counts or speeds", **readings_options)
    async def post_readings(request: Request, bearer: Bearer) -> IngestionResult:
        token, body = await validator.validate_request(request, bearer, "roadside")
        return await validator.run_in_executor(lambda: ingestor.ingest_readings(token, schemas.parse_readings(body)))

    @app.post(_PATHS["vehicle"], summary="A vehicle's GPS points", **points_options)
    async def post_points(request: Request, bearer: Bearer) -> IngestionResult:
        token, body = await validator.validate_request(request, bearer, "vehicle")
        return await validator.run_in_executor(lambda: ingestor.ingest_points(token, schemas.parse_points(body)))

    @app.get("/docs", include_in_schema=False)
    async def get_docs() -> HTMLResponse:
        return HTMLResponse(docs_html)

    app.exception_handler(RejectionError)(handle_rejection)

    @app.exception_handler(HTTPException)
    async def handle_http_error(_: Request, error: HTTPException) -> JSONResponse:
        body = {"cause": error.detail, "remedy": f"POST to {' or '.join(_PATHS.values())}; see /docs"}
        return JSONResponse(body, error.status_code, error.headers)

    app.openapi_schema = api_docs.rename_schemas(app.openapi())
    docs_html = api_docs.render_api_docs(app.openapi())
    return app


class _RequestValidator:
    """Checks the token, rate and size of requests, and maps errors to HTTP responses."""

    def __init__(self, ingestor: BatchIngestor, executor: Executor, limits: IngestionLimits) -> None:
        self._ingestor, self._executor, self._limits = ingestor, executor, limits
        self._device_limiter = RateLimiter(limits.batch_rate)
        self._address_limiter = RateLimiter(limits.unknown_token_rate)
        # These tokens bypass `_address_limiter`, so invalid tokens from one address cannot block a device.
        self._valid_token_hashes: set[str] = set()

    async def validate_request(self, request: Request, bearer: Bearer, kind: DeviceKind) -> tuple[str, bytes]:
        """Return (token, body); raise RejectionError with status 401, 413, 422, 429 or 503."""
        token, address = bearer.credentials if bearer else "", request.client.host if request.client else ""
        token_hash = hashlib.sha256(token.encode()).hexdigest()
        if token_hash not in self._valid_token_hashes and (delay := self._address_limiter.get_retry_delay(address)):
            raise RejectionError(429, "Too many unknown tokens came from this address", "Check the token", delay)
        if delay := self._device_limiter.get_retry_delay(token_hash):
            raise RejectionError(429, "This device sends too often", "Wait, and put more readings in each batch", delay)
        self._device_limiter.record_request(token_hash)
        try:
            if not token:
                raise RejectionError(401, "There is no token", "Send the header `Authorization: Bearer TOKEN`")
            device = await self.run_in_executor(lambda: self._ingestor.authenticate(token))
        except RejectionError as error:
            if error.response.status_code == 401:
                self._valid_token_hashes.discard(token_hash)
                self._address_limiter.record_request(address)
            raise
        self._valid_token_hashes.add(token_hash)
        if device.kind != kind:
            raise RejectionError(422, f"This is a {device.kind} device", f"POST to {_PATHS[device.kind]}")
        return token, await read_body(request, self._limits.max_body_bytes)

    async def run_in_executor[T](self, function: Callable[[], T]) -> T:
        """Call `function` on the executor, mapping its errors to status 401, 422 or 503."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self._executor, function)
        except UnknownDeviceError as error:
            raise RejectionError(401, error.cause, error.remedy) from None
        except (CarpoolError, OSError) as error:
            if not isinstance(error, AuditLogWriteError | StoreAccessError | OSError):
                raise RejectionError(422, error.cause, error.remedy) from None
            log.error("A batch was refused: %s", error)  # `error` contains local paths, so it is not sent to the device
            raise RejectionError(
                503,
                "The site cannot write its audit log or its store",
                "Keep the batch and send it again later",
                retry_after=60,
            ) from None
