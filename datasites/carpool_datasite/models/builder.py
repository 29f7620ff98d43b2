"""Builds a site's own model in the local worker: the local baseline, fine-tuning, and exact test errors.

Every packet carries the length of the audit log. So the build is logged in advance, and logs nothing when it
ends, fails or is resumed: it reads no more than the logged scope.
"""

import asyncio
import fcntl
import logging
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial

from carpool_core.common.arrays import FloatArray, IntArray
from carpool_core.common.atomic_io import write_atomic
from carpool_core.common.task_group import run_in_background
from carpool_core.errors import AuditLogWriteError, CarpoolError
from carpool_core.identity.audit_events import ModelFinalizing
from carpool_core.study.messages import get_initial_state_id
from carpool_core.transport.messages import RefusalReason, RequestRefusedError, require
from carpool_core.worker.host.final_model import Candidate
from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_core.worker.host.trainer import EXECUTOR_MODULE
from carpool_datasite.authorization import Authorization, authorize
from carpool_datasite.data.backtest import compute_test_errors
from carpool_datasite.data.model_runtime import ModelRuntime
from carpool_datasite.data.snapshot import DataAccess, SnapshotKey
from carpool_datasite.home import SiteHome
from carpool_datasite.models.results import SiteResults, is_model_missing, is_model_pending, load_results
from carpool_datasite.protocol.checkpoints import CheckpointStore
from carpool_datasite.protocol.validation_tracker import load_best_candidate
from carpool_datasite.study_store import SiteStudyStore
from carpool_policy.context import DataScope

log = logging.getLogger(__name__)

_LOCK_POLL_SECONDS = 0.05
_AUTHORIZATION_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class BuildHooks:
    """For a process that hosts many sites. A build holds `limiter`, and passes on its test forecasts in batches."""

    limiter: AbstractAsyncContextManager[object] = field(default_factory=nullcontext)
    on_test_forecasts: Callable[[ModelRuntime, IntArray, FloatArray], None] = lambda runtime, origins, forecasts: None


NO_HOOKS = BuildHooks()


class _SnapshotChanged(Exception):
    """Readings were erased, or the policy's data or worker section changed, during a build."""


def log_model_build(store: SiteStudyStore, authorization: Authorization, state_id: bytes) -> None:
    """Log the read of the true readings and the build from `state_id`. Raise RequestRefusedError if forbidden."""
    access = DataAccess.authorize_and_log(authorization)
    access.check_with(authorization).log_events(ModelFinalizing(state=state_id.hex()))
    access.scope.save(store.logged_read_path)


def _restrict_to_logged_scope(access: DataAccess, logged: DataScope) -> DataAccess:
    """Return `access` without the days and sensors that `logged` lacks."""
    scope, logged_sensors = access.scope, set(logged.sensors)
    scope = scope.replace(
        first_day=max(filter(None, (scope.first_day, logged.first_day)), default=None),
        last_day=min(filter(None, (scope.last_day, logged.last_day)), default=None),
        sensors=tuple(sensor for sensor in scope.sensors if sensor in logged_sensors),
    )
    return replace(access, scope=scope)


async def wait_for_models(
    site: SiteHome, fork_server: ForkServerClient | None = None, hooks: BuildHooks = NO_HOOKS
) -> None:
    """Call `wait_for_model` for every study of `site`."""
    for store in site.list_study_stores():
        await wait_for_model(site, store, fork_server, hooks)


async def wait_for_model(
    site: SiteHome, store: SiteStudyStore, fork_server: ForkServerClient | None = None, hooks: BuildHooks = NO_HOOKS
) -> None:
    """Return once no build is pending for `store`, running it here unless another task or process does.

    A build that fails is recorded in its SiteResults. One that the grant or the policy forbids stays pending.
    A fork server is started if it is needed and `fork_server` is None.
    """
    while is_model_pending(store):
        with store.build_lock_path.open("ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                await asyncio.sleep(_LOCK_POLL_SECONDS)
                continue
            try:
                async with hooks.limiter:
                    if is_model_pending(store):
                        await _build_while_authorized(site, store, fork_server, hooks)
            except _SnapshotChanged:
                continue
            except RequestRefusedError as refusal:
                if refusal.reason in (RefusalReason.NO_GRANT, RefusalReason.POLICY):
                    return
                _save_failure(store, refusal.detail)
            except AuditLogWriteError:
                raise
            except CarpoolError as error:
                _save_failure(store, error.cause)
            except Exception as error:  # other parties would see `site serve` end
                log.exception("The build of a model raised an unexpected error")
                _save_failure(store, f"unexpected {type(error).__name__}")


def _save_failure(store: SiteStudyStore, cause: str) -> None:
    log.warning("No model was built for %s: %s", store, cause)
    SiteResults(failure=cause).save(store.results_path)


async def _build_while_authorized(
    site: SiteHome, store: SiteStudyStore, fork_server: ForkServerClient | None, hooks: BuildHooks
) -> None:
    state_id = bytes.fromhex(store.load_progress().finalized_state or "")
    with authorize(site, store, "finish") as authorization:
        if not store.logged_read_path.exists():  # the final state was accepted under format version 1
            log_model_build(store, authorization, state_id)
        access = _restrict_to_logged_scope(DataAccess.authorize(authorization), DataScope.load(store.logged_read_path))
        key = store.derive_secret("local worker")

    def check_snapshot() -> None:
        with authorize(site, store, "finish") as current:
            if SnapshotKey.from_authorization(current) != access.snapshot_key:
                raise _SnapshotChanged

    async def watch_snapshot() -> None:
        while True:
            await asyncio.sleep(_AUTHORIZATION_POLL_SECONDS)
            check_snapshot()

    async with run_in_background(watch_snapshot()), AsyncExitStack() as stack:
        if fork_server is None:
            fork_server = await ForkServerClient.start(EXECUTOR_MODULE)
            stack.push_async_callback(fork_server.close)
        runtime = await ModelRuntime.from_snapshot(store, access, *await access.load(), fork_server, sampling_key=key)
        stack.push_async_callback(runtime.trainer.close)
        model, baseline, results = await _train_and_score(runtime, state_id, hooks)
    check_snapshot()
    if baseline:
        write_atomic(store.baseline_path, baseline)
    results.save(store.results_path)
    write_atomic(store.model_path, model)  # last, because its presence marks the build as complete
    store.best_state_path.unlink(missing_ok=True)


async def _train_and_score(
    runtime: ModelRuntime, state_id: bytes, hooks: BuildHooks
) -> tuple[bytes, bytes | None, SiteResults]:
    """Return the final model, the local baseline if the study has one, and their test errors."""
    store, study = runtime.study_store, runtime.access.study
    checkpoints = CheckpointStore(store)
    final = checkpoints.find_checkpoint(study, state_id)
    require(final, "the final state is missing or damaged")
    assert final
    # The pooled validation errors, which a member can falsify, play no part in the choice.
    candidates = [Candidate("final", final.state.serialize_weights(), checkpoints.load_local_parameters(final))]
    candidates += filter(None, [load_best_candidate(store)])
    # An earlier study's model was not trained alone, so the baseline then starts from the seed.
    initial = None if study.spec.start_from else checkpoints.find_checkpoint(study, get_initial_state_id(study.digest))
    with runtime.use_trainer() as trainer:
        baseline = None
        if study.spec.training.local_baseline:
            baseline = await trainer.train_alone(initial.state.serialize_weights() if initial else None)
        model = await trainer.build_final_model(candidates, baseline)
        on_forecasts = partial(hooks.on_test_forecasts, runtime)
        sums = await compute_test_errors(trainer, model.content, runtime.series, runtime.task, baseline, on_forecasts)
    vectors = {name: tuple(errors.to_vector().tolist()) for name, errors in sums.items()}
    return model.content, baseline, SiteResults(source=model.source, error_sums=vectors)


class ModelBuildQueue:
    """Runs a serving site's pending builds one at a time. A failed one is retried after a restart or a new policy."""

    def __init__(self, site: SiteHome, fork_server: ForkServerClient, hooks: BuildHooks) -> None:
        self._site, self._fork_server, self._hooks = site, fork_server, hooks
        self._scan_event = asyncio.Event()

    def request_scan(self) -> None:
        """Have `run` look for pending builds."""
        self._scan_event.set()

    async def run(self) -> None:
        """Build models until cancelled."""
        last_policy = None
        while await self._scan_event.wait():
            self._scan_event.clear()
            with suppress(CarpoolError):  # without a readable policy nothing is built
                if last_policy != (last_policy := self._site.read_policy().digest):
                    for store in filter(is_model_missing, self._site.list_study_stores()):
                        if load_results(store).failure:
                            store.results_path.unlink()
            await wait_for_models(self._site, self._fork_server, self._hooks)
