"""State what a study makes known about a site, and to whom."""

import math

from carpool_core.common.text import format_count, format_list
from carpool_core.queries.statistics import MIN_READINGS, MIN_SENSORS_PER_STEP
from carpool_core.study.spec import StudySpec
from carpool_datasite.data.shared_runtime import MIN_TEST_READINGS, MIN_TRAINING_WINDOWS, MIN_VALIDATION_READINGS
from carpool_policy.schema import Policy

_SENSOR_CHANGE_WARNING = (
    "If you erase, exclude or add a sensor between two studies of the same days, their difference estimates that "
    "sensor's mean for each hour."
)


def describe_messages(spec: StudySpec, policy: Policy, is_custom: bool) -> str:
    """Describe what the site sends in plaintext and inside secure sums."""
    if not spec.has_model:
        return (
            "No reading, sensor id or position. In the open, to the orchestrator and every member: your name, your "
            "number of usable readings to two significant digits, your limits, which steps you answer or refuse, and "
            "your receipt. Masked and encrypted, once: your sensor count, coverage, histogram with fixed bins and mean "
            f"for each hour of the day, all rounded and computed on {_get_source(policy)}."
        )
    plaintext = [
        "your name",
        "your sample count to two significant digits",
        "your limits",
        "which steps you answer or refuse",
        "your receipt",
        "one bit per round that says whether your validation error has diverged",
    ]
    sentences = [
        f"No sensor id or exact position. This study is custom: it can pass what it sees, {_get_source(policy)}, to "
        "other members and to the orchestrator."
        if is_custom
        else "No reading, sensor id or exact position.",
        f"In the open, to the orchestrator and every member: {format_list(plaintext)}.",
    ]
    if spec.can_use_clusters and policy.release.clusters:
        sentences.append(
            f"Also in the open, one point for clustering, fixed for the whole study: the center of your sensors, "
            f"snapped to {policy.release.grid_km:g} km, and your mean daily profile in "
            f"{format_count(policy.release.profile_levels, 'level')}. It is kept in every member's audit log."
        )
    sentences += [
        "Masked and encrypted: changes to the model and error totals, which members can read only as sums.",
        f"Everything derived from readings is computed on {_get_source(policy)}.",
        "The local baseline and fine-tuning use the true readings, and never leave.",
    ]
    return " ".join(sentences)


def describe_orchestrator_view(spec: StudySpec, policy: Policy) -> str:
    """Describe what the orchestrator can learn beyond the plaintext messages."""
    if not spec.has_model:
        return (
            "If every member releases statistics: the number of sites, the pooled sensor count to two significant "
            "digits, and the pooled coverage, histogram and mean daily profile to three. By comparing studies with "
            "and without you, it can estimate your own. "
            f"{_SENSOR_CHANGE_WARNING}"
        )
    errors = (
        "If every member releases errors: the pooled validation error and step size of each round, and once the pooled "
        "test errors of the shared model and the baselines, to three significant digits (counts to two), all on "
        f"{_get_source(policy)}. By comparing rounds with different cohorts, it can estimate your average validation "
        "error."
        if policy.release.errors
        else "No error and no step size: your policy withholds them."
    )
    model = (
        "The final model, if every member releases it."
        if policy.release.model
        else "Not the trained model, unless a member passes it on."
    )
    return f"{errors} In any case, how many sites had their update clipped in each round. {model}"


def describe_member_view(spec: StudySpec, policy: Policy) -> str:
    """Describe what the other members can learn, and when the site contributes to each kind of sum."""
    if not spec.has_model:
        return (
            "The sum. By comparing studies with other sites or periods, they can estimate your own statistics, on "
            f"{_get_source(policy)}. The histogram and the profile use only steps in which at least "
            f"{MIN_SENSORS_PER_STEP} of your sensors have a reading, and you contribute only if those steps hold at "
            f"least {MIN_READINGS} readings. {_SENSOR_CHANGE_WARNING}"
        )
    return (
        "The model and every sum. By comparing sums over different cohorts or studies, they can estimate your average "
        f"error and your changes to the model, on {_get_source(policy)}. You contribute to training only with at "
        f"least {MIN_TRAINING_WINDOWS} windows; validation errors once per model state, from a secret sample, and only "
        f"with at least {MIN_VALIDATION_READINGS} readings in the period; and test errors once, over the test period's "
        f"whole days, and only with at least {MIN_TEST_READINGS} readings."
    )


def _get_source(policy: Policy) -> str:
    if math.isinf(policy.privacy.epsilon):
        return "your true readings (epsilon is inf)"
    return "the private copy (your readings with noise)"
