"""HTTP routes of the read-only API. A request's token, rate and size are checked before its query is parsed."""

import logging
from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException

from carpool_core.errors import AuditLogWriteError, CarpoolError
from carpool_datasite.api import api_docs
from carpool_datasite.api.access import AccessControl
from carpool_datasite.api.forecast_cache import ForecastCache
from carpool_datasite.api.limits import ApiLimits
from carpool_datasite.api.query import MEDIA_TYPES, parse_query
from carpool_datasite.home import SiteHome
from carpool_datasite.http_server.requests import RejectionError
from carpool_datasite.inference.model_lookup import ForecastRefusedError, NoModelError
from carpool_datasite.monitoring.metrics import SiteMetrics

log = logging.getLogger(__name__)

_HEADERS = {"Cache-Control": "no-store", "Vary": "Accept", "X-Content-Type-Options": "nosniff"}


def create_api_app(
    site: SiteHome, access: AccessControl, forecasts: ForecastCache, metrics: SiteMetrics, limits: ApiLimits
) -> FastAPI:
    """Return the FastAPI application."""
    description = api_docs.describe_api(limits)
    app = FastAPI(title="carpool forecasts", version="1", description=description, docs_url=None, redoc_url=None)

    @app.get("/v1/forecasts", **api_docs.describe_forecast_route())
    async def get_forecasts(request: Request) -> Response:
        response = await build_response(build_forecast_response, request)
        metrics.count_forecast_response(response.status_code)
        return response

    @app.get("/metrics", response_class=PlainTextResponse, **api_docs.describe_metrics_route())
    async def get_metrics(request: Request) -> Response:
        return await build_response(build_metrics_response, request)

    @app.get("/healthz", summary="Whether the process responds. It needs no token", operation_id="get_health")
    async def get_health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/docs", include_in_schema=False)
    async def get_docs() -> HTMLResponse:
        return HTMLResponse(docs_html)

    @app.exception_handler(HTTPException)
    async def handle_http_error(_: Request, error: HTTPException) -> JSONResponse:
        return JSONResponse({"cause": error.detail, "remedy": "See /docs"}, error.status_code, error.headers)

    async def build_forecast_response(request: Request) -> Response:
        token, query_string = access.authenticate_request(request), request.scope["query_string"]
        if len(query_string) > limits.max_query_bytes:
            cause = f"The query string is over {limits.max_query_bytes:,} bytes"
            raise RejectionError(414, cause, "Name fewer sensors, or none to get all")
        forecast_request, output_format = parse_query(query_string, request.headers.get("accept", ""))
        body = await forecasts.get_body(token, forecast_request, output_format)
        return Response(body, headers=_HEADERS, media_type=MEDIA_TYPES[output_format])

    async def build_metrics_response(request: Request) -> Response:
        access.charge_computation(access.authenticate_request(request))
        return Response(await metrics.render_metrics(), headers=_HEADERS, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def build_response(handler: Callable[[Request], Awaitable[Response]], request: Request) -> Response:
        try:
            return await handler(request)
        except RejectionError as error:
            return error.response
        except Exception as error:
            return _translate_error(site, error).response

    app.openapi_schema = api_docs.add_components(app.openapi())
    docs_html = api_docs.render_api_docs(app.openapi())
    return app


def _translate_error(site: SiteHome, error: Exception) -> RejectionError:
    """Return the rejection for `error`. A fault of the site is logged, and its local paths are not sent."""
    if (
        isinstance(error, CarpoolError)
        and not isinstance(error, AuditLogWriteError)
        and str(site.root) not in str(error)
    ):
        status = 403 if isinstance(error, ForecastRefusedError) else 404 if isinstance(error, NoModelError) else 422
        return RejectionError(status, error.cause, error.remedy)
    log.error("An API request failed", exc_info=error)
    remedy = "Try again later. The output of `carpool site serve` has the cause"
    return RejectionError(503, "The site cannot answer now", remedy, retry_after=60)
