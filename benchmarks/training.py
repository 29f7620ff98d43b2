"""Training windows per CPU second, against release 0.1.0: python -m benchmarks.training [--set NAME]

Each version trains one site with its own `lstm` template and recipe, on one thread. A round includes sampling the
windows, building their inputs, rebuilding the model and validating it. It needs this repository's git history.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from subprocess import PIPE

import numpy as np

from benchmarks.peers.environments import ROOT
from benchmarks.real_data import SET_OPTIONS, SITE_COUNTS, build_parser, read_dataset
from carpool.simulation.partitioning import partition_by_position
from carpool.simulation.study_builder import build_draft
from carpool_core.forecasting.training.config import TrainingConfig
from carpool_core.study.task_builder import build_task

type Trainer = subprocess.Popen[bytes]

_RELEASE_COMMIT = "f8bf01a"
_BLOCK_COUNT, _BLOCK_ROUNDS = 26, 3  # the versions alternate in short blocks, because a machine's speed drifts
_CURRENT_IMPORTS = """
from benchmarks.peers.plaintext_study import build_weights, train_site
from carpool_core.common.allocator import tune_allocator
from carpool_core.forecasting.training.global_state import GlobalModelState
create_state = GlobalModelState.from_weights
"""
_RELEASED_IMPORTS = """
from benchmarks.peers.plain_study import build as build_weights, train as train_site
from carpool_core.forecasting.state import ModelState
from carpool_core.party.memory import spare_the_allocator as tune_allocator
create_state = ModelState.start
"""
# It trains one round for each line of its input, and prints the CPU seconds. Each round samples other windows.
_TIMING_SCRIPT = """
import dataclasses, os, pathlib, sys, time
tune_allocator()  # as in a worker
directory, local_state = pathlib.Path(sys.argv[1]), None
state = create_state(build_weights(directory))
for round_count, _ in enumerate(sys.stdin):
    content = dataclasses.replace(state, **{sys.argv[2]: round_count}).to_bytes()
    start = time.process_time()
    _, local_state = train_site(directory, 0, content, local_state)
    print(time.process_time() - start, flush=True)
os._exit(0)  # at a normal exit, Triton's bindings print a page of warnings
"""


def start_trainer(source_directory: Path, imports: str, study_directory: Path, counter_name: str) -> Trainer:
    """Start a process that trains the study in `study_directory` with the code in `source_directory`."""
    command = [sys.executable, "-c", imports + _TIMING_SCRIPT, study_directory, counter_name]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.Popen(command, cwd=source_directory, env=environment, stdin=PIPE, stdout=PIPE, bufsize=0)


def measure_throughput(trainer: Trainer, config: TrainingConfig) -> float:
    """Return the windows per CPU second of the next `_BLOCK_ROUNDS` rounds of `trainer`, by their median."""
    trainer.stdin.write(b"\n" * _BLOCK_ROUNDS)
    seconds = statistics.median(float(trainer.stdout.readline()) for _ in range(_BLOCK_ROUNDS))
    return config.local_steps * config.batch_size / seconds


def main() -> None:
    arguments = build_parser(__doc__).parse_args()
    table = read_dataset(arguments.data, arguments.set)
    partition = partition_by_position(table, SITE_COUNTS[arguments.set], 0)
    draft = build_draft(table, partition, SET_OPTIONS[arguments.set], "training")
    site = table.select_sensors(next(iter(partition.sensors_by_site.values())))
    task = asdict(build_task(draft.spec, None))
    task = {name: task[name] for name in ("horizon", "interval", "measure", "validation_from", "test_from", "seed")}
    with tempfile.TemporaryDirectory() as temporary_directory:
        released = Path(temporary_directory)
        archive = subprocess.check_output(["git", "archive", _RELEASE_COMMIT], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=released, check=True)
        # The defaults are 0.1.0's recipe.
        released_code = (released / "carpool_core/study/templates/lstm/model.py").read_text()
        current_settings = {"training_config": draft.spec.training.model_dump()}
        for name, code, settings in (("old", released_code, {"recipe": {}}), ("new", draft.code, current_settings)):
            (directory := released / name).mkdir()
            np.savez(directory / "site-0.npz", times=site.times, values=site.values, positions=site.positions)
            (directory / "model.py").write_text(code)
            (directory / "task.json").write_text(json.dumps(task | settings))
        with (
            start_trainer(released, _RELEASED_IMPORTS, released / "old", "steps") as old,
            start_trainer(ROOT, _CURRENT_IMPORTS, released / "new", "round_count") as new,
        ):
            pairs = [
                (measure_throughput(old, TrainingConfig()), measure_throughput(new, draft.spec.training))
                for _ in range(_BLOCK_COUNT)
            ]
    before, now = map(statistics.median, zip(*pairs, strict=True))
    low, median, high = statistics.quantiles([now / before for before, now in pairs])
    print(f"windows per CPU second: 0.1.0 {before:,.0f}, now {now:,.0f}")
    print(f"ratio: median {median:.2f}, quartiles {low:.2f} and {high:.2f}")


if __name__ == "__main__":
    main()
