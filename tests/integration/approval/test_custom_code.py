"""`code.custom` at a site with real workers."""

import os

import pytest

from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_core.errors import CarpoolError
from carpool_core.study.bundle import Study, compute_sha256
from carpool_core.study.templates import read_template
from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_datasite.approval import decisions
from carpool_datasite.approval.review import build_review
from carpool_datasite.approval.starting_weights import verify_weights
from tests.support.federation import SMALL_MODEL, build_fast_draft, edit_policy, read_log_entries

LARGE_BATCHES = {"rounds": 1, "local_steps": 2, "batch_size": 128}
SHIPPED_CODE = read_template("paper").decode()


@pytest.fixture
def fork_server_starts(monkeypatch, fork_server_fd):
    """One item per fork server that the product starts. Each attaches to the tests' server, to save the import."""
    starts = []

    async def attach_fork_server(module):
        starts.append(module)
        return ForkServerClient.attach(os.dup(fork_server_fd))

    monkeypatch.setattr(ForkServerClient, "start", attach_fork_server)
    return starts


def forbid_custom_code(site, approved_code=None):
    edit_policy(site, "custom = true", "custom = false")
    if approved_code:
        edit_policy(site, "approved = []", f'approved = ["{compute_sha256(approved_code.encode())}"]')
    return site


async def build_study(federation, code=SHIPPED_CODE, **changes):
    draft = build_fast_draft(federation.table, federation.partition, code, LARGE_BATCHES, **changes)
    fork_server = ForkServerClient.attach(os.dup(federation.fork_server_fd))
    try:
        return Study(draft.code_file, draft.spec_file, compute_sha256(await draft.build_initial_weights(fork_server)))
    finally:
        await fork_server.close()


def deliver_request(federation, site, study):
    return decisions.receive_request(site, federation.orchestrator.card.id, study.digest, study.files)


async def test_seeded_weights_are_built_once_and_other_weights_are_refused(federation, fork_server_starts):
    site, study = forbid_custom_code(federation.sites[0]), await build_study(federation)
    other_weights = (await build_study(federation, seed=1)).start_digest
    crafted = deliver_request(federation, site, Study(study.code_file, study.spec_file, other_weights))
    for _ in range(2):
        with pytest.raises(CarpoolError, match=r"code\.custom: the starting weights.*set code\.custom = true"):
            decisions.approve_study(site, crafted.digest)
    assert build_review(site, deliver_request(federation, site, study)).allowed
    decisions.approve_study(site, study.digest)

    assert len(fork_server_starts) == 2
    (granted,) = read_log_entries(site, "granted")
    assert (granted["study"], granted["data"]["occasion"]["weights"]) == (study.digest, "seed")
    assert verify_logs(site.root).findings == []


async def test_unapproved_code_is_never_run_and_custom_policy_needs_no_build(federation, fork_server_starts):
    strict_site, lenient_site = forbid_custom_code(federation.sites[0]), federation.sites[1]
    custom, shipped = await build_study(federation, SMALL_MODEL), await build_study(federation)
    store = deliver_request(federation, strict_site, custom)
    assert not build_review(strict_site, store).allowed
    with pytest.raises(CarpoolError, match=r"code\.custom: model\.py is not a shipped template"):
        decisions.approve_study(strict_site, store.digest)
    for study in (custom, shipped):
        decisions.approve_study(lenient_site, deliver_request(federation, lenient_site, study).digest)
    assert fork_server_starts == []


async def test_automatic_approval_verifies_weights_and_does_not_retry_failed_build(federation, fork_server_starts):
    site, study = forbid_custom_code(federation.sites[0], SMALL_MODEL), await build_study(federation, SMALL_MODEL)
    studies = study, Study(study.code_file, study.spec_file, "0" * 64)
    stores = [deliver_request(federation, site, study) for study in studies]
    failing_site = forbid_custom_code(federation.sites[1], "1 / 0")
    failing = deliver_request(federation, failing_site, Study(b"1 / 0", study.spec_file, "0" * 64))
    for _ in range(2):
        for store in stores:
            decisions.auto_approve(site, store)
        decisions.auto_approve(failing_site, failing)

    assert [store.get_status() for store in (*stores, failing)] == ["approved", "waiting", "waiting"]
    assert len(fork_server_starts) == 3


async def test_sites_in_one_process_share_fork_server(federation, fork_server_starts):
    sites, study = list(map(forbid_custom_code, federation.sites)), await build_study(federation)
    fork_server = ForkServerClient.attach(os.dup(federation.fork_server_fd))
    await verify_weights([(site, study) for site in sites], fork_server)
    await fork_server.close()
    for site in sites:
        decisions.approve_study(site, deliver_request(federation, site, study).digest)
    assert fork_server_starts == []


async def test_earlier_model_is_accepted_only_from_own_study_without_custom_code(federation, fork_server_starts):
    member, revoker, _, outsider = federation.sites
    async with federation.serve():

        async def run_and_continue(name, training):
            base = await federation.submit_and_approve(federation.sites[:3], name=name, training=training)
            await federation.run_study(base)
            return base, await federation.submit_study(start_from=base.digest, training=LARGE_BATCHES)

        base, continued = await run_and_continue("regular", LARGE_BATCHES)
        _, laundered = await run_and_continue("small-batches", {"rounds": 1})
    for site in (member, revoker, outsider):
        forbid_custom_code(site, SMALL_MODEL)
    decisions.revoke_study(revoker, base.digest)
    other_state = Study(continued.study.code_file, continued.study.spec_file, "0" * 64)
    deliver_request(federation, member, other_state)

    for site, refused in ((outsider, continued), (revoker, continued), (member, laundered), (member, other_state)):
        with pytest.raises(CarpoolError, match=r"code\.custom: it starts from a model"):
            decisions.approve_study(site, refused.digest)
    decisions.approve_study(member, continued.digest)
    assert read_log_entries(member, "granted")[-1]["data"]["occasion"]["weights"] == "study"


@pytest.mark.parametrize(
    ("target", "replacement", "expected"),
    [
        ("carpool_datasite.authorization.evaluate_policy", lambda *_: [], "code.custom"),
        ("carpool_datasite.approval.request_check.match_template", lambda _: "lstm", "shipped template"),
    ],
)
def test_auditor_finds_grant_for_custom_code(federation, monkeypatch, target, replacement, expected):
    site = forbid_custom_code(federation.sites[0])
    draft = build_fast_draft(federation.table, federation.partition, training=LARGE_BATCHES)
    store = deliver_request(federation, site, Study(draft.code_file, draft.spec_file, "0" * 64))
    monkeypatch.setattr(target, replacement)
    monkeypatch.setattr("carpool_datasite.approval.request_check.get_weights_origin", lambda *_: "seed")
    decisions.approve_study(site, store.digest)
    (finding,) = verify_logs(site.root).findings
    assert expected in str(finding)
