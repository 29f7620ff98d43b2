"""The records that an orchestrator persists. None contains an update, an aggregate or a key."""

from collections import defaultdict
from datetime import date, datetime
from typing import Annotated, Literal

from pydantic import Field

from carpool_core.common.serialization import Digest, FrozenModel, PartyId
from carpool_core.common.versioning import Version2
from carpool_core.forecasting.metrics import ErrorMetrics
from carpool_core.queries.statistics import PooledStatistics
from carpool_core.study.dataset_summary import DatasetSummary
from carpool_core.study.grants import Receipt
from carpool_core.timeseries.importers.notes import format_quoted_list

type Phase = Literal["open", "closing", "closed"]
type Settings = dict[str, int | float]


class RoundResult(FrozenModel):
    """One training round that the members applied."""

    number: int
    survivors: int
    validation_error: float | None  # of the round's base model; None if not released
    step_size: float | None
    upload_bytes: int  # mean bytes sent per survivor
    seconds: float
    scaled_down: int  # number of clipped updates
    weights_cut: tuple[str, ...]  # names of the sites whose weights were capped to meet their share limits


class ClusteringResult(FrozenModel):
    """K-means centroids in kilometers, and each site's cluster (`main`)."""

    centres: tuple[tuple[float, ...], ...]
    mean_distance: float
    main: dict[PartyId, int | None] = {}
    # Only in format version 1, which clustered sensors:
    sensors: tuple[int, ...] = ()
    profile_km: float = 0


class TuningTrial(FrozenModel):
    """One tuning trial's settings and pooled validation error, which is None if the trial diverged."""

    settings: Settings
    validation_error: float | None


class SiteParticipation(FrozenModel):
    """One member's part in the training rounds, which are numbered from 1."""

    round_count: int = 0  # rounds whose sum includes it
    absent_since: int | None = None  # the first round of an absence that has not ended
    absence_reason: str = ""


class RunState(FrozenModel):
    """A study's resumable state (run.json)."""

    version: Version2 = 2
    submitted: datetime
    parameters: int
    state: Digest  # the members' current model state
    phase: Phase = "open"
    ending: str | None = None  # why training stopped
    has_diverged: bool = False
    rounds: tuple[RoundResult, ...] = ()
    lost_round_count: int = 0  # rounds that the sites applied after the backup that this home was restored from
    clustering: ClusteringResult | None = None
    trials: tuple[TuningTrial, ...] = ()
    test: dict[str, ErrorMetrics] = {}  # of the shared model on the private copies, rounded
    test_sites: tuple[PartyId, ...] = ()  # the sites in that sum
    participation: dict[PartyId, SiteParticipation] = {}  # of every site that has been a member
    statistics: PooledStatistics | None = None
    statistics_weights_cut: tuple[str, ...] = ()  # names of the sites whose weights were capped in that sum
    last_listed_day: date | None = None  # the median among the sites, at submission or else when training began

    @property
    def has_model(self) -> bool:
        """Whether the study is closed with a model that a retrain can start from."""
        return self.phase == "closed" and self.round_count > 0 and not self.has_diverged

    @property
    def round_count(self) -> int:
        """The number of training rounds in `state`."""
        return len(self.rounds) + self.lost_round_count

    @property
    def tuned_settings(self) -> Settings:
        """The settings of the trial with the lowest validation error; empty if no trial has one."""
        return next((trial.settings for trial in self.ranked_trials if trial.validation_error is not None), {})

    @property
    def ranked_trials(self) -> list[TuningTrial]:
        """The trials from the lowest validation error to the highest, then those that diverged."""
        return sorted(self.trials, key=lambda trial: (trial.validation_error is None, trial.validation_error))

    @property
    def scaled_down(self) -> int:
        """The number of clipped updates over all rounds."""
        return sum(result.scaled_down for result in self.rounds)

    @property
    def weights_cut(self) -> list[str]:
        """The sorted names of the sites whose weight was capped in any round."""
        return sorted({name for result in self.rounds for name in result.weights_cut} | {*self.statistics_weights_cut})

    @property
    def last_validation_error(self) -> float | None:
        """The latest round's validation error; None if there is no round or it was not released."""
        return self.rounds[-1].validation_error if self.rounds else None

    @property
    def validation_errors(self) -> list[float]:
        """The released validation errors, in round order."""
        return [result.validation_error for result in self.rounds if result.validation_error is not None]


class SequenceCounters(FrozenModel):
    """The last round, epoch and cohort numbers. Saved before use, so that no number is reused."""

    overwrite_in_place = True

    version: Version2 = 2
    round: int = 0
    epoch: int = 0
    draw: int = 0
    state: Digest | None = None  # that the last round started from
    is_restored: bool = False  # from a backup, so the sites may be ahead


class SiteResponse(FrozenModel):
    """A site's decision on a study, received through Syft."""

    status: Literal["not delivered", "waiting", "approved", "denied", "revoked", "withdrawn", "finished"]
    reason: str = ""
    receipt: Receipt | None = None


class SiteResponses(FrozenModel):
    """The latest response of each site (answers.json)."""

    version: Literal[1] = 1
    by_site: dict[PartyId, SiteResponse] = {}


class DatasetListing(FrozenModel):
    """One dataset that a site has published."""

    site: PartyId
    dataset: str
    summary: DatasetSummary


class DatasetCatalog(FrozenModel):
    """The peered sites and their published datasets (offerings.json)."""

    version: Literal[1] = 1
    peered: tuple[PartyId, ...] = ()
    datasets: tuple[DatasetListing, ...] = ()


class RunActivity(FrozenModel):
    """What a running study is doing (activity.json), read by `study status` and `study run`."""

    version: Literal[1] = 1
    description: Annotated[str, Field(alias="doing")] = "starting"
    stuck: bool = False  # blocked until a site reconnects or an owner acts
    waiting_for: dict[str, str] = {}  # reason by site name
    failure: tuple[str, str] | None = None  # cause and remedy

    @property
    def summary(self) -> str:
        """One line: the description, then the awaited sites grouped by reason."""
        by_reason = defaultdict(list)
        for name, reason in self.waiting_for.items():
            by_reason[reason].append(name)
        details = "; ".join(f"{format_quoted_list(names, 3)}: {reason}" for reason, names in by_reason.items())
        return f"{self.description} ({details})" if details else self.description
