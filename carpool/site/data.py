"""The methods of `Site` for readings, devices and the policy."""

from collections.abc import Mapping, Sequence
from dataclasses import replace as replace_fields
from datetime import date
from functools import partial
from typing import Any

import pandas as pd

from carpool.event_loop import AnyPath, to_path
from carpool.frames import TableSource, build_dataclass_frame, build_frame, to_read_input, to_read_inputs, to_tuple
from carpool.party import Party
from carpool.progress import print_note
from carpool.results import AddedData, Outcome
from carpool_core.common.atomic_io import read_file
from carpool_core.errors import CarpoolError
from carpool_core.study.toml_reader import MAX_TOML_BYTES
from carpool_core.timeseries.importers.options import ReadOptions
from carpool_core.timeseries.importers.readings import read_readings
from carpool_core.timeseries.storage.store import ErasureFilter, ErasureResult
from carpool_core.timeseries.table import Measure
from carpool_datasite.approval.policy_impact import compute_policy_impact
from carpool_datasite.data import device_setup, importing, policy_adoption
from carpool_datasite.data.import_messages import describe_suspect_readings
from carpool_datasite.data.inventory import list_dataset_records
from carpool_datasite.home import SiteHome
from carpool_datasite.inference.request import parse_datetime
from carpool_datasite.ingestion import registry
from carpool_datasite.privacy import spending
from carpool_policy.description import describe_policy


class SiteData(Party):
    """A call that would lose stored readings raises CarpoolError, which counts them, unless `confirm` is true."""

    _role = "site"

    def add_data(
        self,
        data: TableSource | Sequence[TableSource],
        *,
        dataset: str | None = None,
        sensors: TableSource | None = None,
        replace: bool = False,
        confirm: bool = False,
        read: ReadOptions | None = None,
        **options: Any,
    ) -> AddedData:
        """Store files or DataFrames of readings in `dataset` (default: the measure), with positions from `sensors`.

        `options` are fields of ReadOptions, such as `measure="flow"`. `replace` overwrites the data's period.
        """
        site, positions = SiteHome(self.home), None if sensors is None else to_read_input(sensors)
        read = replace_fields(read or ReadOptions(), **options)
        imported = read_readings(to_read_inputs(data), read, sensors_path=positions)
        stored = importing.store_import(site, imported, dataset, replace=replace, confirm=partial(_confirm, confirm))
        warnings = imported.notes + describe_suspect_readings(imported.table) + stored.warnings
        return AddedData(stored.dataset, stored.counts, stored.summary, warnings)

    def add_points(
        self,
        data: TableSource | Sequence[TableSource],
        fleet: str,
        *,
        interval: float | None = None,
        resolution: int | None = None,
        fewest_vehicles: int | None = None,
        **options: Any,
    ) -> Outcome:
        """Store GPS points in `fleet`. `interval` is in minutes, and `options` are fields of ReadOptions."""
        seconds = device_setup.to_interval_seconds(interval)
        overrides = registry.DatasetOverrides(interval=seconds, resolution=resolution, fewest_vehicles=fewest_vehicles)
        site, inputs = SiteHome(self.home), to_read_inputs(data)
        lines, notes = device_setup.import_points(site, inputs, fleet, ReadOptions(**options), overrides)
        return Outcome(". ".join(lines), notes)

    def list_datasets(self) -> pd.DataFrame:
        """Return a row for each dataset, with the keys of `site datasets --json`. Print any suspect readings."""
        records, notes = list_dataset_records(SiteHome(self.home))
        for note in notes:
            print_note(note)
        columns = ["name", "measure", "unit", "interval", "timezone", "sensors", "readings", "start", "end", "suspect"]
        return build_frame(records, columns)

    def erase_data(
        self,
        *,
        dataset: str | None = None,
        sensor: str | Sequence[str] | None = None,
        device: str | None = None,
        start: date | str | None = None,
        before: date | str | None = None,
        confirm: bool = False,
    ) -> ErasureResult:
        """Permanently erase the readings that meet every given condition. A naive time is in the dataset's zone."""
        sensors = to_tuple(sensor)
        if sensor is not None and not sensors:  # an empty selection must not widen to every sensor
            raise CarpoolError("`sensor` is empty, so nothing was erased", "Name a sensor, or omit `sensor`")
        times = (None if time is None else parse_datetime(str(time)) for time in (start, before))
        erasure_filter = ErasureFilter(dataset, sensors, device, *times)
        refuse = None if confirm else partial(_confirm, confirm)
        return importing.erase_after_confirmation(SiteHome(self.home), erasure_filter, refuse)

    def add_device(
        self,
        name: str,
        *,
        dataset: str | None = None,
        fleet: str | None = None,
        sensors: Mapping[str, tuple[float, float] | None] | None = None,
        measure: Measure | None = None,
        unit: str | None = None,
        interval: float | None = None,
        timezone: str | None = None,
        resolution: int | None = None,
        fewest_vehicles: int | None = None,
    ) -> str:
        """Register a roadside unit, or a vehicle of `fleet`, and return its token, which is stored only as a hash.

        `sensors` maps each id that a unit may report to its (latitude, longitude). `interval` is in minutes.
        """
        seconds = device_setup.to_interval_seconds(interval)
        overrides = registry.DatasetOverrides(measure, unit, seconds, timezone, resolution, fewest_vehicles)
        return device_setup.add_device(SiteHome(self.home), name, dataset, fleet, dict(sensors or {}), overrides)[1]

    def list_devices(self) -> pd.DataFrame:
        """Return a row for each device, with the time of its `latest` reading."""
        return build_dataclass_frame(registry.list_devices(SiteHome(self.home)), registry.DeviceSummary)

    def remove_device(self, name: str) -> None:
        """Revoke a device's token. Its readings stay stored."""
        registry.remove_device(SiteHome(self.home), name)

    def set_policy(
        self, source: AnyPath, *, controller: str | None = None, replace: bool = False, confirm: bool = False
    ) -> None:
        """Adopt an agreement by name, or a policy file. `replace` allows overwriting the active policy."""
        site, source = SiteHome(self.home), source if isinstance(source, str) else str(to_path(source))
        confirm_erasure = partial(_confirm, confirm)
        lines = policy_adoption.adopt_policy(site, source, controller, replace=replace, confirm=confirm_erasure)
        for line in lines + policy_adoption.describe_impact(compute_policy_impact(site, site.read_policy())):
            print_note(line)

    def describe_policy(self, file: AnyPath | None = None) -> Outcome:
        """Explain the active policy, or check the policy in `file` and add what adopting it would change."""
        site = SiteHome(self.home)
        policy = site.parse_policy(read_file(to_path(file), MAX_TOML_BYTES), str(file)) if file else site.read_policy()
        lines = [f"{section}: {text}" for section, text in describe_policy(policy.original).items()]
        impact = policy_adoption.describe_impact(compute_policy_impact(site, policy))
        return Outcome(str(file or site.policy_path), lines + impact)

    def list_privacy_spending(self) -> pd.DataFrame:
        """Return the privacy ledger: a row for each run of days of a dataset that have spent the same `epsilon`."""
        site = SiteHome(self.home)
        periods = spending.list_ledger_periods(site, site.read_policy().pseudonymized.privacy)
        return build_dataclass_frame(periods, spending.LedgerPeriod)


def _confirm(is_confirmed: bool, message: str) -> None:
    if not is_confirmed:
        raise CarpoolError(message, "Pass confirm=True to go ahead")
