"""Routes that show the progress of approved studies and revoke their grants."""

from contextlib import suppress

from fastapi import APIRouter, Response

from carpool_console.request_context import ContextDependency
from carpool_core.errors import CarpoolError
from carpool_core.identity.party_names import find_party_name
from carpool_core.reporting import study_charts
from carpool_core.study.spec import StudySpec
from carpool_datasite.approval import attribution, decisions
from carpool_datasite.models.results import is_model_pending, load_test_errors
from carpool_datasite.study_outcome import get_study_outcome
from carpool_datasite.study_store import SiteStudyStore

router = APIRouter()


@router.get("/studies")
def show_studies(context: ContextDependency) -> Response:
    """Render every study that has a grant, newest first."""
    rows = [
        {
            "store": store,
            "status": store.get_status(),
            "outcome": get_study_outcome(context.site, store),
            "progress": store.load_progress(),
            "test": (test := load_test_errors(store)),
            "gain": study_charts.compute_gain(test, "local"),
            "spec": _load_spec(store),
        }
        for store in reversed(context.site.list_study_stores())
        if (decision := store.load_decision()) and decision.grant
    ]
    return context.render_page("studies.html", rows=rows)


def _load_spec(store: SiteStudyStore) -> StudySpec | None:
    """Return the granted spec, or None if it is missing or corrupt, so that revocation still works."""
    with suppress(CarpoolError):
        if (decision := store.load_decision()) and decision.grant:
            return store.load_granted_study(decision.grant).spec
    return None


@router.get("/studies/{digest}")
def show_study(context: ContextDependency, digest: str) -> Response:
    """Render the progress, test errors and last worker failure of the study `digest`."""
    store = context.get_study_store(digest)
    progress, spec, output_path = store.load_progress(), _load_spec(store), store.worker_output_path
    test = load_test_errors(store)
    return context.render_page(
        "study.html",
        test=test,
        outcome=get_study_outcome(context.site, store),
        is_building=is_model_pending(store),
        store=store,
        status=store.get_status(),
        decision=store.load_decision(),
        orchestrator=find_party_name(context.site, store.request.orchestrator),
        spec=spec,
        progress=progress,
        gains={model: study_charts.compute_gain(test, model) for model in ("local", "persistence")},
        gain_chart=spec and study_charts.plot_gain_by_step(test, spec.data),
        decided_by=attribution.describe_attribution(store.load_decision()),
        error_chart=spec and study_charts.plot_error_by_step(test, spec.data),
        worker_output=output_path.read_text(errors="replace") if output_path.exists() else "",
    )


@router.get("/studies/{digest}/revoke")
def confirm_revocation(context: ContextDependency, digest: str) -> Response:
    """Render the confirmation form for revoking the study `digest`; change nothing."""
    store = context.get_study_store(digest)
    if store.get_status() not in ("approved", "finished"):  # as after Back
        return context.redirect_with_message(f"/studies/{store.digest}", "")
    return context.render_page("revoke.html", store=store, max_reason_length=decisions.MAX_REASON_LENGTH)


@router.post("/studies/{digest}/revoke")
def revoke_study(context: ContextDependency, digest: str) -> Response:
    """Revoke the grant of the study `digest` with the submitted reason, name and comment."""
    store = context.get_study_store(digest)
    if store.get_status() == "revoked":
        return context.redirect_with_message(f"/studies/{store.digest}", f"{store} was already revoked.")
    decisions.revoke_study(context.site, store.digest, **context.get_form_fields(("reason", "by", "comment")))
    return context.redirect_with_message(f"/studies/{store.digest}", f"Revoked {store}.")
