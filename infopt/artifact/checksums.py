"""Checks files against their size and SHA-256."""

import hashlib
from pathlib import Path
from typing import Self

from pydantic import BaseModel


class Checksum(BaseModel, frozen=True):
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> Self:
        with path.open("rb") as file:
            return cls(size=path.stat().st_size, sha256=hashlib.file_digest(file, "sha256").hexdigest())

    def fault(self, path: Path) -> str | None:
        """What is wrong with the file that this is the checksum of, if anything."""
        if not path.is_file():
            return "is missing"
        if (size := path.stat().st_size) != self.size:
            return f"has {size:,} bytes instead of {self.size:,}"
        return None if self.of(path) == self else "does not match its checksum"
