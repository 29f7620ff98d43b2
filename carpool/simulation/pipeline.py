"""Runs a complete study with every party on one machine, from the input table to the report."""

from collections.abc import Callable
from functools import reduce
from operator import add
from pathlib import Path

from carpool.progress import Progress, ProgressCallback
from carpool.simulation.evaluation import SimulationEvaluator
from carpool.simulation.inputs import SimulationInput, SimulationOptions
from carpool.simulation.local_federation import LocalFederation
from carpool.simulation.report import write_report
from carpool.simulation.results import Simulation, SiteResult
from carpool.simulation.site_policy import build_policy_overrides, build_privacy_parameters
from carpool.simulation.site_processes import start_site_processes
from carpool.simulation.study_builder import build_draft
from carpool_core.common.arrays import FloatArray
from carpool_core.common.atomic_io import require_empty_directory
from carpool_core.forecasting.holiday_calendar import describe_holidays
from carpool_core.forecasting.metrics import MODEL_LABELS, ErrorMetrics, ErrorSums, find_test_origins
from carpool_core.study.bundle import Study, compute_sha256
from carpool_core.study.task_builder import build_task
from carpool_core.syft_adapter.channel import preload_syft
from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_datasite.approval.starting_weights import verify_weights
from carpool_datasite.models.results import load_results
from carpool_orchestrator.authoring.drafts import StudyDraft
from carpool_orchestrator.connection import OrchestratorConnection
from carpool_orchestrator.models import RunActivity, RunState
from carpool_orchestrator.study_store import OrchestratorStudyStore


async def run_pipeline(
    load_input: Callable[[], SimulationInput],
    output_directory: Path,
    options: SimulationOptions,
    report_progress: ProgressCallback,
    build_second_draft: Callable[[StudyDraft], StudyDraft] | None,
    fork_server: ForkServerClient,
) -> Simulation:
    """Do the work of `run_simulation`, with a `fork_server` that may still be importing torch."""
    privacy = build_privacy_parameters(options.epsilon)
    report_progress(Progress("reading the table"))
    inputs = load_input()
    draft = build_draft(inputs.table, inputs.partition, options, "demo" if inputs.is_synthetic else "simulation")
    task = build_task(draft.spec, inputs.table.timezone)
    origins = find_test_origins(inputs.table.times, task.test_from, task.horizon, task.interval)
    evaluator = SimulationEvaluator(inputs.table, inputs.partition, task, origins, fork_server)

    def on_progress(run: RunState, activity: RunActivity) -> None:
        round_limit = draft.spec.training.rounds
        report_progress(Progress(activity.description, len(run.rounds), round_limit, run.last_validation_error))

    async with start_site_processes(fork_server) as serve_homes:
        await preload_syft()
        weights = await draft.build_initial_weights(fork_server)

        report_progress(Progress("setting up the sites"))
        _claim_output_directory(output_directory)
        federation = LocalFederation.create(
            output_directory, inputs.table, inputs.partition, build_policy_overrides(draft, privacy)
        )
        study = Study(draft.code_file, draft.spec_file, compute_sha256(weights))
        store = federation.orchestrator.submit_study(study, weights)
        federation.seed_secrets(draft.spec.seed, study.digest)
        await verify_weights([(site, study) for site in federation.sites], fork_server)  # one build for all sites
        serve_homes([site.root for site in federation.sites])

        async with OrchestratorConnection.open(federation.orchestrator) as connection:
            report_progress(Progress("asking the owners"))
            await federation.wait_for_delivery(connection, store)
            await federation.approve_study(connection, store, federation.sites)
            run = await federation.run_study(connection, store, on_progress)
            on_progress(run, RunActivity(description="training alone and fine-tuning at each site"))
            await federation.wait_for_models(store, fork_server)
            on_progress(run, RunActivity(description="forecasting the test period"))
            if build_second_draft:
                second_store = await build_second_draft(draft).submit(federation.orchestrator, fork_server)
                await federation.wait_for_delivery(connection, second_store)

    forecasts, local_errors = await evaluator.run_site_models(federation.sites, store.digest)
    if options.compare:
        on_progress(run, RunActivity(description="training on pooled data, to compare"))
        cohort_size = max(result.survivors for result in run.rounds)
        forecasts["pooled"] = await evaluator.forecast_pooled(draft.code, weights, cohort_size)
        if not local_errors:
            forecasts["local"] = await evaluator.forecast_local(draft.code, weights)

    on_progress(run, RunActivity(description="writing the report"))
    simulation = _build_results(output_directory, inputs, federation, store, evaluator, forecasts, local_errors)
    simulation.write_metrics()
    write_report(simulation)
    if options.save_forecasts:
        simulation.write_forecasts()
    return simulation


def _claim_output_directory(output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    require_empty_directory(output_directory)
    try:
        (output_directory / "sites").mkdir()  # atomic: only one of two concurrent runs succeeds
    except FileExistsError:
        require_empty_directory(output_directory)


def _build_results(
    output_directory: Path,
    inputs: SimulationInput,
    federation: LocalFederation,
    store: OrchestratorStudyStore,
    evaluator: SimulationEvaluator,
    forecasts: dict[str, FloatArray],
    local_errors: dict[str, ErrorSums],
) -> Simulation:
    run, by_site = store.load_run_state(), evaluator.compute_error_sums(forecasts)
    for name, errors in local_errors.items():
        by_site[name]["local"] = errors
    spec, notes = store.spec, list(inputs.notes)
    if spec.training.features_version > 1:
        notes.append(describe_holidays(spec.data.holidays, inputs.table.timezone))
    parameters = epoch_config.parameters_by_site if (epoch_config := store.load_epoch_config()) else {}
    models = [model for model in MODEL_LABELS if model in next(iter(by_site.values()))]
    sites = [
        SiteResult(
            name=site.card.name,
            sensors=inputs.partition.sensors_by_site[site.card.name],
            samples=parameters[site.card.id].samples if site.card.id in parameters else 0,
            bytes_sent=site.get_study_store(store.digest).load_progress().bytes_sent,
            cluster=run.clustering.main.get(site.card.id) if run.clustering else None,
            test={model: ErrorMetrics.from_sums(by_site[site.card.name][model]) for model in models},
            model_source=load_results(site.get_study_store(store.digest)).source,
        )
        for site in federation.sites
    ]
    return Simulation(
        out=output_directory,
        made_up=inputs.is_synthetic,
        table=inputs.table,
        split=inputs.partition,
        study=store.study,
        run=run,
        sites=sites,
        test={
            model: ErrorMetrics.from_sums(reduce(add, (sums[model] for sums in by_site.values()))) for model in models
        },
        origins=evaluator.origins,
        forecasts=forecasts["federated"],
        notes=notes,
        privacy=federation.sites[0].read_policy().original.privacy,
    )
