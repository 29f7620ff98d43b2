"""Receive study requests and record the owner's decisions: approve, deny and revoke."""

from collections.abc import Mapping
from functools import partial

from carpool_core.errors import AuditLogWriteError, CarpoolError
from carpool_core.identity.audit_events import Attribution, GrantRevoked, StudyDenied, StudyGranted, StudyRequested
from carpool_core.study.bundle import Study, abbreviate_digest
from carpool_core.study.grants import Grant
from carpool_datasite.approval.attribution import build_attribution
from carpool_datasite.approval.request_check import (
    build_request_authorization,
    suggest_remedy,
    verify_deciding_weights,
    verify_weights_once,
)
from carpool_datasite.authorization import Authorization
from carpool_datasite.home import LoadedPolicy, SiteHome
from carpool_datasite.study_store import Decision, SiteStudyStore

MAX_REASON_LENGTH = 1000
MAX_PENDING_REQUESTS = 100  # per orchestrator


def receive_request(site: SiteHome, orchestrator: str, digest: str, files: Mapping[str, bytes]) -> SiteStudyStore:
    """Copy a Syft job's files into the home, unless the study is already there.

    Raise CarpoolError if they do not match `digest`, belong to another orchestrator, or would exceed
    MAX_PENDING_REQUESTS.
    """
    study = Study.from_files(files)
    if study.digest != digest:
        raise CarpoolError("The job's files do not match its digest", "Submit the study again")
    # Otherwise an orchestrator could hijack another's study by submitting a copy first.
    if study.spec.orchestrator != site.trusted.get_name(orchestrator):
        raise CarpoolError("The study names another orchestrator", "Correct `orchestrator` in study.toml")
    store = site.get_study_store(digest)
    with site.lock_decisions():
        if store.exists and store.request.orchestrator != orchestrator:
            raise CarpoolError("An earlier holder of your name submitted this study", "Give it another name")
        if not store.exists:
            others = (other for other in site.list_study_stores() if other.request.orchestrator == orchestrator)
            if sum(other.get_status() == "waiting" for other in others) >= MAX_PENDING_REQUESTS:
                cause = f"{MAX_PENDING_REQUESTS} of your requests are waiting here"
                raise CarpoolError(cause, "Close some of them first")
            site.log.append(StudyRequested(name=study.spec.name, orchestrator=orchestrator), digest)
            store.save_request(study, orchestrator)
    return store


def approve_study(site: SiteHome, digest: str, *, by: str = "", comment: str = "") -> Grant:
    """Grant the study with the `digest` that the owner reviewed, recording the user, `by` and `comment`.

    Raise CarpoolError if the study is closed or violates the policy, or if `digest` is a name that the owner may
    have reviewed another request under.
    """
    store, attribution = site.find_study_store(digest), build_attribution(by, comment)
    if digest == store.request.name:
        _require_only_candidate(site, store)
    if not store.load_receipt() and not _load_owner_grant(store):
        verify_deciding_weights(build_request_authorization(site, store, site.read_policy()))
    with site.lock_decisions_and_notify():
        if store.load_receipt():
            raise CarpoolError(f"The study {store} is over", "Ask its orchestrator to submit a new one")
        if grant := _load_owner_grant(store):
            return grant
        authorization = build_request_authorization(site, store, site.get_active_policy())
        if violations := authorization.violations:
            raise CarpoolError(
                f"The policy does not allow {store} ({'; '.join(map(str, violations))})",
                f"Deny it, or {suggest_remedy(violations)}",
            )
        return _issue_grant(store, authorization, None, attribution)


def _require_only_candidate(site: SiteHome, store: SiteStudyStore) -> None:
    """Raise CarpoolError unless the owner has already approved every other study with the name of `store`."""
    for other in site.list_study_stores():
        if other is not store and other.request.name == store.request.name and not _load_owner_grant(other):
            raise CarpoolError(
                f"{store.request.name!r} could mean {abbreviate_digest(store.digest)} or "
                f"{abbreviate_digest(other.digest)}, and only the study that you reviewed may be approved",
                "Give the digest that `carpool site review` shows",
            )


def _load_owner_grant(store: SiteStudyStore) -> Grant | None:
    granted = store.load_grant()
    return granted[0] if granted and granted[0].approver == "owner" else None


def auto_approve(site: SiteHome, store: SiteStudyStore) -> None:
    """Grant a waiting study if the policy preapproves its code or it renews an owner's grant."""
    try:
        if preview := _build_auto_approval(site, store, site.read_policy()):
            verify_weights_once(preview[0])
        with site.lock_decisions():
            approval = _build_auto_approval(site, store, site.get_active_policy())
            if approval and not approval[0].violations:
                _issue_grant(store, *approval, attribution=None)
    except AuditLogWriteError:
        raise
    except CarpoolError:
        return  # the request stays pending; `carpool site review` shows the error


def _build_auto_approval(
    site: SiteHome, store: SiteStudyStore, policy: LoadedPolicy
) -> tuple[Authorization, str | None] | None:
    """Return an unchecked authorization and the digest of the renewed study, or None if a person must decide."""
    code = policy.pseudonymized.code
    if store.get_status() != "waiting" or not (code.approved or code.renewals):
        return None
    study, load_base = store.load_submitted_study(), partial(_load_finished_study, site)
    if not study.spec.has_model:
        return None  # two statistics studies can be subtracted, so the owner decides on each
    variants = _find_decided_variants(site, study)
    if any(decision.verdict != "approved" for _, decision in variants):
        return None  # after a denial or revocation, the owner must decide again
    approved = (variant for variant, decision in variants if decision.grant and decision.grant.approver == "owner")
    renews = next((variant.digest for variant in approved if study.is_renewal_of(variant, load_base)), None)
    return build_request_authorization(site, store, policy, approver="policy", renewal=bool(renews)), renews


def _find_decided_variants(site: SiteHome, study: Study) -> list[tuple[Study, Decision]]:
    return [
        (other, decision)
        for store in site.list_study_stores()
        if store.request.name == study.spec.name
        and (decision := store.load_decision())
        and study.is_variant_of(other := store.load_submitted_study())
    ]


def _load_finished_study(site: SiteHome, digest: str, state: str) -> Study | None:
    """Return the study `digest` if it is still granted, and this site's receipt names `state` as its final state."""
    store = site.get_study_store(digest)
    granted, receipt = store.load_grant(), store.load_receipt()
    return granted[1] if granted and receipt and receipt.state == state else None


def _issue_grant(
    store: SiteStudyStore, authorization: Authorization, renews: str | None, attribution: Attribution | None
) -> Grant:
    site, study = authorization.site, authorization.study
    grant = Grant(
        study=study.digest,
        site=site.card.id,
        time=authorization.policy_context.time,
        orchestrator=store.request.orchestrator,
        approver=authorization.policy_context.approver,
        renews=renews,
        code=site.blobs.put(study.code_file),
        spec=site.blobs.put(study.spec_file),
        start=study.start_digest,
    ).with_signature(site.keys)
    authorization.log_events(StudyGranted(grant=grant.model_dump(mode="json"), attribution=attribution))
    Decision(verdict="approved", grant=grant, attribution=attribution).save(store.decision_path)
    return grant


def deny_study(site: SiteHome, digest: str, reason: str, *, by: str = "", comment: str = "") -> None:
    """Deny a request. Only `reason` is sent to the orchestrator.

    Raise CarpoolError unless its status is waiting or denied.
    """
    store, attribution = site.find_study_store(digest), build_attribution(by, comment)
    with site.lock_decisions_and_notify():
        if (status := store.get_status()) not in ("waiting", "denied"):
            remedy = "Use `carpool site revoke`" if status in ("approved", "finished") else "Nothing of it will run"
            raise CarpoolError(f"The study {store} is {status}, so it cannot be denied", remedy)
        if (denial := Decision(verdict="denied", reason=reason, attribution=attribution)) != store.load_decision():
            _record_rejection(site, store, denial)


def revoke_study(site: SiteHome, digest: str, reason: str = "", *, by: str = "", comment: str = "") -> None:
    """Revoke a grant, effective from the study's next step; local forecasts from its model stop too.

    Raise CarpoolError if there is no active grant, or if `digest` is a name that another running study has too.
    """
    store, attribution = site.find_study_store(digest), build_attribution(by, comment)
    with site.lock_decisions_and_notify():
        if digest == store.request.name:
            _require_no_other_running(site, store)
        decision = store.load_decision()
        if decision is None or decision.verdict != "approved":
            remedy = "Use `carpool site deny`" if store.get_status() == "waiting" else "Nothing of it will run"
            raise CarpoolError(f"The study {store} is {store.get_status()}, so there is no grant to revoke", remedy)
        revocation = Decision(verdict="revoked", grant=decision.grant, reason=reason, attribution=attribution)
        _record_rejection(site, store, revocation)


def _require_no_other_running(site: SiteHome, store: SiteStudyStore) -> None:
    """Raise CarpoolError if another study with the name of `store` is approved and unfinished."""
    for other in site.list_study_stores():
        if other is not store and other.request.name == store.request.name and other.get_status() == "approved":
            raise CarpoolError(
                f"{store.request.name!r} could mean {abbreviate_digest(store.digest)} or "
                f"{abbreviate_digest(other.digest)}, which is still running",
                "Revoke each by its digest; `carpool site requests --all` lists them",
            )


def _record_rejection(site: SiteHome, store: SiteStudyStore, decision: Decision) -> None:
    if len(decision.reason) > MAX_REASON_LENGTH:
        raise CarpoolError(f"The reason is longer than {MAX_REASON_LENGTH} characters", "Shorten it")
    event_type = StudyDenied if decision.verdict == "denied" else GrantRevoked
    event = event_type(reason=decision.reason, attribution=decision.attribution)
    site.journal.commit(store.decision_path, decision, event, store.digest)
