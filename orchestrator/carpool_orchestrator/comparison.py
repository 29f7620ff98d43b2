"""A study's spec and released figures as flat mappings, and two studies side by side."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from carpool_orchestrator.study_store import OrchestratorStudyStore

type Rows = dict[str, tuple[object, object]]


@dataclass(frozen=True)
class StudyComparison:
    """Values by dotted key, as (first study, second study); None where one has none. The names are `--json` keys."""

    digests: tuple[str, str]
    spec: Rows
    figures: Rows
    is_same_test: bool  # whether the test errors are of the same data table and the same sites


def get_settings(store: OrchestratorStudyStore) -> dict[str, object]:
    """Return the spec by dotted key, with the digest of model.py and any tuned settings."""
    fields, run = store.spec.model_dump(mode="json"), store.load_run_state()
    return dict(_flatten(fields | {"code": store.study.code_digest, "tuned": run.tuned_settings}))


def get_released_figures(store: OrchestratorStudyStore) -> dict[str, float]:
    """Return each number that the sites released, except those of earlier rounds, by dotted key."""
    run = store.load_run_state()
    figures = {"rounds": run.round_count, "validation_error": run.last_validation_error}
    fields = run.model_dump(mode="json", include={"test", "statistics"})
    if run.statistics:
        fields["statistics"]["histogram"] = {f"from_{item.low}": item.share for item in run.statistics.histogram}
        fields["statistics"]["daily_profile"] = dict(enumerate(run.statistics.daily_profile))
    for metrics in fields["test"].values():
        metrics["mae_by_step"] = dict(enumerate(metrics["mae_by_step"], 1))
    return {key: value for key, value in _flatten(figures | fields) if isinstance(value, int | float)}


def compare_studies(first: OrchestratorStudyStore, second: OrchestratorStudyStore) -> StudyComparison:
    """Compare two studies from their files, without contacting the sites."""
    runs = first.load_run_state(), second.load_run_state()
    scopes = [
        (store.spec.data.replace(holidays=None), set(run.test_sites), run.last_listed_day)
        for store, run in zip((first, second), runs, strict=True)
    ]
    return StudyComparison(
        digests=(first.digest, second.digest),
        spec=_pair_values(get_settings(first), get_settings(second)),
        figures=_pair_values(get_released_figures(first), get_released_figures(second)),
        is_same_test=scopes[0] == scopes[1],
    )


def _pair_values(first: Mapping[str, object], second: Mapping[str, object]) -> Rows:
    return {key: (first.get(key), second.get(key)) for key in {**first, **second}}


def _flatten(fields: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in fields.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", value
