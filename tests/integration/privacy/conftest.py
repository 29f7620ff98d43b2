import pytest

from tests.integration.privacy.private_site import PrivateSite


@pytest.fixture
def owner(tmp_path):
    """A site that trusts one orchestrator and has the default policy, but no readings."""
    return PrivateSite.create(tmp_path)
