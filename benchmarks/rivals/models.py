"""Runs one rival in its own environment: models.py (chronos | lightgbm) INPUT.npz OUTPUT.npz"""

import sys
import time
from collections.abc import Mapping

import numpy as np


def run_chronos(arrays: Mapping[str, np.ndarray]) -> tuple[np.ndarray, float]:
    """Return the median forecasts for `contexts` as [window, step], and their CPU seconds."""
    import torch
    from chronos import Chronos2Pipeline

    torch.set_num_threads(1)
    pipeline = Chronos2Pipeline.from_pretrained("amazon/chronos-2", device_map="cpu")
    contexts, start = torch.from_numpy(arrays["contexts"])[:, None], time.process_time()
    quantiles, _ = pipeline.predict_quantiles(contexts, int(arrays["horizon"]), quantile_levels=[0.5], batch_size=16)
    return torch.cat(quantiles)[:, :, 0].numpy(), time.process_time() - start


def run_lightgbm(arrays: Mapping[str, np.ndarray]) -> tuple[np.ndarray, float]:
    """Train on the absolute error. Return the predictions for `test_features`, and their CPU seconds."""
    import lightgbm

    fit, validation = (
        lightgbm.Dataset(arrays[f"{name}_features"], arrays[f"{name}_labels"], weight=arrays[f"{name}_weights"])
        for name in ("fit", "validation")
    )
    parameters = {
        "objective": "l1",
        "learning_rate": 0.05,
        "num_leaves": 63,
        "min_data_in_leaf": 50,
        "feature_fraction": 0.3,
        "max_bin": 63,
        "num_threads": 1,
        "seed": 0,
        "verbose": -1,
    }
    booster = lightgbm.train(
        parameters, fit, 2_000, [validation], callbacks=[lightgbm.early_stopping(50, verbose=False)]
    )
    features, start = arrays["test_features"], time.process_time()
    return booster.predict(features, num_threads=1), time.process_time() - start


if __name__ == "__main__":
    rival, input_path, output_path = sys.argv[1:]
    forecasts, cpu_seconds = {"chronos": run_chronos, "lightgbm": run_lightgbm}[rival](np.load(input_path))
    np.savez(output_path, forecasts=forecasts, cpu_seconds=cpu_seconds)
