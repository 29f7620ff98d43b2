"""Search the approved ranges for the settings with the lowest pooled validation error."""

import math
from statistics import fmean

from carpool_core.errors import CarpoolError
from carpool_core.study.messages import get_initial_state_id
from carpool_core.study.spec import SearchSpace
from carpool_orchestrator.models import Settings, TuningTrial
from carpool_orchestrator.study_store import OrchestratorStudyStore
from carpool_orchestrator.workflows.study_runner import StudyRunner


def get_search_space(store: OrchestratorStudyStore) -> SearchSpace:
    """Return the approved ranges. Raise CarpoolError if there are none or training has started."""
    search_space, run_state = store.spec.ranges, store.load_run_state()
    if search_space is None or not search_space.bounds:
        raise CarpoolError(
            f"The owners approved no ranges for {store}", "Add [ranges] to study.toml and submit it as a new study"
        )
    if run_state.rounds or run_state.phase != "open":
        raise CarpoolError(f"{store} has begun or ended its training", "Tune a study before `carpool study run`")
    return search_space


async def tune_hyperparameters(runner: StudyRunner) -> None:
    """Run the remaining trials, each a short run from the initial state. Training uses the best settings."""
    import optuna
    from optuna.distributions import BaseDistribution, FloatDistribution, IntDistribution

    space, spec, trials = get_search_space(runner.store), runner.store.spec, runner.run_state.trials
    distributions: dict[str, BaseDistribution] = {
        name: FloatDistribution(low, high, log=True)
        if name == "learning_rate"
        else IntDistribution(int(low), int(high), log=True)
        for name, (low, high) in space.bounds.items()
    }
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(seed=(spec.seed + len(trials)) % 2**32, n_startup_trials=4)
    search = optuna.create_study(sampler=sampler)
    for settings, error in ((trial.settings, trial.validation_error) for trial in trials):
        search.add_trial(
            optuna.trial.create_trial(params=settings, distributions=distributions, value=_to_objective(error))
        )
    if not trials:  # the spec's own settings are the baseline
        defaults = dict(spec.training) | dict(spec.selection)
        search.enqueue_trial({name: min(max(defaults[name], low), high) for name, (low, high) in space.bounds.items()})

    async with runner.dispatcher.subscribe():
        await runner.aggregator.wait_for_sites()
        while len(trials) < space.trials:
            trial = search.ask(distributions)
            error = await _run_trial(runner, space, trial.params, len(trials) + 1)
            search.tell(trial, _to_objective(error))
            trials = (*trials, TuningTrial(settings=trial.params, validation_error=error))
            runner.progress.update_run_state(trials=trials)


def _to_objective(error: float | None) -> float:
    return math.inf if error is None else error


async def _run_trial(runner: StudyRunner, space: SearchSpace, settings: Settings, number: int) -> float | None:
    """Return the validation error at the end of trial `number`, or None if it diverged or measured none."""
    state, errors, round_count = get_initial_state_id(runner.store.digest), list[float](), 0
    description = f"tuning: trial {number} of {space.trials}"
    while round_count < space.trial_rounds:
        if not runner.training.can_run_round():
            raise CarpoolError("Too many rounds failed, and the study has used its approved sums", "Submit a new study")
        epoch_config, _ = await runner.aggregator.wait_for_cohort(lambda ready, _: ready)
        if not epoch_config.release_limits.errors:
            cause = "A member's policy does not release errors, so nothing can be tuned"
            raise CarpoolError(cause, "Use `carpool study run`")
        has_next = round_count + 1 < space.trial_rounds
        if completed := await runner.training.run_round(state, settings, description, number, has_next=has_next):
            state, error, round_count = completed.state, completed.result.validation_error, round_count + 1
            if completed.has_diverged:
                return None
            if error is not None:
                errors.append(error)
            elif completed.has_validation and not errors:
                cause = "Too few sites have enough readings in the validation period"
                raise CarpoolError(cause, "Check the dates in study.toml")
    # Cohorts differ between rounds, so average the last third of the errors to reduce noise.
    return fmean(errors[-max(1, round_count // 3) :]) if errors else None
