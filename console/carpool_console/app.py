"""The console's FastAPI application and its exception handlers."""

from importlib.resources import files

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp

from carpool_console.form_history import RepeatedSubmission
from carpool_console.request_context import ConsoleState, ContextDependency, RequestContext, validate_request
from carpool_console.routes import (
    audit,
    data,
    erasure,
    forecast,
    models,
    partners,
    policy,
    privacy,
    requests,
    studies,
    upload,
)
from carpool_core.errors import CarpoolError
from carpool_core.reporting.templates import load_stylesheet
from carpool_core.timeseries.importers.limits import MAX_FILE_BYTES, MIB

ROUTE_MODULES = (requests, studies, data, upload, erasure, forecast, models, policy, partners, privacy, audit)

_RETRY_REMEDY = "Go back, load the page again and retry"
_ERRORS_BY_STATUS = {
    403: CarpoolError("This form did not come from this console, so nothing was done", _RETRY_REMEDY),
    404: CarpoolError("There is no such page", "Choose one from the menu"),
    405: CarpoolError("This page only accepts a submitted form", "Choose a page from the menu"),
    411: CarpoolError("The form did not state its length", "Send it from a browser"),
    413: CarpoolError(f"That is more than {MAX_FILE_BYTES // MIB:,} MiB", "Add the files a few at a time"),
}


def build_app(state: ConsoleState) -> ASGIApp:
    """Return the ASGI application with all routes, wrapped in `state.auth`."""
    app = FastAPI(
        openapi_url=None,
        dependencies=[Depends(validate_request)],
        # Otherwise an environment variable could export every URL and error to another host.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.console = state
    for module in ROUTE_MODULES:
        app.include_router(module.router)

    static_directory = files(__package__) / "static"
    style = load_stylesheet() + (static_directory / "console.css").read_text(encoding="utf-8")
    script = (static_directory / "live.js").read_bytes()
    app.get("/console.css")(lambda: Response(style, media_type="text/css"))
    app.get("/live.js")(lambda: Response(script, media_type="text/javascript"))
    app.get("/page")(_show_form_page)

    def handle_exception(request: Request, error: Exception) -> Response:
        context = RequestContext(state, request)
        if isinstance(error, RepeatedSubmission):
            return context.redirect_with_message(*error.args)
        status, page_error = _translate_exception(error)
        return context.render_page("error.html", page_error, status)

    for error_type in (RepeatedSubmission, CarpoolError, HTTPException, RequestValidationError, OSError, Exception):
        app.add_exception_handler(error_type, handle_exception)
    return state.auth.wrap_app(app)


def _show_form_page(context: ContextDependency) -> Response:
    if page := context.state.form_history.find_page(context.request.query_params.get("id", "")):
        return context.render_form_page(page)
    return context.render_page("expired.html")


def _translate_exception(error: Exception) -> tuple[int, CarpoolError]:
    """Return the HTTP status and the user-facing error for `error`."""
    match error:
        case CarpoolError():
            return 400, error
        case HTTPException(status_code=status):
            return status, _ERRORS_BY_STATUS.get(status) or CarpoolError(error.detail.rstrip("."), _RETRY_REMEDY)
        case RequestValidationError():
            return 400, CarpoolError("This address is not one that the console made", "Choose a page from the menu")
        case OSError():
            cause = f"{error.filename or 'A file'} cannot be used ({error.strerror})"
            return 500, CarpoolError(cause, "Check its permissions and the free space")
        case _:
            return 500, CarpoolError("The console had an internal error", "Report it, with what its terminal shows")
