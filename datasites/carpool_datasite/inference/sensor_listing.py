"""The sensors that `site sensors` lists."""

from carpool_datasite.home import SiteHome
from carpool_datasite.inference.response import DatasetSensor
from carpool_datasite.inference.sensor_selection import list_stored_sensors
from carpool_datasite.inference.service import list_sensors
from carpool_datasite.models.registry import load_registry


def list_site_sensors(site: SiteHome, study: str | None, dataset: str | None) -> list[DatasetSensor]:
    """Return the sensors that `study` or the active model may forecast; else those stored, in `dataset` if given."""
    if study or (not dataset and (registry := load_registry(site)).get_active(registry.default_dataset)):
        return list_sensors(site, study, dataset)
    return list_stored_sensors(site, dataset)
