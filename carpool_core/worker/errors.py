"""The error raised when a worker call fails, and its codes."""

from typing import Literal

from carpool_core.errors import CarpoolError

type WorkerErrorCode = Literal["crashed", "raised", "cpu", "memory", "shape", "not_finite"]

_FIX_CODE_REMEDY = "Ask the study's author to correct model.py"
_MESSAGES: dict[WorkerErrorCode, tuple[str, str]] = {
    "crashed": ("The worker that runs the study's code stopped", _FIX_CODE_REMEDY),
    "raised": ("The study's code raised an error", _FIX_CODE_REMEDY),
    "cpu": ("The study's code ran out of time", "Allow the worker more CPU seconds, or ask for less work"),
    "memory": ("The study's code ran out of memory", "Allow the worker more memory, or use a smaller model"),
    "shape": ("The study's code returned a result of the wrong form", _FIX_CODE_REMEDY),
    "not_finite": ("The study's code returned NaN or infinity", _FIX_CODE_REMEDY),
}


class WorkerError(CarpoolError):
    """A failed call. It never leaves the site. `detail` can hold readings, so `str()` omits it."""

    def __init__(self, code: WorkerErrorCode, detail: str) -> None:
        super().__init__(*_MESSAGES[code])
        self.code = code
        self.detail = detail
