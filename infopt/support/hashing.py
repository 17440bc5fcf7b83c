"""Hashes of contents, for cache keys and fingerprints."""

import hashlib
from collections.abc import Iterable
from functools import cache
from pathlib import Path


def content_key(parts: Iterable[bytes | memoryview | str]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return digest.hexdigest()


@cache
def code_digest(folder: Path) -> str:
    return content_key(path.read_bytes() for path in sorted(folder.rglob("*.py")))
