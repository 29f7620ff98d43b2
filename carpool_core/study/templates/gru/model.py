"""A GRU that forecasts one sensor from its recent readings, its reference days and its neighbors."""

import re
from collections.abc import Iterable

import torch
from torch import Tensor, nn

# These parameters have one row per sensor, and never leave the site.
PER_SENSOR = ("sensor_embedding", "neighbor_weights")

EMBEDDING_SIZE = 16
ATTENTION_HEADS = 4  # weighted means of the sensor's reference days
NEIGHBOR_HEADS = 3  # weighted sums of the sensor's neighbors
PATCH_COUNT = 3  # time steps of the recurrent layer, each of several readings
RNN_SIZE = 16
MLP_SIZE = 48
BASIS_COUNT = 9  # curves over the horizon, whose weighted sum is the forecast's residual
# Adam's step size is about equal for all parameters. This factor raises it for the attention, neighbor and
# embedding parameters, which would otherwise train too slowly.
PARAMETER_GAIN = 4
# The counts and their seasonal mean enter with this gain, so that training fits the residuals first.
FLOW_LEVEL_GAIN = 0.25
ANALOG_OFFSET = 2  # added to readings, in their unit, so that the ratio of two small counts stays near 1
MOMENTUM = 0.6  # low, because a round has few steps and the server optimizer has its own momentum
# A site with few sensors meets each window many times, so its weight decay is higher.
MIN_WEIGHT_DECAY, MAX_WEIGHT_DECAY, SINGLE_SENSOR_WEIGHT_DECAY = 0.1, 0.3, 0.6
MATRIX_STEP_SIZE = 0.4  # the root mean square of an orthogonalized step, relative to the learning rate
# The standard deviation of the logarithm of the factor in `augment_batch`. Free flow bounds speeds, so they scale less.
FLOW_AMPLITUDE_SPREAD, SPEED_AMPLITUDE_SPREAD = 0.5, 0.3
# Up to half of those factors are negative. Real residuals are not symmetric, so the rate falls with the learning rate.
FLIP_RATE_PER_LEARNING_RATE = 50
DAY_DROPOUT_RATE = 0.25
FLOW_LOSS_SMOOTHING = 0.25  # the error, in typical deviations, below which the loss of a count is about quadratic
SPEED_CENTER, SPEED_SCALE = 55, 10  # the `centre` and `scale` inputs of every speed window, and of no count window

type Inputs = dict[str, Tensor]


def is_speed(inputs: Inputs) -> bool:
    """Return whether `inputs` are of speeds, and not of counts."""
    return bool(((inputs["centre"] == SPEED_CENTER) & (inputs["scale"] == SPEED_SCALE)).all())


@torch.no_grad()
def fit_reference_days(inputs: Inputs) -> tuple[Tensor, Tensor]:
    """Return the factor that rescales each reference day to the latest counts, as [window, 1, day], and two distances.

    These are the day's error after rescaling, and the size of the rescaling.
    """
    lookback, offset = inputs["recent"].shape[1], ANALOG_OFFSET / inputs["scale"]
    bias = inputs["centre"] / inputs["scale"] + offset  # a ratio needs uncentered values
    recent = (inputs["recent"] + bias).clamp_(min=offset)
    days = inputs["days"][:, :, :lookback].mT.contiguous()  # as [window, step, day], the operations below are faster
    days.add_((inputs["usual"][:, :lookback] + bias)[:, :, None]).clamp_(min=offset[:, None])
    recency = torch.linspace(0.2, 1, lookback) ** 2
    level_weights = recency**2 * inputs["seen"] + 1e-4
    level_weights /= (level_weights * recent).sum(1, keepdim=True)
    factors = level_weights[:, None].bmm(days).reciprocal_().clamp_(0.3, 3)
    error_weights = recency / recency.sum() / inputs["step_scale"][:, :lookback]
    errors = error_weights[:, None].bmm(days.mul_(factors).sub_(recent[:, :, None]).abs_())
    return factors, torch.cat([errors.add_(1e-3).sqrt_(), factors.log().abs_()], 1)


def compute_attention(queries: Tensor, traits: Tensor, distances: Tensor) -> Tensor:
    """Return the weights of the reference days as [window, head, day], for `queries` as [window, head, feature]."""
    # Days without readings get no attention. A model that trained on under four weeks would otherwise rely on them,
    # and fail once the history is complete.
    return (-1e4 * (traits[:, :1] == 0)).baddbmm(queries, torch.cat([traits, distances], 1)).softmax(2)


def create_zero_layer(input_size: int, output_size: int, *, bias: bool = True) -> nn.Linear:
    """Return a linear layer whose output is zero until it is trained."""
    layer = nn.Linear(input_size, output_size, bias)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class AnalogAttention(nn.Module):
    """Averages the reference days that best match the latest readings, each multiplied by its own factor.

    A day that is quieter or busier than any in the sensor's history thus still has days of its shape to follow.
    """

    def __init__(self, trait_count: int) -> None:
        super().__init__()
        # Initially it prefers complete days of the same day type at small distances.
        self.query = nn.Parameter(torch.tensor([1, 0.5, *[0] * (trait_count - 2), -2, -0.5]))
        # This term depends on the readings, so on an unusual day the query can select days of another type.
        self.query_projection = create_zero_layer(RNN_SIZE, trait_count + 2)

    def forward(self, inputs: Inputs, encoding: Tensor, factors: Tensor, distances: Tensor) -> tuple[Tensor, ...]:
        """Return the analog's residuals, their correction by its ratio to the latest reading, and its `distances`."""
        query = PARAMETER_GAIN * (self.query + self.query_projection(encoding))
        attention = compute_attention(query[:, None], inputs["day_traits"], distances)
        weights, offset = attention * factors, ANALOG_OFFSET / inputs["scale"]
        bias, lookback = inputs["centre"] / inputs["scale"] + offset, inputs["recent"].shape[1]
        mean = inputs["usual"] + bias
        analog = weights.bmm(inputs["days"])[:, 0].addcmul(weights.sum(2), mean.detach())
        ratio = (inputs["recent"][:, -1:] + bias) / analog[:, lookback - 1 : lookback].clamp(min=offset)
        correction = (ratio.clamp(0.3, 2) - 1) * (analog[:, lookback:] - offset)
        return analog - mean, correction, (attention * distances).sum(2)


class Decoder(nn.Module):
    """A gated residual MLP from the context features to the weight of each basis at each step."""

    def __init__(self, context_size: int, calendar_size: int, modulation_size: int, horizon: int) -> None:
        super().__init__()
        self.input_projection = nn.Linear(context_size, MLP_SIZE)
        self.input_gate = nn.Linear(context_size, MLP_SIZE)
        self.calendar_projection = create_zero_layer(calendar_size, MLP_SIZE, bias=False)
        self.modulation = create_zero_layer(modulation_size, MLP_SIZE + BASIS_COUNT, bias=False)
        self.residual_mlp = nn.Sequential(
            nn.SiLU(), nn.Linear(MLP_SIZE, MLP_SIZE), nn.SiLU(), nn.Linear(MLP_SIZE, MLP_SIZE)
        )
        self.output_projection = create_zero_layer(MLP_SIZE, BASIS_COUNT * horizon)

    def forward(self, context: Tensor, calendar: Tensor, modulation: Tensor) -> Tensor:
        """Return the weights as [window, basis, step]. `modulation` sets a gain for each hidden unit and basis."""
        hidden_gains, basis_gains = (1 + self.modulation(modulation)).tensor_split([MLP_SIZE], 1)
        hidden = self.input_projection(context) * hidden_gains + self.calendar_projection(calendar)
        hidden = 2 * self.input_gate(context).sigmoid() * hidden
        outputs = self.output_projection(nn.functional.silu(hidden + self.residual_mlp(hidden)))
        weights: Tensor = outputs.view(len(context), BASIS_COUNT, -1) * basis_gains[:, :, None]
        return weights


class Forecaster(nn.Module):
    """Encodes the recent readings with an RNN, and predicts every step of the horizon at once."""

    def __init__(self, sensor_count: int, horizon: int, shapes: dict[str, tuple[int, ...]]) -> None:
        super().__init__()
        (neighbor_count, lookback), trait_count = shapes["neighbours"], shapes["day_traits"][0]
        self.sensor_embedding = nn.Parameter(torch.zeros(sensor_count, EMBEDDING_SIZE))
        # A neighbor's weight is a shared weight for its correlation rank plus a per-sensor offset.
        self.neighbor_weights = nn.Parameter(torch.zeros(sensor_count, NEIGHBOR_HEADS, neighbor_count))
        self.rank_weights = nn.Parameter(torch.eye(NEIGHBOR_HEADS, neighbor_count) / 8)
        # Initially every head prefers complete days of the same day type. Heads 1, 2 and 3 also prefer the same
        # weekday, the latest days and the most similar days, respectively.
        queries = torch.zeros(ATTENTION_HEADS, trait_count + 2)
        queries[:, :2] = 1
        queries[1, 2], queries[2, 3], queries[3, 5] = 0.5, 0.7, -1.5
        self.attention_queries = nn.Parameter(queries)
        channel_count = 6 + ATTENTION_HEADS + 2 * NEIGHBOR_HEADS
        self.rnn = nn.GRU(channel_count * lookback // PATCH_COUNT, RNN_SIZE)
        self.analog_attention = AnalogAttention(trait_count)
        # The sizes of the context features that describe the horizon and the origin.
        horizon_size = (5 + ATTENTION_HEADS) * horizon
        (clock_size,), (weekday_count,) = shapes["clock"], shapes["weekday"]
        origin_size = (2 + NEIGHBOR_HEADS) * shapes["drift"][1] + clock_size + weekday_count + 6
        context_size = RNN_SIZE + EMBEDDING_SIZE + horizon_size + origin_size + 2 * channel_count
        # These and the decoder's calendar weights start at zero: a holiday is a Sunday until training shows otherwise.
        self.holiday_shares = nn.Parameter(torch.zeros(2))
        self.decoder = Decoder(context_size, 4 * clock_size + 4, EMBEDDING_SIZE + clock_size, horizon)

    def shift_holiday_mean(self, inputs: Inputs) -> Inputs:
        """Move the seasonal mean of a holiday on a weekday toward the sensor's own working days and Saturdays."""
        if not inputs["weekday_holiday"].any():
            return inputs
        traits = inputs["day_traits"]
        is_sunday, is_saturday = traits[:, 7], traits[:, 9]
        day_types = torch.stack([1 - is_sunday - is_saturday, is_saturday], 1) * traits[:, :1].sign()
        type_means = (day_types / day_types.sum(2, keepdim=True).clamp_(min=1)).bmm(inputs["days"])
        shares = inputs["weekday_holiday"] / inputs.get("factor", 1) * self.holiday_shares  # training sets `factor`
        shift = (shares[:, :, None] * type_means).sum(1)
        site_residual = inputs["site"] - (shift / inputs["step_scale"])[:, : inputs["site"].shape[1]]
        return inputs | {"usual": inputs["usual"] + shift, "site": site_residual}

    def forward(self, inputs: Inputs) -> Tensor:
        """Return forecasts as [window, step], in the unit of the readings."""
        if "holiday" not in inputs:  # `features_version = 1`
            zeros, ones = torch.zeros_like(inputs["scale"]), torch.ones_like(inputs["usual"])
            inputs = inputs | {"holiday": zeros.expand(-1, 3), "weekday_holiday": zeros, "step_scale": ones}
        inputs = self.shift_holiday_mean(inputs)
        recent, days, traits, sensors = inputs["recent"], inputs["days"], inputs["day_traits"], inputs["sensor"]
        batch_size, lookback = recent.shape
        latest, residual = recent[:, -1:], recent - inputs["usual"][:, :lookback]
        seasonal_mean = inputs["usual"][:, lookback:]
        # A mean over few days is noisy, and its second difference lets the model smooth it.
        curvature = inputs["usual"].diff(2) * inputs.get("factor", 1)
        curvature = torch.cat([curvature[:, :1], curvature, -curvature[:, -1:]], 1).tanh()
        past_curvature, future_curvature = curvature.tensor_split([lookback], 1)
        step_scale = inputs["step_scale"]
        past_scale, future_scale = step_scale.tensor_split([lookback], 1)
        # Two more traits of each day: its distance from the latest three readings, and from the future seasonal mean.
        deviations = (days - nn.functional.pad(residual.detach(), (0, seasonal_mean.shape[1]))[:, None]).abs_()
        step_weights = torch.zeros(2, days.shape[2])
        step_weights[0, lookback - 3 : lookback], step_weights[1, lookback:] = 1 / 3, 1 / seasonal_mean.shape[1]
        distances = (step_weights / step_scale[:, None]).bmm(deviations.mT).add_(1e-3).sqrt_()
        queries = PARAMETER_GAIN * self.attention_queries
        attention = compute_attention(queries.expand(batch_size, -1, -1), traits, distances)
        attended = attention.bmm(days)
        attended_past, attended_future = (attended / step_scale[:, None]).tensor_split([lookback], 2)
        neighbor_weights = PARAMETER_GAIN * (self.rank_weights + self.neighbor_weights).index_select(0, sensors)
        # One wide batched product is much faster than three narrow ones.
        neighbors = torch.cat([inputs["neighbours"], inputs["neighbour_departures"], 2 * inputs["drift"][:, 2:]], 2)
        *neighbor_channels, neighbor_drift = torch.split(neighbor_weights.bmm(neighbors), lookback, 2)

        # Free-flowing traffic varies by a small fraction of the scale. This channel resolves that variation.
        detail = (4 * (recent - recent[:, -3:].mean(1, keepdim=True))).tanh()
        has_speeds = is_speed(inputs)
        level_gain = 1 if has_speeds else FLOW_LEVEL_GAIN
        own_channels = torch.stack(
            [level_gain * recent, residual / past_scale, inputs["seen"] - 1, inputs["site"], detail, past_curvature], 1
        )
        channels = torch.cat([own_channels, attended_past, *neighbor_channels], 1).mT.contiguous()
        previous_channels, latest_channels = channels[:, -2:].unbind(1)
        encoding = self.rnn(channels.view(batch_size, PATCH_COUNT, -1).transpose(0, 1))[0][-1]
        # Free flow bounds speeds, so their days do not differ by a factor.
        day_fit = (torch.ones(1), distances) if has_speeds else fit_reference_days(inputs)
        analog, analog_correction, analog_distances = self.analog_attention(inputs, encoding, *day_fit)

        embedding = (PARAMETER_GAIN * self.sensor_embedding).index_select(0, sensors)
        spread = attention.detach()[:, :: ATTENTION_HEADS - 1].bmm(deviations)[:, :, lookback:]
        context_groups = [
            encoding,
            embedding,
            level_gain * seasonal_mean,
            future_curvature,
            attended_future,
            analog[:, lookback - 2 :],
            analog_distances,
            spread,
            2 * inputs["drift"][:, :2],
            neighbor_drift,
            latest_channels,
            latest_channels - previous_channels,
            *(inputs[name] for name in ("level", "support", "clock", "weekday")),
        ]
        context = torch.cat([features.flatten(1) for features in context_groups], 1)
        # Friday to Monday each get a daily curve of their own.
        weekday_clock = inputs["weekday"].roll(3, 1)[:, :4, None] * inputs["clock"][:, None]
        calendar = torch.cat([weekday_clock.flatten(1), inputs["holiday"], inputs["weekday_holiday"]], 1)
        weights = self.decoder(context, calendar, torch.cat([embedding, inputs["clock"]], 1))

        carried_residual = residual[:, -1:] / past_scale[:, -1:] * future_scale
        jump = (4 * (latest - recent[:, -4:].mean(1, keepdim=True))).tanh().expand_as(seasonal_mean)
        curves = [future_scale, latest - seasonal_mean, carried_residual, jump, future_curvature]
        curves += [analog[:, lookback:], analog_correction]
        bases = torch.cat([torch.stack(curves, 1), attended[:, 1::2, lookback:]], 1)
        forecast = seasonal_mean + carried_residual / 2 + (weights * bases).sum(1)
        return inputs["centre"].addcmul(inputs["scale"], forecast)


def build(sensor_count: int, horizon: int, shapes: dict[str, tuple[int, ...]]) -> nn.Module:
    """Return an untrained model. `shapes` has the shape of each input for one window."""
    return Forecaster(sensor_count, horizon, shapes)


def orthogonalize(matrix: Tensor) -> Tensor:
    """Return `matrix` with its singular values moved toward each other by Newton-Schulz iterations, at unit norm."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    matrix = matrix / matrix.norm().clamp_(min=1e-12)
    for _ in range(3):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445)
    return matrix.div_(matrix.norm().clamp_(min=1e-12))


def augment_batch(inputs: Inputs, targets: Tensor, flip_rate: float) -> tuple[Inputs, Tensor, Tensor]:
    """Return `inputs` and `targets` with each window's residuals multiplied by a random factor, and its magnitude.

    The factor is negative with probability `flip_rate`, except on a weekday holiday, whose residuals have a pattern.
    Some reference days are hidden too. The model thus meets more unusual days than its training period has.
    """
    spread = SPEED_AMPLITUDE_SPREAD if is_speed(inputs) else FLOW_AMPLITUDE_SPREAD
    magnitude = torch.empty_like(inputs["scale"]).log_normal_(0, spread)
    factor = magnitude.where(torch.rand_like(magnitude) + inputs.get("weekday_holiday", 0) > flip_rate, -magnitude)
    past_mean, future_mean = inputs["usual"].tensor_split([inputs["recent"].shape[1]], 1)
    traits = inputs["day_traits"] * (torch.rand_like(inputs["day_traits"][:, :1]) > DAY_DROPOUT_RATE)
    traits[:, 5] *= magnitude.sqrt()  # the two dissimilarities to the current day
    traits[:, 6] *= magnitude
    changes = {name: inputs[name] * factor[:, None] for name in ("days", "neighbour_departures", "drift")}
    changes |= {"recent": past_mean.lerp(inputs["recent"], factor), "site": inputs["site"] * factor}
    targets = inputs["centre"].addcmul(inputs["scale"], future_mean).lerp(targets, factor)
    return inputs | changes | {"day_traits": traits, "factor": factor}, targets, magnitude


def compute_loss(forecasts: Tensor, targets: Tensor, inputs: Inputs, magnitude: Tensor) -> Tensor:
    """Return a weighted mean absolute error, in which each window's `magnitude` cancels. A missing target is NaN."""
    errors, weights = forecasts - targets.nan_to_num(), ~targets.isnan() / magnitude
    if is_speed(inputs):
        losses = errors.abs()  # their errors are skewed, so smoothing would bias the forecast
    else:
        # Smoothing lowers the gradient's variance, and the weights keep the busiest hours from dominating it.
        deviations = inputs["scale"] * inputs.get("step_scale", torch.ones(1, 1))[:, -targets.shape[1] :]
        losses = errors.hypot(FLOW_LOSS_SMOOTHING * magnitude * deviations)
        weights = weights * deviations.rsqrt()
    return (losses * (weights / weights.sum())).sum()


def train(model: nn.Module, batches: Iterable[tuple[Inputs, Tensor]], learning_rate: float) -> None:
    """Take one step per batch on `compute_loss`.

    The hidden layers' matrices take Muon steps (orthogonalized momentum), and all other parameters AdamW steps.
    """
    parameters = dict(model.named_parameters())
    names = [name for name in parameters if re.search(r"(rnn|input|residual).*weight", name)]
    matrices = [parameters.pop(name) for name in names]
    momenta = [torch.zeros_like(matrix) for matrix in matrices]
    betas, sensor_count = (MOMENTUM, 0.999), len(parameters["sensor_embedding"])
    weight_decay = min(max(SINGLE_SENSOR_WEIGHT_DECAY / sensor_count, MIN_WEIGHT_DECAY), MAX_WEIGHT_DECAY)
    adam = torch.optim.AdamW(parameters.values(), learning_rate, betas, weight_decay=weight_decay, fused=True)
    for batch in batches:
        inputs, targets, magnitude = augment_batch(*batch, min(0.5, FLIP_RATE_PER_LEARNING_RATE * learning_rate))
        loss = compute_loss(model(inputs), targets, inputs, magnitude)
        model.zero_grad()
        torch.autograd.backward(loss)
        adam.step()
        with torch.no_grad():
            for matrix, momentum in zip(matrices, momenta, strict=True):
                assert matrix.grad is not None
                step = orthogonalize(torch.add(matrix.grad, momentum, alpha=MOMENTUM, out=momentum))
                step_size = learning_rate * MATRIX_STEP_SIZE * matrix.numel() ** 0.5
                matrix.add_(matrix, alpha=-learning_rate * weight_decay).sub_(step, alpha=step_size)


def predict(model: nn.Module, inputs: Inputs) -> Tensor:
    """Return forecasts as [window, step]."""
    forecast: Tensor = model(inputs)
    return forecast
