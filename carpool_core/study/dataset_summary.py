"""Dataset metadata that a site publishes to its orchestrators together with the mock dataset."""

from datetime import date
from typing import Literal

from pydantic import Field

from carpool_core.common.serialization import FrozenModel


class DatasetSummary(FrozenModel):
    """The public schema and date range of a dataset. `interval` is in seconds."""

    version: Literal[1] = 1
    measure: Literal["flow", "speed"]
    unit: Literal["vehicles", "km/h", "mph", ""]
    interval: int = Field(gt=0, le=86_400)
    # Both are None for a fleet that has released no day yet.
    first_day: date | None
    last_day: date | None
