"""The grant and policy check fails closed."""

import pytest

from carpool_core.transport.messages import RefusalReason, RequestRefusedError
from carpool_datasite.authorization import authorize
from carpool_datasite.home import SiteHome


@pytest.fixture
def site(finished_study_directory):
    return SiteHome(finished_study_directory / "sites/alder")


def test_release_that_the_policy_forbids_is_refused(site):
    with (
        pytest.raises(RequestRefusedError, match=r"release\.model") as raised,
        authorize(site, site.list_study_stores()[0], "finish", released=("model",)),
    ):
        pass
    assert raised.value.reason is RefusalReason.POLICY


@pytest.mark.parametrize(
    ("action", "error_type"),
    [
        ({"release": ("model",)}, TypeError),
        ({"approver": "owner"}, TypeError),
        ({"released": ("weights",)}, ValueError),
        ({"released": "model"}, ValueError),
        ({"grid": (2.0,)}, ValueError),
        ({"worker": (float("nan"), 64)}, ValueError),
        ({"scope": None}, ValueError),
        ({"worker": (10**6, 64), "provider": lambda _: {"worker": (1, 64)}}, TypeError),
    ],
)
def test_invalid_action_is_never_authorized(site, action, error_type):
    with pytest.raises(error_type), authorize(site, site.list_study_stores()[0], "finish", **action):
        pass


def test_record_cannot_gain_an_unknown_field(site):
    with pytest.raises(TypeError, match="no fields"):
        site.list_study_stores()[0].load_progress().replace(round=1)
