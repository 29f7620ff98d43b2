"""Check a study request against the policy."""

import logging
from collections.abc import Sequence

from carpool_core.common.text import format_list
from carpool_core.errors import CarpoolError
from carpool_core.study.grants import Approver
from carpool_core.study.templates import match_template
from carpool_datasite.approval.starting_weights import get_weights_origin, verify_weights_blocking
from carpool_datasite.authorization import Authorization, build_authorization
from carpool_datasite.home import LoadedPolicy, SiteHome
from carpool_datasite.study_store import SiteStudyStore
from carpool_policy.evaluator import PolicyViolation

log = logging.getLogger(__name__)

_failed_builds: set[tuple[str, str, str]] = set()  # (site id, study digest, policy digest)


def build_request_authorization(
    site: SiteHome, store: SiteStudyStore, policy: LoadedPolicy, *, approver: Approver = "owner", renewal: bool = False
) -> Authorization:
    """Return an unchecked authorization whose `violations` prevent approval of the request."""
    study = store.load_submitted_study()
    authorization = build_authorization(site, store, study, policy, "request", approver=approver, renewal=renewal)
    weights = get_weights_origin(site, study, policy.original)
    return authorization.with_action(shipped=match_template(study.code_file) is not None, weights=weights)


def verify_deciding_weights(authorization: Authorization) -> None:
    """Verify the request's initial weights if the policy's verdict depends on it. Raise CarpoolError on failure.

    It can take seconds, so the decision lock must not be held. Build the authorization again afterwards.
    """
    study = authorization.study
    best_case = authorization.with_action(weights="study" if study.spec.start_from else "seed")
    if authorization.violations != best_case.violations:
        verify_weights_blocking(authorization.site, [study])


def verify_weights_once(authorization: Authorization) -> None:
    """Verify the weights if nothing else prevents approval. For polling callers: a failed build is not retried."""
    attempt = authorization.site.card.id, authorization.study.digest, authorization.policy.digest
    if attempt not in _failed_builds and all(violation.rule == "code.custom" for violation in authorization.violations):
        try:
            verify_deciding_weights(authorization)
        except CarpoolError as error:
            _failed_builds.add(attempt)
            log.warning("%s", error)


def suggest_remedy(violations: Sequence[PolicyViolation]) -> str:
    """Return what would resolve `violations` of a request, as clauses that begin in lower case."""
    untrusted = [violation.untrusted for violation in violations if violation.untrusted]
    rules = dict.fromkeys(violation.rule for violation in violations if not violation.untrusted)
    keys = [rule for rule in rules if not rule.startswith(("study.", "code."))]
    remedies = {
        f"trust the card of {format_list(untrusted, limit=5)} (`carpool trust CARD`)": untrusted,
        f"change {format_list(keys)} in your policy": keys,
        "set code.custom = true in your policy if you trust the author and have read the code": "code.custom" in rules,
        "ask the orchestrator for a study with a shipped model.py": "code.sandbox" in rules,
        "ask the orchestrator to correct the study": any(rule.startswith("study.") for rule in rules),
    }
    return format_list(text for text, applies in remedies.items() if applies)
