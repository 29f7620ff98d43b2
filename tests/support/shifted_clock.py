"""A wrong clock, as the audit log and retention see it."""

from contextlib import contextmanager
from datetime import datetime, timedelta

import pytest

CLOCK_READERS = ("carpool_core.identity.audit_log", "carpool_core.identity.clock_monitor")


@contextmanager
def shift_clock(**offset):
    """Within the block, add `timedelta(**offset)` to the time."""

    class ShiftedDatetime(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) + timedelta(**offset)

    with pytest.MonkeyPatch.context() as patch:
        for module in CLOCK_READERS:
            patch.setattr(f"{module}.datetime", ShiftedDatetime)
        yield
