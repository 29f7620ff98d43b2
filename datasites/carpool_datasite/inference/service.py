"""Authorizes, computes and logs forecasts, caching each study's readings and worker."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from carpool_core.common.atomic_io import read_file
from carpool_core.common.text import format_list
from carpool_core.errors import CarpoolError
from carpool_core.identity.audit_events import ForecastServed
from carpool_core.study.spec import DataConfig
from carpool_core.timeseries.storage.datasets import DatasetTimeRange
from carpool_core.timeseries.table import ReadingTable
from carpool_core.transport.messages import RequestRefusedError
from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_datasite.authorization import Authorization, authorize
from carpool_datasite.data.snapshot import DataAccess, SnapshotKey
from carpool_datasite.home import SiteHome
from carpool_datasite.inference.input_window import ForecastTimes, authorize_read, load_window, select_steps_before
from carpool_datasite.inference.interval_coverage import get_coverage
from carpool_datasite.inference.model_lookup import find_study_with_model, translate_refusals
from carpool_datasite.inference.predictor import Predictor
from carpool_datasite.inference.request import ForecastRequest
from carpool_datasite.inference.response import DatasetSensor, Forecast
from carpool_datasite.inference.sensor_selection import list_stored_sensors
from carpool_datasite.models.builder import wait_for_model
from carpool_datasite.models.monitor import ModelMonitor
from carpool_datasite.models.registry import load_registry
from carpool_datasite.models.scoring import authorize_covered_read
from carpool_datasite.sharing.lookup import forecast_with_partners
from carpool_datasite.study_store import SiteStudyStore

_POLL_INTERVAL_SECONDS = 0.5
_MAX_ATTEMPTS = 3


type UsageLogger = Callable[[Authorization, Forecast], None]  # called under the decision lock


def log_forecast(authorization: Authorization, forecast: Forecast) -> None:
    """Log one entry for `forecast`."""
    sensors = forecast.sensors
    shown_count = sum(len(sensor.recent) for sensor in sensors)
    event = ForecastServed(sensors=len(sensors), values=len(forecast.rows), readings_shown=shown_count)
    if len(sensors) == 1:
        event = event.replace(sensor=authorization.site.keys.pseudonymize(sensors[0].id))
    authorization.log_events(event)


@dataclass
class _CacheEntry:
    """Cached predictor of one study; `lock` serializes requests."""

    store: SiteStudyStore
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    predictor: Predictor | None = None
    # (store revision, last step) at the time the predictor's readings were loaded.
    window_key: tuple[int, int] = (0, 0)

    def get_predictor(self, snapshot_key: SnapshotKey | None) -> Predictor | None:
        """Return the predictor if its readings were loaded under `snapshot_key`, else None."""
        return self.predictor if self.predictor and self.predictor.access.snapshot_key == snapshot_key else None

    async def clear(self) -> None:
        """Drop the predictor and stop its worker."""
        predictor, self.predictor = self.predictor, None
        if predictor:
            await predictor.close()


class ForecastService:
    """Handles a site's forecast requests, checking the grant and the policy for each one."""

    def __init__(self, site: SiteHome, fork_server: ForkServerClient) -> None:
        self._site, self._fork_server = site, fork_server
        self._cache: dict[str, _CacheEntry] = {}
        self._monitor = ModelMonitor(site, fork_server)
        self._logged_reads: dict[str, object] = {}  # by the request's study or dataset

    async def close(self) -> None:
        """Drop all cached predictors and stop their workers."""
        for entry in list(self._cache.values()):
            await entry.clear()

    async def forecast(self, request: ForecastRequest, log_usage: UsageLogger = log_forecast) -> Forecast:
        """Compute a forecast and pass it to `log_usage`; raise CarpoolError if it is refused or fails.

        It waits for a model that is still being built or compared.
        An erasure or policy change during the computation causes a retry, up to _MAX_ATTEMPTS attempts.
        A request for a position may be answered from a partner's forecasts, without a call of `log_usage`.
        """
        return await forecast_with_partners(self._site, request, lambda own: self._forecast_own(own, log_usage))

    async def compute_unlogged(self, store: SiteStudyStore, request: ForecastRequest) -> tuple[Forecast, DataAccess]:
        """Compute a forecast with the model of `store`. The caller must authorize again and log its use."""
        async with (entry := self._cache.setdefault(store.digest, _CacheEntry(store))).lock:
            return await self._compute_forecast(entry, request)

    async def _forecast_own(self, request: ForecastRequest, log_usage: UsageLogger) -> Forecast:
        site, notes = self._site, []
        if request.study is None:
            dataset = request.dataset or load_registry(site).default_dataset
            await self._monitor.update_for_owner(dataset)
            notes = [] if request.dataset else _build_dataset_notes(site)
        else:
            await wait_for_model(site, site.find_study_store(request.study), self._fork_server)
        entry = self._find_entry(request.study, request.dataset)
        async with entry.lock:
            for _ in range(_MAX_ATTEMPTS):
                with translate_refusals(entry.store):
                    await asyncio.to_thread(self._log_read, entry.store, request)
                    forecast, access = await self._compute_forecast(entry, request)
                    forecast = forecast.replace(dataset=access.scope.dataset, notes=(*forecast.notes, *notes))
                    if await asyncio.to_thread(self._reauthorize_and_log, entry.store, access, forecast, log_usage):
                        return forecast
        raise CarpoolError("Readings were erased or the policy changed during the forecast", "Ask again")

    async def evict_unauthorized(self) -> None:
        """Poll until canceled, evicting predictors after an erasure, revocation or policy change."""
        while True:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
            for entry in list(self._cache.values()):
                if entry.predictor and not entry.lock.locked():
                    async with entry.lock:
                        if not entry.get_predictor(await asyncio.to_thread(self._get_snapshot_key, entry.store)):
                            await entry.clear()

    async def run_monitor(self) -> None:
        """Run the ModelMonitor until canceled, and preload the default model so that no request waits for it."""
        await self._monitor.run(self._preload_default_model)

    async def _preload_default_model(self) -> None:
        registry = load_registry(self._site)
        for digest, entry in list(self._cache.items()):
            if digest not in map(registry.get_active, registry.histories):
                async with entry.lock:
                    await entry.clear()
        async with (entry := self._find_entry(None)).lock:
            await self._compute_forecast(entry, ForecastRequest(as_of="latest"))

    def _log_read(self, store: SiteStudyStore, request: ForecastRequest) -> None:
        """Log one read per day, policy and erasure. Logging each cache miss would reveal a change of model."""
        with authorize(self._site, store, "forecast") as authorization:
            snapshot_key = SnapshotKey.from_authorization(authorization)
            version = snapshot_key, authorization.policy_context.today, authorization.policy.digest
            if self._logged_reads.get(key := store.digest if request.study else snapshot_key.dataset) != version:
                DataAccess.authorize_and_log(authorization)
                self._logged_reads[key] = version

    async def _compute_forecast(self, entry: _CacheEntry, request: ForecastRequest) -> tuple[Forecast, DataAccess]:
        store = entry.store
        try:
            data, snapshot_key, revision, time_range = await asyncio.to_thread(self._authorize_request, store)
            times, model = ForecastTimes.from_request(request, data, time_range), read_file(store.model_path)
            predictor, window_key = entry.get_predictor(snapshot_key), (revision, times.last_step)
            if not predictor or (predictor.model, entry.window_key) != (model, window_key):
                cached = await asyncio.to_thread(self._get_reusable_rows, entry, snapshot_key, times.last_step)
                await entry.clear()
                access = await asyncio.to_thread(authorize_covered_read, self._site, store)
                cached = cached if access.snapshot_key == snapshot_key else None
                table, series = await load_window(access, time_range, times.last_step, cached)
                entry.predictor = predictor = Predictor(store, model, access, table, series, self._fork_server)
                entry.window_key = window_key
            coverage = await get_coverage(self._site, store, self._fork_server)
            return await predictor.build_forecast(request, times, coverage), predictor.access
        except RequestRefusedError, asyncio.CancelledError:
            await entry.clear()
            raise

    def _get_reusable_rows(self, entry: _CacheEntry, snapshot_key: SnapshotKey, last_step: int) -> ReadingTable | None:
        """Return the cached window's unchanged rows. Reloading a month of device readings takes seconds."""
        revision, cached_last_step = entry.window_key
        if not (predictor := entry.get_predictor(snapshot_key)) or last_step < cached_last_step:
            return None
        end = self._site.store.get_earliest_change(revision)
        return None if end is None else select_steps_before(predictor.table, end)

    def _authorize_request(self, store: SiteStudyStore) -> tuple[DataConfig, SnapshotKey, int, DatasetTimeRange]:
        with authorize(self._site, store, "forecast") as authorization:
            key, readings = SnapshotKey.from_authorization(authorization), self._site.store
            return authorization.study.spec.data, key, readings.get_revision(), readings.get_time_range(key.dataset)

    def _find_entry(self, study: str | None, dataset: str | None = None) -> _CacheEntry:
        store = find_study_with_model(self._site, study, dataset)
        return self._cache.setdefault(store.digest, _CacheEntry(store))

    def _get_snapshot_key(self, store: SiteStudyStore) -> SnapshotKey | None:
        try:
            with authorize(self._site, store, "forecast") as authorization:
                return SnapshotKey.from_authorization(authorization)
        except RequestRefusedError, CarpoolError, OSError:
            return None

    def _reauthorize_and_log(
        self, store: SiteStudyStore, access: DataAccess, forecast: Forecast, log_usage: UsageLogger
    ) -> bool:
        """Authorize again and log `forecast`. Return False if the snapshot key changed since `access`."""
        with authorize(self._site, store, "forecast") as authorization:
            if SnapshotKey.from_authorization(authorization) != access.snapshot_key:
                return False
            log_usage(access.check_with(authorization), forecast)
            return True


def _build_dataset_notes(site: SiteHome) -> list[str]:
    registry = load_registry(site)
    others = [name for name, history in registry.histories.items() if history and name != registry.default_dataset]
    note = f"This is the forecast of {registry.default_dataset}. Use --dataset for {format_list(others)}"
    return [note] if others else []


def list_sensors(site: SiteHome, study: str | None = None, dataset: str | None = None) -> list[DatasetSensor]:
    """Return the sensors that `study`, or else the active model, may forecast. No worker is started."""
    store = find_study_with_model(site, study, dataset)
    with translate_refusals(store):
        scope = authorize_read(site, store).scope
    allowed = set(scope.sensors)
    return [
        sensor for sensor in list_stored_sensors(site, scope.dataset) if site.keys.pseudonymize(sensor.id) in allowed
    ]
