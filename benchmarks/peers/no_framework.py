"""The simulated study in a plain process pool: an approximate lower bound on any simulator's time."""

import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarks.peers import plaintext_study
from carpool_core.common.allocator import tune_allocator
from carpool_core.worker.host.trainer import EXECUTOR_MODULE


def main(directory: Path, site_count: int) -> None:
    tune_allocator()
    import_module(EXECUTOR_MODULE)  # import torch as carpool does, once, before forking
    initial_weights = plaintext_study.build_weights(directory)
    # Each site is assigned to one process, so that its data is prepared only once.
    fork_context = multiprocessing.get_context("fork")
    pools = [ProcessPoolExecutor(1, fork_context) for _ in range(min(os.process_cpu_count() or 1, site_count))]
    local_states: list[bytes | None] = [None] * site_count

    def run_on_sites(step: Callable[..., Any], state: bytes) -> list[Any]:
        futures = [
            pools[site_index % len(pools)].submit(step, directory, site_index, state, local_states[site_index])
            for site_index in range(site_count)
        ]
        return [future.result() for future in futures]

    def train_all(state: bytes) -> tuple[plaintext_study.SiteResponse, ...]:
        responses, local_states[:] = zip(*run_on_sites(plaintext_study.train_site, state), strict=True)
        return responses

    plaintext_study.run_study(
        directory, initial_weights, train_all, lambda state: run_on_sites(plaintext_study.finalize_site, state)
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
