"""LocalTrainer, with real sandboxed workers."""

import asyncio
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load

from carpool_core.common.time import DAY, HOUR
from carpool_core.errors import CarpoolError
from carpool_core.forecasting.baselines import forecast_persistence, forecast_seasonal_mean
from carpool_core.forecasting.metrics import compute_error_sums, find_test_origins
from carpool_core.forecasting.task import ForecastTask
from carpool_core.forecasting.training.config import PAPER_TRAINING_CONFIG, TrainingConfig
from carpool_core.forecasting.training.global_state import GlobalModelState
from carpool_core.forecasting.training.site_model import SiteModel
from carpool_core.study.templates import read_template
from carpool_core.worker.errors import WorkerError
from carpool_core.worker.host.final_model import Candidate, list_candidates
from carpool_core.worker.host.fork_server_client import ForkServerClient, WorkerLimits
from carpool_core.worker.host.trainer import EXECUTOR_MODULE, LocalTrainer, build_initial_weights
from tests.unit.forecasting.factories import MONDAY, build_table, generate_table

LIMITS = WorkerLimits(cpu_seconds=60, memory_mb=1_000)
FAST_SETTINGS = {"features_version": 2, "rounds": 4, "local_steps": 12, "batch_size": 64, "fine_tune_steps": 4}
TASK = ForecastTask(3, HOUR, "flow", MONDAY + 20 * DAY, MONDAY + 24 * DAY, TrainingConfig(**FAST_SETTINGS), seed=1)
TABLE = generate_table(day_count=28, missing_fraction=0.05, timezone="Europe/Berlin")
TEST_ORIGINS = find_test_origins(TABLE.times, TASK.test_from, TASK.horizon, HOUR)


LSTM_CODE = read_template("lstm").decode()


class TrainerHarness:
    """Synchronous wrapper around one LocalTrainer."""

    def __init__(self, run, fork_server, table=TABLE, code=LSTM_CODE, task=TASK):
        self.run, self.task = run, task
        self.initial_state = GlobalModelState.from_weights(run(build_initial_weights(fork_server, code, task, LIMITS)))
        self.trainer = run(LocalTrainer.open(fork_server, code, task, table, LIMITS))

    def train(self, state=None, local_state=None, round_number=1):
        return self.run(self.trainer.train(state or self.initial_state, local_state, round_number))

    def run_study(self):
        state, local_state = self.initial_state, None
        for round_number in range(self.task.training_config.rounds):
            result = self.train(state, local_state, round_number)
            state, local_state = (
                state.apply_update(result.update, None, self.task.training_config),
                result.local_state,
            )
        return self.finalize(state, local_state)

    def finalize(self, state, local_state=None):
        return self.run(self.trainer.build_final_model(list_candidates(state, local_state), None)).content

    def compute_interval(self, model, origins):
        return self.run(self.trainer.compute_interval(model, origins, self.forecast(model, origins)))

    def forecast(self, model, origins=TEST_ORIGINS):
        return self.run(self.trainer.forecast(model, origins))


@pytest.fixture(scope="module")
def harness_factory():
    """A function that builds a TrainerHarness on the module's fork server."""
    with asyncio.Runner() as runner:
        fork_server = runner.run(ForkServerClient.start(EXECUTOR_MODULE))
        yield lambda **overrides: TrainerHarness(runner.run, fork_server, **overrides)
        runner.run(fork_server.close())


@pytest.fixture(scope="module")
def model(harness_factory):
    """The serialized final model of the LSTM template, trained on TABLE."""
    return harness_factory().run_study()


def compute_test_mae(forecasts, table=TABLE):
    return compute_error_sums(table, TEST_ORIGINS, forecasts, TASK.test_from, None).mae


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_templates_outperform_both_baselines(harness_factory, name):
    harness = harness_factory(code=read_template(name).decode())
    baseline_errors = [
        compute_test_mae(baseline(TABLE, TEST_ORIGINS, 3, TASK.validation_from))
        for baseline in (forecast_persistence, forecast_seasonal_mean)
    ]
    assert compute_test_mae(harness.forecast(harness.run_study())) < 0.7 * min(baseline_errors)


def test_paper_template_reduces_error(harness_factory):
    harness = harness_factory(
        code=read_template("paper").decode(),
        task=replace(TASK, training_config=PAPER_TRAINING_CONFIG.model_copy(update=FAST_SETTINGS)),
    )
    untrained = harness.finalize(harness.initial_state)
    assert compute_test_mae(harness.forecast(harness.run_study())) < 0.8 * compute_test_mae(harness.forecast(untrained))


def test_documented_example_model_reduces_error(harness_factory):
    page = (Path(__file__).parents[3] / "docs" / "forecasting.md").read_text()
    harness = harness_factory(code=page.split("```python")[1].split("```")[0])
    untrained = harness.finalize(harness.initial_state)
    assert compute_test_mae(harness.forecast(harness.run_study())) < 0.8 * compute_test_mae(harness.forecast(untrained))


def test_training_round_depends_only_on_its_arguments(harness_factory):
    first, second = harness_factory(), harness_factory()
    second.train(round_number=7)
    assert (
        first.initial_state.digest
        == second.initial_state.digest
        != harness_factory(task=replace(TASK, seed=2)).initial_state.digest
    )
    assert first.train().update.tobytes() == second.train().update.tobytes()
    assert first.train().local_state == second.train().local_state
    assert not np.array_equal(first.train().update, first.train(round_number=2).update)


def test_validation_error_matches_error_sums_of_input_state(harness_factory):
    config = TrainingConfig(**FAST_SETTINGS | {"fine_tune_steps": 0, "validation_windows": 20_000})
    table = generate_table(28, 64, missing_fraction=0.05)  # enough windows for a sampling error of about 1%
    harness = harness_factory(table=table, task=replace(TASK, training_config=config))
    origins = find_test_origins(TABLE.times, TASK.validation_from, 3, HOUR)
    forecasts = harness.forecast(harness.finalize(harness.initial_state), origins)
    sums = compute_error_sums(table, origins, forecasts, TASK.validation_from, TASK.test_from)
    result = harness.train()
    assert result.validation_count == sums.count.sum()
    assert result.validation_error_sum == pytest.approx(sums.absolute.sum(), rel=0.04)
    assert harness.trainer.validation_reading_count == np.isfinite(table.values[20 * 24 : 24 * 24]).sum()


def test_batches_and_validation_sample_depend_on_the_sampling_key(harness_factory):
    tasks = [replace(TASK, sampling_key=key) for key in (b"first secret", b"second secret")]
    first, second = (harness_factory(task=task).train() for task in tasks)
    assert first.validation_error_sum != second.validation_error_sum
    assert not np.array_equal(first.update, second.update)
    assert "secret" not in repr(tasks[0])


@pytest.mark.parametrize("days", [(0, 28), (0, 20), (24, 28)], ids=["all", "no_validation", "test_only"])
def test_poisoned_candidates_lose_to_the_local_baseline(harness_factory, days):
    rows = slice(24 * days[0], 24 * days[1])
    harness = harness_factory(table=replace(TABLE, times=TABLE.times[rows], values=TABLE.values[rows]))
    state, rng = harness.initial_state, np.random.default_rng(0)
    updates = [rng.normal(0, std, state.parameter_count) for std in (1, 1e30)]
    states = [state.apply_update(update, None, TASK.training_config) for update in updates]
    candidates = [Candidate(str(index), state.serialize_weights(), None) for index, state in enumerate(states)]
    baseline = harness.run(harness.trainer.train_alone(None))
    final = harness.run(harness.trainer.build_final_model(candidates, baseline))
    assert final.source == "local"
    np.testing.assert_array_equal(harness.forecast(final.content), harness.forecast(baseline))
    without_baseline = harness.run(harness.trainer.build_final_model(candidates, None))
    assert harness.forecast(without_baseline.content).max() < 3 * np.nanmax(TABLE.values)


def test_local_baseline_ignores_outer_momentum(harness_factory):
    configs = [TrainingConfig(**FAST_SETTINGS, outer_momentum=momentum) for momentum in (0, 0.9)]
    harnesses = [harness_factory(task=replace(TASK, training_config=config)) for config in configs]
    first, second = (harness.run(harness.trainer.train_alone(None)) for harness in harnesses)
    assert first == second


def test_local_baseline_is_fine_tuned_only_after_few_steps(harness_factory):
    configs = [TrainingConfig(**FAST_SETTINGS | {"fine_tune_steps": steps}) for steps in (0, 24, 25)]  # 48 in rounds
    harnesses = [harness_factory(task=replace(TASK, training_config=config)) for config in configs]
    never, skipped, tuned = (harness.run(harness.trainer.train_alone(None)) for harness in harnesses)
    assert never == skipped != tuned


def test_better_candidate_replaces_a_weak_baseline(harness_factory):
    harness = harness_factory()
    result = harness.train()
    state = harness.initial_state.apply_update(result.update, None, PAPER_TRAINING_CONFIG)
    candidate = Candidate("shared", state.serialize_weights(), result.local_state)
    baseline = harness.trainer.assemble_model(harness.initial_state.serialize_weights(), None)
    final = harness.run(harness.trainer.build_final_model([candidate], baseline))
    assert final.source.startswith("shared")
    assert compute_test_mae(harness.forecast(final.content)) < compute_test_mae(harness.forecast(baseline))


INPUT_ERASING_CODE = """
def predict(model, inputs):
    forecasts = model(inputs)
    for tensor in inputs.values():
        tensor.zero_()
    return forecasts
"""


@pytest.mark.parametrize("code", [LSTM_CODE, LSTM_CODE + INPUT_ERASING_CODE], ids=["template", "erases its inputs"])
def test_ensemble_forecast_is_the_weighted_mean_of_its_members(harness_factory, model, code):
    harness, first = harness_factory(code=code), SiteModel.from_bytes(model)
    second = replace(first, neighbors=np.roll(first.neighbors, 1, axis=0))
    ensemble = replace(first, partner=second, partner_weight=0.25).to_bytes()
    first_forecasts, second_forecasts = harness.forecast(model), harness.forecast(second.to_bytes())
    assert not np.allclose(first_forecasts, second_forecasts, rtol=1e-3)
    expected = 0.75 * first_forecasts + 0.25 * second_forecasts
    np.testing.assert_allclose(harness.forecast(ensemble), expected, rtol=1e-5, atol=1e-4)
    for content, own in [(ensemble, expected), (model, first_forecasts), (second.to_bytes(), second_forecasts)]:
        both = harness.run(harness.trainer.forecast_with_baseline(content, second.to_bytes(), TEST_ORIGINS))
        np.testing.assert_allclose(both, [own, second_forecasts], rtol=1e-5, atol=1e-4)


def alter_readings_from(time):
    return replace(TABLE, values=np.where(TABLE.times[:, None] >= time, TABLE.values[::-1] + 50, TABLE.values))


def test_update_ignores_validation_data_and_final_model_ignores_test_data(harness_factory, model):
    result = harness_factory(table=alter_readings_from(TASK.validation_from)).train()
    assert result.update.tobytes() == harness_factory().train().update.tobytes()
    assert harness_factory(table=alter_readings_from(TASK.test_from)).run_study() == model


@pytest.mark.parametrize("day", [0, 9, 21, 26])
def test_forecasts_are_independent_of_later_readings(harness_factory, model, day):
    origins = MONDAY + day * DAY + HOUR * np.arange(8)
    before, after = (
        harness_factory().forecast(model, origins),
        harness_factory(table=alter_readings_from(origins[6])).forecast(model, origins),
    )
    np.testing.assert_array_equal(before[:6], after[:6])
    assert not np.allclose(before[6:], after[6:])


def test_error_on_pure_noise_is_close_to_mean_predictor(harness_factory):
    noise = build_table(TABLE.times, np.random.default_rng(0).normal(100, 10, (len(TABLE.times), 12)))
    harness = harness_factory(table=noise)
    forecasts = harness.forecast(harness.run_study())
    assert 0.99 < compute_test_mae(forecasts, noise) / compute_test_mae(np.full_like(forecasts, 100), noise) < 1.1


def test_forecasts_cover_every_sensor_at_any_origin(harness_factory):
    values = TABLE.values.copy()
    values[:, :3] = 0, 70, np.nan
    harness = harness_factory(table=replace(TABLE, values=values))
    model = harness.run_study()
    forecasts = harness.forecast(model, np.array([0, TEST_ORIGINS[5], MONDAY + 3_000 * DAY]))
    assert forecasts.shape == (3, 4, 3)
    assert np.isfinite(forecasts).all() and (forecasts >= 0).all()
    np.testing.assert_allclose(forecasts[1, :2], [[0] * 3, [70] * 3], atol=3)
    assert harness.forecast(model, TEST_ORIGINS[:0]).shape == (0, 4, 3)


@pytest.mark.parametrize("first_row", [25 * 24, 28 * 24])
def test_site_without_training_windows_produces_finite_forecasts(harness_factory, first_row):
    harness = harness_factory(table=replace(TABLE, times=TABLE.times[first_row:], values=TABLE.values[first_row:]))
    result = harness.train()
    assert (harness.trainer.sample_count, result.validation_count, result.update.any()) == (0, 0, False)
    assert np.isfinite(harness.forecast(harness.run_study())).all()


def test_interval_coverage_is_about_80_percent(harness_factory, model):
    origins = TEST_ORIGINS[:-3]
    low, high = harness_factory().compute_interval(model, origins)
    targets = TABLE.values[np.searchsorted(TABLE.times, origins)[:, None] + [1, 2, 3]].transpose(0, 2, 1)
    assert 0.7 < ((low <= targets) & (targets <= high))[~np.isnan(targets)].mean() < 0.9


def test_interval_widens_after_large_errors_and_ignores_later_readings(harness_factory, model):
    origins, values = MONDAY + 26 * DAY + np.array([0, 14 * HOUR]), TABLE.values.copy()
    values[(TABLE.times > origins[0]) & (TABLE.times < origins[1] - HOUR), 0] += np.resize([25, -10], 12)
    widths = [
        np.diff(harness_factory(table=table).compute_interval(model, origins), axis=0)[0].mean(axis=2)
        for table in (TABLE, replace(TABLE, values=values))
    ]
    np.testing.assert_allclose(widths[1][0], widths[0][0], rtol=1e-4)
    assert widths[1][1, 0] > 1.5 * widths[0][1, 0]


@pytest.mark.parametrize("features_version", [1, 2])
@pytest.mark.parametrize(("hours", "value"), [(1, 16_383), (24, 9_999), (5 * 24, 0)])
def test_suspect_readings_barely_change_forecasts(harness_factory, features_version, hours, value):
    config = TASK.training_config.model_copy(update={"features_version": features_version})
    task, values, end = replace(TASK, training_config=config), TABLE.values.copy(), 23 * 24 + 13
    values[end - hours : end, 0] = value
    clean, faulty = (harness_factory(task=task, table=table) for table in (TABLE, replace(TABLE, values=values)))
    model, origins = clean.finalize(clean.initial_state), np.array([MONDAY + 25 * DAY + 10 * HOUR])
    np.testing.assert_allclose(faulty.forecast(model, origins), clean.forecast(model, origins), rtol=0.05)
    assert faulty.trainer.validation_reading_count < clean.trainer.validation_reading_count


def test_batch_norm_statistics_are_averaged_without_momentum(harness_factory):
    code = """
import torch
def build(sensor_count, horizon, shapes):
    return torch.nn.Sequential(torch.nn.BatchNorm1d(12, momentum=1), torch.nn.Linear(12, horizon))
def predict(model, inputs):
    return model(inputs["recent"] / 100)
def train(model, batches, learning_rate):
    for inputs, _ in batches:
        predict(model, inputs)
"""
    harness = harness_factory(code=code)
    state = harness.initial_state
    for round_number in range(3):
        state = state.apply_update(harness.train(state, None, round_number).update, None, TASK.training_config)
        variances = load(state.serialize_weights())["0.running_var"]
        assert ((variances > 0) & (variances < 0.01)).all()


def test_initial_weights_are_identical_across_cpu_features():
    script = """
import hashlib, runpy
from carpool_core.forecasting.features.builder import get_input_shapes
from carpool_core.worker.guest.portable_init import PortableUniformMode, torch
digest = hashlib.sha256()
for name in ("lstm", "gru", "paper"):
    torch.manual_seed(0)
    with PortableUniformMode():
        build = runpy.run_module(f"carpool_core.study.templates.{name}.model")["build"]
        for tensor in build(2, 4, get_input_shapes(900, "flow", 4, 2)).state_dict().values():
            digest.update(tensor.numpy())
print(digest.hexdigest())
"""
    environments = os.environ, os.environ | {"ATEN_CPU_CAPABILITY": "default"}
    assert len({subprocess.check_output([sys.executable, "-c", script], env=env) for env in environments}) == 1


def select_sensors(columns, keys):
    return replace(TABLE, values=TABLE.values[:, columns], sensor_ids=keys, positions=TABLE.positions[columns])


def test_parameters_are_reindexed_for_erased_added_or_reordered_sensors(harness_factory, model):
    reordered = harness_factory(table=select_sensors([3, 2, 1, 0], TABLE.sensor_ids[::-1]))
    np.testing.assert_allclose(reordered.forecast(model)[:, ::-1], harness_factory().forecast(model), rtol=1e-3)

    table = select_sensors([2, 0, 1], ("road-2", "new", "road-1"))
    harness = harness_factory(table=table)
    assert compute_test_mae(harness.forecast(model), table) < 1.3 * compute_test_mae(harness_factory().forecast(model))
    assert (
        SiteModel.from_bytes(harness.train(local_state=harness_factory().train().local_state).local_state).sensor_keys
        == table.sensor_ids
    )


def test_fine_tuning_that_increases_error_is_discarded(harness_factory):
    train_override = "def train(model, batches, rate):\n    model.decoder.output_projection.bias.data += {}\n"
    for offset in ("5", "float('nan')"):
        harness = harness_factory(code=LSTM_CODE + train_override.format(offset))
        site_model = SiteModel.from_bytes(harness.finalize(harness.initial_state))
        assert not site_model.parameters["shared/decoder.output_projection.bias"].any()


def test_final_model_reverts_to_best_weights_after_regression(harness_factory):
    harness = harness_factory(
        task=replace(TASK, training_config=TrainingConfig(**FAST_SETTINGS | {"fine_tune_steps": 0}))
    )
    regressed_state = harness.initial_state.apply_update(
        np.full(harness.initial_state.parameter_count, 0.5), 3.0, TASK.training_config
    )
    site_model = SiteModel.from_bytes(harness.finalize(regressed_state))
    assert not site_model.parameters["shared/decoder.output_projection.bias"].any()


def test_per_site_parameters_stay_local_and_persist_across_rounds(harness_factory):
    harness = harness_factory(code=LSTM_CODE + "PER_SITE = ('decoder.output_projection.bias',)\n")
    expected_shapes = dict(harness_factory().initial_state.shapes)
    del expected_shapes["decoder.output_projection.bias"]
    assert dict(harness.initial_state.shapes) == expected_shapes
    first = harness.train()
    assert harness.train(local_state=first.local_state).validation_error_sum != first.validation_error_sum


@pytest.mark.parametrize(
    ("appended_code", "code"),
    [
        ("def predict(model, inputs): return model(inputs) * float('nan')", "not_finite"),
        ("def predict(model, inputs): return model(inputs)[:, :1]", "shape"),
        ("def predict(model, inputs): return model(inputs).T", "shape"),
        ("def predict(model, inputs): return model(inputs).sum()", "shape"),
        ("def train(model, batches, rate): model.decoder.output_projection.bias.data /= 0", "not_finite"),
        ("def train(model, batches, rate): model.sensor_embedding.data /= 0", "not_finite"),
        ("def train(model, batches, rate): model.decoder.output_projection = nn.Linear(2, 2)", "shape"),
        ("def train(model, batches, rate): model.extra = nn.Linear(2, 2)", "shape"),
        ("def build(sensors, horizon, shapes): raise KeyError", "raised"),
        ("def (", "raised"),
        ("PER_SENSOR = ()", "shape"),
        ("PER_SENSOR += ('decoder.output_projection.bias',)", "shape"),
    ],
)
def test_faulty_model_raises_worker_error(harness_factory, appended_code, code):
    with pytest.raises(WorkerError) as error_info:
        harness_factory(code=LSTM_CODE + appended_code).train()
    assert error_info.value.code == code


def test_weights_models_and_readings_of_another_study_are_rejected(harness_factory, model):
    paper_harness = harness_factory(code=read_template("paper").decode())
    with pytest.raises(WorkerError):
        paper_harness.train(harness_factory().initial_state)
    with pytest.raises(CarpoolError, match="another model"):
        paper_harness.forecast(model)
    with pytest.raises(CarpoolError, match="cannot be read"):
        paper_harness.forecast(model[:-1])
    with pytest.raises(CarpoolError, match="speed"):
        harness_factory(table=replace(TABLE, measure="speed"))


def test_meta_device_works_in_a_worker(harness_factory):
    # The device name is not a literal, as when a library selects it.
    statements = """
device = torch.device("".join(["me", "ta"]))
assert nn.LSTM(2, 5, device=device)(torch.zeros(4, 2, device=device))[0].shape == (4, 5)
assert nn.TransformerEncoderLayer(8, 2, 16, device=device)(torch.zeros(3, 8, device=device)).shape == (3, 8)
"""
    assert harness_factory(code=LSTM_CODE + statements).train().update.any()


def test_trainer_module_does_not_import_torch():
    script = "import sys, carpool_core.worker.host.trainer; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
