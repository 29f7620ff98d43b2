"""Keeps an upload and the result of parsing it in memory until it is stored. It is never written to a named file."""

import secrets
import threading
from dataclasses import dataclass, field
from pathlib import PurePath

from starlette.datastructures import UploadFile

from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers.formats.discovery import MemoryFile
from carpool_core.timeseries.importers.result import ImportResult
from carpool_core.timeseries.storage.store import ReplacementResult

UPLOAD_TTL_MINUTES = 30


def load_upload(upload: UploadFile) -> MemoryFile:
    """Return the content of `upload` under its base name. Raise CarpoolError if the name is invalid."""
    name = PurePath(upload.filename or "").name
    if name in ("", "..") or not name.isprintable() or len(name.encode()) > 255:
        raise CarpoolError(f"{name[:60]!r} cannot be the name of a file", "Rename it")
    upload.file.seek(0)
    return MemoryFile(name, upload.file.read())


def create_token() -> str:
    """Return a random id that ties a form to the state that its page showed."""
    return secrets.token_hex(16)


@dataclass
class PendingUpload:
    """Uploaded files, the owner's answers so far, and the outcome of the last step."""

    files: list[MemoryFile]
    positions: MemoryFile | None
    erasure_count: int  # the store's erasure count when the files arrived
    # The read options, as the text of their form fields.
    answers: dict[str, str] = field(default_factory=dict)
    imported: ImportResult | None = None
    # Set if parsing or storing failed.
    error: CarpoolError | None = None
    dataset: str = ""
    # Set if the file disagrees with `dataset`.
    replacement: ReplacementResult | None = None
    id: str = field(default_factory=create_token)
    # Changes with every parse, so that a form stores only the readings that its page showed.
    ticket: str = field(default_factory=create_token)


class PendingUploadCache:
    """Keeps at most one upload in memory, for UPLOAD_TTL_MINUTES. Hold `lock` while changing or storing it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        # The message of the last completed form by its ticket and dataset, for a repeated submission.
        self.last_outcome: dict[tuple[str, str], str] = {}
        self._upload: PendingUpload | None = None
        self._timer: threading.Timer | None = None

    def put(self, upload: PendingUpload) -> None:
        """Replace the pending upload with `upload` and restart the expiry timer."""
        if self._timer:
            self._timer.cancel()
        self._upload = upload
        self._timer = timer = threading.Timer(UPLOAD_TTL_MINUTES * 60, self.discard, [upload.id])
        timer.daemon = True
        timer.start()

    def get(self, erasure_count: int) -> PendingUpload | None:
        """Return the pending upload. A changed `erasure_count` discards it, as it may contain the erased readings."""
        if (upload := self._upload) and upload.erasure_count != erasure_count:
            upload = self._upload = None
        return upload

    def discard(self, upload_id: str | None = None) -> None:
        """Discard the pending upload if `upload_id` is its id or None."""
        if (upload := self._upload) and upload_id in (None, upload.id):
            self._upload = None
