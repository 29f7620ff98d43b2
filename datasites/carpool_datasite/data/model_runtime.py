"""A study's in-memory readings and sandboxed worker."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

from carpool_core.common.atomic_io import write_atomic
from carpool_core.forecasting.task import ForecastTask
from carpool_core.study.task_builder import build_task
from carpool_core.timeseries.table import ReadingTable
from carpool_core.transport.messages import RefusalReason, RequestRefusedError, require
from carpool_core.worker.errors import WorkerError
from carpool_core.worker.host.fork_server_client import ForkServerClient, WorkerLimits
from carpool_core.worker.host.trainer import LocalTrainer
from carpool_datasite.authorization import Authorization, authorize
from carpool_datasite.data.snapshot import DataAccess, SnapshotKey
from carpool_datasite.home import SiteHome
from carpool_datasite.study_store import SiteStudyStore
from carpool_policy.context import ActionFields, Use


@dataclass
class ModelRuntime:
    """A snapshot and its worker, discarded together when their SnapshotKey changes."""

    study_store: SiteStudyStore
    access: DataAccess
    table: ReadingTable
    series: ReadingTable
    task: ForecastTask
    _trainer: LocalTrainer | None  # None in a study without a model
    has_failed: bool = False
    is_closed: bool = False

    @classmethod
    async def open(cls, site: SiteHome, study_store: SiteStudyStore, fork_server: ForkServerClient, use: Use) -> Self:
        """Authorize and load the true readings, then start a worker. Raise RequestRefusedError on failure."""
        with authorize(site, study_store, use) as authorization:
            access = DataAccess.authorize_and_log(authorization)
        return await cls.from_snapshot(study_store, access, *await access.load(), fork_server)

    @classmethod
    async def from_snapshot(
        cls,
        study_store: SiteStudyStore,
        access: DataAccess,
        table: ReadingTable,
        series: ReadingTable,
        fork_server: ForkServerClient,
        **task_changes: Any,
    ) -> Self:
        """Start a worker on loaded readings. `task_changes` replace fields of the study's ForecastTask."""
        study = access.study
        task = replace(build_task(study.spec, table.timezone), **task_changes)
        if not study.spec.has_model:
            return cls(study_store, access, table, series, task, None)
        with _capture_worker_errors(study_store, access):
            limits = WorkerLimits(*access.snapshot_key.worker_limits)
            trainer = await LocalTrainer.open(fork_server, study.code, task, series, limits)
        return cls(study_store, access, table, series, task, trainer)

    @property
    def trainer(self) -> LocalTrainer:
        """The worker's trainer. Raises RequestRefusedError in a study without a model."""
        if self._trainer is None:
            raise RequestRefusedError(RefusalReason.PROTOCOL, "a statistics study has no model")
        return self._trainer

    async def close(self) -> None:
        """Stop the worker, if there is one."""
        self.is_closed = True
        if self._trainer:
            await self._trainer.close()

    def is_current(self, authorization: Authorization) -> bool:
        """Return whether the snapshot still matches the policy and the erasure count."""
        return SnapshotKey.from_authorization(authorization) == self.access.snapshot_key

    def get_context_fields(self, authorization: Authorization) -> ActionFields:
        """Return the policy context fields of this snapshot. Raise RequestRefusedError if it is stale."""
        require(self.is_current(authorization), "readings were erased or the policy changed", RefusalReason.HANDSHAKE)
        return {"scope": self.access.scope, "worker": self.access.snapshot_key.worker_limits}

    @contextmanager
    def use_trainer(self) -> Iterator[LocalTrainer]:
        """Yield the trainer. Any exception marks the runtime failed; WorkerError becomes a refusal."""
        try:
            with _capture_worker_errors(self.study_store, self.access):
                try:
                    yield self.trainer
                except WorkerError:
                    # The site stopped the worker during the call, which is no failure of the study's code.
                    require(not self.is_closed, "readings were erased or the policy changed", RefusalReason.HANDSHAKE)
                    raise
        except BaseException:
            self.has_failed = True  # the worker may have exited, and its state is no longer trusted
            raise


@contextmanager
def _capture_worker_errors(study_store: SiteStudyStore, access: DataAccess) -> Iterator[None]:
    """Turn WorkerError into a refusal. Its output goes to a file for the owner, never to the audit log."""
    try:
        yield
    except WorkerError as error:
        site = access.site
        with site.lock_decisions():
            if site.store.get_erasure_count() == access.snapshot_key.erasure_count:
                write_atomic(study_store.worker_output_path, error.detail.encode(errors="replace"))
        raise RequestRefusedError(RefusalReason.WORKER, error.cause) from None
