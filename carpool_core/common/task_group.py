"""Background tasks whose lifetime is a `with` block."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any


@asynccontextmanager
async def run_in_background(*coroutines: Coroutine[Any, Any, object]) -> AsyncIterator[asyncio.TaskGroup]:
    """Run `coroutines` until the block exits. The first error is raised without an exception group."""
    try:
        async with asyncio.TaskGroup() as group:
            for coroutine in coroutines:
                group.create_task(coroutine)
            yield group
            raise _StopTaskGroup
    except BaseExceptionGroup as errors:
        if (failures := errors.split(_StopTaskGroup)[1]) is not None:
            raise failures.exceptions[0] from None


class _StopTaskGroup(Exception):
    """Raised inside a task group to cancel its tasks."""
