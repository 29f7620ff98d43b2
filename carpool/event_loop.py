"""Run coroutines from synchronous code, also where an event loop is already running, as in a notebook."""

import asyncio
import contextvars
import os
import threading
from collections.abc import Coroutine
from concurrent import futures
from contextlib import suppress
from pathlib import Path
from typing import Any

type AnyPath = str | os.PathLike[str]


def to_path(path: AnyPath) -> Path:
    """Return `path` with a leading tilde expanded."""
    return Path(path).expanduser()


class BackgroundTask[T]:
    """Runs `coroutine` on an event loop in a new thread. `future` completes after the loop has closed."""

    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self.future: futures.Future[T] = futures.Future()
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(coroutine)
        # The context tells a notebook's kernel which cell the thread's output belongs to.
        threading.Thread(target=self._run_loop, daemon=True, context=contextvars.copy_context()).start()

    def _run_loop(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                result = runner.get_loop().run_until_complete(self._task)
        except BaseException as error:
            self.future.set_exception(error)
        else:
            self.future.set_result(result)

    def cancel(self) -> None:
        """Cancel the coroutine, and wait until its cleanup has finished."""
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._task.cancel)
        futures.wait([self.future])


def run_sync[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Return the result of `coroutine`. On KeyboardInterrupt, cancel it and wait for its cleanup."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        task = BackgroundTask(coroutine)
        try:
            return task.future.result()
        finally:
            task.cancel()
    return asyncio.run(coroutine)
