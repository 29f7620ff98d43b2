"""The per-request dependency: form access, size and CSRF checks, and response rendering."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field, replace
from typing import Annotated

from fastapi import Depends, HTTPException, Request
from starlette.datastructures import FormData, UploadFile
from starlette.responses import HTMLResponse, RedirectResponse, Response

from carpool_auditor.checks.incremental import IncrementalVerifier
from carpool_console.auth import AuthMiddleware, matches_secret
from carpool_console.command_names import replace_commands
from carpool_console.form_history import FormHistory, FormPage, RepeatedSubmission, Submission
from carpool_console.pending_upload import PendingUploadCache, create_token
from carpool_core.errors import CarpoolError
from carpool_core.reporting.templates import render_template
from carpool_core.timeseries.importers.limits import MAX_FILE_BYTES
from carpool_datasite.approval.attribution import MAX_COMMENT_LENGTH, MAX_NAME_LENGTH
from carpool_datasite.home import SiteHome
from carpool_datasite.inference.client import ForecastClient
from carpool_datasite.inference.response import Forecast
from carpool_datasite.study_store import SiteStudyStore


@dataclass
class ConsoleState:
    """State shared by all requests to one console process."""

    site: SiteHome
    auth: AuthMiddleware
    verifier: IncrementalVerifier
    forecast_client: ForecastClient
    forecast_tasks: set[asyncio.Task[Forecast]] = field(default_factory=set)
    pending_upload: PendingUploadCache = field(default_factory=PendingUploadCache)
    form_history: FormHistory = field(default_factory=FormHistory)
    flash_message: str = ""  # result of the last form, shown once on the next page


@dataclass(frozen=True)
class RequestContext:
    """One HTTP request with its parsed form and the console's state."""

    state: ConsoleState
    request: Request
    form: FormData = field(default_factory=FormData)
    submission: Submission = field(default_factory=Submission)

    @property
    def site(self) -> SiteHome:
        """The home of the site that the console manages."""
        return self.state.site

    def get_form_field(self, name: str) -> str:
        """Return the text field `name` with CRLF normalized to LF, or "" if it is absent."""
        value = self.form.get(name)
        return value.replace("\r\n", "\n") if isinstance(value, str) else ""

    def get_form_fields(self, names: Iterable[str]) -> dict[str, str]:
        """Return the text of each field in `names`, as `get_form_field` does."""
        return {name: self.get_form_field(name) for name in names}

    def get_form_files(self, name: str) -> list[UploadFile]:
        """Return the files that were chosen in the field `name`."""
        return [file for file in self.form.getlist(name) if isinstance(file, UploadFile) and file.filename]

    def get_study_store(self, digest: str) -> SiteStudyStore:
        """Return the store of the study `digest`, or raise HTTP 404.

        Only a full digest matches, so that a decision applies to exactly the study that the page displayed.
        """
        for store in self.site.list_study_stores():
            if store.digest == digest:
                return store
        raise HTTPException(404)

    def render_page(
        self, template: str, error: CarpoolError | None = None, status_code: int | None = None, /, **values: object
    ) -> Response:
        """Render `template`, by default with status 400 if `error` is set.

        A form is redirected to its page instead, so that the browser's history holds no POST.
        """
        page = FormPage(template, error, values, status_code or (400 if error else 200))
        if self.request.method == "POST":
            return self.redirect_with_message(f"/page?id={self.state.form_history.add_page(page)}", "")
        return self.render_form_page(page)

    def render_form_page(self, page: FormPage) -> Response:
        """Render `page` with a new form id, and consume the flash message."""
        state, site, flash_message = self.state, self.site, ""
        if "carpool-live" not in self.request.headers:  # a live refresh must not consume the flash message
            flash_message, state.flash_message = state.flash_message, ""
        values = page.values | {"root": state.auth.root_path, "csrf_token": state.auth.csrf_token, "card": site.card}
        values |= {"is_serving": site.wakeup_pipe.has_listener(), "flash_message": flash_message, "error": page.error}
        values |= {"form_id": create_token(), "replace_commands": replace_commands}
        values |= {"max_name_length": MAX_NAME_LENGTH, "max_comment_length": MAX_COMMENT_LENGTH}
        return HTMLResponse(render_template("carpool_console", page.template, **values), page.status_code)

    def redirect_with_message(self, path: str, message: str) -> Response:
        """Redirect (303) to `path`. A `message` reports success: it is shown there, and a repeated form gets it too."""
        self.state.flash_message = message
        if message:
            self.submission.redirect = path, message
        return RedirectResponse(self.state.auth.root_path + path, 303)


async def validate_request(request: Request) -> AsyncIterator[RequestContext]:
    """Yield the context that every route depends on.

    Raise HTTP 411 for a chunked body, 413 for an oversized one, and 403 for a non-GET request without the
    CSRF token. Identical submissions of one rendered form run in turn, and raise RepeatedSubmission after a success.
    """
    if "transfer-encoding" in request.headers:
        raise HTTPException(411)
    if int(request.headers.get("content-length", 0)) > MAX_FILE_BYTES:
        raise HTTPException(413)
    async with request.form() as form:
        context = RequestContext(state := request.app.state.console, request, form)
        if request.method != "GET" and not matches_secret(context.get_form_field("token"), state.auth.csrf_token):
            raise HTTPException(403)
        if "form_id" in form:
            key = hashlib.sha256(ascii([request.url.path, form.multi_items()]).encode()).hexdigest()
            context = replace(context, submission=state.form_history.get_submission(key))
        async with context.submission.lock:
            if context.submission.redirect:
                raise RepeatedSubmission(*context.submission.redirect)
            yield context


ContextDependency = Annotated[RequestContext, Depends(validate_request)]
