"""`carpool site models`, `promote`, `rollback` and `evaluate`."""

from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from carpool_cli import runtime
from carpool_cli.command_group import CommandGroup
from carpool_cli.options import DEFAULT_HOME, HomeOption, JsonOption, StudyArgument, build_option, open_site
from carpool_cli.output import print_json, print_notes, print_result, print_table
from carpool_core.common.text import format_count, format_number

if TYPE_CHECKING:
    from carpool_datasite.models.evaluation import Evaluation, ModelEvaluation
    from carpool_datasite.models.status import ModelInfo

app = CommandGroup()

_ByOption = Annotated[str, build_option("NAME", "Who decided, for the audit log.", False)]
_CommentOption = Annotated[str, build_option("TEXT", "Why, for the audit log.", False)]
_BASELINE_LABELS = {"persistence": "last value", "seasonal": "usual value"}


@app.add_command("models", example="carpool site models --json")
def show_models(
    dataset: Annotated[str | None, build_option("NAME", "Only this dataset's models.", "all")] = None,
    as_json: JsonOption = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """List this site's models: which is active for each dataset, its live error, and any drift."""
    from carpool_datasite.models.monitor import refresh_and_list_models

    models = runtime.run_coroutine(refresh_and_list_models(open_site(home), dataset))
    if as_json:
        print_json([model.model_dump(mode="json") for model in models])
    elif models:
        _print_models(models)
    else:
        print_result("No study has left a model yet.")


def _print_models(models: list[ModelInfo]) -> None:
    rows = [
        (model.dataset, _format_study(model), model.state, format_number(model.test_mae, 3), model.detail)
        for model in models
    ]
    print_table(["dataset", "study", "state", "test MAE", "detail"], rows, numeric_columns=["test MAE"])
    for model in models:
        if live := model.accuracy:
            verdict = f" Drift in {' and '.join(live.drift)}: check the sensors, or ask for a retrained model."
            print_result(
                f"{model.dataset}: live MAE {live.mae:.3f} {_format_period(live.start, live.end)}, and the 80% "
                f"interval held {live.coverage:.1%} of the readings.{verdict * bool(live.drift)}"
            )
    if len({model.dataset for model in models}) > 1 and (default := [m for m in models if m.is_default_dataset]):
        print_result(f"Without --dataset, `carpool site forecast` uses {default[0].dataset}.")


@app.add_command("promote", example="carpool site promote rush-hour")
def promote_study(
    study: StudyArgument,
    default_dataset: Annotated[
        bool, typer.Option("--default-dataset", help="Also forecast its dataset when --dataset is not given.")
    ] = False,
    by: _ByOption = "",
    comment: _CommentOption = "",
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Make a study's model the active one of its dataset, whatever its errors."""
    from carpool_datasite.approval.attribution import build_attribution
    from carpool_datasite.models.promotion import promote_model
    from carpool_datasite.models.registry import get_dataset_name

    site = open_site(home)
    store = runtime.run_coroutine(promote_model(site, study, build_attribution(by, comment), default_dataset))
    print_result(f"{store} is the active model of {get_dataset_name(site, store)}.")


@app.add_command("rollback", example="carpool site rollback --dataset flow")
def roll_back_study(
    dataset: Annotated[str | None, build_option("NAME", "Needed if several have an active model.", False)] = None,
    by: _ByOption = "",
    comment: _CommentOption = "",
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Return to the model that was active before the present one."""
    from carpool_datasite.approval.attribution import build_attribution
    from carpool_datasite.models.promotion import roll_back_model
    from carpool_datasite.models.registry import get_dataset_name

    site = open_site(home)
    store = roll_back_model(site, dataset, build_attribution(by, comment))
    print_result(f"{store} is the active model of {get_dataset_name(site, store)} again.")


@app.add_command("evaluate", example="carpool site evaluate --from 2026-03-01 --to 2026-03-07")
def evaluate_site_models(
    start: Annotated[
        str | None, typer.Option("--from", metavar="TIME", help="The first day or time. Default: the last week.")
    ] = None,
    end: Annotated[
        str | None, typer.Option("--to", metavar="TIME", help="The last day, or the time at which the period ends.")
    ] = None,
    dataset: Annotated[str | None, build_option("NAME", "The dataset.", "the one that `forecast` uses")] = None,
    study: Annotated[list[str] | None, build_option("NAME", "Repeat it for more.", "every model")] = None,
    as_json: JsonOption = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Score this site's models and the baselines on the same period."""
    from carpool_core.worker.host.model_server import run_with_fork_server
    from carpool_datasite.models.evaluation import evaluate_models, parse_bound

    site, period = open_site(home), (parse_bound(start, is_end=False), parse_bound(end, is_end=True))
    operation = run_with_fork_server(lambda server: evaluate_models(site, server, dataset, tuple(study or ()), *period))
    evaluation = runtime.run_coroutine(operation)
    if as_json:
        print_json(evaluation.model_dump(mode="json"))
        return
    _print_evaluation(evaluation)
    print_notes(evaluation.notes)


def _print_evaluation(evaluation: Evaluation) -> None:
    """Print one table for each unit, step and horizon, since errors are comparable only within those."""
    groups: dict[str, list[ModelEvaluation]] = {}
    for model in evaluation.models:
        task = f"{model.unit or 'speed'}, {format_count(model.horizon, 'step')} of {model.interval_minutes:g} min"
        groups.setdefault(task, []).append(model)
    for task, models in groups.items():
        labeled = [
            (_format_study(model) + suffix, model.errors.get(key))
            for model in models
            for key, suffix in (("federated", ", active" * model.active), ("local", ", local baseline"))
        ]
        labeled += [(label, models[0].errors.get(key)) for key, label in _BASELINE_LABELS.items()]
        rows = [
            (label, format_number(errors.mae, 3), format_number(errors.rmse, 3), format_number(errors.mape, 1))
            for label, errors in labeled
            if errors
        ]
        print_result(f"{evaluation.dataset} {_format_period(evaluation.start, evaluation.end)} ({task})")
        print_table(["model", "MAE", "RMSE", "MAPE %"], rows, numeric_columns=["MAE", "RMSE", "MAPE %"])


def _format_study(model: ModelInfo | ModelEvaluation) -> str:
    return f"{model.study} ({model.digest[:12]})"


def _format_period(start: datetime, end: datetime) -> str:
    return f"from {start:%Y-%m-%d %H:%M} to {end:%Y-%m-%d %H:%M}"
