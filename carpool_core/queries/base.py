"""The interface of every query."""

from abc import abstractmethod
from typing import Any, ClassVar

from carpool_core.common.arrays import DoubleArray
from carpool_core.common.serialization import FrozenModel
from carpool_core.secure_aggregation.encoding import VectorEncoding
from carpool_core.secure_aggregation.release_limits import RELEASE_CATEGORIES, ReleaseCategory
from carpool_core.study.spec import StudySpec


class Query(FrozenModel):
    """One kind of secure sum. Its fields are sent with each round, and signed as part of the round's context.

    A subclass must pass `release_category`, the key of the policy's `[release]` section that decides whether the
    orchestrator learns the result.
    """

    release_category: ClassVar[ReleaseCategory]

    kind: str

    def __init_subclass__(cls, release_category: ReleaseCategory, **options: Any) -> None:
        super().__init_subclass__(**options)
        if release_category not in RELEASE_CATEGORIES:
            raise TypeError(f"release_category={release_category!r} is not one of {RELEASE_CATEGORIES}")
        cls.release_category = release_category

    @abstractmethod
    def get_encoding(self, spec: StudySpec, parameter_count: int) -> VectorEncoding:
        """Return the layout of a site's input, for a model with `parameter_count` shared parameters."""

    def release_statistics(self, statistics: DoubleArray) -> tuple[float | None, ...]:
        """Return what the orchestrator may be told of the summed `statistics`. By default, nothing."""
        return ()
