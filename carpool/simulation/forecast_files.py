"""Passes the test forecasts of a site's model build to the simulation, which need not compute them again."""

from collections.abc import Iterator

import numpy as np

from carpool_core.common.arrays import FloatArray, IntArray
from carpool_datasite.data.model_runtime import ModelRuntime
from carpool_datasite.study_store import SiteStudyStore

_FILE_PREFIX = "test-forecasts-"


def save_forecast_batch(runtime: ModelRuntime, origins: IntArray, forecasts: FloatArray) -> None:
    """Write `forecasts[origin, sensor, step]` to a file in the directory of the runtime's study."""
    path = runtime.study_store.directory / f"{_FILE_PREFIX}{origins[0]}.npz"
    np.savez(path, sensor_ids=runtime.table.sensor_ids, origins=origins, forecasts=forecasts)


def pop_forecast_batches(store: SiteStudyStore) -> Iterator[tuple[list[str], IntArray, FloatArray]]:
    """Yield the sensor ids, origins and forecasts of each saved batch, and delete its file."""
    for path in list(store.directory.glob(f"{_FILE_PREFIX}*.npz")):
        with np.load(path, allow_pickle=False) as batch:
            yield batch["sensor_ids"].tolist(), batch["origins"], batch["forecasts"]
        path.unlink()
