"""Lookup and local use of a site's final models. Use still requires the grant; nothing leaves the site."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from carpool_core.errors import CarpoolError
from carpool_core.transport.messages import RefusalReason, RequestRefusedError
from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_datasite.data.model_runtime import ModelRuntime
from carpool_datasite.home import SiteHome
from carpool_datasite.models.registry import (
    NoModelError,
    get_dataset_name,
    is_revoked,
    list_finalized_studies,
    list_studies_with_models,
    load_registry,
    require_model,
)
from carpool_datasite.models.results import load_results
from carpool_datasite.study_store import SiteStudyStore

__all__ = [
    "ForecastRefusedError",
    "NoModelError",
    "find_study_with_model",
    "list_studies_with_models",
    "open_forecast_runtime",
    "translate_refusals",
]


class ForecastRefusedError(CarpoolError):
    """The grant or the policy forbids the use of a model, or its readings are missing."""


def find_study_with_model(site: SiteHome, study: str | None, dataset: str | None = None) -> SiteStudyStore:
    """Return `study`, or the one whose model is active for `dataset` or else for the default dataset.

    Raise NoModelError if there is no such model, and CarpoolError if `study` is of another dataset than `dataset`.
    """
    if study is not None:
        store = require_model(site, site.find_study_store(study))
        if dataset not in (None, name := get_dataset_name(site, store)):
            raise CarpoolError(f"{store} is a study of {name}, not of {dataset}", "Name one dataset and its studies")
        return store
    registry = load_registry(site)
    dataset = dataset or registry.default_dataset
    if digest := registry.get_active(dataset):
        return require_model(site, site.get_study_store(digest))
    if stores := list_studies_with_models(site, dataset):
        reasons = [f"{store} is revoked" for store in stores if is_revoked(store)][-1:]
        raise NoModelError(
            ": ".join([f"No model is active for {get_dataset_name(site, stores[-1])}", *reasons]),
            "See `carpool site models`, and choose one with `carpool site promote`",
        )
    if failed_stores := [store for store in list_finalized_studies(site, dataset) if load_results(store).failure]:
        require_model(site, failed_stores[-1])
    if dataset:
        raise NoModelError(f"No study has left a model for {dataset!r} yet", "See `carpool site models`")
    raise NoModelError(f"No study has left a model at {site.card.name} yet", "See `carpool site requests --all`")


@asynccontextmanager
async def open_forecast_runtime(
    site: SiteHome, study_store: SiteStudyStore, fork_server: ForkServerClient
) -> AsyncIterator[ModelRuntime]:
    """Yield a runtime with all readings that the study may use, and close its worker on exit."""
    with translate_refusals(study_store):
        runtime = await ModelRuntime.open(site, require_model(site, study_store), fork_server, use="forecast")
        try:
            yield runtime
        finally:
            await runtime.trainer.close()


@contextmanager
def translate_refusals(study_store: SiteStudyStore) -> Iterator[None]:
    """Convert RequestRefusedError into a CarpoolError with a remedy for the owner."""
    try:
        yield
    except RequestRefusedError as refusal:
        remedy = {
            RefusalReason.WORKER: f"The worker's output is in {study_store.worker_output_path}",
            RefusalReason.NO_GRANT: "See `carpool site models` for the others",
        }.get(refusal.reason, "See `carpool site review` and `site policy`")
        error_type = CarpoolError if refusal.reason is RefusalReason.WORKER else ForecastRefusedError
        raise error_type(f"{study_store} cannot forecast: {refusal.detail.rstrip('.')}", remedy) from None
