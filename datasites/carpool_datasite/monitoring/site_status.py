"""The freshness of a site's data, its active models and its studies. No function takes the decision lock."""

from collections import Counter
from datetime import UTC, datetime

from carpool_core.common.serialization import FrozenModel
from carpool_core.common.time import to_datetime, to_seconds
from carpool_datasite.home import SiteHome
from carpool_datasite.models.status import list_active_models


class DatasetStatus(FrozenModel):
    """When a dataset's `latest` reading starts, and how long ago that is; both are None if it is empty."""

    name: str
    interval_seconds: int
    latest: datetime | None
    age_seconds: int | None


class ModelStatus(FrozenModel):
    """A dataset's active model. `mae` and `coverage` are live figures, and None until they are measured."""

    dataset: str
    study: str
    digest: str
    mae: float | None
    test_mae: float | None
    coverage: float | None
    drift: tuple[str, ...]  # "error" and "coverage"; empty if there is none


def list_dataset_statuses(site: SiteHome) -> list[DatasetStatus]:
    """Return each dataset's freshness, sorted by name. Readings without a time zone are in this machine's."""
    statuses = []
    for name, schema in site.store.get_schemas().items():
        end, now = site.store.get_time_range(name).end, datetime.now(UTC) if schema.timezone else datetime.now()
        latest = None if end is None else to_datetime(end, schema.timezone)
        age = None if end is None else to_seconds(now, schema.timezone) - end
        statuses.append(DatasetStatus(name=name, interval_seconds=schema.interval, latest=latest, age_seconds=age))
    return statuses


def list_model_statuses(site: SiteHome) -> list[ModelStatus]:
    """Return the active model of each dataset that has one."""
    return [
        ModelStatus(
            dataset=model.dataset,
            study=model.study,
            digest=model.digest,
            mae=model.accuracy.mae if model.accuracy else None,
            test_mae=model.accuracy.test_mae if model.accuracy else None,
            coverage=model.accuracy.coverage if model.accuracy else None,
            drift=model.accuracy.drift if model.accuracy else (),
        )
        for model in list_active_models(site)
    ]


def count_studies(site: SiteHome) -> dict[str, int]:
    """Return the number of studies with each status that occurs."""
    return dict(Counter[str](store.get_status() for store in site.list_study_stores()))
