"""Routes that list, review, approve and deny study requests."""

from contextlib import suppress

from fastapi import APIRouter, Response

from carpool_console.highlighting import highlight_diff, highlight_python
from carpool_console.request_context import ContextDependency, RequestContext
from carpool_core.errors import CarpoolError
from carpool_core.identity.party_names import find_party_name
from carpool_datasite.approval import attribution, decisions
from carpool_datasite.approval.data_offer import get_data_offer
from carpool_datasite.approval.request_check import build_request_authorization, verify_weights_once
from carpool_datasite.approval.review import build_review
from carpool_datasite.home import SiteHome
from carpool_datasite.setup_status import get_setup_status
from carpool_datasite.study_outcome import get_study_outcome
from carpool_datasite.study_store import SiteStudyStore

router = APIRouter()


@router.get("/")
def show_inbox(context: ContextDependency) -> Response:
    """Render any remaining set-up steps and all requests, newest first, with the policy result of each pending one."""
    site = context.site
    rows = [_summarize_request(site, store) for store in reversed(site.list_study_stores())]
    return context.render_page("inbox.html", rows=rows, setup=get_setup_status(site))


def _summarize_request(site: SiteHome, store: SiteStudyStore) -> dict[str, object]:
    status, orchestrator = store.get_status(), find_party_name(site, store.request.orchestrator)
    row: dict[str, object] = {"store": store, "status": status, "orchestrator": orchestrator, "spec": None}
    row |= {"author": attribution.describe_attribution(store.load_decision())[0], "allowed": False, "problem": None}
    row["outcome"] = get_study_outcome(site, store)
    if status == "waiting":
        with suppress(CarpoolError):  # the review page shows the error
            policy = site.read_policy()
            row["spec"] = store.load_submitted_study().spec
            verify_weights_once(build_request_authorization(site, store, policy))
            authorization = build_request_authorization(site, store, policy)
            row |= {"allowed": not authorization.violations, "problem": get_data_offer(authorization).problem}
    return row


@router.get("/requests/{digest}")
def show_request(context: ContextDependency, digest: str) -> Response:
    """Render the review of the study `digest`: its terms, policy result and code."""
    return _render_review(context, context.get_study_store(digest))


def _render_review(context: RequestContext, store: SiteStudyStore, page_error: CarpoolError | None = None) -> Response:
    try:
        review = build_review(context.site, store)
    except CarpoolError as error:  # the request can still be denied
        review, page_error = None, error
    return context.render_page(
        "request.html",
        page_error,
        store=store,
        status=store.get_status(),
        outcome=get_study_outcome(context.site, store),
        has_ended=store.load_receipt() is not None,
        decision=store.load_decision(),
        review=review,
        code=review and highlight_python(review.code),
        diff=review and review.diff and highlight_diff(review.diff),
        decided_by=attribution.describe_attribution(store.load_decision()),
        fields=context.get_form_fields(("reason", "by", "comment")),
        max_reason_length=decisions.MAX_REASON_LENGTH,
    )


@router.post("/requests/{digest}/approve")
def approve_request(context: ContextDependency, digest: str) -> Response:
    """Approve the study `digest`, unless its status changed after the review page was rendered."""
    store = context.get_study_store(digest)
    try:
        if (status := store.get_status()) not in (context.get_form_field("seen"), "approved"):  # as on a double click
            cause = f"{store} became {status} after this page was loaded, so nothing was done"
            raise CarpoolError(cause, "Read it again as it is now")
        decisions.approve_study(context.site, store.digest, **context.get_form_fields(("by", "comment")))
    except CarpoolError as error:
        return _render_review(context, store, error)
    return context.redirect_with_message(f"/studies/{store.digest}", f"Approved {store}.")


@router.post("/requests/{digest}/deny")
def deny_request(context: ContextDependency, digest: str) -> Response:
    """Deny the study `digest` with the submitted reason."""
    store = context.get_study_store(digest)
    try:
        decisions.deny_study(context.site, store.digest, **context.get_form_fields(("reason", "by", "comment")))
    except CarpoolError as error:
        return _render_review(context, store, error)
    return context.redirect_with_message("/", f"Denied {store}.")
