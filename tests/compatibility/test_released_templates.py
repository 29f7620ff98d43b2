"""The model.py templates of commit f8bf01a, and weights that were trained with them."""

import os
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load, save

from carpool_core.common.time import DAY, HOUR
from carpool_core.errors import CarpoolError
from carpool_core.forecasting.task import ForecastTask
from carpool_core.forecasting.training.global_state import GlobalModelState
from carpool_core.study.bundle import Study, compute_sha256
from carpool_core.study.messages import StateResponse, get_initial_state_id
from carpool_core.study.spec_writer import serialize_spec
from carpool_core.study.templates import TEMPLATES, match_template, migrate_weights, read_template
from carpool_core.transport.messages import RequestRefusedError
from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_core.worker.host.plaintext_training import train_plaintext
from carpool_core.worker.host.trainer import LocalTrainer, build_initial_weights
from carpool_datasite.home import SiteHome
from carpool_datasite.protocol.checkpoints import CheckpointStore
from carpool_orchestrator.authoring.drafts import AUTHOR_WORKER_LIMITS, WEIGHTS_FILE, StudyDraft, create_draft
from carpool_orchestrator.home import OrchestratorHome
from tests.compatibility.scenario import Cli
from tests.support.commands import CLI_PATH
from tests.unit.forecasting.factories import MONDAY, generate_table

RELEASED_PAPER_CODE = b'''\
"""The baseline of Lonare and Bhramaramba (2021): a plain LSTM over the latest readings, trained by SGD."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

WIDTH = 64

type Inputs = dict[str, Tensor]


class Forecaster(nn.Module):
    def __init__(self, horizon: int) -> None:
        super().__init__()
        self.memory = nn.LSTM(1, WIDTH, batch_first=True)
        self.leave = nn.Linear(WIDTH, horizon)

    def forward(self, inputs: Inputs) -> Tensor:
        states, _ = self.memory(inputs["recent"].unsqueeze(2))
        forecast: Tensor = inputs["centre"] + inputs["scale"] * self.leave(states[:, -1])
        return forecast


def build(sensors: int, horizon: int, shapes: dict[str, tuple[int, ...]]) -> nn.Module:
    return Forecaster(horizon)


def train(model: nn.Module, batches: Iterable[tuple[Inputs, Tensor]], learning_rate: float) -> None:
    optimizer = torch.optim.SGD(model.parameters(), learning_rate)
    for inputs, truth in batches:
        seen = ~truth.isnan()
        errors = (model(inputs) - truth.nan_to_num()).abs() / inputs["scale"]
        optimizer.zero_grad()
        torch.autograd.backward((errors * seen).sum() / seen.sum())
        optimizer.step()


def predict(model: nn.Module, inputs: Inputs) -> Tensor:
    forecast: Tensor = model(inputs)
    return forecast
'''
EDITED_CODE = read_template("paper") + b"# edited\n"


@pytest.fixture(scope="module")
def release_directory(tmp_path_factory):
    """The released homes and drafts. The study `finished` ran the released LSTM template."""
    directory = tmp_path_factory.mktemp("release")
    with tarfile.open(Path(__file__).with_name("f8bf01a") / "homes.tar.xz") as archive:
        archive.extractall(directory, filter="tar")
    return directory


@pytest.fixture(scope="module")
def released_draft(release_directory):
    """The draft of `finished`, with its final model as the pretrained weights."""
    draft = StudyDraft.from_directory(release_directory / "finished")
    return replace(draft, pretrained=(release_directory / "finished.safetensors").read_bytes())


@pytest.fixture(scope="module")
def paper_draft(released_draft):
    """A draft with weights that have the names and shapes of the released `paper` template."""
    horizon = released_draft.spec.data.horizon
    shapes = {"memory.weight_ih_l0": (256, 1), "memory.weight_hh_l0": (256, 64), "leave.weight": (horizon, 64)}
    shapes |= {"memory.bias_ih_l0": 256, "memory.bias_hh_l0": 256, "leave.bias": horizon}
    weights = save({name: np.full(shape, 0.5, np.float32) for name, shape in shapes.items()})
    return replace(released_draft, code_file=RELEASED_PAPER_CODE, pretrained=weights)


@pytest.fixture(scope="module")
def released_templates(released_draft):
    gru_code = released_draft.code_file.replace(b"An LSTM", b"A GRU").replace(b"nn.LSTM", b"nn.GRU")
    return {"lstm": released_draft.code_file, "gru": gru_code, "paper": RELEASED_PAPER_CODE}


@pytest.fixture
async def fork_server(fork_server_fd):
    fork_server = ForkServerClient.attach(os.dup(fork_server_fd))
    yield fork_server
    await fork_server.close()


@pytest.fixture
def orchestrator(release_directory, tmp_path):
    return OrchestratorHome(shutil.copytree(release_directory / "hub", tmp_path / "hub"))


@pytest.fixture
def site(release_directory, tmp_path):
    return SiteHome(shutil.copytree(release_directory / "city-cabs", tmp_path / "city-cabs"))


def build_continuation(released_draft, orchestrator, code):
    """Return a draft of `code` whose `start_from` is the study `finished`."""
    spec = released_draft.spec.replace(name="continued", start_from=orchestrator.find_study_store("finished").digest)
    return StudyDraft(code, serialize_spec(spec))


def import_initial_weights(site, study, content):
    """Return the weights of the initial checkpoint that `site` derives from `content`, also after a restart."""
    store, state_id = site.get_study_store(study.digest), get_initial_state_id(study.digest)
    checkpoint = CheckpointStore(store).import_state(study, state_id, StateResponse(content=content))
    assert CheckpointStore(store).find_checkpoint(study, state_id).state.digest == checkpoint.state.digest
    assert CheckpointStore(store).export_state(study, state_id).content == content
    return checkpoint.state.serialize_final_weights()


@pytest.mark.parametrize("name", TEMPLATES)
def test_released_and_current_templates_are_recognized_unless_edited(released_templates, name):
    for code in (released_templates[name], read_template(name)):
        assert (match_template(code), match_template(code + b"\n")) == (name, None)


async def test_paper_template_gives_the_released_weights_and_forecasts(fork_server):
    config = TEMPLATES["paper"].model_copy(update={"rounds": 2, "local_steps": 4, "fine_tune_steps": 2})
    task, table = ForecastTask(3, HOUR, "flow", MONDAY + 10 * DAY, MONDAY + 12 * DAY, config, 5), generate_table()
    weights, forecasts = [], []
    for code in (RELEASED_PAPER_CODE.decode(), read_template("paper").decode()):
        weights.append(await build_initial_weights(fork_server, code, task, AUTHOR_WORKER_LIMITS))
        trainer = await LocalTrainer.open(fork_server, code, task, table, AUTHOR_WORKER_LIMITS)
        (model,) = await train_plaintext([trainer], weights[-1], config)
        forecasts.append(await trainer.forecast(model, table.times[-24:]))
    assert weights[0] != migrate_weights(weights[0]) == weights[1]
    np.testing.assert_array_equal(*forecasts)


def test_migration_leaves_other_weights_unchanged(released_draft, paper_draft):
    migrated = migrate_weights(paper_draft.pretrained)
    custom = save(load(paper_draft.pretrained) | {"head.bias": np.zeros(1, np.float32)})
    for weights in (migrated, custom, released_draft.pretrained):
        assert migrate_weights(weights) == weights


@pytest.mark.parametrize("code", [read_template("paper"), EDITED_CODE], ids=["template", "edited"])
async def test_released_weights_file_is_migrated_on_submission(paper_draft, orchestrator, site, fork_server, code):
    store = await replace(paper_draft, code_file=code).submit(orchestrator, fork_server)
    weights = import_initial_weights(site, store.study, store.initial_weights_path.read_bytes())
    np.testing.assert_equal(load(weights), load(migrate_weights(paper_draft.pretrained)))
    assert (load(weights)["output_projection.bias"] == 0.5).all()


async def test_released_code_keeps_its_weights_file(released_draft, orchestrator, site, fork_server):
    store = await released_draft.submit(orchestrator, fork_server)
    assert store.study.start_digest == compute_sha256(released_draft.pretrained)
    weights = import_initial_weights(site, store.study, store.initial_weights_path.read_bytes())
    np.testing.assert_equal(load(weights), load(released_draft.pretrained))


async def test_released_weights_of_another_template_are_rejected(released_draft, fork_server):
    with pytest.raises(CarpoolError, match="lacks the names and shapes"):
        await replace(released_draft, code_file=read_template("gru")).build_initial_weights(fork_server)


async def test_start_from_continues_a_released_model(released_draft, orchestrator, site, fork_server, tmp_path):
    spec = create_draft(orchestrator, tmp_path / "continued", None, None, None, None, "finished")
    draft = StudyDraft.from_directory(tmp_path / "continued")
    assert (draft.code_file, spec.training.features_version) == (released_draft.code_file, 1)
    assert spec.data.horizon == released_draft.spec.data.horizon
    study = (await draft.submit(orchestrator, fork_server)).study
    base_state = CheckpointStore(site.get_study_store(study.spec.start_from)).latest.state
    weights = import_initial_weights(site, study, base_state.to_bytes())
    np.testing.assert_equal(load(weights), load(released_draft.pretrained))


async def test_start_from_with_another_model_is_rejected_on_submission(released_draft, orchestrator, fork_server):
    with pytest.raises(CarpoolError, match="has another size"):
        await build_continuation(released_draft, orchestrator, read_template("lstm")).submit(orchestrator, fork_server)


def test_start_digest_is_checked_before_migration(paper_draft, site):
    released, migrated = paper_draft.pretrained, migrate_weights(paper_draft.pretrained)
    study = Study(read_template("paper"), paper_draft.spec_file, compute_sha256(released))
    weights = import_initial_weights(site, study, released)
    assert GlobalModelState.from_weights(weights).digest == GlobalModelState.from_weights(migrated).digest
    with pytest.raises(RequestRefusedError):
        import_initial_weights(site, replace(study, start_digest=compute_sha256(migrated)), released)


@pytest.mark.parametrize(
    "command",
    [
        "study try draft --rounds 1 --home hub",
        "simulate data/flow.csv --sensors data/sensors.csv --measure flow --sites 3 --study draft --out results",
    ],
    ids=["try", "simulate"],
)
def test_commands_accept_a_released_weights_file(release_directory, released_draft, orchestrator, tmp_path, command):
    shutil.copytree(release_directory / "city" / "city-cabs", tmp_path / "data")
    draft_directory = shutil.copytree(release_directory / "finished", tmp_path / "draft")
    (draft_directory / WEIGHTS_FILE).write_bytes(released_draft.pretrained)
    Cli(CLI_PATH, tmp_path).run(command)
