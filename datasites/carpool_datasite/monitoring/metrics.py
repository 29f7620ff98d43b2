"""A serving site's Prometheus metrics. Labels name datasets and studies, and never a sensor, device or token."""

import asyncio
import logging
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from prometheus_client import CollectorRegistry, Counter, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric

from carpool_datasite.home import SiteHome
from carpool_datasite.monitoring import site_status
from carpool_datasite.monitoring.heartbeat import Heartbeat, HeartbeatWriter

_LOGGER_NAMES = ("carpool_core", "carpool_datasite")
_STUDY_STATUSES = ("waiting", "approved", "denied", "revoked", "finished", "withdrawn")


class SiteMetrics:
    """A context manager that counts logged warnings and errors, and renders all metrics on request."""

    def __init__(self, site: SiteHome, heartbeat: HeartbeatWriter) -> None:
        self._site, self._heartbeat = site, heartbeat
        self._registry, self._executor = CollectorRegistry(), ThreadPoolExecutor(1, "metrics")
        ProcessCollector(registry=self._registry)
        self._responses = Counter(
            "carpool_forecast_responses", "Responses of /v1/forecasts.", ["status"], registry=self._registry
        )
        messages = Counter("carpool_log_messages", "Logged warnings and errors.", ["level"], registry=self._registry)
        self._log_handler = _CountingHandler(messages)

    def __enter__(self) -> Self:
        for name in _LOGGER_NAMES:
            logging.getLogger(name).addHandler(self._log_handler)
        return self

    def __exit__(self, *_: object) -> None:
        for name in _LOGGER_NAMES:
            logging.getLogger(name).removeHandler(self._log_handler)
        self._executor.shutdown(cancel_futures=True)

    def count_forecast_response(self, status: int) -> None:
        """Count one response of /v1/forecasts with the HTTP `status`."""
        self._responses.labels(status).inc()

    async def render_metrics(self) -> bytes:
        """Return the metrics in Prometheus's text format. The home is read on a thread."""
        gauges = _GaugeCollector(self._site, self._heartbeat.build_heartbeat())
        return await asyncio.get_running_loop().run_in_executor(
            self._executor, lambda: generate_latest(gauges) + generate_latest(self._registry)
        )


class _CountingHandler(logging.Handler):
    def __init__(self, counter: Counter) -> None:
        super().__init__(logging.WARNING)
        self._warnings, self._errors = counter.labels("warning"), counter.labels("error")

    def emit(self, record: logging.LogRecord) -> None:
        (self._errors if record.levelno >= logging.ERROR else self._warnings).inc()


class _GaugeCollector:
    def __init__(self, site: SiteHome, heartbeat: Heartbeat) -> None:
        self._site, self._heartbeat = site, heartbeat

    def collect(self) -> Iterator[Metric]:
        """Yield the gauges for the home's current state."""
        site, heartbeat = self._site, self._heartbeat
        yield GaugeMetricFamily("carpool_relay_connected", "1 if the link is up.", int(heartbeat.is_relay_connected))
        yield _build_gauge(
            "certificate_expiry_timestamp_seconds",
            "When a TLS certificate expires.",
            (({"certificate": name}, time.timestamp()) for name, time in heartbeat.certificate_expiries.items()),
        )
        yield _build_gauge(
            "data_age_seconds",
            "Time since the start of the dataset's latest reading.",
            (({"dataset": data.name}, data.age_seconds) for data in site_status.list_dataset_statuses(site)),
        )
        counts = site_status.count_studies(site)
        yield _build_gauge(
            "studies", "Studies by status.", (({"status": status}, counts.get(status, 0)) for status in _STUDY_STATUSES)
        )
        running = [store for store in site.list_study_stores() if store.get_status() == "approved"]
        yield _build_gauge(
            "study_rounds",
            "Rounds that an unfinished study has completed.",
            (
                ({"study": store.request.name, "digest": store.digest}, store.load_progress().rounds)
                for store in running
            ),
        )
        models = site_status.list_model_statuses(site)
        yield _build_gauge(
            "model_info",
            "The dataset's active model.",
            ((model.model_dump(include={"dataset", "study", "digest"}), 1) for model in models),
        )
        for name, description, values in (
            ("model_mae", "Live mean absolute error.", [model.mae for model in models]),
            ("model_test_mae", "Mean absolute error in the test period.", [model.test_mae for model in models]),
            ("model_coverage_ratio", "Live coverage of the 80% interval.", [model.coverage for model in models]),
            ("model_drift", "1 if the error or the coverage has drifted.", [bool(model.drift) for model in models]),
        ):
            yield _build_gauge(name, description, zip(({"dataset": m.dataset} for m in models), values, strict=True))


def _build_gauge(name: str, description: str, samples: Iterable[tuple[dict[str, str], float | None]]) -> Metric:
    """Return the gauge `carpool_<name>` with (labels, value) `samples`, omitting those whose value is None."""
    gauge = GaugeMetricFamily(f"carpool_{name}", description)
    for labels, value in samples:
        if value is not None:
            gauge.add_sample(gauge.name, labels, float(value))
    return gauge
