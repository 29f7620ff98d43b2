import time

import pytest

from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_core.timeseries.storage.store import ErasureFilter
from carpool_datasite.approval.decisions import revoke_study
from carpool_datasite.data.operations import erase_readings
from carpool_datasite.sharing.copies import get_copy_path, list_copy_owners, load_usable_copies
from carpool_datasite.sharing.messages import COPY_LIFETIME_SECONDS, ForecastsUpdate, ShareOffer, ShareWithdrawal
from tests.support.federation import edit_policy, read_log_entries, wait_until

WITHDRAWALS = {
    "policy": lambda pair: pair.set_sharing(partners=[]),
    "invalid policy": lambda pair: pair.owner.policy_path.write_text("[terms"),
    "dataset": lambda pair: edit_policy(pair.owner, 'datasets = "all"', "datasets = []"),
    "erasure": lambda pair: erase_readings(pair.owner, ErasureFilter(sensors=pair.table.sensor_ids[:2])),
    "revocation": lambda pair: revoke_study(pair.owner, pair.owner.find_study_store("trial").digest, "a test"),
    "untrust": lambda pair: pair.owner.trusted.remove_card("alder"),
}


def list_deletion_reasons(pair):
    return [entry["data"]["reason"] for entry in read_log_entries(pair.partner, "partner_forecasts_deleted")]


@pytest.mark.parametrize("cause", WITHDRAWALS)
async def test_withdrawal_deletes_the_copy(pair, cause):
    async with pair.serve():
        WITHDRAWALS[cause](pair)
        assert await wait_until(lambda: list_deletion_reasons(pair)) == ["its owner withdrew it"]
    assert list_copy_owners(pair.partner) == []
    assert len(read_log_entries(pair.owner, "forecasts_withdrawn")) == 1
    assert verify_logs(pair.owner.root.parent.parent).findings == []


@pytest.mark.parametrize("cause", ["policy", "untrust"])
async def test_withdrawal_arrives_although_the_sites_are_never_online_together(pair, cause):
    async with pair.serve():
        await pair.stop_site(pair.partner)
        await pair.stop_site(pair.owner)
        WITHDRAWALS[cause](pair)
        mailbox = set(pair.list_mailbox())
        await pair.start_site(pair.owner)
        await wait_until(
            lambda: pair.interceptor.filter_packets(ShareWithdrawal) and set(pair.list_mailbox()) - mailbox
        )
        await pair.stop_site(pair.owner)
        await pair.start_site(pair.partner)
        await wait_until(lambda: list_deletion_reasons(pair) and not pair.list_mailbox())
    assert list_copy_owners(pair.partner) == []


async def test_erasing_one_sensor_replaces_the_copy(pair):
    table = pair.table
    async with pair.serve() as first_copy:
        erase_readings(pair.owner, ErasureFilter(sensors=table.sensor_ids[:1]))
        await wait_until(lambda: (copy := pair.load_copy()) and copy.header.share != first_copy.header.share)
    assert pair.load_copy().datasets[0].get_positions().tolist() == table.positions[1:2].tolist()


async def test_replayed_or_late_update_does_not_restore_the_copy(pair):
    interceptor = pair.interceptor
    async with pair.serve():
        interceptor.rule = lambda captured: [] if captured.message_type is ForecastsUpdate else None
        pair.add_readings()
        await wait_until(lambda: len(interceptor.filter_packets(ForecastsUpdate)) == 2)
        pair.set_sharing(partners=[])
        await wait_until(lambda: list_deletion_reasons(pair))
        await pair.stop_site(pair.owner)
        delivered, late = interceptor.filter_packets(ForecastsUpdate)
        for captured in (late, interceptor.filter_packets(ShareOffer)[0], delivered, late):
            await pair.deliver_packet(captured.packet)
            await wait_until(lambda: not pair.list_mailbox())
    assert list_copy_owners(pair.partner) == []
    assert len(read_log_entries(pair.partner, "partner_forecasts_stored")) == 1


async def test_partner_can_refuse_and_accept_again(pair):
    async with pair.serve():
        pair.set_sharing(pair.partner, accept_from=[])
        assert load_usable_copies(pair.partner) == {}
        await wait_until(lambda: not list_copy_owners(pair.partner))
        pair.set_sharing(pair.partner, accept_from=["Birch"])
        await wait_until(pair.load_copy)
        pair.partner.trusted.remove_card("birch")
        await wait_until(lambda: not list_copy_owners(pair.partner))


async def test_copy_expires_without_its_owner(pair):
    async with pair.serve() as copy:
        await pair.stop_site(pair.owner)
        await pair.stop_site(pair.partner)
        header = copy.header.replace(made_at=int(time.time()) - COPY_LIFETIME_SECONDS)
        copy.replace(header=header).save(get_copy_path(pair.partner, pair.owner.card.id))
        assert load_usable_copies(pair.partner) == {}
        await pair.start_site(pair.partner)
        assert await wait_until(lambda: list_deletion_reasons(pair)) == ["it expired"]
    assert list_copy_owners(pair.partner) == []
