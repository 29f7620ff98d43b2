"""Pruning follows the local worker, so no later study may depend on it."""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from carpool_core.forecasting.training import tensors
from carpool_core.forecasting.training.global_state import GlobalModelState
from carpool_core.study.messages import get_initial_state_id
from carpool_datasite.protocol.checkpoint_pruning import prune_checkpoints
from carpool_datasite.protocol.checkpoints import Checkpoint, CheckpointStore
from carpool_datasite.protocol.state_transfer import StateMissing, get_checkpoint


def create_store(directory, **fields):
    (directory / "states").mkdir(parents=True)
    paths = {name: directory / name for name in ("local_parameters_path", "receipt_path", "model_path")}
    return SimpleNamespace(checkpoint_directory=directory / "states", **paths, **fields)


@pytest.mark.parametrize("is_model_built", [False, True])
def test_later_study_reuses_only_the_final_state(tmp_path, is_model_built):
    previous, final = (
        Checkpoint(number, GlobalModelState.from_weights(tensors.write_arrays({"w": np.float32([number])})))
        for number in (1, 2)
    )
    progress = SimpleNamespace(rounds=2, finalized_state=final.state.digest.hex())
    grant = None, SimpleNamespace(digest="a" * 64)
    base = create_store(tmp_path / "base", digest="a" * 64, load_progress=lambda: progress, load_grant=lambda: grant)
    CheckpointStore(base).add_checkpoint(previous, None)
    CheckpointStore(base).add_checkpoint(final, previous)
    base.receipt_path.touch()
    if is_model_built:
        base.model_path.touch()
    prune_checkpoints(base)
    assert len(list(base.checkpoint_directory.iterdir())) == (1 if is_model_built else 2)

    def start_study(checkpoint):
        spec, digest = SimpleNamespace(has_model=True, start_from=base.digest), checkpoint.state.digest.hex()
        study = SimpleNamespace(digest="b" * 64, spec=spec, start_digest=digest, code_file=b"")
        site, checkpoints = Mock(get_study_store=lambda _: base), CheckpointStore(create_store(tmp_path / digest))
        context = SimpleNamespace(site=site, checkpoints=checkpoints, roster=())
        return get_checkpoint(context, study, get_initial_state_id(study.digest), ())

    assert start_study(final).round == 0
    with pytest.raises(StateMissing):
        start_study(previous)
