"""Relay addresses. A join file is a serialized `NatsAddress`, which contains no secret."""

from pathlib import Path
from typing import Annotated, Literal

from cryptography import x509
from pydantic import Field, field_validator

from carpool_core.common.serialization import FrozenModel

HOST_PATTERN = r"([A-Za-z0-9]([A-Za-z0-9.-]{0,251}[A-Za-z0-9])?|\[[0-9A-Fa-f:]{2,45}\])"
PORT_PATTERN = r"([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])"

type ServerAddress = Annotated[str, Field(pattern=f"^{HOST_PATTERN}:{PORT_PATTERN}$")]


class FilesystemAddress(FrozenModel):
    """Absolute path of a relay directory that all parties share."""

    kind: Literal["folder"] = "folder"
    path: Path

    @field_validator("path")
    @classmethod
    def _validate_path(cls, path: Path) -> Path:
        if not path.is_absolute():
            raise ValueError("must be absolute")
        return path

    def __str__(self) -> str:
        return str(self.path)


class NatsAddress(FrozenModel):
    """The `host:port` addresses of a NATS relay, and its certificate authority."""

    kind: Literal["nats"] = "nats"
    version: Literal[1] = 1
    servers: Annotated[tuple[ServerAddress, ...], Field(min_length=1, max_length=5)]
    authority: str  # PEM certificate of the only authority trusted for these servers

    @field_validator("authority")
    @classmethod
    def _validate_authority(cls, pem: str) -> str:
        x509.load_pem_x509_certificate(pem.encode("ascii"))
        return pem

    def __str__(self) -> str:
        return ", ".join(self.servers)


RelayAddress = Annotated[FilesystemAddress | NatsAddress, Field(discriminator="kind")]
