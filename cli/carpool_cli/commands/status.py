"""`carpool status`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from carpool_cli import runtime
from carpool_cli.command_group import CommandGroup
from carpool_cli.options import DEFAULT_HOME, HomeOption, JsonOption, open_home
from carpool_cli.output import print_json, print_pairs
from carpool_core.common.text import format_count, format_timestamp

if TYPE_CHECKING:
    from carpool_datasite.monitoring.site_status import DatasetStatus, ModelStatus
    from carpool_datasite.monitoring.status import HomeStatus

app = CommandGroup()


@app.add_command("status", example="carpool status --json")
def show_status(as_json: JsonOption = False, home: HomeOption = DEFAULT_HOME) -> None:
    """Show whether this home is serving, its relay link, data freshness, models, drift and certificates."""
    from carpool_datasite.monitoring.status import collect_status

    status = runtime.run_coroutine(collect_status(open_home(home)))
    if as_json:
        print_json(status.model_dump(mode="json"))
    else:
        print_pairs(_describe_status(status))


def _describe_status(status: HomeStatus) -> Iterator[tuple[str, str]]:
    yield "Home", f"{status.name} ({status.role})"
    if status.started:
        since = f"since {format_timestamp(status.started)} (process {status.pid})"
        yield "Process", f"serving {since}" if status.responsive else f"unresponsive; running {since}"
    else:
        yield "Process", "a command is using the relay" if status.serving else "not serving"
    yield "Relay", f"{status.relay.state}: {status.relay.address}" if status.relay else "none joined"
    for name, expiry in status.certificates.items():
        yield "Certificate", f"{name}: valid until {format_timestamp(expiry)}"
    if status.role == "site":
        for label, texts in (
            ("Data", [_describe_dataset(dataset) for dataset in status.datasets or ()]),
            ("Model", [_describe_model(model) for model in status.models or ()]),
        ):
            yield from ((label, text) for text in texts or ["unknown" if status.datasets is None else "none"])
        yield "Studies", ", ".join(f"{count:,} {name}" for name, count in sorted(status.studies.items())) or "none"
    yield from (("Warning", warning) for warning in status.warnings)


def _describe_dataset(dataset: DatasetStatus) -> str:
    if (age := dataset.age_seconds) is None:
        return f"{dataset.name}: no readings"
    unit, length = ("day", 86_400) if abs(age) >= 172_800 else ("hour", 3600) if abs(age) >= 7200 else ("minute", 60)
    age_text = f"{format_count(abs(age) // length, unit)} {'ago' if age >= 0 else 'in the future'}"
    return f"{dataset.name}: latest reading {format_timestamp(dataset.latest)}, {age_text}"


def _describe_model(model: ModelStatus) -> str:
    text = f"{model.dataset}: {model.study} ({model.digest[:12]})"
    if model.mae is None:
        return f"{text}, drift not measured yet"
    test_text = "" if model.test_mae is None else f" (test {model.test_mae:.2f})"
    drift_text = f"drift in {' and '.join(model.drift)}" if model.drift else "no drift"
    return f"{text}, live MAE {model.mae:.2f}{test_text}, interval coverage {model.coverage:.0%}, {drift_text}"
