"""The policy preview on a site's real state."""

import pytest

from carpool_datasite.approval import decisions
from carpool_datasite.approval.policy_impact import compute_policy_impact
from carpool_datasite.home import SiteHome
from tests.integration.console.browser_helpers import receive_request


def preview_edit(site, old, new):
    text, log = site.policy_path.read_text(), (site.root / "audit.jsonl").read_bytes()
    assert old in text
    impact = compute_policy_impact(site, site.parse_policy(text.replace(old, new, 1).encode(), "draft"))
    assert (site.root / "audit.jsonl").read_bytes() == log
    return impact


@pytest.fixture
def finished_site(finished_study_directory):
    return SiteHome(finished_study_directory / "sites" / "alder")


@pytest.fixture
def running_site(finished_site):
    """A site with the roster, sums and ledger of a real study, in the state before it is closed."""
    store = finished_site.find_study_store("trial")
    store.receipt_path.unlink()
    return finished_site


def get_training_reasons(site, old, new):
    return " ".join(preview_edit(site, old, new).stopped_studies.get(str(site.find_study_store("trial")), []))


def test_preview_reports_each_edit_that_stops_training(running_site):
    sum_count = running_site.find_study_store("trial").load_progress().sums
    for old, new, expected in [
        ("most_sums = 5000", f"most_sums = {sum_count}", "rounds.most_sums"),
        ("most_sums = 5000", f"most_sums = {sum_count + 1}", ""),
        ("smallest_cohort = 3", "smallest_cohort = 4", ""),
        ('# sensors = ["a", "b"]', "sensors = []", "leave no sensor"),
        ("# first_day = 2025-01-01", "first_day = 2999-01-01", "leave no reading"),
        ('sites = "pinned"', 'sites = ["birch"]', "cedar is on the roster"),
        ("total_epsilon = 8", "total_epsilon = 8.5", ""),
        ("epsilon = 4 ", "epsilon = 7.9 ", "privacy.total_epsilon"),
    ]:
        reasons = get_training_reasons(running_site, old, new)
        assert expected in reasons if expected else not reasons, new


def test_preview_warns_that_new_noise_is_spent(running_site):
    impact = preview_edit(running_site, "epsilon = 4 ", "epsilon = 2 ")
    assert not impact.stopped_studies
    assert "would spend a new release" in " ".join(impact.warnings)


async def test_preview_compares_smallest_cohort_with_real_roster(federation):
    site = federation.sites[0]
    async with federation.serve():
        store = await federation.submit_and_approve(federation.sites[:3], sites="any", training={"rounds": 1})
        assert "at most 4, not 5" in get_training_reasons(site, "smallest_cohort = 3", "smallest_cohort = 5")
        await federation.run_study(store)
    site.get_study_store(store.digest).receipt_path.unlink()
    assert "has 3 members" in get_training_reasons(site, "smallest_cohort = 3", "smallest_cohort = 4")


def test_preview_reports_forecasts_that_end(finished_site):
    key = f"forecasts from {finished_site.find_study_store('trial')}"
    for old, new, expected in [
        ("# until = 2030-12-31", "until = 2020-01-01", "terms.until"),
        ('["traffic forecasting"]', '["research"]', "terms.purposes"),
        ('# sensors = ["a", "b"]', "sensors = []", "leave no sensor"),
    ]:
        assert expected in preview_edit(finished_site, old, new).stopped_studies[key][0]
    impact = preview_edit(finished_site, "custom = true", "custom = false")
    assert (impact.stopped_studies, impact.warnings) == ({}, [])


def test_preview_counts_training_windows(federation):
    site = federation.sites[0]
    store = receive_request(federation, site)
    decisions.approve_study(site, store.digest)
    last_day = store.load_submitted_study().spec.data.validation_from.date()
    data = store.load_submitted_study().spec.data.model_dump()
    hourly = receive_request(federation, site, name="hourly", data=data | {"interval_minutes": 60})
    decisions.approve_study(site, hourly.digest)
    stopped = preview_edit(site, "# first_day = 2025-01-01", f"first_day = {last_day}").stopped_studies
    assert "training windows" in stopped[str(hourly)][0]
