"""The private copy and the shared worker: the source of every figure that leaves a site."""

import asyncio
from dataclasses import dataclass, field, replace
from datetime import datetime, time, timedelta
from functools import cached_property
from typing import Self

import numpy as np

from carpool_core.common.serialization import FrozenModel
from carpool_core.common.time import to_datetime, to_seconds
from carpool_core.forecasting import kmeans
from carpool_core.forecasting.metrics import ErrorSums
from carpool_core.forecasting.training.config import TrainingConfig
from carpool_core.queries.evaluation import EVALUATED_MODELS
from carpool_core.queries.rounding import round_count
from carpool_core.queries.statistics import count_usable_readings
from carpool_core.secure_aggregation.participants import ClusterPoint
from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_datasite.authorization import authorize
from carpool_datasite.data.backtest import compute_test_errors
from carpool_datasite.data.model_runtime import ModelRuntime
from carpool_datasite.data.snapshot import DataAccess
from carpool_datasite.home import SiteHome
from carpool_datasite.study_store import SiteStudyStore

# A figure from fewer readings or windows would describe single ones.
MIN_TRAINING_WINDOWS = 100
MIN_VALIDATION_READINGS = 30
MIN_TEST_READINGS = 500


class _StoredPoint(FrozenModel):
    grid: tuple[float, int]
    point: ClusterPoint | None


@dataclass
class SharedRuntime(ModelRuntime):
    """A ModelRuntime whose table is the private copy. Create it only with `open_private`."""

    _test_errors: dict[bytes, dict[str, ErrorSums]] = field(default_factory=dict)

    @classmethod
    async def open_private(
        cls, site: SiteHome, store: SiteStudyStore, fork_server: ForkServerClient, config: TrainingConfig | None
    ) -> Self:
        """Charge and load the private copy, then start its worker. Raise RequestRefusedError on failure.

        `config` replaces the study's training configuration.
        """
        with authorize(site, store, "study") as authorization:
            access, key = DataAccess.authorize_and_log(authorization), store.derive_secret("shared worker")
        copy, config = await access.load_private(), config or access.study.spec.training
        changes = {"training_config": config, "sampling_key": key, "noise_std": copy.noise_std}
        return await cls.from_snapshot(store, access, copy.table, copy.table, fork_server, **changes)

    @cached_property
    def sample_count(self) -> int:
        """The rounded number of training windows, or of readings without a model; 0 if there are too few."""
        if not self.access.study.spec.has_model:
            return round_count(count_usable_readings(self.series, self.get_whole_days()))
        return round_count(count) if (count := self.trainer.sample_count) >= MIN_TRAINING_WINDOWS else 0

    @property
    def can_share_validation(self) -> bool:
        """Whether the validation period has enough readings for its error to enter a sum."""
        return self.trainer.validation_reading_count >= MIN_VALIDATION_READINGS

    def get_cluster_point(self, grid: tuple[float, int]) -> ClusterPoint | None:
        """Return the site's point on `grid` (kilometers, profile levels), or None if no sensor has a position.

        It is computed once per study, so that an erasure does not show as a change in it.
        """
        stored = _StoredPoint.load_optional(path := self.study_store.cluster_point_path)
        if stored is None or stored.grid != grid:
            point = None
            if (position := kmeans.snap_centroid(self.series.positions, grid[0])) is not None:
                profile = kmeans.quantize_profile(self.series, self.task.validation_from, grid[1])
                point = ClusterPoint.model_validate({"position": position.tolist(), "profile": profile.tolist()})
            (stored := _StoredPoint(grid=grid, point=point)).save(path)
        return stored.point

    async def get_test_errors(self, weights: bytes, local_state: bytes | None) -> dict[str, ErrorSums]:
        """Return the error sums of the shared `weights` and the baselines over the test period's whole days.

        They are all zero if those days have fewer than MIN_TEST_READINGS readings.
        """
        if weights not in self._test_errors:
            start, end = self.get_whole_days(self.task.test_from)
            rows = slice(np.searchsorted(self.series.times, end))
            series = replace(self.series, times=self.series.times[rows], values=self.series.values[rows])
            count = await asyncio.to_thread(np.count_nonzero, ~np.isnan(series.values[series.times >= start]))
            errors = dict.fromkeys(EVALUATED_MODELS, ErrorSums.create_empty(self.task.horizon))
            if count >= MIN_TEST_READINGS:
                with self.use_trainer() as trainer:
                    model = trainer.assemble_model(weights, local_state)
                    scored = await compute_test_errors(trainer, model, series, replace(self.task, test_from=start))
                if scored["federated"].count.max() >= MIN_TEST_READINGS:  # isolated readings have no forecast origin
                    errors = {name: _drop_sparse_steps(sums) for name, sums in scored.items()}
            self._test_errors[weights] = errors
        return self._test_errors[weights]

    def get_whole_days(self, start: int | None = None) -> tuple[int, int]:
        """Return the first local midnight from `start` (default: the first reading) and the last, in epoch seconds."""
        series, zone, data = self.series, self.series.timezone, self.access.study.spec.data

        def get_midnight(seconds: int, days_later: int = 0) -> int:
            day = to_datetime(seconds, zone).date() + timedelta(days=days_later)
            return to_seconds(datetime.combine(day, time()), zone)

        end = int(series.times[-1]) + series.interval if len(series.times) else self.task.test_from
        end = min(end, to_seconds(data.end, zone)) if data.end else end
        if start is None:
            start = int(series.times[0]) if len(series.times) else end
        return get_midnight(start - 1, days_later=1), get_midnight(end)


def _drop_sparse_steps(sums: ErrorSums) -> ErrorSums:
    """Zero the forecast steps that gaps leave with under half of MIN_TEST_READINGS."""
    return ErrorSums.from_vector(sums.to_vector() * np.tile(2 * sums.count >= MIN_TEST_READINGS, 5))
