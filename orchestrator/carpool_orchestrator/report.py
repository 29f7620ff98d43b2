"""The orchestrator's study report, which contains only what every member's policy releases."""

from collections import Counter
from pathlib import Path

import numpy as np

from carpool_core.common.text import format_count
from carpool_core.forecasting.kmeans import to_lat_lon
from carpool_core.identity.party_names import load_party_names
from carpool_core.reporting import study_charts
from carpool_core.reporting.maps import MapMarker, render_map
from carpool_core.reporting.templates import render_template, write_page
from carpool_orchestrator.models import ClusteringResult, RunState, SiteResponse
from carpool_orchestrator.status import get_status
from carpool_orchestrator.study_store import OrchestratorStudyStore


def write_study_report(store: OrchestratorStudyStore, output_path: Path) -> None:
    """Render the study's HTML report to `output_path`."""
    run, data, status = store.load_run_state(), store.spec.data, get_status(store)
    names = load_party_names(store.orchestrator)
    # Only a run of format version 1 has rounds and no participation, and it had no private copies.
    source = "true readings" if run.rounds and not run.participation else "private copies"
    page = render_template(
        "carpool_orchestrator",
        "study_report.html" if store.spec.has_model else "statistics_report.html",
        study=store.study,
        run=run,
        source=source,
        state=status.state,
        sites=_build_site_rows(store, run, names),
        test_site_names=sorted(names.get(site, site) for site in run.test_sites),
        withheld={
            category: [names.get(site, site) for site in store.list_withholding_sites(category)]
            for category in ("errors", "clusters")
        },
        gain=study_charts.compute_gain(run.test, "persistence"),
        curve=study_charts.plot_learning_curve([result.validation_error for result in run.rounds], data, source),
        by_step=study_charts.plot_error_by_step(run.test, data),
        profile_chart=run.statistics and study_charts.plot_daily_profile(run.statistics.daily_profile, data),
        map=render_map("Map of the clusters' centers", build_centroid_markers(run.clustering)),
    )
    write_page(output_path, page)


def _build_site_rows(store: OrchestratorStudyStore, run: RunState, names: dict[str, str]) -> list[dict[str, object]]:
    """Return a row for each site that is invited, has answered or has been a member, sorted by name."""
    parameters = epoch_config.parameters_by_site if (epoch_config := store.load_epoch_config()) else {}
    responses, invited = store.load_responses().by_site, store.load_invited_names()
    sites = {*invited, *responses, *parameters, *run.participation}
    return [
        {
            "name": names.get(site, site),
            "is_trusted": site in invited,
            "response": responses.get(site) or SiteResponse(status="not delivered"),
            "samples": parameters[site].samples if site in parameters else None,
            "cluster": run.clustering.main.get(site) if run.clustering else None,
            "participation": run.participation.get(site),
        }
        for site in sorted(sites, key=lambda site: names.get(site, site))
    ]


def build_centroid_markers(clustering: ClusteringResult | None) -> list[MapMarker]:
    """Return one map marker per centroid, numbered from 1."""
    if not clustering or not clustering.centres:
        return []
    sizes = Counter(clustering.main.values())
    positions = to_lat_lon(np.array(clustering.centres)).tolist()
    return [
        MapMarker(
            latitude, longitude, f"Cluster {index + 1}: {format_count(sizes[index], 'site')}", symbol=str(index + 1)
        )
        for index, (latitude, longitude) in enumerate(positions)
    ]
