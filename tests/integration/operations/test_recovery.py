"""Studies and audits across restores and key rotations, with every party serving."""

import asyncio
import shutil

import pytest

from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_auditor.export import export_log
from carpool_cli.commands.maintenance import recover_role
from carpool_core.errors import AuditLogWriteError
from carpool_core.identity.backup.archive import write_backup
from carpool_core.identity.backup.restore import restore_backup
from carpool_core.identity.home import PartyHome
from carpool_core.identity.key_rotation import rotate_keys
from carpool_core.syft_adapter.enrollment import create_home
from carpool_core.transport.relay_config import join_relay
from carpool_datasite.home import SiteHome
from carpool_orchestrator.workflows.study_runner import StudyRunner
from tests.support.commands import run_cli, run_cli_expecting_error
from tests.support.federation import read_log_entries, wait_until
from tests.support.nats_servers import NatsServers
from tests.support.relay_interceptor import RelayInterceptor


async def train_one_round(federation, store):
    runner = StudyRunner(federation.connection, store, 30)
    async with runner.dispatcher.subscribe():
        await runner.aggregator.wait_for_sites()
        run = runner.run_state
        while not (completed := await runner.training.run_round(bytes.fromhex(run.state), {})):
            pass
        runner.progress.update_run_state(state=completed.state.hex(), rounds=(*run.rounds, completed.result))


def get_final_states(federation, store):
    return [site.get_study_store(store.digest).load_progress().final_state for site in federation.sites]


def create_auditor(federation, directory):
    auditor = create_home(directory, "auditor", "audit-office")
    auditor.trusted.add_cards([party.card for party in (federation.orchestrator, *federation.sites)])
    return auditor


def reopen_site(federation, index):
    federation.sites[index] = SiteHome(federation.sites[index].root)
    return federation.sites[index]


async def test_study_goes_on_after_a_site_is_restored_mid_study(federation, tmp_path_factory):
    backup, site = tmp_path_factory.mktemp("backups") / "birch", federation.sites[1]
    auditor = create_auditor(federation, backup.with_name("auditor"))
    interceptor = RelayInterceptor(federation)
    federation = federation.with_connector(interceptor.connect)
    async with federation.serve():
        store = await federation.submit_and_approve(training={"rounds": 4})
        await train_one_round(federation, store)
        await asyncio.to_thread(write_backup, PartyHome(site.root), backup, "passphrase")
        interceptor.packets.clear()
        await train_one_round(federation, store)
    lost_rounds = {entry["data"]["round"] for entry in read_log_entries(site, "shared")}
    assert verify_logs(federation.orchestrator.root.parent, auditor).ok
    lost_index = site.log.get_head().index
    lost_packets = [captured.packet for captured in interceptor.packets if captured.recipient == "birch"]
    shutil.rmtree(site.root)

    instructions = restore_backup(backup, "passphrase", site.root, recover_role).instructions
    site = reopen_site(federation, 1)
    assert site.get_study_store(store.digest).load_grant() is None
    assert any(f"carpool site approve {store.digest[:12]}" in line for line in instructions)
    async with federation.serve():
        await federation.local_federation.approve_study(federation.connection, store, [site])
        for packet in lost_packets:  # the relay replays the round that the site has forgotten
            await federation.connection.messenger.relay.send(site.card.id, packet)
        await wait_until(lambda: read_log_entries(site, "refused"))
        run_state = await federation.run_study(store)

    assert get_final_states(federation, store) == [run_state.state] * 4
    later_rounds = {entry["data"]["round"] for entry in read_log_entries(site, "shared") if "branch" in entry}
    assert min(later_rounds) > max(lost_rounds)
    result = verify_logs(federation.orchestrator.root.parent, auditor)
    assert result.findings == []
    (gap,) = result.gaps
    assert (gap.party, gap.first_lost, gap.last_lost) == ("birch", gap.entry, lost_index)
    assert {"audit-office", federation.orchestrator.card.name} <= set(gap.witnesses)
    assert "1 declared gap" in result.headline


async def test_restored_orchestrator_catches_up_from_its_sites(federation, tmp_path_factory):
    backup, root = tmp_path_factory.mktemp("backups") / "orchestrator", federation.orchestrator.root
    async with federation.serve():
        store = await federation.submit_and_approve(training={"rounds": 5})
        await train_one_round(federation, store)
        await asyncio.to_thread(write_backup, PartyHome(root), backup, "passphrase")
        for _ in range(3):  # more than the states that a site keeps
            await train_one_round(federation, store)
    shutil.rmtree(root)
    restore_backup(backup, "passphrase", root, recover_role)
    async with federation.serve():
        run_state = await federation.run_study(store)
    assert get_final_states(federation, store) == [run_state.state] * 4
    assert len(read_log_entries(federation.sites[0], "applied")) == 5
    result = verify_logs(root.parent)
    assert (result.findings, len(result.gaps)) == ([], 1)


async def test_home_copied_back_by_hand_stops_until_that_is_declared(federation, tmp_path_factory):
    site = federation.sites[1]
    async with federation.serve():
        store = await federation.submit_and_approve()
    copy = shutil.copytree(site.root, tmp_path_factory.mktemp("copies") / "birch")
    async with federation.serve():
        await train_one_round(federation, store)
    shutil.rmtree(site.root)
    shutil.copytree(copy, site.root)
    site = reopen_site(federation, 1)

    with pytest.raises(AuditLogWriteError, match="earlier copy"):
        async with federation.serve():
            await federation.run_study(store)
    assert read_log_entries(site, "shared") == []
    assert "carpool restore --in-place" in run_cli_expecting_error("rotate-keys", home=site.root)
    assert "needs approving again" in run_cli("restore", "--in-place", home=site.root).stderr
    async with federation.serve():
        await federation.local_federation.approve_study(federation.connection, store, [site])
        run_state = await federation.run_study(store)
    assert get_final_states(federation, store) == [run_state.state] * 4
    result = verify_logs(federation.orchestrator.root.parent)
    assert (result.findings, [gap.in_place for gap in result.gaps if gap.lost]) == ([], [True])


@pytest.fixture(params=["filesystem", "nats"])
def any_relay(request, federation, tmp_path_factory):
    """Run the test over each kind of relay."""
    if request.param == "filesystem":
        yield
        return
    with NatsServers(tmp_path_factory.mktemp("relay") / "nats") as servers:
        servers.directory.admit_parties([home.card for home in (federation.orchestrator, *federation.sites)])
        servers.start()
        for home in (federation.orchestrator, *federation.sites):
            join_relay(home, servers.address)
        yield


@pytest.mark.usefixtures("any_relay")
async def test_study_goes_on_after_several_parties_rotate_their_keys(federation, tmp_path_factory):
    directory, site = tmp_path_factory.mktemp("audit"), federation.sites[1]
    auditor, old_card, pseudonym = (
        create_auditor(federation, directory / "auditor"),
        site.card,
        site.keys.pseudonymize("x"),
    )
    async with federation.serve():
        store = await federation.submit_and_approve()
        await train_one_round(federation, store)
        refusal = await asyncio.to_thread(run_cli_expecting_error, "rotate-keys", home=site.root)
    assert "Stop it, rotate the keys" in refusal
    export_log(site, directory / "exports/birch")
    assert old_card.fingerprint in run_cli("rotate-keys", home=site.root).stdout
    site = reopen_site(federation, 1)
    for party in (site, federation.sites[2], federation.orchestrator):
        rotate_keys(party)

    async with federation.serve():
        run_state = await federation.run_study(store)
    assert get_final_states(federation, store) == [run_state.state] * 4
    assert (site.card.id, site.card.generation, site.keys.pseudonymize("x")) == (old_card.id, 2, pseudonym)
    assert federation.sites[0].trusted.load_cards()[old_card.id] == site.card
    assert store.load_responses().by_site[old_card.id].receipt
    assert verify_logs(federation.orchestrator.root.parent, auditor).findings == []
    export_log(federation.orchestrator, directory / "exports/orchestrator")
    assert verify_logs(directory / "exports", auditor, partial=True).findings == [], (
        "an export from before the rotation"
    )


async def test_stolen_keys_are_replaced_under_a_new_fingerprint(federation, tmp_path_factory):
    site, auditor = federation.sites[1], create_auditor(federation, tmp_path_factory.mktemp("audit") / "auditor")
    async with federation.serve():
        store = await federation.submit_and_approve()
    old_card, output = site.card, run_cli("rotate-keys", "--stolen", home=site.root).stdout
    site = reopen_site(federation, 1)
    assert site.card.fingerprint in output
    assert (site.card.fingerprint, site.card.relay_key) != (old_card.fingerprint, old_card.relay_key)
    (finding,) = verify_logs(federation.orchestrator.root.parent, auditor).findings
    assert (finding.rule, finding.party) == ("identity", "birch")

    for partner in (auditor, federation.orchestrator, *(peer for peer in federation.sites if peer is not site)):
        partner.trusted.remove_card("birch")
        partner.trusted.add_cards([site.card])
    async with federation.serve():
        run_state = await federation.run_study(store)
    assert get_final_states(federation, store) == [run_state.state] * 4
    result = verify_logs(federation.orchestrator.root.parent, auditor)
    assert result.findings == []
    assert any("declared its keys stolen" in note for note in result.notes)
