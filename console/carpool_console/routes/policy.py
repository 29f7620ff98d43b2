"""Routes that describe the policy, and preview and save policy changes."""

import difflib
from importlib.resources import files

from fastapi import APIRouter, HTTPException, Response

from carpool_console.highlighting import highlight_diff
from carpool_console.request_context import ContextDependency, RequestContext
from carpool_core.common.atomic_io import read_file
from carpool_core.common.serialization import to_canonical_json
from carpool_core.common.text import format_count
from carpool_core.errors import CarpoolError
from carpool_core.study.bundle import compute_sha256
from carpool_core.study.toml_reader import MAX_TOML_BYTES
from carpool_datasite.approval.policy_impact import compute_policy_impact, find_refusals_of_everyone, load_policy_source
from carpool_datasite.data import operations
from carpool_datasite.home import SiteHome
from carpool_policy.agreements import AGREEMENTS
from carpool_policy.description import describe_policy

router = APIRouter()

_SOURCE_NAME = "The policy"
_STALE_PREVIEW_ERROR = CarpoolError(
    "The policy in force or the effects changed after you checked, so nothing was saved", "Read them again below"
)


@router.get("/policy")
def show_policy(context: ContextDependency) -> Response:
    """Render the active policy's description and impact, and the agreements."""
    site = context.site
    values: dict[str, object] = {"description": None, "policy_error": None, "terms": None}
    if site.policy_path.exists():
        try:
            policy = site.read_policy()
            values |= {"description": describe_policy(policy.original), "impact": compute_policy_impact(site, policy)}
            values |= {"terms": policy.original.terms, "refusals": find_refusals_of_everyone(policy.original)}
        except CarpoolError as error:
            values["policy_error"] = error
    return context.render_page("policy.html", agreements=AGREEMENTS, **values)


def _read_policy_text(site: SiteHome) -> str:
    content = read_file(site.policy_path, MAX_TOML_BYTES) if site.policy_path.exists() else b""
    return content.decode("utf-8-sig", "replace").replace("\r\n", "\n")


@router.get("/policy/edit")
def show_policy_editor(context: ContextDependency) -> Response:
    """Render the editor with the text of policy.toml."""
    return context.render_page("policy_edit.html", text=_read_policy_text(context.site))


@router.get("/policy/editor.css")
def get_editor_stylesheet() -> Response:
    """Return the stylesheet that numbers the editor's lines."""
    return Response(files("carpool_console").joinpath("static/policy_editor.css").read_bytes(), media_type="text/css")


@router.post("/policy/edit")
def resume_editing(context: ContextDependency) -> Response:
    """Render the editor with the submitted, unsaved text."""
    return context.render_page("policy_edit.html", text=context.get_form_field("text"))


@router.post("/policy/agreement")
def preview_agreement(context: ContextDependency) -> Response:
    """Preview the built-in agreement named in the form; respond 404 to any other name."""
    if (name := context.get_form_field("agreement")) not in AGREEMENTS:  # any other name would be read as a path
        raise HTTPException(404)
    controller, legal_basis = (context.get_form_field(field).strip() for field in ("controller", "legal_basis"))
    return _preview_or_save(context, load_policy_source(context.site, name, controller, legal_basis).decode())


@router.post("/policy/check")
def preview_policy(context: ContextDependency) -> Response:
    """Validate the submitted text and render its diff and impact without saving it."""
    return _preview_or_save(context, context.get_form_field("text"))


@router.post("/policy/save")
def save_policy(context: ContextDependency) -> Response:
    """Save the submitted text if its preview is still current; otherwise render a new preview."""
    return _preview_or_save(context, context.get_form_field("text"), confirmed_digest=context.get_form_field("shown"))


def _preview_or_save(context: RequestContext, text: str, confirmed_digest: str | None = None) -> Response:
    """Save `text` if `confirmed_digest` matches it, the saved policy and the impact; otherwise preview it."""
    site, content = context.site, text.encode()
    try:
        if len(content) > MAX_TOML_BYTES:
            raise CarpoolError(f"{_SOURCE_NAME} is larger than the limit of {MAX_TOML_BYTES:,} bytes", "Shorten it")
        draft = site.parse_policy(content, _SOURCE_NAME)
    except CarpoolError as error:
        return context.render_page("policy_edit.html", error, text=text)
    saved_text, impact = _read_policy_text(site), compute_policy_impact(site, draft)
    preview_digest = compute_sha256(to_canonical_json([saved_text, text, impact.stopped_studies, impact.erased_count]))
    if confirmed_digest == preview_digest or (confirmed_digest and saved_text == text and not impact.erased_count):
        # The second condition is a double click, whose first request has saved the text.
        site.set_policy(content, _SOURCE_NAME)
        erased = operations.enforce_retention(site)
        erased_text = f" Erased {format_count(erased.reading_count, 'old reading')}." if erased else ""
        if find_refusals_of_everyone(draft.original):  # the page warns of that, and shows no success notice
            return context.redirect_with_message("/policy", erased_text.strip())
        return context.redirect_with_message("/policy", f"Saved the policy.{erased_text}")
    diff = "\n".join(difflib.unified_diff(saved_text.split("\n"), text.split("\n"), "in force", "new", lineterm=""))
    return context.render_page(
        "policy_preview.html",
        None if confirmed_digest is None else _STALE_PREVIEW_ERROR,
        text=text,
        preview_digest=preview_digest,
        description=describe_policy(draft.original),
        impact=impact,
        refuses_everyone=bool(find_refusals_of_everyone(draft.original)),
        lacks_partners=not (draft.original.partners.orchestrators and draft.original.partners.sites),
        diff=highlight_diff(diff) if saved_text and diff else None,
    )
