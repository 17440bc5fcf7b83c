"""Checks files against their size and SHA-256, without hashing a large one again while it is unchanged."""

import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from infopt.support.cache import cache_folder
from infopt.support.hashing import content_key

CHECKED = "checked"
"""The folder in the user's cache that notes which files have been hashed."""
_WORTH_NOTING_BYTES = 2**23
_SECOND = 10**9


class Checksum(BaseModel, frozen=True):
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> Self:
        with path.open("rb") as file:
            before, started = os.fstat(file.fileno()), time.time_ns()
            checksum = cls(size=before.st_size, sha256=hashlib.file_digest(file, "sha256").hexdigest())
        if before.st_size >= _WORTH_NOTING_BYTES and _has_settled(before, started):
            with suppress(OSError):  # With a cache that cannot be written, each load hashes the file.
                (note := checksum._note(before)).parent.mkdir(parents=True, exist_ok=True)
                note.touch()
        return checksum

    def fault(self, path: Path) -> str | None:
        """What is wrong with the file that this is the checksum of, if anything."""
        if not path.is_file():
            return "is missing"
        if (status := path.stat()).st_size != self.size:
            return f"has {status.st_size:,} bytes instead of {self.size:,}"
        if os.access(self._note(status), os.F_OK) or self.of(path) == self:
            return None
        return "does not match its checksum"

    def _note(self, status: os.stat_result) -> Path:
        """Exists if a file in this state had this checksum. Every write moves the change time, which cannot be set."""
        state = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, self.sha256)
        return cache_folder() / CHECKED / content_key([repr(state)])[:32]


def _has_settled(status: os.stat_result, now: int) -> bool:
    """Whether a write from `now` on would change the file's times. Some file systems keep them to two seconds."""
    latest = max(status.st_mtime_ns, status.st_ctime_ns)
    return now - latest > (2 * _SECOND if latest % _SECOND == 0 else _SECOND // 50)
