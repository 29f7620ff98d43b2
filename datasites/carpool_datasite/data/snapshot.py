"""Load the readings that a study may use: the private copy for shared work, true readings for local work."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date
from typing import Self

from carpool_core.errors import AuditLogWriteError, CarpoolError
from carpool_core.identity.audit_events import DataRead
from carpool_core.privacy.parameters import PrivacyParameters
from carpool_core.study.bundle import Study
from carpool_core.timeseries.storage.datasets import Dataset
from carpool_core.timeseries.table import ReadingTable
from carpool_core.transport.messages import RefusalReason, RequestRefusedError
from carpool_datasite.authorization import Authorization
from carpool_datasite.home import SiteHome
from carpool_datasite.privacy.noise_key import ensure_noise_key
from carpool_datasite.privacy.private_copy import PrivatizedDataset, privatize_fleet, privatize_sensors
from carpool_datasite.privacy.release_plan import (
    ReleasePlan,
    TimeBounds,
    charge_plan,
    get_study_dataset,
    get_time_bounds,
    plan_releases,
)
from carpool_policy.context import DataScope, Use
from carpool_policy.evaluator import get_first_allowed_day
from carpool_policy.schema import DataPolicy


@dataclass(frozen=True)
class SnapshotKey:
    """Cache key of a snapshot and its worker: both remain authorized while it is unchanged."""

    dataset: str
    first_day: date | None
    last_day: date | None
    sensors: tuple[str, ...] | str
    except_sensors: tuple[str, ...]
    erasure_count: int
    worker_limits: tuple[float, int]
    privacy: PrivacyParameters

    @classmethod
    def from_authorization(cls, authorization: Authorization) -> Self:
        """Compute the key from the policy and the store's current erasure count."""
        policy, site = authorization.policy.pseudonymized, authorization.site
        data = policy.data
        return cls(
            dataset=authorization.study.spec.data.get_dataset_name(site.card.name),
            first_day=get_first_allowed_day(policy, authorization.policy_context.today),
            last_day=data.last_day,
            sensors=data.sensors,
            except_sensors=data.except_sensors,
            erasure_count=site.store.get_erasure_count(),
            worker_limits=(policy.worker.cpu_seconds, policy.worker.memory_mb),
            privacy=policy.privacy,
        )


@dataclass(frozen=True)
class DataAccess:
    """An authorized and logged read of the reading store."""

    site: SiteHome
    study: Study
    use: Use
    snapshot_key: SnapshotKey
    scope: DataScope
    data_policy: DataPolicy
    # Set only after the ledger was charged for it.
    release_plan: ReleasePlan | None = None

    @classmethod
    def authorize_and_log(cls, authorization: Authorization) -> Self:
        """Return the result of `authorize`, after logging the read. The decision lock must be held.

        For the use "study", it first charges the privacy ledger, which allows `load_private`.
        """
        access = cls.authorize(authorization)
        if access.use == "study":
            site, key = access.site, access.snapshot_key
            with _refuse_on_error():
                ensure_noise_key(site)
                plan = plan_releases(site, access.study.spec.data, key.privacy, key.first_day, key.last_day)
                charge_plan(site, plan, access.study.digest)
            access = replace(access, release_plan=plan)
        access.check_with(authorization).log_events(DataRead(sensors=len(access.scope.sensors)))
        return access

    @classmethod
    def authorize(cls, authorization: Authorization) -> Self:
        """Check a read of the allowed sensors and days. Only for a read that the log already shows.

        Raise RequestRefusedError if the dataset is missing or the policy forbids the read.
        """
        site, key = authorization.site, SnapshotKey.from_authorization(authorization)
        with _refuse_on_error():
            pseudonyms = tuple(map(site.keys.pseudonymize, site.store.get_sensor_ids(key.dataset)))
        data_policy = authorization.policy.pseudonymized.data
        sensors = data_policy.filter_allowed_sensors(pseudonyms)
        scope = DataScope(dataset=key.dataset, first_day=key.first_day, last_day=key.last_day, sensors=sensors)
        access = cls(site, authorization.study, authorization.policy_context.use, key, scope, data_policy)
        access.check_with(authorization)
        return access

    def check_with(self, authorization: Authorization) -> Authorization:
        """Return `authorization` with this read's scope and worker limits. Raise RequestRefusedError if forbidden."""
        return authorization.check_with(scope=self.scope, worker=self.snapshot_key.worker_limits)

    async def load(self) -> tuple[ReadingTable, ReadingTable]:
        """Return the true readings in the study's interval and unit: with true sensor ids, and with pseudonyms.

        Nothing computed from them may leave the site. Raise RequestRefusedError on failure.
        """
        with _refuse_on_error():
            return await asyncio.to_thread(self.load_blocking)

    async def load_private(self) -> PrivatizedDataset:
        """Return the private copy of the days that this access was charged for.

        Raise RequestRefusedError on failure, or unless `authorize_and_log` made this access for the use "study".
        """
        if self.release_plan is None:
            raise RequestRefusedError(RefusalReason.POLICY, "the privacy ledger was not charged for this read")
        with _refuse_on_error():
            return await asyncio.to_thread(self._load_private_blocking, self.release_plan)

    def load_blocking(self) -> tuple[ReadingTable, ReadingTable]:
        """Return the result of `load` in the calling thread. Raise CarpoolError on failure."""
        data = self.study.spec.data
        table = self._load_stored(get_study_dataset(self.site, data)).resample_and_convert(data.interval, data.unit)
        return table, replace(table, sensor_ids=tuple(map(self.site.keys.pseudonymize, table.sensor_ids)))

    def _load_private_blocking(self, plan: ReleasePlan) -> PrivatizedDataset:
        data = self.study.spec.data
        if plan.released_days:
            return privatize_fleet(self.site, plan, self._get_time_bounds(plan.dataset), data, self._allows_sensors)
        return privatize_sensors(self.site, plan, self._load_stored(plan.dataset), data)

    def _load_stored(self, dataset: Dataset) -> ReadingTable:
        """Return the scope's readings in their stored interval and unit."""
        site, scope = self.site, self.scope
        start, end = self._get_time_bounds(dataset)
        table, allowed = site.store.load(scope.dataset, start=start, end=end), set(scope.sensors)
        indices = [index for index, key in enumerate(map(site.keys.pseudonymize, table.sensor_ids)) if key in allowed]
        if not indices:
            raise CarpoolError(f"The policy offers no sensor of {scope.dataset}", "Check its data section")
        return table.select_sensors(indices) if len(indices) < len(table.sensor_ids) else table

    def _get_time_bounds(self, dataset: Dataset) -> TimeBounds:
        data = self.study.spec.data
        # Local forecasts use the latest readings, even after the study's `data.end`.
        study_end = None if self.use == "forecast" else data.end
        return get_time_bounds(dataset.timezone, self.scope.first_day, self.scope.last_day, data.start, study_end)

    def _allows_sensors(self, sensor_ids: Iterable[str]) -> bool:
        """Apply the policy to any ids. `scope.sensors` would not do: a fleet's depend on its true readings."""
        pseudonyms = tuple(map(self.site.keys.pseudonymize, sensor_ids))
        return self.data_policy.filter_allowed_sensors(pseudonyms) == pseudonyms


@contextmanager
def _refuse_on_error() -> Iterator[None]:
    try:
        yield
    except AuditLogWriteError:
        raise
    except CarpoolError as error:
        raise RequestRefusedError(RefusalReason.NO_DATA, error.cause) from None
