"""Forecast results. Times are interval starts in the dataset's time zone."""

from datetime import date, datetime
from typing import TYPE_CHECKING, Literal

from carpool_core.common.serialization import FrozenModel
from carpool_datasite.inference.formats import serialize_forecast

if TYPE_CHECKING:
    import pandas as pd

type ForecastSource = Literal["model", "usual"]
type FallbackReason = Literal["stale readings", "beyond the horizon"]


class ForecastRow(FrozenModel):
    """The forecast for one sensor and time. `source` "usual" is the seasonal fallback."""

    sensor: str
    time: datetime
    value: float
    # Bounds of the 80% prediction interval.
    low: float
    high: float
    source: ForecastSource
    # Reason for the seasonal fallback; None if `source` is "model".
    why: FallbackReason | None = None


class SensorLocation(FrozenModel):
    """A sensor's id and position in degrees, None where unknown."""

    id: str
    latitude: float | None
    longitude: float | None


class DatasetSensor(SensorLocation):
    """A sensor of `dataset`."""

    dataset: str


class SensorHistory(SensorLocation):
    """A sensor with the time of its `latest` reading that the forecast used."""

    latest: datetime
    distance_km: float | None = None  # from the requested coordinates
    recent: tuple[tuple[datetime, float], ...] = ()  # (time, value); missing readings are omitted


class CoverageRate(FrozenModel):
    """The fraction `share` of `checked` test readings that fell inside their prediction interval."""

    share: float
    checked: int


class IntervalCoverage(FrozenModel):
    """Interval coverage of the model and the seasonal fallback; None without test readings."""

    version: Literal[1] = 1
    measured_on: date
    model: CoverageRate | None
    usual: CoverageRate | None


class PartnerSource(FrozenModel):
    """The site that made a shared forecast, when it did, and the forecast's age at the time of the request."""

    name: str
    made_at: datetime
    age_seconds: int


class Forecast(FrozenModel):
    """One row per requested sensor and time, with the study's metadata and interval coverage."""

    study: str
    digest: str
    dataset: str = ""
    partner: PartnerSource | None = None  # if set, `study`, `digest` and `dataset` are empty
    measure: Literal["flow", "speed"]
    unit: str
    interval_minutes: float
    horizon: int
    # No reading with a later timestamp was used.
    as_of: datetime
    coverage: IntervalCoverage
    notes: tuple[str, ...]
    sensors: tuple[SensorHistory, ...]
    rows: tuple[ForecastRow, ...]

    def to_csv(self) -> str:
        """Return the rows as CSV with a header. Sensor ids are escaped against formula injection."""
        return serialize_forecast(self, "csv")

    def to_geojson(self) -> str:
        """Return a GeoJSON FeatureCollection with a point for each row."""
        return serialize_forecast(self, "geojson")

    def to_frame(self) -> pd.DataFrame:
        """Return a row per sensor and time, with the fields of ForecastRow, `unit` and the sensor's position.

        Times are in UTC if their offsets differ, as they do across a change of daylight saving time.
        """
        import pandas as pd

        rows = pd.DataFrame(map(dict, self.rows), columns=list(ForecastRow.model_fields)).assign(unit=self.unit)
        has_mixed_offsets = len({row.time.utcoffset() for row in self.rows}) > 1
        rows["time"] = pd.to_datetime([row.time.isoformat() for row in self.rows], utc=has_mixed_offsets)
        for axis in ("latitude", "longitude"):
            rows[axis] = rows["sensor"].map({sensor.id: getattr(sensor, axis) for sensor in self.sensors}).astype(float)
        return rows

    def _repr_html_(self) -> str:
        from carpool_core.reporting.notebook import render_result

        return render_result(f"Forecast of {self.measure} from {self.study}", self.notes, [self.to_frame()])
