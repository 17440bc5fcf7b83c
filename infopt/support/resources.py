"""Refuses a compilation that cannot fit this machine's memory or disks, before it starts.

Only lower bounds refuse. A checkpoint and the quantized weights are mapped from disk, so neither need fit in memory.
"""

import itertools
import logging
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from infopt.errors import ResourceError
from infopt.support import cgroups
from infopt.support.cache import cache_folder

_log = logging.getLogger("infopt")

OVERRIDE = "INFOPT_SKIP_RESOURCE_CHECK"


@dataclass(frozen=True)
class Download:
    folder: Path
    size: int


@dataclass(frozen=True)
class Needs:
    """Sizes are in bytes."""

    least_memory: float = 0
    peak_memory: float = 0
    """A prediction, of private memory."""
    least_disk: float = 0
    """For the artifact."""
    least_spilled: float = 0
    """For the weights that wait in the cache folder until the artifact is written."""
    peak_disk: float = 0
    """A prediction, for the artifact and the cache folder together."""
    seconds: float = 0
    untimed: tuple[str, ...] = ()
    """The passes that `seconds` leaves out."""

    def summary(self, download: Download | None) -> str:
        time = f"{self.seconds / 60:,.0f} min" if self.seconds > 90 else f"{self.seconds:.0f} s"
        fetching = f", after a download of {_size(download.size)}" if download and download.size else ""
        more = f" The time does not include {', '.join(self.untimed)}." if self.untimed else ""
        sizes = f"{_size(self.peak_memory)} of memory and {_size(self.peak_disk)} of disk"
        return f"From an empty cache, this takes about {time}, {sizes}{fetching}.{more}"


def require_resources(needs: Needs, output: Path, download: Download | None = None) -> None:
    if os.environ.get(OVERRIDE):
        return
    override = f"To try anyway, set {OVERRIDE}=1."
    memory, limit = psutil.virtual_memory(), min(_cgroup_limits(), default=math.inf)
    if needs.least_memory > (most := min(memory.total, limit) + psutil.swap_memory().free):
        owner = "this process's cgroup allows" if limit < memory.total else "this machine has"
        raise ResourceError(
            f"Compiling this model needs at least {_size(needs.least_memory)} of memory, and {owner} {_size(most)}, "
            f"swap included. Use a smaller model or a larger machine. {override}"
        )
    writes = {"the artifact": (_existing(output), needs.least_disk)}
    if needs.least_spilled:
        writes["its weights while they are made"] = (_existing(cache_folder()), needs.least_spilled)
    if download:
        writes = {"the download": (_existing(download.folder), download.size), **writes}
    for folder, _ in writes.values():
        parts = {what: size for what, (other, size) in writes.items() if other.stat().st_dev == folder.stat().st_dev}
        if sum(parts.values()) > (free := shutil.disk_usage(folder).free):
            listed = " and ".join(f"{_size(size)} for {what}" for what, size in parts.items() if size)
            raise ResourceError(
                f"Compiling this model needs at least {listed}, and the disk of {folder} has {_size(free)} free. "
                f"Free some space, or use another disk: HF_HOME moves downloads, -o the artifact, and INFOPT_CACHE "
                f"the rest. {override}"
            )
    if needs.peak_memory > (available := min(memory.available + psutil.Process().memory_info().rss, limit)):
        _log.warning(
            "Compiling this model takes about %s of memory, and %s is available. It may be slow, or be killed.",
            *(_size(needs.peak_memory), _size(available)),
        )


def _cgroup_limits() -> Iterator[int]:
    """The memory limits of this process's cgroups and of their ancestors, in version 1 or 2."""
    for folder, name in itertools.product(cgroups.folders("memory"), ("memory.max", "memory.limit_in_bytes")):
        with suppress(OSError, ValueError):  # Where there is no limit, the file is missing or reads "max".
            yield int((folder / name).read_text("utf-8"))


def _existing(path: Path) -> Path:
    return next(each for each in (path, *path.absolute().parents) if each.exists())


def _size(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"
