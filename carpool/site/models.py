"""The methods of `Site` for models, forecasts and API tokens."""

from collections.abc import Sequence
from datetime import date
from functools import partial
from typing import Any

import pandas as pd

from carpool.event_loop import run_sync
from carpool.forecasting import forecast
from carpool.frames import ERROR_COLUMNS, build_frame, to_tuple
from carpool.party import Party
from carpool.progress import print_note
from carpool_core.worker.host.model_server import run_with_fork_server
from carpool_datasite.api.tokens import TokenStore
from carpool_datasite.approval.attribution import build_attribution
from carpool_datasite.home import SiteHome
from carpool_datasite.inference.response import Forecast
from carpool_datasite.inference.sensor_listing import list_site_sensors
from carpool_datasite.models import evaluation, promotion
from carpool_datasite.models.monitor import refresh_and_list_models
from carpool_datasite.models.status import ModelInfo
from carpool_datasite.sharing.status import get_sharing_status


class SiteModels(Party):
    """`dataset` defaults as in the command that each method corresponds to."""

    _role = "site"

    def forecast(self, sensor: str | Sequence[str] | None = None, **options: Any) -> Forecast:
        """Return `carpool.forecast(self.home, sensor, **options)`."""
        return forecast(self.home, sensor, **options)

    def list_sensors(self, *, study: str | None = None, dataset: str | None = None) -> pd.DataFrame:
        """Return the sensors that can be forecast; with only `dataset`, or without a model, every stored sensor."""
        sensors = list_site_sensors(SiteHome(self.home), study, dataset)
        return build_frame(map(dict, sensors), ["id", "latitude", "longitude", "dataset"])

    def list_models(self, dataset: str | None = None) -> pd.DataFrame:
        """Return a row for each model, with the keys of `site models --json`, after measuring the live errors."""
        models = run_sync(refresh_and_list_models(SiteHome(self.home), dataset))
        return build_frame((model.model_dump() for model in models), list(ModelInfo.model_fields))

    def promote_model(self, study: str, *, default_dataset: bool = False, by: str = "", comment: str = "") -> None:
        """Make the model of `study` the active one of its dataset, and that dataset the default if requested."""
        run_sync(promotion.promote_model(SiteHome(self.home), study, build_attribution(by, comment), default_dataset))

    def roll_back_model(self, dataset: str | None = None, *, by: str = "", comment: str = "") -> str:
        """Activate the model that was active before the present one, and return its study's digest."""
        return promotion.roll_back_model(SiteHome(self.home), dataset, build_attribution(by, comment)).digest

    def evaluate_models(
        self,
        start: date | str | None = None,
        end: date | str | None = None,
        *,
        dataset: str | None = None,
        study: str | Sequence[str] | None = None,
    ) -> pd.DataFrame:
        """Return the errors of each study's models and baselines on one period (default: the last week).

        A date as `end` includes that day. Errors are comparable only for equal unit, interval and horizon.
        """
        evaluate = partial(
            evaluation.evaluate_models,
            SiteHome(self.home),
            dataset=dataset,
            studies=to_tuple(study),
            start=evaluation.parse_bound(None if start is None else str(start), is_end=False),
            end=evaluation.parse_bound(None if end is None else str(end), is_end=True),
        )
        result = run_sync(run_with_fork_server(evaluate))
        for note in result.notes:
            print_note(note)
        records = (
            {**dict(item), "model": model, **dict(metrics)}
            for item in result.models
            for model, metrics in item.errors.items()
        )
        task_columns = ["unit", "interval_minutes", "horizon", "trained_on_period"]
        return build_frame(records, ["study", "digest", "active", "model", *ERROR_COLUMNS, *task_columns])

    def list_sharing(self) -> pd.DataFrame:
        """Return a row for each partner that gets ("outgoing") or sent ("incoming") forecasts. Print any problem."""
        status = get_sharing_status(SiteHome(self.home))
        for problem in status.problems:
            print_note(problem)
        records = [{"direction": "outgoing", **dict(item)} for item in status.outgoing]
        records += [{"direction": "incoming", "partner": item.owner, **dict(item)} for item in status.incoming]
        return build_frame(records, ["direction", "partner", "dataset", "sensors", "age_seconds"])

    def add_token(self, name: str) -> str:
        """Issue and return a read-only token for the HTTP API. It is stored only as a hash."""
        return TokenStore(SiteHome(self.home)).add_token(name)

    def list_tokens(self) -> pd.DataFrame:
        """Return the `name` of each token, and when it was `created`."""
        return build_frame(map(dict, TokenStore(SiteHome(self.home)).list_tokens()), ["name", "created"])

    def remove_token(self, name: str) -> None:
        """Revoke a token, also at a site that is serving."""
        TokenStore(SiteHome(self.home)).remove_token(name)
