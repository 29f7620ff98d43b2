"""Present a study request to its owner, with the policy's result for each aspect."""

import difflib
from dataclasses import dataclass

from carpool_core.common.text import format_count
from carpool_core.errors import CarpoolError
from carpool_core.study.bundle import compute_sha256
from carpool_core.study.templates import match_template
from carpool_datasite.approval import disclosure, study_description
from carpool_datasite.approval.data_offer import find_training_problem, get_data_offer
from carpool_datasite.approval.request_check import build_request_authorization, suggest_remedy
from carpool_datasite.approval.starting_weights import verify_weights_blocking
from carpool_datasite.authorization import Authorization
from carpool_datasite.home import SiteHome
from carpool_datasite.privacy.spending import describe_guarantee, preview_spending
from carpool_datasite.study_store import SiteStudyStatus, SiteStudyStore
from carpool_policy.custom_code import list_custom_reasons
from carpool_policy.description import describe_policy
from carpool_policy.schema import Policy


@dataclass(frozen=True)
class ReviewItem:
    """One aspect of a request. The field names are `--json` keys."""

    question: str
    answer: str
    policy: str  # description of the applicable policy section
    breaches: tuple[str, ...]
    problem: str | None = None  # why the study cannot run here, even if the policy allows it


@dataclass(frozen=True)
class StudyReview:
    """A request and its policy check. Names, purpose, description and code are untrusted text."""

    digest: str
    name: str
    status: SiteStudyStatus
    points: tuple[ReviewItem, ...]
    obstacle: str | None  # the error, if the policy could not be loaded or the starting weights could not be built
    code: str
    code_digest: str
    shipped_as: str | None
    last_approved: str | None  # the study that `diff` is against
    diff: str
    spec: str
    remedy: str  # what would resolve the breaches

    @property
    def allowed(self) -> bool:
        """Whether the policy was loaded and the request violates no rule."""
        return self.obstacle is None and not any(item.breaches for item in self.points)

    @property
    def problem(self) -> str | None:
        """Why the study cannot run on this site's present readings, or None."""
        return next(filter(None, (item.problem for item in self.points)), None)


def build_review(site: SiteHome, store: SiteStudyStore) -> StudyReview:
    """Check the submitted study against the policy and diff its code against the last approved code."""
    study, status = store.load_submitted_study(), store.get_status()
    authorization, obstacle = _check_request(site, store)
    violations = authorization.violations if authorization else []
    if status in ("approved", "finished"):  # `code.custom` does not apply to an existing grant
        violations = [violation for violation in violations if violation.rule != "code.custom"]
    spec, policy = study.spec, authorization.policy.original if authorization else None
    descriptions = _describe_limits(policy) if policy else {}

    def build_item(question: str, answer: str, section: str, *rules: str, problem: str | None = None) -> ReviewItem:
        messages = tuple(str(violation) for violation in violations if violation.rule.startswith(rules))
        return ReviewItem(question, answer, descriptions.get(section, ""), messages, problem)

    card = site.trusted.load_cards().get(store.request.orchestrator)
    requester = f"{card.name} ({card.fingerprint})" if card else f"{spec.orchestrator}, whose card is no longer trusted"
    offer = get_data_offer(authorization) if authorization else None
    problem = offer.problem if offer else None
    if authorization and status == "waiting" and not problem and not authorization.violations:
        problem = find_training_problem(authorization)
    data = study_description.describe_data(spec, site.card.name, offer)
    peers, duration = study_description.describe_peers(spec, site.card.name), study_description.describe_duration(spec)
    code = study_description.describe_code(study, authorization.policy_context.weights if authorization else "other")
    items = [
        build_item("Who asks", requester, "partners", "partners.orchestrators", "study.orchestrator"),
        build_item("For what", ": ".join(filter(None, [spec.purpose, spec.description])), "terms", "terms.purposes"),
        build_item("On which data", data, "data", "data", "study.dataset", problem=problem),
        build_item("With whom", peers, "rounds", "partners.sites", "study.sites", "rounds.smallest"),
        build_item("For how long", duration, "duration", "terms.until", "study.expires", "rounds.most_sums"),
        build_item("What leaves", _describe_messages(authorization), "release", "release"),
        build_item("What runs", code, "execution", "code", "worker"),
    ]
    if policy:
        guarantee = " ".join(describe_guarantee(preview_spending(site, spec, policy)))
        items += [
            build_item("The orchestrator sees", disclosure.describe_orchestrator_view(spec, policy), ""),
            build_item("Other sites see", disclosure.describe_member_view(spec, policy), ""),
            build_item("What protects drivers", guarantee, ""),
        ]
    previous_study, previous_code = _find_last_approved(site, store) if spec.has_model else (None, "")
    old_lines, new_lines = previous_code.split("\n"), study.code.split("\n")
    diff = difflib.unified_diff(old_lines, new_lines, "last approved", "requested", lineterm="")
    return StudyReview(
        digest=store.digest,
        name=spec.name,
        status=status,
        points=tuple(items),
        obstacle=obstacle,
        code=study.code,
        code_digest=study.code_digest,
        shipped_as=match_template(study.code_file),
        last_approved=previous_study,
        diff="\n".join(diff) if previous_study else "",
        spec=study.spec_file.decode("utf-8-sig").replace("\r\n", "\n"),
        remedy=suggest_remedy(violations),
    )


def _check_request(site: SiteHome, store: SiteStudyStore) -> tuple[Authorization | None, str | None]:
    """Return the request's authorization, or None without a valid policy, and any error that prevents approval."""
    try:
        policy = site.read_policy()
    except CarpoolError as error:
        return None, str(error)
    obstacle = None
    try:
        verify_weights_blocking(site, [store.load_submitted_study()])  # the review states their origin in any case
    except CarpoolError as error:
        obstacle = None if policy.original.code.custom else str(error)
    return build_request_authorization(site, store, policy), obstacle


def _describe_limits(policy: Policy) -> dict[str, str]:
    sections = describe_policy(policy)
    ending = f"end on {policy.terms.until}" if policy.terms.until else "have no end date"
    duration = f"The terms {ending}, and allow {format_count(policy.rounds.most_sums, 'sum')}."
    return sections | {"duration": duration, "execution": f"{sections['code']} {sections['worker']}"}


def _describe_messages(authorization: Authorization | None) -> str:
    if authorization is None:
        return "Nothing, while this site has no valid policy."
    spec, policy, context = authorization.study.spec, authorization.policy.original, authorization.policy_context
    is_custom = not context.shipped or bool(list_custom_reasons(policy.code, spec, context))
    return disclosure.describe_messages(spec, policy, is_custom)


def _find_last_approved(site: SiteHome, store: SiteStudyStore) -> tuple[str | None, str]:
    grants = [
        (decision.grant, candidate)
        for candidate in site.list_study_stores()
        if candidate is not store and (decision := candidate.load_decision()) and decision.grant
        if decision.grant.code != compute_sha256(b"")  # that of a statistics study
    ]
    if not grants:
        return None, ""
    grant, candidate = max(grants, key=lambda pair: pair[0].time)
    return str(candidate), candidate.load_granted_study(grant).code
