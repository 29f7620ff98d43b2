"""What a simulation is given. It imports nothing slow, so that the fork server can start first."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from carpool.simulation.partitioning import SensorPartition
    from carpool_core.study.spec import Strategy
    from carpool_core.timeseries.table import ReadingTable


@dataclass(frozen=True)
class SimulationInput:
    """The table to simulate, its partition among sites, and the importer's notes."""

    table: ReadingTable
    partition: SensorPartition
    notes: Sequence[str] = ()
    is_synthetic: bool = False


@dataclass(frozen=True)
class SimulationOptions:
    """Overrides for the simulated study. None keeps the study directory's value, or the default."""

    study_directory: Path | None = None
    horizon: int | None = None
    rounds: int | None = None
    seed: int | None = None
    strategy: Strategy | None = None
    cohort_size: int | None = None
    compare: bool = False
    save_forecasts: bool = False
    epsilon: float | None = None
    holidays: str | None = None
