"""Serialized forecasts, reused while nothing that they depend on has changed. Each use is authorized anew."""

import asyncio
import math
import time
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakValueDictionary

from carpool_core.common.atomic_io import read_file
from carpool_core.errors import CarpoolError
from carpool_core.transport.messages import RequestRefusedError
from carpool_datasite.api.access import AccessControl
from carpool_datasite.api.tokens import ApiToken
from carpool_datasite.api.usage_log import UsageLog
from carpool_datasite.authorization import Authorization, authorize
from carpool_datasite.home import SiteHome
from carpool_datasite.inference.formats import ForecastFormat, serialize_forecast
from carpool_datasite.inference.request import ForecastRequest
from carpool_datasite.inference.response import Forecast
from carpool_datasite.inference.service import ForecastService
from carpool_datasite.models.registry import get_registry_path

_MAX_AGE_SECONDS = 60

type _CacheKey = tuple[ForecastRequest, ForecastFormat]
# The position of the log's head, which every decision moves; the store's revision; and the model registry's
# content, because a model takes over without an audit entry.
type _SiteState = tuple[tuple[int, int], int, bytes]


@dataclass(frozen=True)
class _CachedResponse:
    body: bytes
    study_digest: str
    policy_digest: str  # a manual edit of the policy is not logged until its first use
    site_state: _SiteState
    valid_from: float
    valid_until: float


class ForecastCache:
    """Answers requests from memory or from `service`. Calls that wait for a lock run on `executor`."""

    def __init__(
        self,
        site: SiteHome,
        service: ForecastService,
        access: AccessControl,
        usage: UsageLog,
        executor: Executor,
        max_bytes: int,
    ) -> None:
        self._site, self._service, self._access, self._usage = site, service, access, usage
        self._executor, self._max_bytes, self._registry_path = executor, max_bytes, get_registry_path(site)
        self._responses: dict[_CacheKey, _CachedResponse] = {}  # oldest first
        self._locks = WeakValueDictionary[_CacheKey, asyncio.Lock]()  # equal requests share one computation

    async def get_body(self, token: ApiToken, request: ForecastRequest, output_format: ForecastFormat) -> bytes:
        """Return the serialized forecast; raise CarpoolError if it is refused or fails, or else RejectionError."""
        key, loop = (request, output_format), asyncio.get_running_loop()
        async with self._locks.setdefault(key, asyncio.Lock()):
            if cached := self._responses.get(key):
                is_usable = await loop.run_in_executor(self._executor, self._authorize_reuse, token, request, cached)
                if is_usable:
                    return cached.body
            self._responses.pop(key, None)
            self._access.charge_computation(token)
            if request.latitude is not None:  # positions rarely repeat, and have one sensor's rows
                forecast, _ = await self._compute_forecast(token, request)
                return serialize_forecast(forecast, output_format).encode()
            self._responses[key] = response = await self._compute_response(token, request, output_format)
            self.evict_responses()
            return response.body

    def evict_responses(self) -> None:
        """Drop expired responses, and the oldest of those beyond `max_bytes`."""
        now, total_bytes = time.time(), 0
        for key, response in reversed(list(self._responses.items())):
            total_bytes += len(response.body)
            if total_bytes > self._max_bytes or not response.valid_from <= now < response.valid_until:
                del self._responses[key]

    def _authorize_reuse(self, token: ApiToken, request: ForecastRequest, cached: _CachedResponse) -> bool:
        """Return whether `cached` is current and allowed. After False, the service reports any refusal."""
        store = self._site.get_study_store(cached.study_digest)
        with suppress(RequestRefusedError, CarpoolError), authorize(self._site, store, "forecast") as authorization:
            self._access.require_current(token)
            return (
                cached.valid_from <= time.time() < cached.valid_until
                and (cached.policy_digest, cached.site_state) == (authorization.policy.digest, self._get_site_state())
                and self._usage.record_cached_use(token, request, authorization)
            )
        return False

    async def _compute_response(
        self, token: ApiToken, request: ForecastRequest, output_format: ForecastFormat
    ) -> _CachedResponse:
        def read_site_state() -> _SiteState:
            with self._site.lock_decisions():  # an entry precedes its effect, and the lock covers both
                return self._get_site_state()

        # Both are read first, so that a change during the computation invalidates its result.
        start_time = time.time()
        site_state = await asyncio.get_running_loop().run_in_executor(self._executor, read_site_state)
        forecast, authorizations = await self._compute_forecast(token, request)

        def build_response() -> _CachedResponse:
            study, policy = authorizations[-1].study, authorizations[-1].policy
            dataset = self._site.store.get_time_range(study.spec.data.get_dataset_name(self._site.card.name)).dataset
            # Every step and every day begins at a multiple of this period.
            period = math.gcd(_MAX_AGE_SECONDS, dataset.interval, dataset.phase)
            body, valid_until = (
                serialize_forecast(forecast, output_format).encode(),
                (start_time // period + 1) * period,
            )
            return _CachedResponse(body, study.digest, policy.digest, site_state, start_time, valid_until)

        return await asyncio.to_thread(build_response)

    async def _compute_forecast(
        self, token: ApiToken, request: ForecastRequest
    ) -> tuple[Forecast, list[Authorization]]:
        """Return the service's forecast, and the authorizations under which its use was logged."""
        authorizations: list[Authorization] = []

        def log_usage(authorization: Authorization, _: Forecast) -> None:
            self._access.require_current(token)
            self._usage.record_use(token, request, authorization)
            authorizations.append(authorization)

        return await self._service.forecast(request, log_usage), authorizations

    def _get_site_state(self) -> _SiteState:
        registry = read_file(self._registry_path) if self._registry_path.exists() else b""
        return self._site.log.get_head().position, self._site.store.get_revision(), registry
