"""What one member can learn from the sums, and what it can do to the others' models."""

import hashlib
from dataclasses import replace

import numpy as np
import pytest

from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_core.queries.codec import pack_query
from carpool_core.queries.training import TrainingQuery
from carpool_core.secure_aggregation.hazmat.ephemeral_keys import EphemeralKey
from carpool_core.secure_aggregation.messages import EncryptedSum, ShareKeysResponse
from carpool_core.secure_aggregation.server import RequestBatch
from carpool_core.study.messages import AggregateNotification, AggregateReport, StateRequest
from carpool_core.study.templates import read_template
from carpool_core.transport.messages import pack_record, unpack_record
from carpool_datasite.models.results import load_results
from carpool_datasite.protocol import aggregate_handler
from carpool_datasite.protocol.checkpoints import CheckpointStore
from carpool_datasite.protocol.state_transfer import handle_state_request
from carpool_datasite.protocol.study_context import StudyContext
from carpool_datasite.queries.training import TrainingHandler
from carpool_orchestrator.status import get_status
from carpool_orchestrator.workflows.study_runner import StudyRunner
from carpool_orchestrator.workflows.tuning import tune_hyperparameters
from tests.support.federation import FederationFixture
from tests.support.malicious_operator import open_operator
from tests.support.relay_interceptor import RelayInterceptor

LSTM = read_template("lstm").decode()


async def test_study_repeated_with_one_more_site_does_not_give_its_update(federation, observed):
    training = {"rounds": 1, "local_steps": 2, "batch_size": 128, "fine_tune_steps": 0, "local_baseline": False}
    async with replace(federation, is_seeded=False).serve() as federation:
        for name, approvers in (("first", federation.sites[:3]), ("second", federation.sites)):
            store = await federation.submit_and_approve(approvers, name=name, code=LSTM, training=training)
            await federation.run_study(store)

    parameters = store.load_epoch_config().parameters_by_site
    *others, own = (parameters[site.card.id].samples for site in federation.sites)
    first, second = observed.sums[0].average, observed.sums[2].average
    estimate = ((sum(others) + own) * second - sum(others) * first) / own
    (truth,) = (update for name, update in observed.updates if name == "dogwood")
    # No closer than the average that a member sees anyway.
    assert np.linalg.norm(estimate - truth) > np.linalg.norm(second - truth)


async def test_state_digest_cannot_confirm_a_guess_of_the_update(federation, observed):
    async with federation.serve():
        store = await federation.submit_and_approve(training={"rounds": 1})
        run_state = await federation.run_study(store)

    checkpoints, total = CheckpointStore(federation.sites[0].get_study_store(store.digest)), observed.sums[0]
    initial = checkpoints.find_checkpoint(store.study, bytes.fromhex(store.digest)).state
    arguments = total.average, checkpoints.latest.state.history[0], store.spec.training
    assert initial.apply_update(*arguments).digest.hex() != run_state.state
    assert initial.apply_update(*arguments, total.salt).digest.hex() == run_state.state


@pytest.mark.parametrize("is_inline", [False, True])
@pytest.mark.parametrize("has_first_hash", [False, True])
async def test_member_opens_one_ciphertext_per_round(federation, monkeypatch, is_inline, has_first_hash):
    interceptor = RelayInterceptor(federation)
    async with federation.with_connector(interceptor.connect).serve() as federation:
        store = await federation.submit_and_approve()
        async with open_operator(federation, store) as operator:
            assert await operator.run_sum(range(4))
            notification = interceptor.filter_packets(AggregateNotification)[0].message
            (block,) = unpack_record(EncryptedSum, interceptor.stored_objects[0]).blocks
            offset = len(block) - 2 * 2048 * 8  # the lowest bit here is noise, so the altered sum would verify
            content = pack_record(
                EncryptedSum(blocks=(block[:offset] + bytes([block[offset] ^ 1]) + block[offset + 1 :],))
            )
            # Starting a round clears the cached reports, which would otherwise answer the repeat.
            query = pack_query(TrainingQuery(draw_index=2, has_validation=False))
            requests = dict.fromkeys(operator.site_ids, notification.certificate.invite.replace(round=2, query=query))
            assert len(await operator.runner.dispatcher.send_requests("share", requests, ShareKeysResponse)) == 4
            monkeypatch.setattr(aggregate_handler, "decrypt_sum", lambda *_: pytest.fail("a second decryption"))
            await federation.connection.messenger.put_object(store.digest, content)
            sum_hash = notification.sum_hash if has_first_hash else hashlib.sha256(content).digest()
            altered = notification.replace(size=len(content), sum_hash=sum_hash, content=content if is_inline else b"")
            batch = RequestBatch("apply", dict.fromkeys(operator.site_ids, altered), AggregateReport, lambda *_: True)
            await operator.runner.dispatcher.collect_responses(batch)

    codes = [refusal.code for refusal in batch.refusals.values()]
    assert codes == ["SITTING_OUT" if has_first_hash else "PROTOCOL"] * 4
    last_error = federation.sites[0].get_study_store(store.digest).load_progress().last_error
    assert has_first_hash or "another ciphertext" in last_error


async def test_closed_study_serves_only_its_final_state(federation):
    """Any other answer would show whether the site's own model is built, after which the others are pruned."""
    async with federation.serve():
        store = await federation.submit_and_approve()
        run_state = await federation.run_study(store)

    site, peer = federation.sites[:2]
    context, key = StudyContext(site, site.get_study_store(store.digest), None), EphemeralKey().public_key
    for state, is_served in ((store.digest, False), (run_state.state, True)):
        request = StateRequest(state=bytes.fromhex(state), epoch=context.epoch_digest, ephemeral_key=key)
        assert bool(handle_state_request(context, peer.card.id, request)) == is_served


def poison_updates(monkeypatch, is_poisoned):
    """Have cedar send random updates and falling errors whenever `is_poisoned(handler)`."""
    compute_contribution, rng = TrainingHandler.compute_contribution, np.random.default_rng(0)

    async def compute_poisoned(handler, *arguments):
        contribution = await compute_contribution(handler, *arguments)
        if handler.context.site.card.name != "cedar" or not is_poisoned(handler):
            return contribution
        statistics = np.array([1e15 / handler.request.round, 1e15, 0, 1])  # outweighs the others' errors
        return replace(contribution, values=rng.uniform(-1, 1, len(contribution.values)), statistics=statistics)

    monkeypatch.setattr(TrainingHandler, "compute_contribution", compute_poisoned)


@pytest.mark.parametrize("first_poisoned_round", [1, 6])
async def test_one_poisoner_of_eight_harms_no_site(tmp_path, fork_server_fd, monkeypatch, first_poisoned_round):
    poison_updates(monkeypatch, lambda handler: handler.request.round >= first_poisoned_round)
    training = {"rounds": 12, "local_steps": 3, "fine_tune_steps": 6, "validation_windows": 64}
    async with FederationFixture.build(tmp_path, fork_server_fd, site_count=8).serve() as federation:
        store = await federation.submit_and_approve(code=LSTM, training=training)
        run_state = await federation.run_study(store, 120)

    assert "training diverged" in get_status(store).state
    assert len(run_state.rounds) < 12
    assert run_state.validation_errors[-1] < run_state.validation_errors[0], "the pooled errors were falsified"
    for site in federation.sites:
        results = load_results(site.get_study_store(store.digest))
        assert results.test["federated"].mae <= 1.01 * results.test["local"].mae, site.card.name
        assert not results.source.startswith("final")
    assert verify_logs(tmp_path).findings == []


async def test_divergence_in_tuning_discards_only_that_trial(federation, monkeypatch):
    poison_updates(monkeypatch, lambda handler: handler.query.trial == 1)
    ranges = {"trials": 2, "trial_rounds": 6, "learning_rate": (1e-4, 4e-3)}
    async with federation.serve():
        store = await federation.submit_and_approve(code=LSTM, ranges=ranges)
        await tune_hyperparameters(StudyRunner(federation.connection, store, 60))
        run_state = await federation.run_study(store)

    diverged, clean = run_state.trials
    assert (diverged.validation_error, run_state.tuned_settings) == (None, clean.settings)
    assert run_state.ending == "it ran all its rounds"
