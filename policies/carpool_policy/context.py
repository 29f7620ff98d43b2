"""The inputs of a policy check. They are logged, so that an auditor can repeat the check."""

import json
from collections.abc import Callable
from datetime import date, datetime
from functools import lru_cache
from typing import Any, Literal, Self, TypedDict, Unpack

from pydantic import AwareDatetime, FiniteFloat

from carpool_core.common.serialization import FrozenModel, to_canonical_json
from carpool_core.secure_aggregation.release_limits import ReleaseCategory

RULES_VERSION = 2

# "handover" transfers a model state; "finish" builds the site model from the final state.
type Use = Literal["request", "study", "handover", "finish", "forecast"]
# The source of a study's initial weights. "seed": equal to those that the site builds from the seed. "study": the
# final model of an earlier study that the site took part in and that was not custom. "other": anything else.
type WeightsOrigin = Literal["seed", "study", "other"]


class DataScope(FrozenModel):
    """The readings in use: whole days in the dataset's time zone, and sensors by pseudonym."""

    dataset: str
    first_day: date | None
    last_day: date | None
    sensors: tuple[str, ...]


class AggregationParameters(FrozenModel):
    """The properties of one secure sum that a policy limits."""

    threshold: int
    share: FiniteFloat  # this site's maximum fraction of the total weight
    number: int  # 1-based, among the sums that this site has taken part in


class ActionFields(TypedDict, total=False):
    """The fields of a PolicyContext that describe one action. The study and its grant set the others."""

    shipped: bool
    weights: WeightsOrigin
    roster: tuple[str, ...]
    scope: DataScope
    sum: AggregationParameters
    released: tuple[ReleaseCategory, ...]
    grid: tuple[float, int]
    worker: tuple[float, int]


class PolicyContext(FrozenModel):
    """The action that a policy is evaluated against. The field names are audit-log keys."""

    time: AwareDatetime
    rules: int = 1  # RULES_VERSION when the action was checked, so that a log is judged by its own release's rules
    use: Use
    site: str  # this site's name
    orchestrator: str  # id of the party that submitted the study
    code: str
    confined: bool  # the worker has a sandbox, or the code is the shipped model.py
    approver: Literal["owner", "policy"] = "owner"
    renewal: bool = False
    shipped: bool = False  # in a request: the code is a current or released template
    weights: WeightsOrigin = "other"  # in a request; `code.custom = true` leaves weights unverified
    roster: tuple[str, ...] = ()  # ids of the other members
    scope: DataScope | None = None
    sum: AggregationParameters | None = None
    released: tuple[ReleaseCategory, ...] = ()
    grid: tuple[FiniteFloat, int] | None = None  # (grid_km, profile_levels) of the clustered points
    worker: tuple[FiniteFloat, int] | None = None  # (cpu_seconds, memory_mb)

    @property
    def today(self) -> date:
        """The date of `time`, in its own time zone."""
        return datetime.date(self.time)

    def with_action(self, **action: Unpack[ActionFields]) -> Self:
        """Return a copy with `action` applied. Raise TypeError or ValueError for an invalid name or value."""
        if unknown := action.keys() - ActionFields.__optional_keys__:
            raise TypeError(f"{sorted(unknown)} are not among the ActionFields")
        if None in action.values():  # the evaluator would skip that field's rules
            raise ValueError(f"one of {sorted(action)} is None")
        return self.model_validate({**vars(self), **action})

    def to_log(self, store_blob: Callable[[bytes], str]) -> dict[str, Any]:
        """Return audit-log data, with the roster and sensor lists replaced by their `store_blob` digests."""
        logged = self.model_dump(mode="json", exclude_defaults=True)
        for parent, key in _find_list_fields(logged):
            parent[key] = store_blob(_serialize_cached(tuple(parent[key])))
        return logged

    @classmethod
    def from_log(cls, logged: dict[str, Any], load_blob: Callable[[str], bytes]) -> Self:
        """Invert `to_log`, reading the lists with `load_blob`."""
        fields = logged | ({"scope": dict(logged["scope"])} if "scope" in logged else {})
        for parent, key in _find_list_fields(fields):
            parent[key] = json.loads(load_blob(parent[key]))
        return cls.model_validate(fields)


_serialize_cached = lru_cache(maxsize=8)(to_canonical_json)  # a study's actions repeat the same two lists


def _find_list_fields(fields: dict[str, Any]) -> list[tuple[dict[str, Any], str]]:
    candidates = [(fields, "roster"), (fields.get("scope", {}), "sensors")]
    return [(parent, key) for parent, key in candidates if key in parent]
