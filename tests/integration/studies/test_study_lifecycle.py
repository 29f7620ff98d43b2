import numpy as np
import pytest
from safetensors.numpy import load

from carpool_core.errors import CarpoolError
from carpool_core.queries.codec import unpack_query
from carpool_core.queries.training import TrainingQuery
from carpool_core.secure_aggregation.encoding import VectorEncoding
from carpool_core.secure_aggregation.messages import ShareKeysRequest
from carpool_core.study.messages import get_initial_state_id
from carpool_datasite.models.results import load_test_errors
from carpool_orchestrator.status import export_model
from carpool_orchestrator.workflows.study_runner import StudyRunner
from carpool_orchestrator.workflows.tuning import tune_hyperparameters
from tests.support.federation import NO_NOISE, FederationFixture, edit_policy, read_log_entries
from tests.support.relay_interceptor import RelayInterceptor


async def test_all_sites_finalize_same_model_and_return_receipts(federation):
    async with federation.serve():
        store = await federation.submit_and_approve(training={"learning_rate": 0.002})
        run_state = await federation.run_study(store)

    assert [result.survivors for result in run_state.rounds] == [4, 4, 4]
    assert federation.get_finalized_states(store) == [run_state.state] * 4
    responses = store.load_responses().by_site
    assert [responses[site.card.id].receipt.state for site in federation.sites] == [run_state.state] * 4
    assert [responses[site.card.id].status for site in federation.sites] == ["finished"] * 4
    assert len(read_log_entries(federation.orchestrator, "handshake")) == 1
    assert run_state.validation_errors[-1] < run_state.validation_errors[0]


COUNTING_MODEL = """
import torch

class Model(torch.nn.Module):
    def __init__(self, sensors, horizon):
        super().__init__()
        self.sensors, self.horizon = sensors, horizon
        self.level = torch.nn.Parameter(torch.zeros(5000))

def build(sensors, horizon, shapes):
    return Model(sensors, horizon)

def train(model, batches, learning_rate):
    model.level.data += model.sensors * STEP

def predict(model, inputs):
    return inputs["centre"].expand(-1, model.horizon)
"""
SINGLE_FEDAVG_ROUND = {"rounds": 1, "outer_momentum": 0, "update_bound": 1}


async def run_single_round(federation, step):
    for site in federation.sites:
        edit_policy(site, "model = false", "model = true")
    async with federation.serve():
        store = await federation.submit_and_approve(
            code=COUNTING_MODEL.replace("STEP", step), training=SINGLE_FEDAVG_ROUND
        )
        run_state = await federation.run_study(store)
    samples = [store.load_epoch_config().parameters_by_site[site.card.id].samples for site in federation.sites]
    return load(store.model_path.read_bytes())["level"], samples, run_state


async def test_update_is_sample_weighted_average(federation):
    level, samples, run_state = await run_single_round(federation, "0.1")

    expected = np.average([0.2, 0.3, 0.2, 0.3], weights=samples)
    assert abs(expected - 0.25) > 0.005, "the weighted and unweighted means must differ"
    assert np.abs(level - expected).max() <= 2 * VectorEncoding(bound=1).rounding_step
    assert (run_state.rounds[0].scaled_down, run_state.rounds[0].weights_cut) == (0, ())
    assert run_state.rounds[0].upload_bytes <= 4 * run_state.parameters + 32_000


async def test_capped_weight_and_clipped_update_are_reported(federation):
    edit_policy(federation.sites[1], "largest_share = 0.75", "largest_share = 0.35")
    level, samples, run_state = await run_single_round(federation, "0.4")

    samples[1] = sum(sorted(samples)[:2]) * 35 // 65
    assert level == pytest.approx(np.average([0.8, 1, 0.8, 1], weights=samples), abs=1e-5)
    assert (run_state.rounds[0].scaled_down, run_state.rounds[0].weights_cut) == (2, ("birch",))
    assert [entry["data"]["scaled_down"] for entry in read_log_entries(federation.sites[1], "uploaded")] == [
        True,
        False,
    ]


async def test_training_stops_early_on_convergence(federation):
    async with federation.serve():
        training = {"rounds": 50, "patience": 2}
        run_state = await federation.run_study(
            await federation.submit_and_approve(code=COUNTING_MODEL.replace("STEP", "0"), training=training)
        )

    assert len(run_state.rounds) < 10
    assert run_state.ending == "the validation error had stopped improving"


async def test_pooled_baseline_errors_are_weighted_means_of_site_errors(tmp_path, fork_server_fd):
    federation = FederationFixture.build(tmp_path, fork_server_fd, day_count=20, policy=NO_NOISE)
    async with federation.serve():  # the last 20% of 20 days are whole days
        store = await federation.submit_and_approve(training={"fine_tune_steps": 0, "local_baseline": False})
        run_state = await federation.run_study(store)

    for model, pooled in run_state.test.items():
        site_metrics = [load_test_errors(site.get_study_store(store.digest))[model] for site in federation.sites]
        weights = [metrics.scored for metrics in site_metrics]
        assert pooled.scored == pytest.approx(sum(weights), rel=0.05)
        expected = np.average([metrics.mae for metrics in site_metrics], weights=weights)
        assert pooled.mae == pytest.approx(expected, rel=0.01)
    assert run_state.test.keys() == {"federated", "persistence", "seasonal"}
    assert "local" not in load_test_errors(federation.sites[0].get_study_store(store.digest))


async def test_start_from_inherits_model_and_release_limits(federation):
    *members, new_site = federation.sites
    async with federation.serve():
        first = await federation.submit_and_approve(approvers=members, training={"rounds": 6})
        first_run = await federation.run_study(first)
        for site in federation.sites[1:]:  # alder withholds the model and does not join the second study
            edit_policy(site, "model = false", "model = true")
        second = await federation.submit_and_approve(approvers=federation.sites[1:], start_from=first.digest)
        second_run = await federation.run_study(second)

    assert second_run.validation_errors[0] < 0.8 * first_run.validation_errors[0]
    assert new_site.get_study_store(second.digest).load_progress().finalized_state == second_run.state
    with pytest.raises(CarpoolError, match="not released by alder"):
        export_model(second, federation.orchestrator.root / "out")
    assert not second.model_path.exists()


async def test_tuning_respects_ranges_and_trains_with_best_settings(federation):
    ranges = {"trials": 3, "trial_rounds": 2, "learning_rate": (1e-5, 0.01), "local_steps": (1, 4)}
    interceptor = RelayInterceptor(federation)
    async with federation.with_connector(interceptor.connect).serve() as federation:
        store = await federation.submit_and_approve(ranges=ranges)
        await tune_hyperparameters(StudyRunner(federation.connection, store, 60))
        run_state = await federation.run_study(store)

    best = min(run_state.trials, key=lambda trial: trial.validation_error)
    assert len({trial.validation_error for trial in run_state.trials}) == 3
    assert all(1e-5 <= trial.settings["learning_rate"] <= 0.01 for trial in run_state.trials)
    last_training = [
        query
        for request in interceptor.filter_messages(ShareKeysRequest)
        if isinstance(query := unpack_query(request.query), TrainingQuery)
    ][-1]
    assert (last_training.tuned, last_training.trial) == (best.settings, 0)
    assert federation.sites[0].get_study_store(store.digest).load_receipt().sums == 3 * 2 + 3 + 1
    assert federation.sites[0].get_study_store(store.digest).load_progress().rounds == 3


async def test_sites_refuse_unapproved_settings(federation):
    async with federation.serve():
        store = await federation.submit_and_approve(ranges={"learning_rate": (0.001, 0.01)})
        runner = StudyRunner(federation.connection, store, 60)
        async with runner.dispatcher.subscribe():
            await runner.aggregator.wait_for_sites()
            for settings in ({"learning_rate": 0.02}, {"local_steps": 3}, {"cohort_size": 3}):
                assert await runner.training.run_round(get_initial_state_id(store.digest), settings) is None

    assert not any(read_log_entries(site, "shared") for site in federation.sites)
