"""Event loop, signal handling and logging for long-running commands."""

import logging
import signal
import traceback
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from carpool.progress import open_progress_bar as open_progress_bar
from carpool_core.common.text import escape_control_characters
from carpool_core.errors import CarpoolError


def run_coroutine[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Install the signal handlers, run `coroutine` on uvloop and return its result."""
    import uvloop

    install_signal_handlers()
    return uvloop.run(coroutine)


def install_signal_handlers() -> None:
    """Make SIGINT and SIGTERM both raise KeyboardInterrupt, so that cleanup runs."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with SIGINT ignored
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))


class SingleLineFormatter(logging.Formatter):
    """Formats a record as one escaped line. An unexpected exception is followed by its innermost three frames."""

    def format(self, record: logging.LogRecord) -> str:
        text = f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {record.getMessage().strip()}"
        if isinstance(error := record.exc_info and record.exc_info[1], CarpoolError):
            text += f": {error}"
        elif isinstance(error, BaseException):
            frames = traceback.extract_tb(error.__traceback__, limit=-3)
            locations = " > ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
            text += f": {type(error).__name__}: {error} ({locations})"
        return escape_control_characters(text)


def configure_logging() -> None:
    """Log carpool's INFO messages and the HTTP server's errors to stderr, one line each."""
    handler = logging.StreamHandler()
    handler.setFormatter(SingleLineFormatter())
    logging.getLogger("uvicorn").addHandler(handler)
    for package in ("carpool_core", "carpool_datasite", "carpool_orchestrator"):
        logging.getLogger(package).addHandler(handler)
        logging.getLogger(package).setLevel(logging.INFO)
