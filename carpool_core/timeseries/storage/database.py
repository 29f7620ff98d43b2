"""The SQLite database behind ReadingStore: format version, migration and transactions."""

import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path

from carpool_core.common.atomic_io import is_fsync_enabled, write_atomic
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.storage.schema import APPLICATION_ID, FORMAT_VERSION, MIGRATIONS

BUSY_TIMEOUT_SECONDS = 60
MIN_SQLITE_VERSION = (3, 27)  # for VACUUM INTO
_BULK_CACHE_KIB = 2**17

_PRAGMAS = """
-- The rollback journal is deleted at each commit, or truncated under an exclusive lock. A WAL would retain old pages.
PRAGMA journal_size_limit = 0;
PRAGMA secure_delete = ON;
PRAGMA fullfsync = ON;  -- on macOS, fsync alone does not reach the disk
PRAGMA temp_store = MEMORY;  -- temporary files would be outside the home
"""


class StoreAccessError(CarpoolError):
    """The database file is locked, unreadable, unwritable or corrupt. The message contains its path."""


class Database:
    """Thread-safe connection to a file that several processes may open. I/O errors raise StoreAccessError."""

    def __init__(self, path: Path) -> None:
        _check_sqlite_library()
        self._path = path
        self._lock = threading.RLock()
        with self._translate_errors():
            path.parent.mkdir(parents=True, exist_ok=True)
            # Only if it is missing: closing any descriptor of the file releases this process's locks on it.
            if not path.exists():
                os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
            self._db = sqlite3.connect(path, timeout=BUSY_TIMEOUT_SECONDS, autocommit=True, check_same_thread=False)
        try:
            self._initialize_schema()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Wait for any open transaction, then close the connection."""
        with self._lock:
            self._db.close()

    def begin_read(self) -> AbstractContextManager[sqlite3.Connection]:
        """Return a context manager that yields the connection inside a read transaction."""
        return self._begin_transaction("BEGIN")

    def query_int(self, query: str) -> int:
        """Return the first value of `query`. A single statement needs no explicit transaction."""
        with self._lock, self._translate_errors():
            return int(self._db.execute(query).fetchall()[0][0])

    @contextmanager
    def begin_write(self) -> Iterator[sqlite3.Connection]:
        """Yield the connection inside a durable write transaction. Any change increments the revision."""
        with self._begin_transaction("BEGIN IMMEDIATE") as db:
            initial_changes = db.total_changes
            yield db
            if db.total_changes != initial_changes:
                db.execute("UPDATE state SET revision = revision + 1")

    @contextmanager
    def begin_bulk_write(self) -> Iterator[sqlite3.Connection]:
        """Like `begin_write`, with a larger page cache, so that random inserts do not rewrite the same pages."""
        with self.begin_write() as db:
            cache_size = self.query_int("PRAGMA cache_size")
            db.execute(f"PRAGMA cache_size = -{_BULK_CACHE_KIB}")
            try:
                yield db
            finally:
                db.execute(f"PRAGMA cache_size = {cache_size}")

    def begin_dry_run(self) -> AbstractContextManager[sqlite3.Connection]:
        """Return a context manager that yields the connection inside a write transaction that is rolled back."""
        return self._begin_transaction("BEGIN IMMEDIATE", "ROLLBACK")

    def vacuum_if_needed(self) -> None:
        """Rebuild the file if there was an erasure since the last rebuild.

        secure_delete zeroes a deleted row, but not the copies that B-tree rebalancing left in other pages.
        """
        query = "SELECT erasures > scrubbed FROM state"
        if self.query_int(query):
            with self._lock, self._translate_errors(), self._lock_exclusively():
                if self.query_int(query):  # another process may have rebuilt it
                    self._rebuild_file()
                    self._db.execute("UPDATE state SET scrubbed = erasures")

    def _rebuild_file(self) -> None:
        # A plain VACUUM builds its copy in memory or in the system's temporary directory, outside the home.
        copy_path = self._path.with_name(f".draft-{self._path.name}")
        write_atomic(copy_path, b"", durable=False)  # sets the mode, and replaces any copy that a crash left
        try:
            self._db.execute("VACUUM INTO CAST(? AS TEXT)", (os.fsencode(copy_path.absolute()),))
            with closing(sqlite3.connect(copy_path)) as copy:
                copy.backup(self._db)
        finally:
            copy_path.unlink()

    @contextmanager
    def _lock_exclusively(self) -> Iterator[None]:
        """Keep other connections out across several transactions."""
        try:
            with self._begin_transaction("BEGIN EXCLUSIVE") as db:
                db.execute("PRAGMA locking_mode = EXCLUSIVE")
            yield
        finally:
            # The lock is released, and the journal deleted, at the next access.
            self._db.executescript("PRAGMA locking_mode = NORMAL; SELECT 1 FROM state")

    def _initialize_schema(self) -> None:
        with self._translate_errors():
            self._db.executescript(f"PRAGMA synchronous = {'EXTRA' if is_fsync_enabled() else 'OFF'}; {_PRAGMAS}")
        with self.begin_read():
            version = self._read_version()
        if version < FORMAT_VERSION:
            with self._begin_transaction("BEGIN IMMEDIATE") as db:
                for migration in MIGRATIONS[self._read_version() :]:  # another process may have migrated it
                    db.executescript(migration)
                db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        # Completes an erasure that a crash interrupted.
        self.vacuum_if_needed()

    def _read_version(self) -> int:
        if not self.query_int("SELECT count(*) FROM sqlite_master"):
            return 0
        if self.query_int("PRAGMA application_id") != APPLICATION_ID:
            raise CarpoolError(f"{self._path} is not a store of readings", "Move or rename that file")
        if (version := self.query_int("PRAGMA user_version")) > FORMAT_VERSION:
            raise CarpoolError(
                f"{self._path} has format version {version}, and this carpool reads up to {FORMAT_VERSION}",
                "Upgrade carpool",
            )
        return version

    @contextmanager
    def _begin_transaction(self, begin_statement: str, end_statement: str = "COMMIT") -> Iterator[sqlite3.Connection]:
        with self._lock, self._translate_errors():
            self._db.execute(begin_statement)
            try:
                yield self._db
                self._db.execute(end_statement)
            finally:
                if self._db.in_transaction:
                    self._db.execute("ROLLBACK")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.ProgrammingError, sqlite3.IntegrityError:
            raise
        except (sqlite3.OperationalError, OSError) as error:
            raise StoreAccessError(
                f"The store {self._path} cannot be used ({error})",
                "Check the disk's space and the file's permissions, let other commands finish, and try again",
            ) from error
        except sqlite3.DatabaseError as error:
            raise StoreAccessError(
                f"The store {self._path} is damaged ({error})",
                "Restore it from a backup, or move it away and add the data again",
            ) from error


def _check_sqlite_library() -> None:
    """Raise CarpoolError if the SQLite library is too old or was built without its JSON functions."""
    with closing(sqlite3.connect(":memory:")) as db, suppress(sqlite3.OperationalError):
        db.execute("SELECT * FROM json_each('[]')")
        if sqlite3.sqlite_version_info >= MIN_SQLITE_VERSION:
            return
    raise CarpoolError(
        f"This Python uses SQLite {sqlite3.sqlite_version}, and the store needs "
        f"{'.'.join(map(str, MIN_SQLITE_VERSION))} or later with the JSON functions",
        "Upgrade the system's SQLite library, or use a Python that includes a newer one",
    )
