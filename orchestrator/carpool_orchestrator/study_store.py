"""One study's files in an orchestrator's home; the only module that names them."""

from collections.abc import Iterable
from datetime import date, datetime
from functools import cached_property
from statistics import median_low
from typing import TYPE_CHECKING, Literal

from carpool_core.common.atomic_io import write_atomic
from carpool_core.common.serialization import FrozenModel
from carpool_core.common.versioning import Version2
from carpool_core.errors import CarpoolError
from carpool_core.identity.audit_events import AuditEvent
from carpool_core.identity.party_certificate import PartyCertificate
from carpool_core.identity.wakeup_pipe import WakeupPipe
from carpool_core.secure_aggregation.epoch import EpochConfig
from carpool_core.study.bundle import Study, abbreviate_digest
from carpool_core.study.spec import StudySpec
from carpool_orchestrator.models import RunActivity, RunState, SiteResponses

if TYPE_CHECKING:
    from carpool_orchestrator.home import OrchestratorHome

RUN_STATE_FILE = "run.json"

_CLOSE_BACKOFF_SECONDS = 10


class _StoredEpochConfig(FrozenModel):
    version: Version2 = 2
    terms: EpochConfig


class _CloseResend(FrozenModel):
    version: Literal[1] = 1
    time: datetime
    backoff_seconds: int


class OrchestratorStudyStore:
    """Access to `studies/<digest>/` in an orchestrator's home."""

    def __init__(self, orchestrator: OrchestratorHome, digest: str) -> None:
        self.orchestrator, self.digest, self._trusted = orchestrator, digest, orchestrator.trusted
        self.directory = directory = orchestrator.root / "studies" / digest
        self.run_state_path, self.counters_path = directory / RUN_STATE_FILE, directory / "counters.json"
        self.initial_weights_path, self.model_path = directory / "start.safetensors", directory / "model.safetensors"
        self.activity_path, self.job_request_path = directory / "activity.json", directory / "wish.json"
        self.responses_path, self._epoch_config_path = directory / "answers.json", directory / "terms.json"

    def __str__(self) -> str:
        return f"{self.spec.name} ({abbreviate_digest(self.digest)})"

    @cached_property
    def study(self) -> Study:
        """The submitted study. Raises CarpoolError if its files do not match the digest."""
        study = Study.read(self.directory)
        if study.digest != self.digest:
            raise CarpoolError(
                f"The files in {self.directory} were changed after they were submitted",
                "Restore them; to change a study, edit its own directory and submit that as a new one",
            )
        return study

    @property
    def spec(self) -> StudySpec:
        """The submitted study's specification."""
        return self.study.spec

    def log_event(self, event: AuditEvent) -> None:
        """Append `event` about this study to the orchestrator's audit log."""
        self.orchestrator.log.append(event, self.digest)

    def get_job_pipe(self, job: str) -> WakeupPipe:
        """Return the pipe that a command listens on for as long as it requests `job`."""
        return WakeupPipe(self.directory / f"{job}.wanted")

    def save_activity(self, activity: RunActivity) -> None:
        """Replace the saved activity. It need not survive power loss, since its job does not."""
        write_atomic(self.activity_path, activity.to_json(), durable=False)

    def claim_close_resend(self, now: datetime) -> bool:
        """Return whether the close may be repeated at `now`, and if so double the backoff.

        Without one, polling the status would fill the mailbox of an offline site.
        """
        last = _CloseResend.load_optional(path := self.directory / "close-resend.json")
        if last and abs(now - last.time).total_seconds() < last.backoff_seconds:
            return False
        _CloseResend(time=now, backoff_seconds=2 * last.backoff_seconds if last else _CLOSE_BACKOFF_SECONDS).save(path)
        return True

    def load_run_state(self) -> RunState:
        """Read run.json; the result is not cached."""
        return RunState.load(self.run_state_path)

    def load_responses(self) -> SiteResponses:
        """Return the sites' latest decisions, empty if none is saved."""
        return SiteResponses.load_optional(self.responses_path) or SiteResponses()

    def load_approvers(self) -> set[str]:
        """Return the ids of the sites whose latest decision is an approval."""
        return {site for site, response in self.load_responses().by_site.items() if response.status == "approved"}

    def is_delivered_to(self, sites: Iterable[str]) -> bool:
        """Return whether the study's Syft job has been delivered to all of `sites`."""
        responses = self.load_responses().by_site
        return all(site in responses and responses[site].status != "not delivered" for site in sites)

    def load_epoch_config(self) -> EpochConfig | None:
        """Return the current epoch configuration, or None before the first handshake."""
        stored = _StoredEpochConfig.load_optional(self._epoch_config_path)
        return stored.terms if stored else None

    def save_epoch_config(self, epoch_config: EpochConfig) -> None:
        """Replace the current epoch configuration."""
        _StoredEpochConfig(terms=epoch_config).save(self._epoch_config_path)

    def get_site_name(self, site: str) -> str:
        """Return the name of the site with id `site`, or the id if it is not trusted."""
        return self._trusted.get_name(site)

    def load_invited_names(self) -> dict[str, str]:
        """Return the names of the invited sites that are trusted now, by id and sorted by name."""
        cards = self._trusted.load_cards()
        return {site: cards[site].name for site in self.list_invited_sites(cards)}

    def get_last_listed_day(self) -> date | None:
        """Return the median of the last days that the invited sites list for the study's dataset, or None."""
        names, data = self.load_invited_names(), self.spec.data
        days = [
            listing.summary.last_day.toordinal()
            for listing in self.orchestrator.load_catalog().datasets
            if listing.site in names and listing.dataset == data.get_dataset_name(names[listing.site])
            if listing.summary.last_day
        ]
        return date.fromordinal(median_low(days)) if days else None

    def list_withholding_sites(self, category: Literal["model", "errors", "clusters"]) -> list[str]:
        """Return the sorted names of the current epoch's members that do not release `category`."""
        limits = epoch_config.limits_by_site if (epoch_config := self.load_epoch_config()) else {}
        return sorted(self.get_site_name(site) for site in limits if not getattr(limits[site], category))

    def list_invited_sites(self, trusted_parties: dict[str, PartyCertificate]) -> list[str]:
        """Return the ids of the trusted sites that the spec invites, sorted by site name."""
        names = self.spec.sites
        cards = sorted(trusted_parties.values(), key=lambda card: card.name)
        return [card.id for card in cards if card.role == "site" and (names == "any" or card.name in names)]
