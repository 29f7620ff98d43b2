import pytest


@pytest.fixture
def site_directory(finished_study_directory):
    """The home directory of the site `birch` after a finished study."""
    return finished_study_directory / "sites" / "birch"
