"""Content-addressed copies of the policies, specs and code that the audit log names by digest."""

import hashlib
import os
from pathlib import Path

from carpool_core.common.atomic_io import read_file, write_atomic

BLOB_DIRECTORY = "kept"


class BlobStore:
    """Files in `directory`, each named by the SHA-256 of its content."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def put(self, content: bytes) -> str:
        """Store `content` unless it is already stored, and return its hex digest."""
        digest = hashlib.sha256(content).hexdigest()
        if not os.access(path := f"{self.directory}/{digest}", os.F_OK):
            write_atomic(Path(path), content)
        return digest

    def read(self, digest: str, max_bytes: int) -> bytes:
        """Return the blob `digest`, unverified. Raise CarpoolError if it is missing or exceeds `max_bytes`."""
        return read_file(self.directory / digest, max_bytes)
