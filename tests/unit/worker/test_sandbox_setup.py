"""The sandbox's setup under the kernels and limits that a site's machine may have."""

import ctypes
import errno
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest

from carpool_core.worker import sandbox

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

ROOT = Path(__file__).parents[3]
_CORE_LIMIT_SCRIPT = """
import ctypes, resource, sys
from carpool_core.worker import sandbox
resource.setrlimit(resource.RLIMIT_CORE, (0, int(sys.argv[1])))
sandbox.limit_resources(100)
PR_GET_DUMPABLE = 3
print(resource.getrlimit(resource.RLIMIT_CORE)[0], ctypes.CDLL(None).prctl(PR_GET_DUMPABLE, 0, 0, 0, 0))
"""


@pytest.mark.parametrize("release", ["6.6.56+", "6.1.21_v8", "4.4.0-19041-Microsoft", "6.12.0"])
def test_kernel_without_landlock_has_no_sandbox(monkeypatch, release):
    import landlock.plumbing

    def fail_system_call():
        ctypes.set_errno(errno.ENOSYS)
        return landlock.plumbing.syscall_errcheck(-1, fail_system_call, ())

    monkeypatch.setattr(platform, "release", lambda: release)
    monkeypatch.setattr(landlock, "landlock_abi_version", fail_system_call)
    assert sandbox.available.__wrapped__() is False


@pytest.mark.parametrize(("hard_limit", "expected"), [(0, "0 0"), (1, "1 1")])
def test_worker_has_a_core_limit_of_one_or_is_not_dumpable(hard_limit, expected):
    command = [sys.executable, "-c", _CORE_LIMIT_SCRIPT, str(hard_limit)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if "not allowed to raise" in result.stderr:
        pytest.skip("the hard core limit of the test process is 0")
    assert result.stdout.strip() == expected, result.stderr


def test_site_unit_sets_the_core_limit_that_disables_piped_dumps():
    assert re.findall(r"^LimitCORE=(.*)", (ROOT / "deploy/carpool-site.service").read_text(), re.MULTILINE) == ["1"]
