"""File system notifications for mailboxes. Parties on the same event loop and relay share one watcher."""

import asyncio
import contextlib
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

HAS_INOTIFY = sys.platform == "linux"


class DirectoryWatcher:
    """Sets the event of each subscriber whose mailbox changes. `subscribers` maps events to party ids."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.subscribers: dict[asyncio.Event, str] = {}

    def add_watch(self, mailbox: Path) -> None:
        """Report later changes in `mailbox`. Call this before each listing of it, so that none is missed."""

    def close(self) -> None:
        """Stop watching and release the descriptor or thread."""

    def notify_parties(self, parties: set[str] | None) -> None:
        """Set the events of `parties`, or of all subscribers if it is None."""
        for wakeup_event, party in self.subscribers.items():
            if parties is None or party in parties:
                wakeup_event.set()


class _InotifyWatcher(DirectoryWatcher):
    """Reads inotify events on the event loop, without a thread or a timer."""

    def __init__(self) -> None:
        from inotify_simple import INotify, flags

        super().__init__()
        self._inotify = INotify(nonblocking=True)
        self._event_mask = flags.MOVED_TO | flags.CLOSE_WRITE | flags.DELETE_SELF | flags.MOVE_SELF
        self._parties_by_watch: dict[int, str] = {}
        self.loop.add_reader(self._inotify, self._read_events)

    def add_watch(self, mailbox: Path) -> None:
        self._parties_by_watch[self._inotify.add_watch(mailbox, self._event_mask)] = mailbox.name

    def close(self) -> None:
        self.loop.remove_reader(self._inotify)
        self._inotify.close()

    def _read_events(self) -> None:
        watches = {event.wd for event in self._inotify.read(timeout=0)}
        # A watch descriptor of -1 reports that the event queue overflowed.
        self.notify_parties(None if -1 in watches else {self._parties_by_watch[watch] for watch in watches})


class _WatchfilesWatcher(DirectoryWatcher):
    """Fallback for macOS. Uses one thread and adds a few milliseconds of latency."""

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._watch_directory, args=[directory], daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop_event.set()
        self._thread.join()

    def _watch_directory(self, directory: Path) -> None:
        from watchfiles import watch

        batches = watch(
            directory,
            watch_filter=None,
            step=5,
            debounce=1,
            stop_event=self._stop_event,
            rust_timeout=250,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        )
        for batch_index, changes in enumerate(batches):
            # The watch is known to be active only from the first batch, so notify all parties then.
            parties = {Path(path).parent.name for _, path in changes} if batch_index else None
            self.loop.call_soon_threadsafe(self.notify_parties, parties)


_watchers: dict[tuple[asyncio.AbstractEventLoop, Path], DirectoryWatcher] = {}


@contextlib.contextmanager
def watch_mailbox(directory: Path, party: str, wakeup_event: asyncio.Event) -> Iterator[DirectoryWatcher]:
    """Subscribe `wakeup_event` to the mailbox of `party`, and yield the watcher.

    The watcher is shared because Linux allows a user only 128 inotify instances by default.
    """
    key = (asyncio.get_running_loop(), directory)
    if key not in _watchers:
        _watchers[key] = _InotifyWatcher() if HAS_INOTIFY else _WatchfilesWatcher(directory)
    watcher = _watchers[key]
    watcher.subscribers[wakeup_event] = party
    try:
        yield watcher
    finally:
        del watcher.subscribers[wakeup_event]
        if not watcher.subscribers:
            _watchers.pop(key).close()
