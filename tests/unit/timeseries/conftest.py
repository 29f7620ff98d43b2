import pytest

from carpool_core.syft_adapter.enrollment import create_home
from carpool_core.timeseries.importers.options import ReadOptions
from carpool_core.timeseries.importers.readings import read_readings
from carpool_core.timeseries.storage.store import ReadingStore
from carpool_datasite.home import SiteHome


@pytest.fixture
def reader(tmp_path):
    """A function that writes text or bytes to a file and imports it with the given ReadOptions fields."""

    def read_content(content, name="export.csv", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_readings([path], ReadOptions(**options))

    return read_content


@pytest.fixture
def site_home(tmp_path):
    """A new site with no readings."""
    return SiteHome(create_home(tmp_path / "home", "site", "owner").root)


@pytest.fixture
def store(tmp_path):
    """An empty ReadingStore in a temporary directory."""
    with ReadingStore(tmp_path / "site" / "readings.db") as store:
        yield store


@pytest.fixture
def store_contents(tmp_path):
    """A function that returns the concatenated bytes of all files in the store's directory."""
    return lambda: b"".join(path.read_bytes() for path in (tmp_path / "site").iterdir())
