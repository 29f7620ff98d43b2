"""The forecasting task that all sites of a study share."""

from dataclasses import dataclass, field

from carpool_core.forecasting.training.config import TrainingConfig
from carpool_core.timeseries.table import Measure


@dataclass(frozen=True)
class ForecastTask:
    """What to forecast and how to train. `validation_from` and `test_from` are in epoch seconds."""

    horizon: int
    """The number of steps to forecast."""
    interval: int
    """The step length in seconds."""
    measure: Measure
    validation_from: int
    test_from: int
    training_config: TrainingConfig
    seed: int
    sampling_key: bytes = field(default=b"", repr=False)
    """A secret of one site and study, from which its batches and validation sample are derived. No worker gets it."""
    noise_std: float = 0
    """The standard deviation of the noise in the table's readings, in their unit."""
    holidays: str | None = None
    """The holiday calendar, such as "AU-VIC", or None for no holidays."""
