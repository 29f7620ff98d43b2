"""Typed model of `study.toml`: everything that an owner approves except the code and the initial weights."""

from datetime import date, datetime, timedelta
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, TypeAdapter, model_validator

from carpool_core.common.serialization import Digest, FrozenModel, Name, to_canonical_json
from carpool_core.forecasting.training.config import TrainingConfig
from carpool_core.study.toml_reader import with_error_message

type Strategy = Literal["representative", "region", "random", "all"]
type _Coordinates = tuple[Annotated[float, Field(ge=-90, le=90)], Annotated[float, Field(ge=-180, le=180)]]
type Sites = Annotated[
    Annotated[tuple[Name, ...], Field(min_length=3, max_length=1024)] | Literal["any"],
    with_error_message('give a list of 3 to 1,024 names, or "any"'),
]

MAX_HORIZON = 288
MAX_SKIPPED_DRAWS = 32  # how far an orchestrator looks ahead for a cohort whose sites are present


class DataConfig(FrozenModel):
    """The `[data]` table: dataset, forecast horizon and split dates."""

    dataset: Name = Field(description="The dataset that each site trains on")
    measure: Literal["flow", "speed"]
    unit: Literal["vehicles", "km/h", "mph", ""] = Field(description="Each site converts to this unit")
    interval_minutes: float = Field(gt=0, le=1440, description="The length of a step")
    horizon: int = Field(ge=1, le=MAX_HORIZON, description="Steps to forecast ahead")
    start: datetime | None = Field(None, description="No reading before this is used (each site's own clock)")
    validation_from: datetime = Field(description="Readings before this fit the model")
    test_from: datetime = Field(description="Readings from here on only score it")
    end: datetime | None = Field(None, description="No reading from here on is used")
    dataset_at: dict[Name, Name] = Field({}, description="Sites whose dataset has another name: site = dataset")
    holidays: Annotated[str, Field(pattern=r"^(none|[A-Z]{2,3}(-[\w .'-]{1,40})?)$")] | None = Field(
        None, description='Such as "AU-VIC", or "none". If omitted, the country of each site\'s time zone'
    )

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        timestamps = list(filter(None, (self.start, self.validation_from, self.test_from, self.end)))
        if len({timestamp.tzinfo is None for timestamp in timestamps}) > 1:
            raise ValueError("give a UTC offset with all of the dates or with none")
        if timestamps != sorted(set(timestamps)):
            raise ValueError("start, validation_from, test_from and end must follow each other")
        if (self.measure == "flow") != (self.unit == "vehicles"):
            raise ValueError('the unit of flow is "vehicles", and that of speed "km/h" or "mph"')
        if self.interval < 1:
            raise ValueError("interval_minutes must be at least a second")
        return self

    @property
    def interval(self) -> int:
        """The step length in seconds."""
        return round(self.interval_minutes * 60)

    def get_dataset_name(self, site: str) -> str:
        """Return the entry of `site` in `dataset_at`, or `dataset` if it has none."""
        return self.dataset_at.get(site, self.dataset)


class SelectionConfig(FrozenModel):
    """The `[selection]` table: how each round's cohort is sampled."""

    strategy: Strategy = Field("representative", description="representative, region, random or all")
    cohort_size: int = Field(16, ge=3, le=256, description="The maximum number of sites in a round")
    min_cohort_size: int | None = Field(
        None, ge=3, le=256, description="The minimum number of sites in a sum; if omitted, two thirds of a cohort"
    )
    clusters: int | None = Field(None, ge=1, le=32, description="If omitted, k-means selects the number")
    near: _Coordinates | None = Field(None, description="For region: latitude and longitude of the location")
    cluster: int | None = Field(None, ge=1, le=32, description="For region: a cluster's number; 1 is the largest")

    @model_validator(mode="after")
    def _validate_region(self) -> Self:
        if (self.near is not None) + (self.cluster is not None) > (self.strategy == "region"):
            raise ValueError('give at most one of near and cluster, and only with strategy = "region"')
        return self

    @property
    def needs_clusters(self) -> bool:
        """Whether `strategy` requires k-means before training."""
        return self.strategy in ("representative", "region")


def compute_default_min_cohort_size(cohort_size: int) -> int:
    """Return two thirds of `cohort_size`, rounded up, and at least 3."""
    return max(3, -(-2 * cohort_size // 3))


def _validate_bounds[T: float](bounds: tuple[T, T]) -> tuple[T, T]:
    if not 0 < bounds[0] <= bounds[1]:
        raise ValueError("give [lowest, highest], both above 0")
    return bounds


class SearchSpace(FrozenModel):
    """The `[ranges]` table: bounds within which the orchestrator may tune without a new approval."""

    trials: int = Field(8, ge=1, le=1000, description="Settings to try")
    trial_rounds: int = Field(10, ge=2, le=1000, description="Rounds for each")
    cohort_size: Annotated[tuple[int, int], AfterValidator(_validate_bounds)] | None = None
    local_steps: Annotated[tuple[int, int], AfterValidator(_validate_bounds)] | None = None
    batch_size: Annotated[tuple[int, int], AfterValidator(_validate_bounds)] | None = None
    learning_rate: Annotated[tuple[float, float], AfterValidator(_validate_bounds)] | None = None

    @model_validator(mode="after")
    def _validate_ranges(self) -> Self:
        for name, bounds in self.bounds.items():
            model_class: type[BaseModel] = SelectionConfig if name == "cohort_size" else TrainingConfig
            for bound in bounds:
                try:
                    model_class.model_validate({name: bound})
                except ValueError:
                    raise ValueError(f"{name} cannot be {bound}") from None
        return self

    @property
    def bounds(self) -> dict[str, tuple[float, float]]:
        """The (minimum, maximum) of each setting that has a range, by name."""
        return {name: value for name, value in self if isinstance(value, tuple)}


class StudySpec(FrozenModel):
    """The validated contents of study.toml."""

    version: Literal[1] = 1
    name: Name
    task: Literal["forecast", "statistics"] = Field("forecast", description="forecast, or statistics with no model")
    orchestrator: Name = Field(description="The orchestrator that submits the study")
    purpose: str = Field(min_length=1, max_length=100, description="Must be one that each site's policy lists")
    description: str = Field("", max_length=2000, description="Shown to the owners who review the study")
    sites: Sites = Field(description='Who is asked, or "any" to let sites that each policy accepts join later')
    expires: date = Field(description="No round runs after this day")
    seed: int = Field(0, ge=0, lt=2**32)
    start_from: Digest | None = Field(None, description="An earlier study, whose model this one starts from")
    data: DataConfig
    selection: SelectionConfig = SelectionConfig()
    training: TrainingConfig = TrainingConfig()
    ranges: SearchSpace | None = None

    @model_validator(mode="before")
    @classmethod
    def _add_statistics_defaults(cls, fields: object) -> object:
        """Supply the keys that only a model needs, so that the whole period counts as the training period."""
        if not isinstance(fields, dict) or fields.get("task") != "statistics":
            return fields
        data, selection = fields.get("data"), fields.get("selection", {})
        if not isinstance(data, dict) or not isinstance(selection, dict):
            return fields
        try:
            end, second = TypeAdapter(datetime).validate_python(data.get("end")), timedelta(seconds=1)
            unused = {"horizon": 1, "validation_from": end - 2 * second, "test_from": end - second}
        except ValueError, OverflowError:
            raise ValueError("a statistics study needs a date and time in data.end") from None
        return fields | {"data": data | unused, "selection": {"strategy": "all"} | selection}

    @property
    def has_model(self) -> bool:
        """Whether the study trains a model. A statistics study runs no code, and has one sum."""
        return self.task == "forecast"

    @model_validator(mode="after")
    def _validate_sites(self) -> Self:
        if not self.has_model and (self.start_from or self.ranges or self.selection.strategy != "all"):
            raise ValueError("a statistics study has no start_from, ranges or selection.strategy")
        if self.sites != "any" and len({site.casefold() for site in self.sites}) < len(self.sites):
            raise ValueError("sites names a site twice")
        if (min_size := self.selection.min_cohort_size) and min_size > (size := min(self._get_cohort_sizes())):
            raise ValueError(f"selection.min_cohort_size is {min_size}, but a cohort can have only {size} sites")
        return self

    def _get_cohort_sizes(self) -> list[int]:
        """Return the cohort sizes that the invited sites give, at both ends of any tuning range."""
        bounds = self.ranges.cohort_size if self.ranges and self.ranges.cohort_size else ()
        sizes = [256] if self.selection.strategy == "all" else [self.selection.cohort_size, *bounds]
        return sizes if self.sites == "any" else [min(size, len(self.sites)) for size in sizes]

    def get_min_cohort_size(self, cohort_size: int | None = None, idle_count: int = 0) -> int:
        """Return the minimum number of sites in a sum: `selection.min_cohort_size`, or its default.

        `cohort_size` defaults to the smallest approved one. `idle_count` invited sites have declared no samples.
        """
        if self.selection.min_cohort_size:
            return self.selection.min_cohort_size
        if self.sites == "any" or self.selection.strategy == "region":  # the cohort's size is not known in advance
            return 3
        size = min(cohort_size or min(self._get_cohort_sizes()), len(self.sites) - idle_count)
        return compute_default_min_cohort_size(size)

    def needs_points(self, site_count: int) -> bool:
        """Return whether clustering can change a cohort that is drawn from `site_count` sites."""
        if self.selection.strategy == "region":
            return site_count > (self.selection.min_cohort_size or 3)
        return self.selection.needs_clusters and site_count > min(self._get_cohort_sizes())

    @property
    def can_use_clusters(self) -> bool:
        """Whether clustering can change a cohort, if every invited site joins."""
        return self.needs_points(1024 if self.sites == "any" else len(self.sites))

    @property
    def planned_sum_count(self) -> int:
        """The maximum number of sums for tuning, training and evaluation, if no round fails."""
        tuning_rounds = self.ranges.trials * self.ranges.trial_rounds if self.ranges else 0
        return tuning_rounds + self.training.rounds + 1 if self.has_model else 1

    @property
    def max_sum_count(self) -> int:
        """The highest round number that a site accepts, which leaves room for rounds that fail."""
        return self.planned_sum_count * 5 // 4 + 10

    @property
    def max_draw_index(self) -> int:
        """The highest cohort number that a site accepts. A cohort is skipped if too many of its sites are absent."""
        return 4 * self.max_sum_count + MAX_SKIPPED_DRAWS

    @property
    def max_cohort_size(self) -> int:
        """The upper bound on the cohort size of any training round, including tuning trials."""
        return max(self._get_cohort_sizes())

    def serialize_terms(self) -> bytes:
        """Return canonical JSON without the dates and `start_from`, which is equal for a study and its renewals."""
        date_fields = {"start", "validation_from", "test_from", "end"}
        fields = self.model_dump(mode="json", exclude={"expires": True, "start_from": True, "data": date_fields})
        return to_canonical_json(fields)
