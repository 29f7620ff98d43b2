"""Promises 2 and 6: code runs only under a grant and the current policy, and actions are logged first."""

import asyncio
import sys
from datetime import date, timedelta

import pytest

from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_core.errors import AuditLogWriteError, CarpoolError
from carpool_core.queries.codec import pack_query
from carpool_core.queries.evaluation import EvaluationQuery
from carpool_core.secure_aggregation.messages import (
    ConsistencyCheckRequest,
    ConsistencyCheckResponse,
    MaskedInputRequest,
    MaskedInputResponse,
    ShareKeysRequest,
    ShareKeysResponse,
    StatementRequest,
    UnmaskRequest,
    UnmaskResponse,
)
from carpool_core.study.bundle import Study, compute_sha256
from carpool_core.study.messages import (
    AggregateNotification,
    AggregateReport,
    FinalizeRequest,
    ReadinessRequest,
    get_initial_state_id,
)
from carpool_core.transport.messages import Refusal
from carpool_datasite.approval import decisions
from carpool_datasite.study_store import Decision
from carpool_orchestrator.status import get_status
from carpool_orchestrator.workflows.study_runner import StudyRunner
from tests.support.federation import SMALL_MODEL, build_fast_draft, edit_policy, read_log_entries, wait_until
from tests.support.malicious_operator import open_operator
from tests.support.relay_interceptor import RelayInterceptor, build_one_shot_rule, list_inner_messages


def remove_grant(site, store, federation):
    (store.directory / "decision.json").unlink()


def copy_peer_grant(site, store, federation):
    federation.sites[1].get_study_store(store.digest).load_decision().save(store.directory / "decision.json")


def clear_grant_signature(site, store, federation):
    grant = store.load_decision().grant.replace(signature=bytes(64))
    Decision(verdict="approved", grant=grant).save(store.directory / "decision.json")


def modify_granted_code(site, store, federation):
    blob_path = site.root / "kept" / store.load_decision().grant.code
    blob_path.write_text(blob_path.read_text() + "# and one more thing\n")


def remove_policy(site, store, federation):
    site.policy_path.unlink()


def corrupt_policy(site, store, federation):
    site.policy_path.write_text("[terms\n")


def insert_policy_typo(site, store, federation):
    site.policy_path.write_text(site.policy_path.read_text().replace("most_sums", "most_sum"))


def expire_terms(site, store, federation):
    edit_policy(site, "# until = 2030-12-31", f"until = {date.today() - timedelta(days=2)}")


@pytest.mark.parametrize(
    "invalidate",
    [
        remove_grant,
        copy_peer_grant,
        clear_grant_signature,
        modify_granted_code,
        remove_policy,
        corrupt_policy,
        insert_policy_typo,
        expire_terms,
    ],
)
async def test_invalid_grant_or_policy_blocks_reads_and_workers(federation, invalidate):
    interceptor = RelayInterceptor(federation)
    async with federation.with_connector(interceptor.connect).serve() as federation:
        site, store = federation.sites[0], await federation.submit_and_approve()
        await federation.stop_site(site)
        invalidate(site, site.get_study_store(store.digest), federation)
        spawned = []
        federation.fork_server.spawn = spawned.append
        federation.start_site(site)
        roster, state = (
            tuple(sorted(member.card.id for member in federation.sites)),
            get_initial_state_id(store.digest),
        )
        requests = [
            ReadinessRequest(round=1),
            StatementRequest(round=1, roster=roster),
            ShareKeysRequest(round=1, epoch=1, cohort=roster, state=state, query=pack_query(EvaluationQuery())),
            FinalizeRequest(round=1, state=state),
        ]
        for request in requests:
            await federation.connection.messenger.send(site.card.id, store.digest, request)
        await wait_until(lambda: len(interceptor.filter_packets(Refusal, "alder")) == len(requests))

    assert {packet.message.code for packet in interceptor.filter_packets(Refusal, "alder")} <= {"NO_GRANT", "POLICY"}
    assert not read_log_entries(site, "data_read")
    assert not spawned


async def test_code_copies_modified_after_approval_do_not_run(federation):
    async with federation.serve():
        store = await federation.submit_and_approve()
        copies = [path for home in (federation.orchestrator, *federation.sites) for path in home.root.rglob("model.py")]
        assert any("syft" in path.parts for path in copies) and any("request" in path.parts for path in copies)
        for path in copies:
            path.write_text("raise SystemExit")
        run_state = await federation.run_study(store)

    assert [result.survivors for result in run_state.rounds] == [4, 4, 4]


async def test_request_modified_after_review_cannot_be_approved(federation):
    async with federation.serve():
        site, store = federation.sites[0], await federation.submit_study()
    (site.get_study_store(store.digest).directory / "request/model.py").write_text(SMALL_MODEL + "# changed\n")

    with pytest.raises(CarpoolError, match="were changed after it was submitted"):
        decisions.approve_study(site, store.digest)
    assert site.get_study_store(store.digest).load_grant() is None


def test_job_with_wrong_digest_files_or_submitter_is_rejected(federation):
    site, draft = federation.sites[0], build_fast_draft(federation.table, federation.partition)
    study = Study(draft.code_file, draft.spec_file, "0" * 64)
    with pytest.raises(CarpoolError, match="do not match its digest"):
        decisions.receive_request(
            site, federation.orchestrator.card.id, study.digest, study.files | {"model.py": b"other"}
        )
    with pytest.raises(CarpoolError, match="not a study"):
        decisions.receive_request(site, federation.orchestrator.card.id, study.digest, study.files | {"run.sh": b""})
    with pytest.raises(CarpoolError, match="names another orchestrator"):
        decisions.receive_request(site, federation.sites[1].card.id, study.digest, study.files)
    assert site.list_study_stores() == []


PROTOCOL_STEPS = [
    (ShareKeysRequest, ShareKeysResponse),
    (MaskedInputRequest, MaskedInputResponse),
    (ConsistencyCheckRequest, ConsistencyCheckResponse),
    (UnmaskRequest, UnmaskResponse),
    (AggregateNotification, AggregateReport),
]


@pytest.mark.usefixtures("separate_unmask_step")
@pytest.mark.parametrize(("request_type", "response_type"), PROTOCOL_STEPS)
async def test_revocation_applies_at_next_step_and_peers_continue(federation, request_type, response_type):
    site = federation.sites[0]
    interceptor = RelayInterceptor(
        federation,
        build_one_shot_rule(request_type, "alder", lambda: decisions.revoke_study(site, "trial", "No more"), round=2),
    )
    async with federation.with_connector(interceptor.connect).serve() as federation:
        store = await federation.submit_and_approve(training={"rounds": 4})
        run_state = await federation.run_study(store)
        await wait_until(lambda: get_status(store).sites[0].status == "revoked")

    assert [message.round for message in interceptor.filter_messages(response_type, "alder")] == [1]
    kinds = [entry["kind"] for entry in read_log_entries(site) if entry["study"]]
    assert set(kinds[kinds.index("revoked") + 1 :]) <= {"refused", "closed"}
    assert federation.get_finalized_states(store) == [None, run_state.state, run_state.state, run_state.state]
    assert site.card.id not in store.load_epoch_config().roster, "the revoked site must not hold the new secrets"
    assert (len(run_state.rounds), run_state.rounds[-1].survivors) == (4, 3)
    assert get_status(store).sites[0].reason == "No more"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('["traffic forecasting"]', '["road works"]'),
        ('orchestrators = "pinned"', "orchestrators = []"),
        ('sites = "pinned"', 'sites = ["birch", "cedar"]'),
        ('datasets = "all"', 'datasets = ["other"]'),
        ("smallest_cohort = 3", "smallest_cohort = 5"),
        ("most_sums = 5000", "most_sums = 1"),
    ],
)
async def test_stricter_policy_applies_at_next_step_and_peers_continue(federation, old, new):
    interceptor = RelayInterceptor(
        federation,
        build_one_shot_rule(MaskedInputRequest, "alder", lambda: edit_policy(federation.sites[0], old, new), round=2),
    )
    async with federation.with_connector(interceptor.connect).serve() as federation:
        run_state = await federation.run_study(await federation.submit_and_approve())

    assert [packet.message.round for packet in interceptor.filter_packets(MaskedInputResponse, "alder")] == [1]
    assert [result.survivors for result in run_state.rounds] == [4, 3, 3]


async def test_raised_minimum_cohort_is_enforced_by_all_members(federation):
    def raise_minimum_cohort():
        edit_policy(federation.sites[0], "smallest_cohort = 3", "smallest_cohort = 4")

    interceptor = RelayInterceptor(
        federation, build_one_shot_rule(ShareKeysRequest, "alder", raise_minimum_cohort, round=2)
    )
    async with federation.with_connector(interceptor.connect).serve() as federation:
        await federation.run_study(await federation.submit_and_approve())

    thresholds = [
        entry["data"]["occasion"]["sum"]["threshold"] for entry in read_log_entries(federation.sites[3], "shared")
    ]
    assert (thresholds[0], thresholds[-1]) == (3, 4)


async def test_denial_reason_reaches_orchestrator(federation):
    async with federation.serve():
        store = await federation.submit_and_approve(approvers=federation.sites[1:])
        decisions.deny_study(federation.sites[0], store.digest, "Ask again: in May")
        await wait_until(lambda: get_status(store).sites[0].status == "denied")
        run_state = await federation.run_study(store)

    assert get_status(store).sites[0].reason == "Ask again: in May"
    assert run_state.rounds[0].survivors == 3
    assert not read_log_entries(federation.sites[0], "data_read")


async def test_auto_approval_covers_only_listed_code_and_renewals(federation):
    allowlist_site, renewal_site, manual_site, _ = federation.sites
    edit_policy(allowlist_site, "approved = []", f'approved = ["{compute_sha256(SMALL_MODEL.encode())}"]')
    edit_policy(renewal_site, "renewals = false", "renewals = true")

    async def submit_and_get_statuses(**changes):
        store = await federation.submit_study(**changes)
        await federation.connection.syft.wait_until(lambda: federation.connection.syft.is_acknowledged, 30)
        return [site.get_study_store(store.digest).get_status() for site in (allowlist_site, renewal_site, manual_site)]

    async with federation.serve():
        first = await federation.submit_and_approve(approvers=[renewal_site, manual_site])
        assert await submit_and_get_statuses(expires=date.today() + timedelta(days=200)) == [
            "approved",
            "approved",
            "waiting",
        ]
        assert await submit_and_get_statuses(seed=1) == ["approved", "waiting", "waiting"]
        assert await submit_and_get_statuses(code=SMALL_MODEL + "\n") == ["waiting"] * 3
        assert await submit_and_get_statuses(purpose="advertising") == ["waiting"] * 3
        decisions.revoke_study(renewal_site, first.digest)
        decisions.revoke_study(allowlist_site, first.digest)
        assert await submit_and_get_statuses(expires=date.today() + timedelta(days=300)) == ["waiting"] * 3


async def test_each_step_is_logged_before_its_message_is_sent(federation):
    site, was_logged = federation.sites[0], []
    entry_kinds = {
        ShareKeysResponse: "shared",
        MaskedInputResponse: "uploaded",
        ConsistencyCheckResponse: "unmasked",
    }  # logged after `agreed`

    def check_logged(packet):
        for message in list_inner_messages(packet.message):
            if packet.sender == "alder" and type(message) in entry_kinds:
                was_logged.append(
                    read_log_entries(site, entry_kinds[type(message)])[-1]["data"]["round"] == message.round
                )

    async with federation.with_connector(RelayInterceptor(federation, check_logged).connect).serve() as federation:
        await federation.run_study(await federation.submit_and_approve())

    assert was_logged == [True] * 12
    kinds = [entry["kind"] for entry in read_log_entries(site)]
    assert kinds.index("granted") < kinds.index("data_read") < kinds.index("offered")


async def test_unwritable_audit_log_stops_site(federation):
    site = federation.sites[0]
    interceptor = RelayInterceptor(
        federation, build_one_shot_rule(MaskedInputRequest, "alder", lambda: (site.root / "audit.jsonl").unlink())
    )
    with pytest.raises(AuditLogWriteError, match="nothing more is done"):
        async with federation.with_connector(interceptor.connect).serve() as federation:
            await asyncio.wait_for(federation.run_study(await federation.submit_and_approve()), 60)

    assert not interceptor.filter_packets(MaskedInputResponse, "alder")
    with pytest.raises(AuditLogWriteError):
        decisions.revoke_study(site, "trial")


async def test_revocation_interrupted_by_crash_is_recovered(federation, monkeypatch):
    site = federation.sites[0]
    async with federation.serve():
        store = await federation.submit_and_approve()
        await federation.stop_site(site)  # or it could recover the revocation before the assertion
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr("carpool_core.identity.revocation_journal.write_atomic", lambda *_: sys.exit())
            decisions.revoke_study(site, store.digest)
        assert (len(read_log_entries(site, "revoked")), site.get_study_store(store.digest).get_status()) == (
            1,
            "approved",
        )
        federation.start_site(site)
        run_state = await federation.run_study(store)

    assert (run_state.rounds[0].survivors, site.get_study_store(store.digest).get_status()) == (3, "revoked")
    assert verify_logs(federation.orchestrator.root.parent).findings == []


async def test_site_finalizes_once_and_refuses_further_training(federation):
    interceptor = RelayInterceptor(federation)
    async with federation.with_connector(interceptor.connect).serve() as federation:
        store = await federation.submit_and_approve()
        runner, site = StudyRunner(federation.connection, store, 60), federation.sites[0]
        async with runner.dispatcher.subscribe():
            await runner.aggregator.wait_for_sites()
            first = (await runner.training.run_round(get_initial_state_id(store.digest), {})).state
            second = (await runner.training.run_round(first, {})).state
            for state in (first, second):
                await federation.connection.messenger.send(
                    site.card.id, store.digest, FinalizeRequest(round=2, state=state)
                )
            await wait_until(lambda: interceptor.filter_packets(Refusal, "alder"))
            third = (await runner.training.run_round(second, {})).result

    assert (site.get_study_store(store.digest).load_progress().finalized_state, third.survivors) == (first.hex(), 3)


async def test_sites_refuse_cohorts_and_rounds_outside_approved_spec(federation):
    async with federation.serve():
        store = await federation.submit_and_approve(
            selection={"strategy": "random", "cohort_size": 3}, training={"rounds": 1}
        )
        async with open_operator(federation, store) as operator:
            assert await operator.run_sum(range(4)) is None
            assert not any(read_log_entries(site, "shared") for site in federation.sites)
            completed = await operator.runner.training.run_round(operator.initial_state, {})
            assert await operator.runner.training.run_round(completed.state, {}) is None

    assert sum(len(read_log_entries(site, "shared")) for site in federation.sites) == 3
