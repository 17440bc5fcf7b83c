"""Finds the Linux control groups that limit this process, as they do in a container."""

from contextlib import suppress
from pathlib import Path

MOUNT, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def folders(controller: str) -> list[Path]:
    """Its own group's and every one above it, in version 1 or 2, since each may set a limit.

    Some may not exist: a container often has its own group mounted as the root.
    """
    found = []
    with suppress(OSError):
        for line in MEMBERSHIP.read_text("utf-8").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own, root = Path(path.lstrip("/")), MOUNT / (controllers and controller)
                found += [root / each for each in (own, *own.parents)]
    return found
