"""Irreversibly confines the calling process: Landlock for files, seccomp for system calls, and rlimits."""

import ctypes
import errno
import fcntl
import functools
import mmap
import os
import resource
import signal
import sys
import sysconfig
from pathlib import Path

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4
_MADV_HWPOISON = 100  # from this value up, madvise lets root take physical pages offline

# Sufficient to compute, import modules and use open descriptors. Names that this architecture lacks
# are skipped. Any call not allowed here or in `_filter_system_calls` fails with EPERM.
_ALLOWED_SYSCALLS = """
    read readv pread64 write writev lseek close getdents64 getcwd
    stat lstat fstat newfstatat statx access faccessat faccessat2
    brk munmap mremap mprotect futex arch_prctl
    rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack restart_syscall exit exit_group
    clock_gettime clock_getres gettimeofday time times getrusage nanosleep clock_nanosleep
    getpid gettid getuid geteuid getgid getegid getrandom getcpu sched_getaffinity sched_yield uname
"""
_SYSTEM_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache")


@functools.cache
def available() -> bool:
    """Return whether this machine supports both Landlock and seccomp."""
    if sys.platform != "linux":
        return False
    try:
        import landlock
        import pyseccomp  # raises RuntimeError without libseccomp

        ctypes.set_errno(0)  # the landlock library treats a stale errno as its own failure
        # pyseccomp reports API level 1 without querying the kernel.
        return bool(landlock.landlock_abi_version() >= 1 and pyseccomp.get_api() >= 3)
    except OSError, RuntimeError, ValueError:  # to explain a failure, landlock parses a release such as "6.6.0+"
        return False


def set_parent_death_signal(parent_pid: int) -> None:
    """Request SIGKILL when the parent exits (Linux only). Raise OSError if `parent_pid` already has."""
    if sys.platform == "linux" and ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0):
        raise OSError("prctl(PR_SET_PDEATHSIG) failed")
    if os.getppid() != parent_pid:
        raise OSError(f"The fork server (parent_pid={parent_pid}) has exited")


def limit_resources(memory_mb: int) -> None:
    """Limit address space growth to `memory_mb`, and forbid core dumps, file writes and new processes."""
    _lower_rlimit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + memory_mb * 2**20)
    _disable_core_dumps()
    _lower_rlimit(resource.RLIMIT_FSIZE, 0)
    _lower_rlimit(resource.RLIMIT_NPROC, 0)
    _lower_rlimit(resource.RLIMIT_NOFILE, 64)


def confine_process() -> None:
    """Apply Landlock and seccomp. The process must have one thread: Landlock exempts other threads."""
    _restrict_files()
    _filter_system_calls()


def _disable_core_dumps() -> None:
    """A dump would hold readings. Linux pipes one to a crash handler under any RLIMIT_CORE but 1."""
    _lower_rlimit(resource.RLIMIT_CORE, 1)
    # A hard limit of 0 cannot be raised. This is not the default, as it hides /proc/PID from the site's user.
    needs_prctl = sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_CORE)[1] == 0
    if needs_prctl and ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0):
        raise OSError("prctl(PR_SET_DUMPABLE) failed")


def _lower_rlimit(resource_id: int, limit: int) -> None:
    _, hard_limit = resource.getrlimit(resource_id)
    if hard_limit != resource.RLIM_INFINITY:
        limit = min(limit, hard_limit)
    resource.setrlimit(resource_id, (limit, limit))


def _restrict_files() -> None:
    from landlock import FSAccess, Ruleset

    # Not all of sys.path: an editable install adds the project directory, which may contain homes.
    package_paths = [entry for entry in sys.path if Path(entry).name in ("site-packages", "dist-packages")]
    python_paths = [sysconfig.get_path("stdlib"), f"{sys.base_prefix}/{sys.platlibdir}", *package_paths]
    ctypes.set_errno(0)  # the landlock library treats a stale errno as its own failure
    ruleset = Ruleset()
    for path in map(Path, [*python_paths, *_SYSTEM_LIBRARIES]):
        if path.is_dir():
            ruleset.allow(path, rules=FSAccess.READ_FILE | FSAccess.READ_DIR)
        elif path.exists():
            ruleset.allow(path, rules=FSAccess.READ_FILE)
    ruleset.apply()
    os.close(ruleset._fd)


def _filter_system_calls() -> None:
    from pyseccomp import ALLOW, EQ, ERRNO, LT, MASKED_EQ, Arg, SyscallFilter

    rules = SyscallFilter(ERRNO(errno.EPERM))
    for name in _ALLOWED_SYSCALLS.split():
        rules.add_rule(ALLOW, name)
    # Landlock before Linux 6.2 lets a file that is opened for reading be truncated.
    rules.add_rule(ALLOW, "openat", Arg(2, MASKED_EQ, os.O_ACCMODE | os.O_CREAT | os.O_TRUNC, 0))
    # Shared mappings would not count toward the worker's memory limit.
    rules.add_rule(ALLOW, "mmap", Arg(3, MASKED_EQ, mmap.MAP_SHARED, 0))
    rules.add_rule(ALLOW, "madvise", Arg(2, LT, _MADV_HWPOISON))
    # Other fcntl commands can take locks or make the kernel signal another process.
    for command in (fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL):
        rules.add_rule(ALLOW, "fcntl", Arg(1, EQ, command))
    rules.add_rule(ALLOW, "prlimit64", Arg(0, EQ, 0), Arg(2, EQ, 0))  # read its own limits
    rules.add_rule(ALLOW, "tgkill", Arg(0, EQ, os.getpid()))  # abort()
    rules.add_rule(ERRNO(errno.ENOTTY), "ioctl")  # the errno that Python expects for a regular file
    rules.load()
