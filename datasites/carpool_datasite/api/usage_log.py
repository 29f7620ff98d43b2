"""Audit entries for the API's use: at most a few an hour for each token, however many requests it sends."""

from collections import Counter
from datetime import UTC, datetime, timedelta

from carpool_core.identity.audit_events import ApiUseCounted, ApiUseStarted
from carpool_datasite.api.tokens import ApiToken
from carpool_datasite.authorization import Authorization
from carpool_datasite.home import SiteHome
from carpool_datasite.inference.request import ForecastRequest

AUDIT_ENTRY_PERIOD = timedelta(hours=1)


class UsageLog:
    """Logs that a token is in use before it gets a forecast, and later how many it got.

    The decision lock guards its state, so a caller of `record_cached_use` or `record_use` must hold it.
    """

    def __init__(self, site: SiteHome) -> None:
        self._site = site
        self._logged_until: dict[tuple[str, str, str], datetime] = {}  # by `_build_key`
        self._counts = Counter[str]()  # by token name

    def record_cached_use(self, token: ApiToken, request: ForecastRequest, authorization: Authorization) -> bool:
        """Count one forecast and return True if an entry already covers it; otherwise return False."""
        now = datetime.now(UTC)
        until = self._logged_until.get(_build_key(token, request, authorization), now)
        if is_covered := until - AUDIT_ENTRY_PERIOD <= now < until:
            self._site.log.get_head()  # raises if the log cannot be written
            self._counts[token.name] += 1
        return is_covered

    def record_use(self, token: ApiToken, request: ForecastRequest, authorization: Authorization) -> None:
        """Count one forecast, logging first if no entry covers it. `authorization` must include the data scope."""
        if not self.record_cached_use(token, request, authorization):
            until = datetime.now(UTC) + AUDIT_ENTRY_PERIOD
            authorization.log_events(ApiUseStarted(token=token.name, until=until.isoformat(timespec="seconds")))
            self._logged_until[_build_key(token, request, authorization)] = until
            self._counts[token.name] += 1

    def flush_counts(self) -> None:
        """Take the decision lock, and log each token's number of forecasts since the last call."""
        if self._counts:
            with self._site.lock_decisions():
                for name in sorted(self._counts):
                    self._site.log.append(ApiUseCounted(token=name, forecasts=self._counts[name]))
                    del self._counts[name]


def _build_key(token: ApiToken, request: ForecastRequest, authorization: Authorization) -> tuple[str, str, str]:
    """Identify the model as the request does: the log's length must not reveal that another model took over."""
    study = authorization.study
    model = study.digest if request.study else study.spec.data.get_dataset_name(authorization.site.card.name)
    return token.sha256, model, authorization.policy.digest
