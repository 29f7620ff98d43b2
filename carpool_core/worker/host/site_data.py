"""Prepares a site's table for training: local times, holidays, suspect readings and window samplers."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from carpool_core.common.arrays import IntArray
from carpool_core.common.time import to_local_seconds
from carpool_core.errors import CarpoolError
from carpool_core.forecasting.features.options import FeatureOptions
from carpool_core.forecasting.features.windows import WindowSampler
from carpool_core.forecasting.holiday_calendar import find_holidays
from carpool_core.forecasting.suspect import find_suspect_masks
from carpool_core.forecasting.task import ForecastTask
from carpool_core.timeseries.table import ReadingTable


@dataclass(frozen=True, eq=False)
class SiteData:
    """One site's readings for one task. The samplers' targets exclude suspect readings; `table` has them all."""

    task: ForecastTask
    table: ReadingTable
    local_times: IntArray
    feature_options: FeatureOptions
    fit_sampler: WindowSampler
    validation_sampler: WindowSampler

    @classmethod
    def from_table(cls, table: ReadingTable, task: ForecastTask) -> Self:
        """Index `table`. Raise CarpoolError if it does not fit `task`, or the holiday calendar is unknown."""
        if (table.interval, table.measure) != (task.interval, task.measure):
            raise CarpoolError(
                f"The study is of {task.measure} every {task.interval} s, "
                f"but the readings are of {table.measure} every {table.interval} s",
                "Use a dataset that matches the study",
            )
        local_times, version = to_local_seconds(table.times, table.timezone), task.training_config.features_version
        holidays = find_holidays(task.holidays if version > 1 else None, local_times)
        immediate, suspect = find_suspect_masks(table, task.noise_std)
        options = FeatureOptions(version, holidays, np.flatnonzero(immediate), np.flatnonzero(suspect & ~immediate))
        trusted = replace(table, values=np.where(suspect, np.float32("nan"), table.values)) if suspect.any() else table
        fit_sampler = WindowSampler(trusted, local_times, task.horizon, None, task.validation_from)
        validation_sampler = WindowSampler(trusted, local_times, task.horizon, task.validation_from, task.test_from)
        return cls(task, table, local_times, options, fit_sampler, validation_sampler)

    def build_causal_table(self) -> ReadingTable:
        """Return `table` without the readings that are suspect at their own time."""
        if not len(suspects := self.feature_options.immediate_suspects):
            return self.table
        values = self.table.values.copy()
        values.flat[suspects] = np.nan
        return replace(self.table, values=values)

    def get_selection_sampler(self) -> WindowSampler:
        """Return the sampler on which the final model is selected: of validation, else fit, else any readings."""
        if sampler := next((sampler for sampler in (self.validation_sampler, self.fit_sampler) if len(sampler)), None):
            return sampler
        return WindowSampler(self.table, self.local_times, self.task.horizon, None, np.iinfo(np.int64).max)
