"""The user's cache: results of costly work, kept under the hash of all that they depend on."""

import hashlib
import logging
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs

from infopt.support import installation
from infopt.support.hashing import content_key

_log = logging.getLogger("infopt")

MAX_CACHE_BYTES = 8 * 2**30


def cache_folder() -> Path:
    return Path(os.environ.get("INFOPT_CACHE") or platformdirs.user_cache_dir("infopt")).expanduser()


class ResultCache:
    """Past `limit` bytes, the results that were used longest ago are dropped, unless this object has used them."""

    def __init__(self, folder: Path | None = None, limit: int = MAX_CACHE_BYTES) -> None:
        self._folder, self._limit = (folder or cache_folder()) / "results", limit
        self._has_warned, self._used = False, set[Path]()

    def remember(self, key: str, compute: Callable[[], bytes]) -> bytes:
        """The result stored under a `content_key`, computed and stored if this version of infopt has none."""
        path = self._folder / content_key([key, installation.digest()])
        self._used.add(path)
        if (result := self._read(path)) is not None:
            return result
        result = compute()
        try:
            self._store(path, result)
        except OSError as error:  # A failure to cache must not lose the result.
            if not self._has_warned:
                _log.warning("Cannot write to the cache in %s: %s.", self._folder, error.strerror)
            self._has_warned = True
        return result

    @staticmethod
    def _read(path: Path) -> bytes | None:
        """An entry is its result's SHA-256 and then the result. One that is damaged counts as absent."""
        try:
            with path.open("rb") as file:
                checksum, result = file.read(32), file.read()
        except OSError:
            return None
        with suppress(OSError):
            os.utime(path)
        return result if hashlib.sha256(result).digest() == checksum else None

    def _store(self, path: Path, result: bytes) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=self._folder) as partial:
            with (Path(partial) / path.name).open("wb") as file:
                file.writelines([hashlib.sha256(result).digest(), result])
            (Path(partial) / path.name).replace(path)
        self._evict()

    def _evict(self) -> None:
        total = 0
        for path in sorted(self._folder.glob("[!.]*"), key=lambda path: -path.stat().st_mtime_ns):
            total += path.stat().st_size
            if total > self._limit and path not in self._used:
                path.unlink(missing_ok=True)
