"""The module that the fork server preloads: imports torch once for all workers, and exports the executor."""

from carpool_core.forecasting.features.builder import get_input_shapes
from carpool_core.worker.guest.torch_patches import load_torch

load_torch()

import numpy.random  # noqa: F401  (NumPy imports it lazily, so each worker would)
import torch

from carpool_core.worker.guest.model_executor import ModelExecutor

__all__ = ["ModelExecutor", "warm_up"]


def warm_up() -> None:
    """Trigger torch's lazy imports by running one training step per layer and optimizer type."""
    torch.set_num_threads(1)
    for layer in (torch.nn.LSTM(2, 2), torch.nn.GRU(2, 2)):
        for optimizer in (torch.optim.AdamW(layer.parameters(), fused=True), torch.optim.SGD(layer.parameters())):
            optimizer.zero_grad()
            layer(torch.zeros(2, 2, 2))[0].sum().backward()
            optimizer.step()
    torch.manual_seed(0)
    get_input_shapes(300, "flow", 1)
