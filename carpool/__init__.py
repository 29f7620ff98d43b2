"""Train one traffic forecaster together, while every reading stays with its owner."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from carpool.api import demo, simulate
    from carpool.audit import Auditor, verify_logs
    from carpool.forecasting import forecast
    from carpool.orchestrator import Orchestrator
    from carpool.progress import Progress
    from carpool.simulation.results import Simulation
    from carpool.site.site import Site
    from carpool_core.errors import CarpoolError
    from carpool_core.timeseries.importers.options import ReadOptions
    from carpool_datasite.inference.response import Forecast
    from carpool_orchestrator.job_errors import JobTimeoutError, NoNewDataError, TooFewSitesError, TrainingFailedError

__all__ = [
    "Auditor",
    "CarpoolError",
    "Forecast",
    "JobTimeoutError",
    "NoNewDataError",
    "Orchestrator",
    "Progress",
    "ReadOptions",
    "Simulation",
    "Site",
    "TooFewSitesError",
    "TrainingFailedError",
    "demo",
    "forecast",
    "simulate",
    "verify_logs",
]

# Public names are imported lazily, so that `forecast` does not pay for the imports of `simulate`.
_MODULES = {
    "Auditor": "carpool.audit",
    "CarpoolError": "carpool_core.errors",
    "Forecast": "carpool_datasite.inference.response",
    "Orchestrator": "carpool.orchestrator",
    "Progress": "carpool.progress",
    "ReadOptions": "carpool_core.timeseries.importers.options",
    "Simulation": "carpool.simulation.results",
    "Site": "carpool.site.site",
    "JobTimeoutError": "carpool_orchestrator.job_errors",
    "NoNewDataError": "carpool_orchestrator.job_errors",
    "TooFewSitesError": "carpool_orchestrator.job_errors",
    "TrainingFailedError": "carpool_orchestrator.job_errors",
    "demo": "carpool.api",
    "forecast": "carpool.forecasting",
    "simulate": "carpool.api",
    "verify_logs": "carpool.audit",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'carpool' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
