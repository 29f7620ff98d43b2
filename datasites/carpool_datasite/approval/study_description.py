"""Describe a study's data, members, duration and code to an owner."""

from datetime import datetime

from carpool_core.common.text import format_count, format_list
from carpool_core.forecasting.holiday_calendar import resolve_holidays
from carpool_core.secure_aggregation.participants import MIN_COHORT_SIZE
from carpool_core.study.bundle import Study, abbreviate_digest
from carpool_core.study.spec import StudySpec
from carpool_core.study.templates import match_template
from carpool_core.timeseries.table import format_interval
from carpool_datasite.approval.data_offer import DataOffer
from carpool_policy.context import WeightsOrigin
from carpool_policy.custom_code import get_min_windows_per_round


def describe_data(spec: StudySpec, site_name: str, offer: DataOffer | None) -> str:
    """Describe the dataset and the study's three periods. `offer` is None if there is no valid policy."""
    data, summary = spec.data, ""
    if offer and offer.stored_sensor_count:
        sensors = format_count(offer.stored_sensor_count, "sensor")
        if offer.sensor_count < offer.stored_sensor_count:
            sensors = f"{offer.sensor_count:,} of its {sensors}"
        days = "from {} to {}".format(*offer.days) if offer.days else "on no day"
        summary = f" (your policy offers {sensors} of {offer.measure} {days})"
    elif offer:
        summary = " (this site has no such readings)"
    start = f" from {_format_timestamp(data.start)}" if data.start else ""
    end = f"up to {_format_timestamp(data.end)}" if data.end else "on"
    dataset = f"The dataset {data.get_dataset_name(site_name)}{summary}, as {data.measure} every "
    dataset += f"{format_interval(data.interval)}."
    if not spec.has_model:
        return f"{dataset} The statistics cover the whole days{start} {end}."
    holidays = resolve_holidays(data.holidays, offer.timezone if offer and spec.training.features_version > 1 else None)
    return (
        f"{dataset} Readings{start} up to {_format_timestamp(data.validation_from)} train the "
        f"model, and later ones validate it. The test period is from {_format_timestamp(data.test_from)} {end}. "
        + (f"The public holidays of {holidays} count as Sundays." if holidays else "No holiday calendar is used.")
    )


def _format_timestamp(timestamp: datetime) -> str:
    return timestamp.isoformat(" ", "minutes")


def describe_peers(spec: StudySpec, site_name: str) -> str:
    """Describe the other invited sites and the cohort sizes."""
    peer_names = [name for name in spec.sites if name != site_name]
    sites = "Any site that your policy accepts" if spec.sites == "any" else format_list(peer_names, "Nobody")
    min_size = spec.get_min_cohort_size()
    minimum = f"at least {min_size}"
    if not spec.selection.min_cohort_size and spec.sites != "any":
        if spec.selection.strategy == "region":
            minimum = f"two thirds of the region's sites, and {minimum}"
        elif min_size > MIN_COHORT_SIZE:
            minimum += ", or fewer if invited sites have no readings"
    if not spec.has_model:
        return f"{sites}; the sum needs {minimum}."
    return (
        f"{sites}; up to {spec.max_cohort_size} sites train in a round (strategy: {spec.selection.strategy}), and a "
        f"sum needs {minimum}. This site recomputes each cohort, and an absent site is never replaced. "
        "The orchestrator chooses which invited sites join first."
    )


def describe_duration(spec: StudySpec) -> str:
    """Describe the expiry, the number of rounds and sums, and the tuning ranges."""
    if not spec.has_model:
        return f"Until {spec.expires}: one sum. This site uploads its statistics once, even if that sum fails."
    rounds, sums = format_count(spec.training.rounds, "round"), format_count(spec.planned_sum_count, "sum")
    text = f"Until {spec.expires}: up to {rounds}, in {sums} if none fails, and never more than {spec.max_sum_count:,}."
    if spec.ranges and spec.ranges.bounds:
        ranges = (f"{name} from {low:g} to {high:g}" for name, (low, high) in spec.ranges.bounds.items())
        text += f" The orchestrator may tune {format_list(ranges)}."
    return text


def describe_code(study: Study, origin: WeightsOrigin) -> str:
    """Describe the code, whose initial weights it starts from, and the smallest amount of data in an update."""
    if not study.spec.has_model:
        return "No code from the orchestrator, and no model: carpool itself computes the statistics."
    spec, template = study.spec, match_template(study.code_file)
    code = (
        f"The shipped model.py ({template}), unchanged" if template else "Their own model.py: read it before you decide"
    )
    if spec.start_from:
        weights = f"the model of the study {abbreviate_digest(spec.start_from)}, which all its sites then get"
        weights += ". This site took part in that study" if origin == "study" else ". This site cannot vouch for it"
    elif origin == "seed":
        weights = f"untrained random weights, which this site has rebuilt from the seed {spec.seed}"
    else:
        weights = f"weights that {spec.orchestrator} supplies. This site has not verified them: they may be pretrained"
        weights += " or chosen to reveal readings"
    windows = format_count(get_min_windows_per_round(spec), "window")
    return f"{code}. It starts from {weights}. Each round trains on at least {windows}."
