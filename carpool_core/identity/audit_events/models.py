"""Entries about the models that a site builds and forecasts with."""

from carpool_core.common.serialization import FrozenModel
from carpool_core.identity.audit_events.base import AuditEvent, Count, Items
from carpool_core.identity.audit_events.decisions import Attribution


class ModelFinalizing(AuditEvent, kind="finishing"):
    """The site is about to build its own model from `state`."""

    state: str


class ForecastServed(AuditEvent, kind="forecast"):
    """The site answered its own forecast request. `sensor` is set if there was only one."""

    sensor: str | None = None
    sensors: Count
    values: Count
    readings_shown: Count


class ModelChange(FrozenModel):
    """An automatic change of a dataset's active model to that of `study`, which is None if none remains."""

    dataset: str
    study: str | None
    cause: str  # "first model", "lower error", "revocation" or "upgrade"


class ModelsReviewed(AuditEvent, kind="models_reviewed"):
    """The site may score its models on its readings for the rest of the UTC day.

    `changes` are those since the previous entry of this kind. They never affect whether or when it is logged.
    """

    changes: Items[ModelChange]


class ModelActivated(AuditEvent, kind="model_activated"):
    """The owner made this study's model the active one of `dataset`, in place of that of the study `previous`."""

    dataset: str
    action: str  # "promote" or "rollback"
    previous: str | None
    is_default_dataset: bool
    attribution: Attribution
