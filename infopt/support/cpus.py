"""The CPUs that this process has, and how many threads to run on them."""

import logging
import math
import os
import platform
from contextlib import suppress
from pathlib import Path

from infopt.errors import UsageError
from infopt.support import cgroups

_log = logging.getLogger("infopt")

_TOPOLOGY = Path("/sys/devices/system/cpu")


def host_architecture() -> str:
    """As Linux names it."""
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


def usable_cpus() -> int:
    """The logical CPUs that this process's affinity lets it run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_threads() -> int:
    """One for each physical core, since hyperthreads share their arithmetic, and no more than a container's quota."""
    return min([_physical_cores(), *map(math.ceil, _quotas())])


def choose_threads(threads: int | None) -> int:
    if threads is None:
        return default_threads()
    if not isinstance(threads, int) or threads < 1:
        raise UsageError(f"threads must be a whole number of 1 or more, not {threads!r}.")
    if threads > (available := usable_cpus()):
        _log.warning("Using %d threads, not %d: that is how many CPUs this process may run on.", available, threads)
    return min(threads, available)


def _physical_cores() -> int:
    if not hasattr(os, "sched_getaffinity"):
        import psutil

        return psutil.cpu_count(logical=False) or usable_cpus()
    try:
        siblings = (_TOPOLOGY / f"cpu{number}/topology/thread_siblings_list" for number in os.sched_getaffinity(0))
        return len({path.read_bytes() for path in siblings})
    except OSError:  # Sandboxes hide the topology.
        return usable_cpus()


def _quotas() -> list[float]:
    """In CPUs, of each control group above this process that has one. No quota is written "max", or as -1."""
    quotas = []
    for folder in cgroups.folders("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = (int(word) for name in names for word in (folder / name).read_bytes().split())
                quotas += [quota / period] if quota > 0 else []
    return quotas
