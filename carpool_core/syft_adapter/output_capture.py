"""Captures what Syft prints, without affecting the output of other threads."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

_log = logging.getLogger(__name__)


class _ThreadCapturingStream:
    """Captures the writes of the thread that created it, and forwards everything else to `stream`."""

    def __init__(self, stream: TextIO, captured: list[str]) -> None:
        self.stream, self._captured = stream, captured
        self.thread_id: int | None = threading.get_ident()

    def write(self, text: str) -> int:
        if threading.get_ident() != self.thread_id:
            return self.stream.write(text)
        self._captured.append(text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextmanager
def capture_output() -> Iterator[None]:
    """Redirect the current thread's stdout and stderr to the debug log."""
    captured: list[str] = []
    wrappers = {name: _ThreadCapturingStream(getattr(sys, name), captured) for name in ("stdout", "stderr")}
    for name, stream in wrappers.items():
        setattr(sys, name, stream)
    try:
        yield
    finally:
        for name, stream in wrappers.items():
            stream.thread_id = None
            # A progress bar may have replaced the stream. If it restores this wrapper, that only forwards.
            if getattr(sys, name) is stream:
                setattr(sys, name, stream.stream)
        if captured:
            _log.debug("Syft printed %r", "".join(captured))
