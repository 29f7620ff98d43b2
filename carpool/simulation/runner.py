"""Starts a simulation. The fork server imports torch while this process imports everything else."""

import resource
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from pathlib import Path
from typing import TYPE_CHECKING

from carpool.progress import Progress, ProgressCallback
from carpool.simulation.inputs import SimulationInput, SimulationOptions
from carpool_core.common.atomic_io import disable_fsync, require_empty_directory
from carpool_core.worker.host.model_server import open_fork_server

if TYPE_CHECKING:
    from carpool.simulation.results import Simulation
    from carpool_orchestrator.authoring.drafts import StudyDraft


async def run_simulation(
    load_input: Callable[[], SimulationInput],
    output_directory: Path,
    options: SimulationOptions,
    report_progress: ProgressCallback,
    build_second_draft: Callable[[StudyDraft], StudyDraft] | None = None,
) -> Simulation:
    """Run one study on `load_input()` and write the homes and results to `output_directory`.

    `build_second_draft`, if set, derives a second study, which is submitted and left pending at the sites.
    """
    require_empty_directory(output_directory)
    raise_open_file_limit()
    caller_context = copy_context()

    def report_to_caller(update: Progress) -> None:
        caller_context.run(report_progress, update)  # outside `disable_fsync`: the callback may write to a real home

    async with open_fork_server() as fork_server:
        from carpool.simulation.pipeline import run_pipeline

        with disable_fsync():  # an interrupted simulation is never resumed
            return await run_pipeline(
                load_input, output_directory, options, report_to_caller, build_second_draft, fork_server
            )


def raise_open_file_limit() -> None:
    """Raise the soft RLIMIT_NOFILE toward 10,240; each site needs about 12 file descriptors."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(10_240, hard) if hard > 0 else 10_240), hard))
