"""What an approved study is doing, or has left, at this site. Nothing is logged, charged or sent."""

from dataclasses import dataclass
from typing import Literal

from carpool_core.errors import CarpoolError
from carpool_datasite.approval.grant_check import list_data_blockers, list_training_blockers
from carpool_datasite.authorization import build_grant_authorization
from carpool_datasite.home import SiteHome
from carpool_datasite.models.registry import is_trained, load_spec
from carpool_datasite.models.results import is_model_pending, load_results, load_test_errors
from carpool_datasite.study_store import SiteStudyStore
from carpool_policy.context import Use

type Severity = Literal["good", "warn", "bad", ""]

_SEVERITY_BY_STATUS: dict[str, Severity] = {"waiting": "warn", "denied": "bad", "revoked": "bad"}
_BASELINE_LABELS = {"persistence": "the last value", "seasonal": "the usual value"}


@dataclass(frozen=True)
class StudyOutcome:
    """A short `label` that refines the study's status, and a `summary` sentence that `reasons` explain."""

    label: str
    severity: Severity
    summary: str = ""
    reasons: tuple[str, ...] = ()


def get_study_outcome(site: SiteHome, store: SiteStudyStore) -> StudyOutcome:
    """Return the study's outcome. It is "good" only if the study can train, or has left a useful model."""
    match status := store.get_status():
        case "approved" if not store.load_progress().finalized_state:
            return _get_running_outcome(site, store)
        case "finished" if not _trains_model(store):
            if store.load_progress().sums:
                return StudyOutcome("finished", "good")
            return StudyOutcome("closed unused", "warn", "It was closed before this site took part in a sum.")
        case "approved" | "finished":
            return _get_final_outcome(site, store)
        case _:
            return StudyOutcome(status, _SEVERITY_BY_STATUS.get(status, ""))


def _trains_model(store: SiteStudyStore) -> bool:
    try:
        return load_spec(store).has_model
    except CarpoolError:  # `_list_blockers` reports the damaged files
        return True


def _get_running_outcome(site: SiteHome, store: SiteStudyStore) -> StudyOutcome:
    if blockers := _list_blockers(site, store, "study"):
        return StudyOutcome("stopped", "bad", "It is approved, but cannot run here.", blockers)
    if last_error := store.load_progress().last_error:
        return StudyOutcome(
            "refused a step", "warn", "This site refused a step, and has not trained since.", (last_error,)
        )
    return StudyOutcome("approved", "good")


def _get_final_outcome(site: SiteHome, store: SiteStudyStore) -> StudyOutcome:
    progress = store.load_progress()
    if not store.model_path.exists():
        is_pending = is_model_pending(store)
        blockers = _list_blockers(site, store, "finish") if is_pending else ()
        if is_pending and not blockers:
            return StudyOutcome("building the model", "", "Training has ended. This site is building its own model.")
        reasons = blockers or tuple(filter(None, [load_results(store).failure or progress.last_error]))
        if reasons or progress.rounds:
            return StudyOutcome("ended with no model", "bad", "It ended, and left no model at this site.", reasons)
        return StudyOutcome("closed untrained", "warn", "It was closed before any round here, and left no model.")
    if blockers := _list_blockers(site, store, "forecast"):
        return StudyOutcome("cannot forecast", "bad", "It finished, but its model cannot be used here.", blockers)
    if not progress.rounds:
        return StudyOutcome("closed untrained", "warn", "It was closed before any round, so joining added nothing.")
    if not is_trained(store):
        return StudyOutcome("diverged", "bad", "Every shared state diverged, so its model is not trained.")
    maes = {model: metrics.mae for model, metrics in load_test_errors(store).items() if metrics.mae is not None}
    if "federated" not in maes:
        return StudyOutcome("not tested", "warn", "This site had no test readings, so the model's error is unknown.")
    for baseline, label in _BASELINE_LABELS.items():
        if baseline in maes and maes["federated"] > maes[baseline]:
            errors = f"{maes['federated']:,.3f} against {maes[baseline]:,.3f}"
            return StudyOutcome(f"worse than {label}", "warn", f"Its model's error here is {errors} for {label}.")
    return StudyOutcome("finished", "good")


def _list_blockers(site: SiteHome, store: SiteStudyStore, use: Use) -> tuple[str, ...]:
    try:
        if not (granted := store.load_grant()):
            return ("the grant has ended",)
        authorization = build_grant_authorization(site, store, granted, site.read_policy(), use)
        if use == "study":
            return tuple(list_training_blockers(authorization, store))
        return tuple(list_data_blockers(authorization))
    except CarpoolError as error:
        return (error.cause,)
