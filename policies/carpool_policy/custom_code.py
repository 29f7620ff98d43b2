"""What counts as custom code under `code.custom`: anything that could make an update reveal single readings."""

from carpool_core.study.spec import StudySpec
from carpool_policy.context import PolicyContext
from carpool_policy.schema import CodePolicy

MIN_WINDOWS_PER_ROUND = 256  # an update from fewer windows can be inverted to its inputs


def get_min_windows_per_round(spec: StudySpec) -> int:
    """Return the lowest `local_steps * batch_size` that `spec` allows, including its tuning ranges."""
    steps, batch_size, ranges = spec.training.local_steps, spec.training.batch_size, spec.ranges
    if ranges:
        steps, batch_size = min([steps, *(ranges.local_steps or ())]), min([batch_size, *(ranges.batch_size or ())])
    return steps * batch_size


def list_custom_reasons(code_policy: CodePolicy, spec: StudySpec, context: PolicyContext) -> list[str]:
    """Return each reason why the request in `context` counts as custom; empty if it does not."""
    if not spec.has_model:
        return []
    reasons = []
    if not context.shipped and context.code not in code_policy.approved:
        reasons.append("model.py is not a shipped template, and its digest is not in code.approved")
    elif context.weights != ("study" if spec.start_from else "seed"):  # unknown code is not run to verify weights
        reasons.append(
            "it starts from a model that is not the result of a study that this site took part in, without custom code"
            if spec.start_from
            else "the starting weights are not those that this site builds from the seed"
        )
    if (window_count := get_min_windows_per_round(spec)) < MIN_WINDOWS_PER_ROUND:
        reasons.append(f"local_steps * batch_size can be {window_count}, under {MIN_WINDOWS_PER_ROUND}")
    return reasons
