"""ForecastRequest and its validation."""

from datetime import datetime
from typing import Literal, Self

from pydantic import Field, ValidationError, model_validator

from carpool_core.common.serialization import FrozenModel, format_validation_errors
from carpool_core.errors import CarpoolError

DEFAULT_WITHIN_KM = 2.0
MAX_RECENT_STEPS = 10_000
_YEARS = range(1900, 2200)


class ForecastRequest(FrozenModel):
    """Parameters of a forecast. Without `sensors` or coordinates, it selects all sensors.

    A naive `at` or `as_of` is in the dataset's time zone.
    """

    version: Literal[1] = 1
    study: str | None = None
    dataset: str | None = None
    sensors: tuple[str, ...] = ()
    latitude: float | None = Field(None, ge=-90, le=90)
    longitude: float | None = Field(None, ge=-180, le=180)
    within_km: float = Field(DEFAULT_WITHIN_KM, gt=0, allow_inf_nan=False)
    at: datetime | None = None
    as_of: Literal["latest"] | datetime | None = None
    # Number of steps of past readings to include in the response.
    recent: int = Field(0, ge=0, le=MAX_RECENT_STEPS)

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        if (self.latitude is None) != (self.longitude is None):
            raise ValueError("a position needs both a latitude and a longitude")
        if self.sensors and self.latitude is not None:
            raise ValueError("give sensors or a position, not both")
        if any(isinstance(value, datetime) and value.year not in _YEARS for value in (self.at, self.as_of)):
            raise ValueError("give a time in the years from 1900 to 2199")
        return self

    @classmethod
    def from_user_input(cls, **fields: object) -> Self:
        """Validate `fields`, in which times may be ISO 8601 strings; raise CarpoolError if one is invalid."""
        for name in ("at", "as_of"):
            if isinstance(text := fields.get(name), str) and (name, text) != ("as_of", "latest"):
                fields[name] = parse_datetime(text)
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise CarpoolError(
                f"No forecast can be made ({format_validation_errors(error)[0]})", "Correct that"
            ) from None


def parse_datetime(text: str) -> datetime:
    """Parse an ISO 8601 date or time; raise CarpoolError if it is invalid or outside the supported years."""
    try:
        timestamp = datetime.fromisoformat(text.strip())
    except ValueError:
        raise CarpoolError(
            f"{text[:40]!r} is not a time", "Write it like 2026-03-01 08:30, with or without a UTC offset"
        ) from None
    if timestamp.year not in _YEARS:
        raise CarpoolError(f"{text[:40]!r} is out of range", "Give a time in the years from 1900 to 2199")
    return timestamp
