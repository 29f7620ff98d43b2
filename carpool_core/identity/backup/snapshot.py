"""A home's files as an uncompressed tar stream, and their extraction."""

import fcntl
import os
import shutil
import sqlite3
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import closing, suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import IO

from carpool_core.common.atomic_io import fsync_directory, fsync_file
from carpool_core.errors import CarpoolError

_DATABASE_SUFFIXES = (".sqlite", ".db")
_SKIPPED_NAMES = (".draft-*", "*.lock", "*.sqlite-*", "*.db-*", "serving.json")  # only a running home needs these
_SKIPPED_DIRECTORIES = ("syft/work", "syft/set-aside", "lost+found", "partner-forecasts")
_COPY_BUFFER_BYTES = 1 << 20


def write_snapshot(root: Path, output: IO[bytes]) -> None:
    """Write the home at `root` to `output`. The caller must hold its decision lock."""
    # An entry precedes its effect, so the log goes last, and then covers everything in the other files.
    paths = sorted(_list_files(root), key=lambda path: path == root / "audit.jsonl")
    with tarfile.open(fileobj=output, mode="w", copybufsize=_COPY_BUFFER_BYTES) as archive:  # type: ignore[call-overload]
        for path in paths:
            is_database = path.suffix in _DATABASE_SUFFIXES
            with suppress(FileNotFoundError), _copy_database(path, root) if is_database else path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH)  # waits for a log append or an overwrite in place
                member, stat_result = tarfile.TarInfo(str(path.relative_to(root))), os.fstat(file.fileno())
                member.size, member.mtime, member.mode = stat_result.st_size, int(stat_result.st_mtime), 0o600
                archive.addfile(member, file)


def _list_files(root: Path) -> Iterator[Path]:
    """Yield the regular files to back up. Links are followed, since a store may be kept on another disk."""

    def is_included(path: Path) -> bool:
        is_skipped = any(fnmatchcase(path.name, pattern) for pattern in _SKIPPED_NAMES)
        return not is_skipped and str(path.relative_to(root)) not in _SKIPPED_DIRECTORIES

    def raise_unless_deleted(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise error

    for directory, subdirectories, names in root.walk(on_error=raise_unless_deleted, follow_symlinks=True):
        subdirectories[:] = [name for name in subdirectories if is_included(directory / name)]
        yield from (path for name in names if is_included(path := directory / name) and path.is_file())


def _copy_database(path: Path, directory: Path) -> IO[bytes]:
    """Return a consistent copy of the database at `path`, in a file that has no name and so outlives no crash."""
    descriptor, name = tempfile.mkstemp(dir=directory, prefix=".draft-")
    file = os.fdopen(descriptor, "rb")
    try:
        with closing(sqlite3.connect(name)) as copy, closing(sqlite3.connect(path, timeout=60)) as source:
            Path(name).unlink()
            copy.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
            source.backup(copy)
    except sqlite3.Error as error:
        file.close()
        raise CarpoolError(f"Cannot copy {path} ({error})", "Check that file and the free space beside it") from None
    return file


def extract_snapshot(snapshot: IO[bytes], directory: Path) -> None:
    """Write the files of `snapshot` durably into the empty `directory`, readable only by this user.

    Raise tarfile.TarError if it is malformed, or has a member that is not a plain file below `directory`.
    """
    with tarfile.open(fileobj=snapshot, mode="r:") as archive:
        for member in archive:
            name = PurePosixPath(member.name)
            is_plain = member.isfile() and not member.issparse() and not name.is_absolute() and ".." not in name.parts
            if not is_plain or (content := archive.extractfile(member)) is None:
                raise tarfile.TarError(f"the member {member.name!r} is not a plain file inside the home")
            (path := directory / name).parent.mkdir(0o700, parents=True, exist_ok=True)
            with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                shutil.copyfileobj(content, file, _COPY_BUFFER_BYTES)
                file.flush()
                fsync_file(file.fileno())
    for subdirectory, _, _ in directory.walk():
        fsync_directory(subdirectory)
