"""The base class of audit events, and the registry of their kinds."""

from typing import Annotated, Any, ClassVar

from pydantic import FailFast, Field, ValidationError

from carpool_core.common.serialization import FrozenModel

type Count = Annotated[int, Field(strict=True, ge=0, lt=2**64)]
type Items[T] = Annotated[tuple[T, ...], FailFast()]  # one error, however many items are malformed
type ByKey[T] = Annotated[dict[str, T], FailFast()]

EVENT_TYPES: dict[str, type[AuditEvent]] = {}


class AuditEvent(FrozenModel):
    """The `data` of one entry. A subclass registers its `kind` in `EVENT_TYPES`."""

    kind: ClassVar[str]

    def __init_subclass__(cls, kind: str, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.kind, EVENT_TYPES[kind] = kind, cls

    def to_data(self) -> dict[str, Any]:
        """Return the entry's `data`, without the optional fields that were not given."""
        return self.model_dump(mode="json", exclude_unset=True)

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> AuditEvent:
        """Parse an entry's `data`, ignoring unknown keys. Malformed data never raises, so that no check is skipped.

        A field that is missing or has the wrong type stays unset: reading it raises AttributeError unless it has
        a default. So match on the class alone, since a keyword pattern would silently not match. A malformed
        tuple, or a dict with malformed values, is left as logged.
        """
        try:
            return cls.model_validate(data, extra="ignore", by_alias=True, by_name=False)
        except ValidationError as failure:
            invalid = {error["loc"] for error in failure.errors() if error["type"] != "tuple_type"}
            keys = data.keys() & map(cls.get_key, cls.model_fields)
            return cls.model_construct(**{key: data[key] for key in keys if (key,) not in invalid})

    @classmethod
    def get_key(cls, field: str) -> str:
        """Return the key under which `field` is stored in an entry's `data`."""
        return (info.alias or field) if (info := cls.__pydantic_fields__.get(field)) else field
