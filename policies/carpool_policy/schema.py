"""policy.toml as typed values. Unknown keys are rejected."""

from collections.abc import Callable
from datetime import date
from typing import Annotated, Literal, Self

from pydantic import Field, StrictBool, StrictInt, model_validator

from carpool_core.common.serialization import Digest, FrozenModel, Name
from carpool_core.privacy.parameters import PrivacyParameters
from carpool_core.secure_aggregation.release_limits import ReleaseLimits
from carpool_core.study.toml_reader import ConfigValidationError, parse_toml, with_error_message
from carpool_policy.error_messages import explain_errors

type Text = Annotated[str, Field(min_length=1, max_length=500)]
type Parties = Annotated[tuple[Name, ...] | Literal["pinned"], with_error_message('give a list of names, or "pinned"')]
type Datasets = Annotated[tuple[Name, ...] | Literal["all"], with_error_message('give a list of names, or "all"')]
type Sensors = Annotated[tuple[str, ...] | Literal["all"], with_error_message('give a list of quoted ids, or "all"')]


class TermsPolicy(FrozenModel):
    """[terms]: the data controller, legal basis, allowed purposes and end date."""

    controller: Text
    legal_basis: Text
    purposes: tuple[Text, ...]
    until: date | None = None


class PartnersPolicy(FrozenModel):
    """[partners]: who may submit studies and who may be on a roster."""

    orchestrators: Parties
    sites: Parties


class DataPolicy(FrozenModel):
    """[data]: the datasets, days and sensors that studies may use, and the retention period."""

    datasets: Datasets
    first_day: date | None = None
    last_day: date | None = None
    sensors: Sensors = "all"
    except_sensors: tuple[str, ...] = ()
    keep_days: Annotated[StrictInt, Field(ge=1, le=36_500)] | None = None

    @model_validator(mode="after")
    def _validate_date_range(self) -> Self:
        if self.first_day and self.last_day and self.first_day > self.last_day:
            raise ValueError("first_day is after last_day")
        return self

    def allows_dataset(self, dataset: str) -> bool:
        """Return whether studies may use the dataset named `dataset`."""
        return self.datasets == "all" or dataset in self.datasets

    def filter_allowed_sensors(self, sensors: tuple[str, ...]) -> tuple[str, ...]:
        """Return the allowed subset of `sensors`, in order."""
        allowed = set(sensors if self.sensors == "all" else self.sensors) - set(self.except_sensors)
        return tuple(sensor for sensor in sensors if sensor in allowed)


class CodePolicy(FrozenModel):
    """[code]: the code digests and renewals that need no manual approval, and whether custom code can be approved."""

    approved: tuple[Digest, ...] = ()
    renewals: StrictBool = False
    custom: StrictBool = False


class RoundsPolicy(FrozenModel):
    """[rounds]: limits on each secure sum, and on their number per study."""

    smallest_cohort: StrictInt = Field(3, ge=3, le=256)
    largest_share: float = Field(0.75, gt=0, le=1, strict=True)
    most_sums: StrictInt = Field(5000, ge=1)


class WorkerPolicy(FrozenModel):
    """[worker]: resource limits for a study's code."""

    cpu_seconds: float = Field(60, ge=1, le=86_400, strict=True)
    memory_mb: StrictInt = Field(4096, ge=64, le=1_000_000)


class SharingPolicy(FrozenModel):
    """[sharing]: the sites that get this site's forecasts, for which sensors, and whose forecasts it accepts."""

    partners: tuple[Name, ...] = ()
    sensors: Sensors = ()
    datasets: Datasets = "all"
    accept_from: Parties = "pinned"

    @model_validator(mode="after")
    def _validate_sensors(self) -> Self:
        if self.partners and "sensors" not in self.model_fields_set:
            raise ValueError('give the sensors to share with these partners: a list of quoted ids, or "all"')
        return self


class Policy(FrozenModel):
    """Everything that a site's owner allows."""

    version: Literal[1] = 1
    terms: TermsPolicy
    partners: PartnersPolicy
    data: DataPolicy
    code: CodePolicy = CodePolicy()
    rounds: RoundsPolicy = RoundsPolicy()
    worker: WorkerPolicy = WorkerPolicy()
    release: ReleaseLimits = ReleaseLimits()
    privacy: PrivacyParameters = PrivacyParameters()
    sharing: SharingPolicy = SharingPolicy()

    def pseudonymize_sensors(self, pseudonymize: Callable[[str], str]) -> Policy:
        """Return a copy with pseudonymized sensor ids: the form that is evaluated and stored for audits."""
        data = self.data
        sensors = data.sensors if data.sensors == "all" else tuple(map(pseudonymize, data.sensors))
        excluded = tuple(map(pseudonymize, data.except_sensors))
        sharing = self.sharing
        if sharing.sensors != "all":
            sharing = sharing.replace(sensors=tuple(map(pseudonymize, sharing.sensors)))
        return self.replace(data=data.replace(sensors=sensors, except_sensors=excluded), sharing=sharing)


def parse_policy(content: bytes, name: str) -> Policy:
    """Parse TOML. Raise ConfigValidationError with every error and its line, naming the source as `name`."""
    try:
        return parse_toml(Policy, content, name)
    except ConfigValidationError as error:
        raise ConfigValidationError(name, explain_errors(Policy, content) or error.errors) from None
