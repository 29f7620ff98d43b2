"""Stored errors on recent readings. They are derived from readings, so an erasure deletes them."""

from datetime import datetime
from pathlib import Path
from typing import Literal

from carpool_core.common.serialization import Digest, FrozenModel
from carpool_core.errors import CarpoolError
from carpool_datasite.home import SiteHome

type DriftSignal = Literal["error", "coverage"]


class LiveAccuracy(FrozenModel):
    """The errors of the active model `digest` on the latest readings, in [start, end)."""

    digest: Digest
    measured_at: datetime
    start: datetime
    end: datetime
    scored: int  # number of (reading, forecast step) pairs
    mae: float
    test_mae: float | None
    unit: str
    coverage: float  # fraction inside the 80% prediction interval
    drift: tuple[DriftSignal, ...]


class Comparison(FrozenModel):
    """The latest attempt to compare a model with `active`. Either both errors are set, or `waiting_reason` is."""

    active: Digest
    start: datetime
    end: datetime
    mae: float | None = None
    active_mae: float | None = None
    waiting_reason: str | None = None


class ModelScores(FrozenModel):
    """The contents of model-scores.json, valid while the store's erasure count equals `erasure_count`."""

    version: Literal[1] = 1
    erasure_count: int
    accuracy: dict[str, LiveAccuracy] = {}  # by dataset
    comparisons: dict[Digest, Comparison] = {}


def load_scores(site: SiteHome) -> ModelScores:
    """Return the stored scores, or empty ones if they are missing, damaged or older than an erasure."""
    empty = ModelScores(erasure_count=site.store.get_erasure_count())
    try:
        scores = ModelScores.load(_get_path(site))
    except CarpoolError:  # they are measured again
        return empty
    return scores if scores.erasure_count == empty.erasure_count else empty


def save_scores(site: SiteHome, scores: ModelScores) -> None:
    """Store `scores`. The caller must hold the decision lock, from before it checked their erasure count."""
    scores.save(_get_path(site))


def delete_scores(site: SiteHome) -> None:
    """Delete the stored scores. The caller must hold the decision lock."""
    _get_path(site).unlink(missing_ok=True)


def _get_path(site: SiteHome) -> Path:
    return site.root / "model-scores.json"
