"""Opens a study's SharedRuntime, and closes it when it is no longer valid."""

from contextlib import suppress

from carpool_core.forecasting.training.config import TrainingConfig
from carpool_core.transport.messages import RequestRefusedError
from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_datasite.authorization import Authorization, authorize
from carpool_datasite.data.shared_runtime import SharedRuntime
from carpool_datasite.home import SiteHome
from carpool_datasite.study_store import SiteStudyStore


class RuntimeCache:
    """At most one open runtime. A `config` of None accepts a runtime with any training configuration."""

    def __init__(self, site: SiteHome, store: SiteStudyStore, fork_server: ForkServerClient) -> None:
        self._site, self._store, self._fork_server = site, store, fork_server
        self._runtime: SharedRuntime | None = None

    def get_cached(self, authorization: Authorization, config: TrainingConfig | None) -> SharedRuntime | None:
        """Return the open runtime if it is healthy, current and matches `config`, else None."""
        runtime = self._runtime
        if runtime is None or runtime.has_failed or not runtime.is_current(authorization):
            return None
        return runtime if config in (None, runtime.task.training_config) else None

    async def get_runtime(self, config: TrainingConfig | None = None) -> SharedRuntime:
        """Return a runtime that the current grant and policy allow, reopening it if necessary."""
        await self.close_stale(config)
        if self._runtime is None:
            self._runtime = await SharedRuntime.open_private(self._site, self._store, self._fork_server, config)
        return self._runtime

    async def close_stale(self, config: TrainingConfig | None = None) -> None:
        """Close the runtime unless it is still authorized and `get_cached` would return it."""
        if self._runtime is not None:
            with suppress(RequestRefusedError), authorize(self._site, self._store) as current:
                if self.get_cached(current, config):
                    return
            await self.close()

    async def close(self) -> None:
        """Discard the snapshot and stop the worker, if a runtime is open."""
        runtime, self._runtime = self._runtime, None
        if runtime:
            await runtime.close()
