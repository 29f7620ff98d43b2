"""The sensors whose forecasts partners share, for the forecast page."""

from dataclasses import dataclass

from carpool_datasite.home import SiteHome
from carpool_datasite.inference.request import ForecastRequest
from carpool_datasite.inference.response import Forecast, SensorHistory
from carpool_datasite.sharing.lookup import list_partner_forecasts


@dataclass(frozen=True)
class PartnerSensor:
    """One `sensor` of the forecast that a partner shares for a whole dataset."""

    sensor: SensorHistory
    dataset_forecast: Forecast

    @property
    def label(self) -> str:
        """The partner's name, the sensor's number and its measure."""
        return f"{self.sensor.id} ({self.dataset_forecast.measure})"

    def get_forecast(self) -> Forecast:
        """Return the forecast of this sensor alone."""
        rows = tuple(row for row in self.dataset_forecast.rows if row.sensor == self.sensor.id)
        return self.dataset_forecast.replace(sensors=(self.sensor,), rows=rows)


def list_partner_sensors(site: SiteHome, as_of: str) -> dict[str, PartnerSensor]:
    """Return the shared sensors by a key for URLs. `as_of` is "now", or else the latest reading is meant."""
    forecasts = list_partner_forecasts(site, ForecastRequest(as_of=None if as_of == "now" else "latest"))
    return {
        f"{index}-{sensor.id}": PartnerSensor(sensor, forecast)
        for index, forecast in enumerate(forecasts)
        for sensor in forecast.sensors
    }
