"""Retention and audits when the clock jumps."""

from datetime import UTC, datetime

import pytest

from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_cli.commands.maintenance import confirm_clock
from carpool_core.identity.audit_events import LogExported
from carpool_datasite.data.operations import enforce_retention
from carpool_datasite.home import SiteHome
from tests.support.federation import edit_policy, read_log_entries
from tests.support.shifted_clock import shift_clock


@pytest.fixture
def site(federation):
    """A site whose oldest readings expire in about ten days."""
    site = federation.sites[0]
    age = datetime.now(UTC) - datetime.fromtimestamp(site.store.list_datasets()[0].start, UTC)
    edit_policy(site, "[data]", f"[data]\nkeep_days = {age.days + 10}")
    return site


def test_jump_erases_nothing_until_it_is_confirmed(site, caplog):
    with shift_clock(days=30):
        SiteHome(site.root).log.append(LogExported())  # an entry under the wrong clock does not vouch for it
        assert not enforce_retention(SiteHome(site.root))
        assert "carpool confirm-clock" in caplog.text
        confirm_clock(site.root)
        assert enforce_retention(SiteHome(site.root)).reading_count > 0
    assert len(read_log_entries(site, "clock_confirmed")) == 1


def test_time_that_passes_while_serving_needs_no_confirmation(site):
    erased = []
    for day in range(2, 16, 2):
        with shift_clock(days=day):
            erased.append(bool(enforce_retention(site)))
    assert (erased[0], erased[-1]) == (False, True)


async def test_command_under_a_wrong_clock_gives_no_finding(federation):
    site = federation.sites[0]
    with shift_clock(days=5000):
        SiteHome(site.root).log.append(LogExported())
    async with federation.serve():
        await federation.run_study(await federation.submit_and_approve())
    assert site.log.clock.find_jump() is None
    result = verify_logs(federation.orchestrator.root.parent)
    assert result.findings == []
    assert any("clock was set back" in note for note in result.notes)
