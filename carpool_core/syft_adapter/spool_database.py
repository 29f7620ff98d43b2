"""The spool's SQLite file: its schema, migration and compaction."""

import sqlite3
from contextlib import closing
from pathlib import Path

from carpool_core.common.atomic_io import is_fsync_enabled
from carpool_core.errors import CarpoolError

SPOOL_FILE = "spool.db"
_MIN_RECLAIMED_PAGES = 256
# One fsync per commit, and a small write-ahead log.
_PRAGMAS = """
    PRAGMA journal_mode = WAL;
    PRAGMA fullfsync = ON;
    PRAGMA wal_autocheckpoint = 32;
    PRAGMA journal_size_limit = 160000;
"""
# The script at index N takes the file from version N to N + 1.
_MIGRATIONS = (
    """
    CREATE TABLE links (peer PRIMARY KEY, bundles);
    CREATE TABLE notes (peer, key, value, PRIMARY KEY (peer, key));
    CREATE TABLE received (peer, key, sequence, size, value, PRIMARY KEY (peer, key));
    CREATE TABLE sent (peer, key, sequence, acknowledged, gist, value, PRIMARY KEY (peer, key));
    CREATE INDEX waiting ON sent (peer) WHERE NOT acknowledged;
    """,
    """
    ALTER TABLE received ADD COLUMN archived DEFAULT 0;
    CREATE INDEX quota ON received (peer, archived, size, key);
    """,
)


def open_database(path: Path) -> sqlite3.Connection:
    """Open, create or migrate the file at `path`. Raise CarpoolError if it is unreadable or too new."""
    database = None
    try:
        database = sqlite3.connect(path, check_same_thread=False)
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version <= len(_MIGRATIONS):
            database.executescript(f"PRAGMA synchronous = {'FULL' if is_fsync_enabled() else 'OFF'}; {_PRAGMAS}")
            if script := "".join(_MIGRATIONS[version:]):
                database.executescript(f"BEGIN; {script} PRAGMA user_version = {len(_MIGRATIONS)}; COMMIT;")
            return database
    except sqlite3.DatabaseError as error:
        if database:
            database.close()
        raise CarpoolError(
            f"{path} cannot be opened ({error})", "Check the disk, restore it, or move it away"
        ) from error
    database.close()
    raise CarpoolError(f"{path} was written by a newer carpool", "Upgrade carpool")


def compact_database(database: sqlite3.Connection) -> None:
    """Shrink the file if over a quarter of it is free. Less is soon reused."""
    query = "SELECT * FROM pragma_freelist_count, pragma_page_count"
    free_count, page_count = database.execute(query).fetchone()
    if free_count > max(_MIN_RECLAIMED_PAGES, page_count / 4):
        database.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE);")


def request_resync(directory: Path) -> None:
    """Make the spool in `directory` and its peers exchange all their slots again, as needed after a restore.

    The next endpoint recreates the deleted slots, and its new hello makes each peer resend.
    """
    if (directory / SPOOL_FILE).exists():
        with closing(open_database(directory / SPOOL_FILE)) as database, database:
            database.execute("DELETE FROM sent WHERE key NOT LIKE 'job/%'")
