"""Study charts and labels shared by the reports and the console."""

from collections.abc import Mapping, Sequence

from markupsafe import Markup

from carpool_core.common.text import format_duration
from carpool_core.forecasting.metrics import MODEL_LABELS, ErrorMetrics
from carpool_core.reporting.axes import build_count_axis
from carpool_core.reporting.charts import LineSeries, render_line_chart
from carpool_core.study.spec import DataConfig


def plot_learning_curve(
    errors: Sequence[float | None], data_config: DataConfig, source: str = "private copies"
) -> Markup:
    """Plot validation error by round. A round evaluates its starting model, so `errors[0]` is untrained."""
    return render_line_chart(
        "Validation error by round",
        [LineSeries("validation error", "federated", range(len(errors)), errors)],
        build_count_axis(0, max(len(errors) - 1, 0)),
        x_label="rounds trained",
        y_label=f"{format_mae_label(data_config)}, on the {source}",
        from_zero=False,
    )


def plot_error_by_step(errors: Mapping[str, ErrorMetrics], data_config: DataConfig) -> Markup:
    """Plot test MAE against the lead time. The local and pooled models would lie under the federated one."""
    models = (model for model in ("federated", "persistence", "seasonal") if model in errors)
    maes_by_model = {model: errors[model].mae_by_step for model in models}
    return _plot_by_step("Test error by time ahead", maes_by_model, data_config, format_mae_label(data_config))


def plot_gain_by_step(errors: Mapping[str, ErrorMetrics], data_config: DataConfig) -> Markup:
    """Plot each trained model's gain over the local baseline against the lead time; empty without that baseline."""
    if "local" not in errors:
        return Markup()
    gains_by_model = {
        model: [
            100 * (1 - mae / local_mae) if local_mae and mae is not None else None
            for mae, local_mae in zip(errors[model].mae_by_step, errors["local"].mae_by_step, strict=True)
        ]
        for model in ("federated", "local", "pooled")
        if model in errors
    }
    y_label = "% less error than training alone"
    return _plot_by_step("Gain over training alone by time ahead", gains_by_model, data_config, y_label)


def _plot_by_step(
    title: str, values_by_model: Mapping[str, Sequence[float | None]], data_config: DataConfig, y_label: str
) -> Markup:
    in_hours = data_config.interval_minutes >= 60
    return render_line_chart(
        title,
        [
            LineSeries(MODEL_LABELS[model], model, range(1, len(values) + 1), values)
            for model, values in values_by_model.items()
        ],
        build_count_axis(1, data_config.horizon, data_config.interval_minutes / (60 if in_hours else 1)),
        x_label=f"{'hours' if in_hours else 'minutes'} ahead",
        y_label=y_label,
    )


def plot_daily_profile(means: Sequence[float | None], data_config: DataConfig) -> Markup:
    """Plot the mean reading by local hour."""
    return render_line_chart(
        "Mean reading by hour",
        [LineSeries("mean reading", "federated", range(len(means)), means)],
        build_count_axis(0, len(means) - 1),
        x_label="local hour",
        y_label=format_quantity_label(data_config.measure, data_config.unit, data_config.interval),
    )


def format_mae_label(data_config: DataConfig) -> str:
    """Return the axis label for MAE, with the dataset's unit if it has one."""
    return "mean absolute error" + (f", {data_config.unit}" if data_config.unit else "")


def compute_gain(errors: Mapping[str, ErrorMetrics], baseline: str) -> float | None:
    """Return 1 - federated MAE / `baseline` MAE, or None if either is missing or the latter is 0."""
    federated_mae, baseline_mae = (errors[model].mae if model in errors else None for model in ("federated", baseline))
    return 1 - federated_mae / baseline_mae if baseline_mae and federated_mae is not None else None


def describe_gain(errors: Mapping[str, ErrorMetrics]) -> str:
    """Return one sentence on the federated model's gain over the local baseline, or that it was not measured."""
    if (gain := compute_gain(errors, "local")) is None:
        return "The gain over training alone was not measured."
    maes = f"MAE {errors['federated'].mae:.3f} against {errors['local'].mae:.3f}"
    return (
        f"Training together gave {abs(gain):.1%} {'less' if gain >= 0 else 'more'} error than training alone ({maes})."
    )


def format_quantity_label(measure: str, unit: str, interval: int) -> str:
    """Return the axis label for a reading, such as "vehicles in 15 minutes"; `interval` is in seconds."""
    return f"vehicles in {format_duration(interval)}" if measure == "flow" else f"speed, {unit}".rstrip(", ")
