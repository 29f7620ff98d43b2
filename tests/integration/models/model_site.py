"""A site with several finished studies of known quality, which a test delivers one at a time."""

import json
from dataclasses import dataclass, replace

import numpy as np

from carpool_core.common.time import DAY, to_datetime
from carpool_datasite.data import operations
from carpool_datasite.home import SiteHome
from carpool_datasite.models.status import list_models
from tests.support.commands import run_cli
from tests.support.federation import build_fast_draft

# It forecasts the centre of its input plus a bias, whatever it is trained on.
BIASED_MODEL = """
import torch

def build(sensors, horizon, shapes):
    return torch.nn.Linear(shapes["recent"][0], horizon)

def predict(model, inputs):
    return inputs["centre"] + 1e-6 * model(inputs["recent"]) + BIAS

def train(model, batches, learning_rate):
    pass
"""


async def run_studies(federation):
    """Finish each study. `fair` is worse than `good` and better than `bad`; the others are as good as `good`."""
    table = federation.table
    data = build_fast_draft(table, federation.partition).spec.data.model_dump()
    for site in federation.sites:
        operations.import_readings(site, "bikes", site.store.load("flow"))
    changes = {
        "fair": (200, {}),
        "bad": (400, {}),
        "good": (0, {"horizon": data["horizon"] + 2}),
        "late": (0, {"test_from": to_datetime(table.times[-4], table.timezone)}),
        "coarse": (0, {"interval_minutes": 60}),
        "bikes": (0, {"dataset": "bikes"}),
    }
    for name, (bias, data_changes) in changes.items():
        code = BIASED_MODEL.replace("BIAS", str(bias))
        store = await federation.submit_and_approve(
            name=name, code=code, data=data | data_changes, training={"rounds": 1}
        )
        await federation.run_study(store)


@dataclass
class ModelSite:
    """A site whose studies are outside its home until `deliver_studies` is called."""

    home: SiteHome

    def __post_init__(self):
        self.stores = {store.request.name: store for store in self.home.list_study_stores()}
        self._pending_directory = self.home.root.parent.parent / "pending"
        (self.home.root / "studies").rename(self._pending_directory)
        (self.home.root / "studies").mkdir()

    def deliver_studies(self, *names):
        for store in map(self.stores.get, names):
            (self._pending_directory / store.digest).rename(store.directory)

    def get_states(self):
        return {model.study: model.state for model in list_models(self.home)}

    def append_days(self, day_count, factor=1):
        """Continue the readings with those of a week earlier, multiplied by `factor`."""
        table = self.home.store.load("flow")
        times = table.times + 7 * DAY
        rows = (times > table.times[-1]) & (times <= table.times[-1] + day_count * DAY)
        values = np.round(table.values[rows] * factor)
        operations.import_readings(self.home, "flow", replace(table, times=times[rows], values=values))

    def run_json(self, *arguments):
        return json.loads(run_cli("site", *arguments, "--json", home=self.home.root).stdout)
