"""The results of a simulation, and the writers of metrics.json and test_forecasts.parquet."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from carpool.frames import build_error_frame
from carpool.simulation.partitioning import SensorPartition
from carpool_core.common.arrays import FloatArray, IntArray
from carpool_core.common.text import format_count
from carpool_core.common.time import to_datetime_index
from carpool_core.forecasting.metrics import ErrorMetrics
from carpool_core.privacy.accounting import get_noise_std
from carpool_core.privacy.parameters import PrivacyParameters, encode_epsilon
from carpool_core.reporting.notebook import render_result
from carpool_core.study.bundle import Study
from carpool_core.timeseries.table import ReadingTable
from carpool_orchestrator.models import RunState


@dataclass(frozen=True)
class SiteResult:
    """One simulated site's sensors, traffic and test errors."""

    name: str
    sensors: list[int]  # column indices of the table
    samples: int  # number of training windows
    bytes_sent: int
    cluster: int | None
    test: dict[str, ErrorMetrics]  # by model
    model_source: str | None = None  # what its final model was selected from, as in FinalModel


@dataclass(frozen=True, eq=False)
class Simulation:
    """The inputs, run state, test errors and test forecasts of a completed simulation."""

    out: Path
    made_up: bool
    table: ReadingTable
    split: SensorPartition
    study: Study
    run: RunState
    sites: list[SiteResult]
    test: dict[str, ErrorMetrics]  # by model, pooled over all sites
    origins: IntArray
    forecasts: FloatArray  # [origin, sensor, step]
    notes: list[str]
    privacy: PrivacyParameters

    @property
    def noise_std(self) -> float:
        """The standard deviation of the noise in each site's private copy, in the unit of the readings."""
        return get_noise_std(self.privacy, self.table.measure, self.table.unit)

    @property
    def privacy_summary(self) -> str:
        """One sentence on what shared training saw."""
        if not self.noise_std:
            return "Shared training saw the true readings (epsilon = inf)."
        noise = f"{self.noise_std:.2g} {self.table.unit}".rstrip()
        return (
            f"Shared training saw only private copies with a noise of {noise} "
            f"(epsilon = {self.privacy.epsilon:g}, delta = {self.privacy.delta:g})."
        )

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """The contents of `metrics.json`."""
        rounds = self.run.rounds
        return {
            "version": 1,
            "study": self.study.digest,
            "made_up": self.made_up,
            "rounds": len(rounds),
            "stopped_because": self.run.ending,
            "parameters": self.run.parameters,
            "upload_bytes": round(fmean(round_result.upload_bytes for round_result in rounds)),
            "updates_scaled_down": self.run.scaled_down,
            "weights_cut": self.run.weights_cut,
            "privacy": {
                "epsilon": encode_epsilon(self.privacy.epsilon),
                "delta": self.privacy.delta,
                "noise_std": self.noise_std,
            },
            "validation_mae": self.run.validation_errors,
            "test": _dump_errors(self.test),
            "split": self.split.description,
            "sites": {
                site.name: {
                    "sensors": len(site.sensors),
                    "samples": site.samples,
                    "bytes_sent": site.bytes_sent,
                    "model": site.model_source,
                    "test": _dump_errors(site.test),
                }
                for site in self.sites
            },
            "notes": self.notes,
        }

    def to_frame(self) -> pd.DataFrame:
        """Return a row of test errors for each model, pooled over all sites."""
        return build_error_frame(self.test)

    def _repr_html_(self) -> str:
        title = f"{self.study.spec.name}: {len(self.sites)} sites, {format_count(len(self.run.rounds), 'round')}"
        lines = [self.privacy_summary, *self.notes, f"Report: {self.out / 'report.html'}"]
        return render_result(title, lines, [self.to_frame()])

    def write_metrics(self) -> None:
        """Write `metrics` to metrics.json in `out`."""
        (self.out / "metrics.json").write_text(json.dumps(self.metrics, indent=2, allow_nan=False) + "\n")

    def write_forecasts(self) -> None:
        """Write test_forecasts.parquet in `out`: a row per origin and sensor, a column per step."""
        import pyarrow as pa
        from pyarrow import parquet

        origin_count, sensor_count, horizon = self.forecasts.shape
        columns = {
            "origin": pa.array(to_datetime_index(self.origins, self.table.timezone).repeat(sensor_count)),
            "sensor_id": pa.array(self.table.sensor_ids).take(np.tile(np.arange(sensor_count), origin_count)),
        } | {f"h{step + 1}": self.forecasts[:, :, step].ravel() for step in range(horizon)}
        parquet.write_table(pa.table(columns), self.out / "test_forecasts.parquet")


def _dump_errors(errors: dict[str, ErrorMetrics]) -> dict[str, object]:
    return {model: metrics.model_dump(mode="json") for model, metrics in errors.items()}
