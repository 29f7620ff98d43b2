import pytest

from carpool_core.syft_adapter.enrollment import create_home
from carpool_datasite.home import SiteHome
from carpool_policy.agreements import render_agreement


@pytest.fixture
def site(tmp_path):
    """A site with the city-consortium policy and no data."""
    site = SiteHome(create_home(tmp_path / "home", "site", "owner").root)
    site.set_policy(render_agreement("city-consortium", "owner", {}), "an agreement")
    return site
