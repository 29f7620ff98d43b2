"""A write-ahead record that makes a revocation's log entry and file change atomic."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from carpool_core.common.atomic_io import fsync_directory, write_atomic
from carpool_core.common.serialization import FrozenModel
from carpool_core.identity.audit_events import AuditEvent
from carpool_core.identity.audit_log import AuditLog


class _Intent(FrozenModel):
    """A write-ahead record: the event to log, and the file to write (to delete if `content` is None)."""

    version: Literal[1] = 1
    path: str
    content: bytes | None
    kind: str
    study: str | None
    event_data: Annotated[dict[str, Any], Field(alias="facts")]

    @field_validator("path")
    @classmethod
    def _require_path_in_home(cls, path: str) -> str:
        """A restore applies the record in a backup, which must not reach a file outside the home."""
        if Path(path).is_absolute() or ".." in Path(path).parts:
            raise ValueError("path is outside the home")
        return path


class RevocationJournal:
    """The pending revocation, if any, of the home at `root`."""

    def __init__(self, root: Path, get_log: Callable[[], AuditLog]) -> None:
        self._root, self._get_log, self._intent_path = root, get_log, root / "intent.json"

    def commit(self, path: Path, record: FrozenModel | None, event: AuditEvent, study: str | None = None) -> None:
        """Log a revocation and apply it by writing `record` to `path`, or deleting `path` if it is None.

        Call it inside `lock_decisions`. After a crash between the two, the next `lock_decisions` completes it
        from a write-ahead record: a party must never continue what its log shows as revoked.
        """
        relative_path, content = str(path.relative_to(self._root)), record.to_json() if record else None
        intent = _Intent(path=relative_path, content=content, kind=event.kind, study=study, event_data=event.to_data())
        intent.save(self._intent_path)
        self._apply_intent(intent)

    def recover(self) -> None:
        """Complete a revocation that a crash interrupted, if there is one."""
        if intent := _Intent.load_optional(self._intent_path):
            self._apply_intent(intent)

    def _apply_intent(self, intent: _Intent) -> None:
        self._get_log().append_entries(intent.study, {intent.kind: intent.event_data})
        path = self._root / intent.path
        if intent.content is None:
            path.unlink(missing_ok=True)
            fsync_directory(path.parent)
        else:
            write_atomic(path, intent.content)
        self._intent_path.unlink()
        fsync_directory(self._root)
