import pytest

from tests.unit.syft_adapter.network_fixture import SyftNetworkFixture


@pytest.fixture
def network(tmp_path):
    """A Syft network with no parties yet."""
    return SyftNetworkFixture(tmp_path)
