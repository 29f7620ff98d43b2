"""The probe executor, for a fork server that preloads torch."""

import torch

from tests.unit.worker.probe_executor import ModelExecutor

__all__ = ["ModelExecutor", "warm_up"]


def warm_up():
    weight = torch.nn.Parameter(torch.ones(1))
    optimizer = torch.optim.Adam([weight])
    weight.sum().backward()
    optimizer.step()
