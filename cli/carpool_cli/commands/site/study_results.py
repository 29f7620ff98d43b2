"""The output of `carpool site results`."""

from carpool_cli.output import print_code, print_error_metrics, print_result, print_status_line
from carpool_core.common.text import format_count, format_list
from carpool_datasite.home import SiteHome
from carpool_datasite.models.results import is_model_pending, load_results, load_test_errors
from carpool_datasite.study_store import SiteStudyStore

_SOURCE_LABELS = {
    "final": "the final shared model",
    "best": "the shared model with the lowest validation error here",
    "local": "the local baseline",
    "untrained": "untrained weights",
}


def wait_for_pending_model(site: SiteHome, store: SiteStudyStore) -> None:
    """Wait for the site's model to be built, or build it if no other process does."""
    if is_model_pending(store):
        from carpool_cli.runtime import run_coroutine
        from carpool_datasite.models.builder import wait_for_model

        print_status_line(f"Waiting for this site's model of {store} to be built.")
        run_coroutine(wait_for_model(site, store))


def print_study_results(store: SiteStudyStore) -> None:
    """Print one study's counters, errors, chosen model and last failure."""
    progress, results = store.load_progress(), load_results(store)
    counts = f"{format_count(progress.rounds, 'round')}, {format_count(progress.sums, 'sum')}"
    print_result(f"{store}: {store.get_status()}, {counts}, {progress.bytes_sent / 1e6:,.1f} MB sent")
    errors = {"here": progress.own_validation_error, "pooled": progress.pooled_validation_error}
    if texts := [f"{error:.3f} {label}" for label, error in errors.items() if error is not None]:
        # Format version 1 has no private copy, and is the only one with `progress.test`.
        source = "" if progress.test else ", measured on the private copy"
        print_result(f"Validation error of the shared model{source}: {format_list(texts)}")
    if test_errors := load_test_errors(store):
        print_result("Test errors of this site's model and the baselines, on the true readings:")
        print_error_metrics(test_errors)
    if results.source:
        labels = [_SOURCE_LABELS.get(name, name) for name in results.source.split("+")]
        print_result(f"This site's model is built from {'a blend of ' * (len(labels) > 1)}{format_list(labels)}.")
    if results.failure:
        print_result(f"This site has no model: {results.failure}")
    elif is_model_pending(store):
        print_result("This site has no model: the grant or the policy does not allow building it")
    if progress.last_error:
        print_result(f"Last error: {progress.last_error}")
    if store.worker_output_path.exists():
        print_code("Output of the code's last failure", store.worker_output_path.read_text(), "text")
