"""A named pipe through which a command wakes the process that serves a home."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


class WakeupPipe:
    """A FIFO at `path` with one listener and any number of non-blocking writers."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def notify(self) -> None:
        """Wake the listener, if there is one. Never blocks."""
        self._try_write(b"!")

    def has_listener(self) -> bool:
        """Return whether a process is listening, without waking it."""
        return self._try_write(b"")

    def _try_write(self, content: bytes) -> bool:
        try:
            descriptor = os.open(self._path, os.O_WRONLY | os.O_NONBLOCK)
        except OSError:
            return False
        with suppress(BlockingIOError, BrokenPipeError):  # a full pipe already has a wakeup pending
            os.write(descriptor, content)
        os.close(descriptor)
        return True

    @contextmanager
    def listen(self) -> Iterator[int]:
        """Create the FIFO and yield a descriptor that becomes readable on `notify`."""
        self._path.unlink(missing_ok=True)
        os.mkfifo(self._path, 0o600)
        descriptor = os.open(self._path, os.O_RDWR | os.O_NONBLOCK)
        try:
            yield descriptor
        finally:
            os.close(descriptor)
            self._path.unlink(missing_ok=True)  # a leftover FIFO would break tools that copy the home
