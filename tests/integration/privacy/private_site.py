"""A real site home with approved studies, driven without a relay or a worker."""

import shutil
from dataclasses import dataclass
from datetime import UTC, date, datetime
from itertools import count

import numpy as np

from carpool_core.study.bundle import Study
from carpool_core.study.spec import StudySpec
from carpool_core.study.spec_writer import serialize_spec
from carpool_core.syft_adapter.enrollment import create_home
from carpool_core.timeseries.table import ReadingTable
from carpool_datasite.approval import decisions
from carpool_datasite.authorization import authorize
from carpool_datasite.data.snapshot import DataAccess
from carpool_datasite.home import SiteHome
from carpool_datasite.privacy.ledger import charge_restore
from carpool_datasite.privacy.noise_key import ensure_noise_key
from carpool_policy.agreements import render_agreement
from tests.support.federation import build_fast_draft, build_small_dataset

START = int(datetime(2026, 3, 2, tzinfo=UTC).timestamp())
DAYS = [date(2026, 3, day) for day in range(2, 8)]
_study_numbers = count()


def build_table(day_count=4, sensor_count=5, measure="flow", unit="vehicles", interval=900, timezone=None):
    """Return random readings from the first of DAYS on."""
    times = np.arange(START, START + day_count * 86_400, interval)
    values = np.random.default_rng(0).integers(0, 100, (len(times), sensor_count)).astype(np.float32)
    sensor_ids, positions = tuple(f"S{index}" for index in range(sensor_count)), np.zeros((sensor_count, 2))
    return ReadingTable(times, values, sensor_ids, positions, interval, timezone, measure, unit)


@dataclass
class PrivateSite:
    """A site and the id of the orchestrator that it trusts."""

    site: SiteHome
    orchestrator_id: str

    @classmethod
    def create(cls, directory):
        orchestrator = create_home(directory / "orchestrator", "orchestrator", "orchestrator")
        owner = cls(SiteHome(create_home(directory / "alder", "site", "alder").root), orchestrator.card.id)
        owner.site.trusted.add_cards([orchestrator.card])
        owner.set_policy()
        return owner

    def set_policy(self, overrides=(), **privacy):
        """Activate the default agreement with `overrides` and the `[privacy]` keys in `privacy`."""
        overrides = {"code.custom": True, **dict(overrides)} | {f"privacy.{key}": privacy[key] for key in privacy}
        self.site.set_policy(render_agreement("city-consortium", "alder", {}, overrides), "a test's policy")

    def build_study(self, **data):
        """Return a new study of 15-minute counts, with `data` overriding its `[data]` table."""
        draft = build_fast_draft(*build_small_dataset(3))
        fields = draft.spec.model_dump() | {"name": f"study-{next(_study_numbers)}", "sites": "any"}
        fields["data"] |= {"start": None, "end": None} | data
        return Study(b"# not executed\n", serialize_spec(StudySpec.model_validate(fields)), "0" * 64)

    def charge_study(self, use="study", **data):
        """Approve a new study, and return its logged DataAccess."""
        study = self.build_study(**data)
        store = decisions.receive_request(self.site, self.orchestrator_id, study.digest, study.files)
        decisions.approve_study(self.site, study.digest)
        with authorize(self.site, store, use) as authorization:
            return DataAccess.authorize_and_log(authorization)

    async def load_copy(self, **data):
        """Return the private copy of a new study."""
        return await self.charge_study(**data).load_private()

    def back_up(self):
        """Copy the home, and return the copy's path."""
        ensure_noise_key(self.site)
        return shutil.copytree(self.site.root, self.site.root.with_name(f"backup-{next(_study_numbers)}"))

    def restore(self, backup_path):
        """Continue with the home at `backup_path`."""
        self.site = SiteHome(backup_path)
        charge_restore(self.site)
