"""The simulated owners' changes to their agreement."""

import math

from carpool_core.errors import CarpoolError
from carpool_core.privacy.parameters import PrivacyParameters
from carpool_core.study.templates import match_template
from carpool_orchestrator.authoring.drafts import StudyDraft
from carpool_policy.custom_code import MIN_WINDOWS_PER_ROUND, get_min_windows_per_round


def build_privacy_parameters(epsilon: float | None) -> PrivacyParameters:
    """Return the default parameters with `epsilon`, if it is given. Raise CarpoolError if it is out of range."""
    if epsilon is None:
        return PrivacyParameters()
    try:
        total_epsilon = epsilon if math.isinf(epsilon) else min(2.0 * epsilon, 100.0)
        return PrivacyParameters(epsilon=float(epsilon), total_epsilon=total_epsilon)
    except ValueError:
        raise CarpoolError(f"The epsilon {epsilon:g} is out of range", "Give --epsilon 0.1 to 100, or inf") from None


def build_policy_overrides(draft: StudyDraft, privacy: PrivacyParameters) -> dict[str, object]:
    """Return the policy keys that differ from the agreement. The user owns all the data, so any code may run."""
    has_small_rounds = get_min_windows_per_round(draft.spec) < MIN_WINDOWS_PER_ROUND
    return {
        "code.custom": bool(draft.pretrained) or has_small_rounds or not match_template(draft.code_file),
        "privacy.epsilon": privacy.epsilon,
        "privacy.total_epsilon": privacy.total_epsilon,
    }
