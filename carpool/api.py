"""The public functions `simulate` and `demo`."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from carpool.event_loop import AnyPath, run_sync
from carpool.progress import ProgressCallback, open_progress_callback
from carpool.simulation.inputs import SimulationInput, SimulationOptions
from carpool.simulation.runner import run_simulation
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers.options import ReadOptions

if TYPE_CHECKING:  # slow imports wait until `run_simulation` has started the fork server
    from carpool.frames import TableSource
    from carpool.simulation.results import Simulation
    from carpool_core.study.spec import Strategy
    from carpool_orchestrator.authoring.drafts import StudyDraft

DEMO_ROUNDS = 25
DEMO_COHORT_SIZE = 4  # of five sites, so that K-means has a choice


def simulate(
    readings: TableSource | Sequence[TableSource],
    *,
    out: AnyPath,
    sensors: TableSource | None = None,
    measure: Literal["flow", "speed"] | None = None,
    sites: int = 8,
    horizon: int | None = None,
    rounds: int | None = None,
    seed: int | None = None,
    study: AnyPath | None = None,
    strategy: Strategy | None = None,
    cohort_size: int | None = None,
    compare: bool = False,
    save_forecasts: bool = False,
    epsilon: float | None = None,
    holidays: str | None = None,
    read: ReadOptions | None = None,
    watch: ProgressCallback | None = None,
) -> Simulation:
    """Partition the sensors among `sites` local datasites, run one study and return its results.

    `readings` and `sensors` are files or DataFrames.
    Write every party's home, metrics.json and report.html to `out`, which must be missing or empty. `horizon`
    is in steps. `study` is a study directory that supplies the model and its settings. `compare` also trains
    a model on the pooled data. `epsilon` sets each site's `privacy.epsilon`, and `math.inf` turns the noise off.
    `holidays` names a calendar such as "AU-VIC". `watch` is called with each progress update, in place of the
    progress bar. Raise CarpoolError if the input is invalid or the study fails.
    """
    _check_seed(seed)
    read_options = replace(read or ReadOptions(), measure=measure or (read.measure if read else None))

    def load_input() -> SimulationInput:
        from carpool.frames import to_read_input, to_read_inputs
        from carpool.simulation.partitioning import check_site_count, partition_by_position
        from carpool_core.timeseries.importers.readings import read_readings

        check_site_count(sites)
        inputs, positions = to_read_inputs(readings), None if sensors is None else to_read_input(sensors)
        imported = read_readings(inputs, read_options, sensors_path=positions)
        return SimulationInput(imported.table, partition_by_position(imported.table, sites, seed or 0), imported.notes)

    directory = Path(study) if study else None
    options = SimulationOptions(
        directory, horizon, rounds, seed, strategy, cohort_size, compare, save_forecasts, epsilon, holidays
    )
    with open_progress_callback(watch) as callback:
        return run_sync(run_simulation(load_input, Path(out), options, callback))


def demo(out: AnyPath | None = None, *, seed: int = 0, watch: ProgressCallback | None = None) -> Simulation:
    """Run a study on synthetic data generated from `seed` and return its results.

    A second study is left pending at each site for its owner to review. `out` defaults to a new directory
    named carpool-demo or carpool-demo-N.
    """
    _check_seed(seed)

    def load_input() -> SimulationInput:
        from carpool.simulation.partitioning import SensorPartition
        from carpool_core.timeseries.synthetic import generate_synthetic_dataset

        table, sensors_by_site = generate_synthetic_dataset(seed)
        return SimulationInput(table, SensorPartition(sensors_by_site, "by their made-up owners"), is_synthetic=True)

    def build_second_draft(first_draft: StudyDraft) -> StudyDraft:
        from carpool_core.study.spec_writer import serialize_spec
        from carpool_core.study.templates import read_template
        from carpool_orchestrator.authoring.drafts import StudyDraft

        spec = first_draft.spec.replace(name="demo-gru", description="The demo again, with a GRU in place of the LSTM.")
        return StudyDraft(read_template("gru"), serialize_spec(spec))

    options = SimulationOptions(rounds=DEMO_ROUNDS, seed=seed, cohort_size=DEMO_COHORT_SIZE, save_forecasts=True)
    output_directory = Path(out) if out else _create_demo_directory()
    with open_progress_callback(watch) as callback:
        return run_sync(run_simulation(load_input, output_directory, options, callback, build_second_draft))


def _check_seed(seed: int | None) -> None:
    if seed is not None and not 0 <= seed < 2**32:
        raise CarpoolError(f"The seed {seed} is out of range", "Give --seed a whole number from 0 to 4294967295")


def _create_demo_directory() -> Path:
    """Create and return the first of carpool-demo, carpool-demo-2, ... that does not exist."""
    for number in count(1):
        directory = Path("carpool-demo" if number == 1 else f"carpool-demo-{number}")
        with suppress(FileExistsError):
            directory.mkdir()
            break
    return directory
