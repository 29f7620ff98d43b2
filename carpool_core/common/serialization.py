"""Immutable models stored as JSON, canonical JSON, and validation and escaping of untrusted text."""

import json
import logging
import os
import re
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Annotated, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from carpool_core.common.atomic_io import overwrite_sector, read_file, write_atomic
from carpool_core.common.text import escape_control_characters
from carpool_core.errors import AuditLogWriteError, CarpoolError

NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}"
_encode_sorted_json = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False).encode

type Key = Annotated[bytes, Field(min_length=32, max_length=32)]
type Signature = Annotated[bytes, Field(min_length=64, max_length=64)]
type PartyId = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
type Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
type Name = Annotated[str, Field(pattern=f"^{NAME_PATTERN}$")]


class FrozenModel(BaseModel):
    """Base of stored and transmitted models: immutable, unknown keys rejected, bytes as base64 in JSON."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        ser_json_bytes="base64",
        val_json_bytes="base64",
        defer_build=True,
        # An alias is a field's key in the stored formats.
        validate_by_name=True,
        serialize_by_alias=True,
    )

    overwrite_in_place: ClassVar[bool] = False  # for small models that are saved in every round

    def to_json(self) -> bytes:
        """Return indented JSON with a trailing newline."""
        return self.model_dump_json(indent=1).encode() + b"\n"

    def save(self, path: Path) -> None:
        """Write the model to `path` atomically and durably."""
        (overwrite_sector if self.overwrite_in_place else write_atomic)(path, self.to_json())

    def replace(self, **changes: object) -> Self:
        """Return a copy with `changes`, not validated. Unlike `model_copy`, it drops cached properties."""
        if unknown := changes.keys() - self.__pydantic_fields__.keys():
            raise TypeError(f"{type(self).__name__} has no fields {sorted(unknown)}")
        copy, old = object.__new__(type(self)), vars(self)
        fields = {name: old[name] for name in self.__pydantic_fields__} | changes
        state = {"__dict__": fields, "__pydantic_fields_set__": self.__pydantic_fields_set__ | changes.keys()}
        copy.__setstate__(state | {"__pydantic_extra__": None, "__pydantic_private__": None})
        return copy

    @classmethod
    def load_optional(cls, path: Path) -> Self | None:
        """Like `load`, but return None if `path` does not exist."""
        return cls.load(path) if os.access(path, os.F_OK) else None

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read and validate `path`; raise CarpoolError if it is unreadable, invalid or a newer version."""
        return cls.parse(read_file(path, locked=cls.overwrite_in_place), path)

    @classmethod
    def parse(cls, content: bytes, path: Path | str) -> Self:
        """Like `load`, for the `content` that was read from `path`."""
        try:
            return cls.model_validate_json(content)
        except ValidationError as error:
            if is_newer_version(error):
                raise CarpoolError(f"{path} was written by a later carpool", "Upgrade carpool") from None
            cause = f"{path} is damaged ({format_validation_errors(error)[0]})"
            raise CarpoolError(cause, "Restore it from a backup") from None


def is_newer_version(error: ValidationError) -> bool:
    """Return whether `error` includes a `version` field greater than 1."""
    versions = (detail["input"] for detail in error.errors() if detail["loc"] == ("version",))
    return any(type(version) is int and version > 1 for version in versions)


def to_canonical_json(value: object) -> bytes:
    """Return the encoding that is signed or hashed: JSON with sorted keys and no whitespace."""
    return _encode_sorted_json(value).encode()


def serialize_signed_fields(model: BaseModel) -> bytes:
    """Return the bytes that `model.signature` covers: all other fields as canonical JSON."""
    return to_canonical_json(model.model_dump(mode="json", exclude={"signature"}))


def format_validation_errors(error: ValidationError) -> list[str]:
    """Return one escaped "key.path: message" line per validation error."""
    messages = {"extra_forbidden": "unknown key", "missing": "missing"}
    return [
        escape_control_characters(": ".join(filter(None, [".".join(map(str, detail["loc"])), text])))
        for detail in error.errors()
        for text in [messages.get(detail["type"], detail["msg"].removeprefix("Value error, "))]
    ]


def check_name(name: str, description: str) -> str:
    """Return `name` if it matches NAME_PATTERN; otherwise raise CarpoolError citing `description`."""
    if not re.fullmatch(NAME_PATTERN, name):
        remedy = "Use up to 63 letters, digits, dots, hyphens and underscores, such as city-cabs"
        raise CarpoolError(f"{name!r} cannot name {description}", remedy)
    return name


def filter_loadable[T](items: Iterable[T], load: Callable[[T], object]) -> list[T]:
    """Return the items that `load` accepts and warn once of the rest, so a corrupt study blocks no other."""
    loadable = []
    for item in items:
        try:
            load(item)
        except AuditLogWriteError:
            raise
        except CarpoolError as error:
            _warn_once(escape_control_characters(f"Skipping a study. {error}"))
        else:
            loadable.append(item)
    return loadable


_warn_once = cache(logging.getLogger(__name__).warning)
