"""The baseline of Lonare and Bhramaramba (2021): a plain LSTM over the recent readings, trained by SGD."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

RNN_SIZE = 64

type Inputs = dict[str, Tensor]


class Forecaster(nn.Module):
    """Projects the last hidden state of an LSTM to every step of the horizon."""

    def __init__(self, horizon: int) -> None:
        super().__init__()
        self.rnn = nn.LSTM(1, RNN_SIZE, batch_first=True)
        self.output_projection = nn.Linear(RNN_SIZE, horizon)

    def forward(self, inputs: Inputs) -> Tensor:
        """Return forecasts as [window, step], in the unit of the readings."""
        hidden_states, _ = self.rnn(inputs["recent"].unsqueeze(2))
        forecast: Tensor = inputs["centre"] + inputs["scale"] * self.output_projection(hidden_states[:, -1])
        return forecast


def build(sensor_count: int, horizon: int, shapes: dict[str, tuple[int, ...]]) -> nn.Module:
    """Return an untrained model. All of its parameters are shared."""
    return Forecaster(horizon)


def train(model: nn.Module, batches: Iterable[tuple[Inputs, Tensor]], learning_rate: float) -> None:
    """Take one SGD step per batch on the normalized mean absolute error. A missing target is NaN."""
    optimizer = torch.optim.SGD(model.parameters(), learning_rate)
    for inputs, targets in batches:
        observed = ~targets.isnan()
        errors = (model(inputs) - targets.nan_to_num()).abs() / inputs["scale"]
        optimizer.zero_grad()
        torch.autograd.backward((errors * observed).sum() / observed.sum())
        optimizer.step()


def predict(model: nn.Module, inputs: Inputs) -> Tensor:
    """Return forecasts as [window, step]."""
    forecast: Tensor = model(inputs)
    return forecast
