"""Atomic writes, bounded reads and file locks. Readers and crashes see the old or the new content, whole."""

import errno
import fcntl
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from carpool_core.errors import CarpoolError

SECTOR_BYTES = 512  # a disk writes one sector atomically

_is_fsync_enabled = ContextVar("is_fsync_enabled", default=True)


def read_file(path: Path | str, max_bytes: int | None = None, *, locked: bool = False) -> bytes:
    """Return the file's content; raise CarpoolError if it is unreadable or exceeds `max_bytes`.

    `locked` waits for any `overwrite_sector` in progress.
    """
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            if locked:
                fcntl.flock(file, fcntl.LOCK_SH)
            content = file.read(-1 if max_bytes is None else max_bytes + 1)
    except OSError as error:
        raise CarpoolError(f"Cannot read {path}: {error.strerror}", "Check the path and its permissions") from None
    if max_bytes is not None and len(content) > max_bytes:
        raise CarpoolError(f"{path} is larger than the limit of {max_bytes:,} bytes", "Check that it is the right file")
    return content


def has_content(path: Path, content: bytes) -> bool:
    """Return whether the file is readable and equals `content`. Fast enough for every step of a round."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, len(content) + 1) == content
        finally:
            os.close(descriptor)
    except OSError:
        return False


def write_atomic(path: Path, content: bytes, *, durable: bool = True) -> None:
    """Replace `path` atomically, with mode 0600 from creation. A `durable` write survives power loss."""
    directory = os.path.dirname(path) or "."  # noqa: PTH120
    temporary_path = f"{directory}/.draft-{secrets.token_hex(8)}"
    if not os.access(directory, os.F_OK):
        path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            if durable:
                file.flush()
                fsync_file(descriptor)
        os.replace(temporary_path, path)  # noqa: PTH105
    except BaseException:
        Path(temporary_path).unlink(missing_ok=True)
        raise
    if durable:
        fsync_directory(directory)


def overwrite_sector(path: Path, text: bytes, *, durable: bool = True) -> None:
    """Like `write_atomic`, but five times as fast if `text`, padded with spaces, fits in one sector.

    After power loss, a write with `durable=False` leaves either the old text or the new.
    """
    content = text.ljust(SECTOR_BYTES)
    if len(content) == SECTOR_BYTES and os.access(path, os.W_OK):
        with lock_file(path, os.O_WRONLY) as descriptor:
            if os.fstat(descriptor).st_size == SECTOR_BYTES and os.write(descriptor, content) == SECTOR_BYTES:
                if durable:
                    fsync_file(descriptor, data_only=True)
                return
    write_atomic(path, content)


@contextmanager
def lock_file(path: Path, flags: int) -> Iterator[int]:
    """Open `path` with `flags`, block until an exclusive flock is acquired, and yield the descriptor."""
    descriptor = os.open(path, flags, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def disable_fsync() -> Iterator[None]:
    """Within the block and the tasks that it starts, writes stay atomic but may not survive power loss.

    Only for homes that never have real partners: a lost replay counter would let a site answer a round twice.
    """
    with _is_fsync_enabled.set(False):
        yield


def is_fsync_enabled() -> bool:
    """Return False within `disable_fsync`."""
    return _is_fsync_enabled.get()


def fsync_file(descriptor: int, *, data_only: bool = False) -> None:
    """Make earlier writes to `descriptor` survive power loss. With `data_only`, timestamps need not."""
    if not is_fsync_enabled():
        return
    if sys.platform == "darwin":  # its fsync leaves the data in the drive's cache
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):  # unsupported on network shares
                raise
            os.fsync(descriptor)
    elif data_only:
        os.fdatasync(descriptor)
    else:
        os.fsync(descriptor)


def fsync_directory(directory: Path | str) -> None:
    """Make earlier creations, renames and deletions in `directory` durable."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fsync_file(descriptor)
    finally:
        os.close(descriptor)


def require_empty_directory(directory: Path) -> None:
    """Raise CarpoolError unless `directory` is absent or an empty directory."""
    if directory.exists(follow_symlinks=False) and (not directory.is_dir() or any(directory.iterdir())):
        raise CarpoolError(f"{directory} is already in use", "Name a new or empty directory; nothing was changed")
