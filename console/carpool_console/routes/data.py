"""Routes that list datasets with their coverage, and list and remove devices."""

from functools import lru_cache
from itertools import groupby

import numpy as np
from fastapi import APIRouter, Response

from carpool_console.request_context import ContextDependency
from carpool_core.common.time import DAY
from carpool_core.reporting.axes import build_time_axis
from carpool_core.reporting.charts import BandSeries, render_line_chart
from carpool_core.timeseries.storage.store import ReadingStore
from carpool_datasite.data.inventory import list_dataset_records
from carpool_datasite.home import SiteHome
from carpool_datasite.ingestion.registry import list_devices, remove_device

router = APIRouter()

_MAX_LISTED_GAPS = 3
_MAX_LISTED_DEVICES = 100


@router.get("/data")
def show_data(context: ContextDependency, device: str = "") -> Response:
    """Render the datasets, their suspect readings, and the devices whose name contains `device`, ignoring case."""
    store, devices = context.site.store, list_devices(context.site)
    matches = [summary for summary in devices if device.casefold() in summary.name.casefold()]
    return context.render_page(
        "data.html",
        datasets=[
            (info, _summarize_coverage(store, info.name, store.get_revision())) for info in store.list_datasets()
        ],
        suspect_notes=_list_suspect_notes(context.site, store.get_revision()),
        devices=matches[:_MAX_LISTED_DEVICES],
        match_count=len(matches),
        is_searchable=len(devices) > _MAX_LISTED_DEVICES,
        search_text=device,
    )


@router.post("/data/devices/ask")
def confirm_device_removal(context: ContextDependency) -> Response:
    """Render the confirmation form for the submitted device; change nothing."""
    return context.render_page("remove_device.html", device=context.get_form_field("device"))


@router.post("/data/devices/remove")
def submit_device_removal(context: ContextDependency) -> Response:
    """Invalidate the submitted device's token; its stored readings remain."""
    device = context.get_form_field("device")
    if all((summary.name, summary.status) != (device, "removed") for summary in list_devices(context.site)):
        remove_device(context.site, device)
    return context.redirect_with_message("/data", f"Removed {device}. What it sent stays until you erase it.")


@lru_cache(maxsize=1)
def _list_suspect_notes(site: SiteHome, revision: int) -> list[str]:
    """Return the notes of `list_dataset_records`. `revision` is a cache key."""
    return list_dataset_records(site)[1]


@lru_cache(maxsize=32)
def _summarize_coverage(store: ReadingStore, dataset: str, revision: int) -> dict[str, object] | None:
    """Return coverage statistics and a chart, or None if `dataset` is empty. `revision` is a cache key."""
    days = store.get_coverage(dataset)
    if not days:
        return None
    midnights = np.array([day.day for day in days], "datetime64[s]").astype(np.int64)
    edges = np.column_stack([midnights, midnights + DAY]).ravel()
    percentages = np.repeat([100 * day.reading_count / max(day.expected_count, 1) for day in days], 2)
    gaps = [list(run) for is_empty, run in groupby(days, lambda day: not day.reading_count) if is_empty]
    title, axis = f"Coverage of {dataset} by day", build_time_axis(int(edges[0]), int(edges[-1]), None)
    band = BandSeries("stored", "coverage c0", edges, np.zeros(len(edges)), percentages)
    y_label = "% of each day's possible readings that are stored"
    return {
        "first_day": days[0].day,
        "last_day": days[-1].day,
        "fraction": sum(day.reading_count for day in days) / sum(day.expected_count for day in days),
        "empty_day_count": sum(map(len, gaps)),
        "gaps": [(run[0].day, run[-1].day) for run in sorted(gaps, key=len, reverse=True)[:_MAX_LISTED_GAPS]],
        "chart": render_line_chart(title, [], axis, bands=[band], x_label="", y_label=y_label, y_max=100),
    }
