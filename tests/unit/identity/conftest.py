import pytest

from carpool_core.identity.home import PartyHome
from carpool_core.identity.keys import PrivateKeys
from carpool_core.identity.party_certificate import PartyCertificate


@pytest.fixture
def home(tmp_path):
    """A new home of a site named ann."""
    keys = PrivateKeys.generate()
    return PartyHome.create(tmp_path / "home", PartyCertificate.issue("ann", "site", keys), keys)
