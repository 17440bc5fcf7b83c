"""Guards a file that a model reads straight from disk against being overwritten in place."""

import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from infopt.errors import ArtifactError
from infopt.runtime.locks import Lock

if sys.platform == "linux":
    import fcntl

T = TypeVar("T")

_LEASE_SECONDS = 0.5
"""A lease for each step would cost a small model 3% of its speed."""
_WRITER_SECONDS = 0.05


class MappedFile:
    """It guards each step, and raises if the file has been written to. Renaming or deleting it has no effect.

    Reading a map past the end of its file kills the process, and `cp` starts by emptying the file. So on Linux,
    steps run under a lease. A writer waits until that is given up, which is always between steps. Only a file's owner
    and root are given leases.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._first_state = self._state()
        self._lock, self._renew_at = Lock(), 0.0

    def guard(self, step: Callable[[], T]) -> T:
        return self._lock.run(lambda: self._guarded(step))

    def _guarded(self, step: Callable[[], T]) -> T:
        if time.monotonic() >= self._renew_at:
            self._renew()
        # Checked even under a lease, since a forked process shares that and may give it up at any time.
        self._require_unchanged()
        result = step()
        self._require_unchanged()
        return result

    def _renew(self) -> None:
        self._release()
        self._take_lease()
        self._renew_at = time.monotonic() + _LEASE_SECONDS

    def _take_lease(self) -> None:
        if sys.platform != "linux":
            return
        timer = threading.Timer(_LEASE_SECONDS, self._lock.run, [self._release])  # In case no step follows.
        timer.daemon = True
        timer.start()
        try:
            # A writer's arrival is signalled. This signal is ignored by default, and the usual one is fatal.
            fcntl.fcntl(self._descriptor, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(self._descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError as error:
            if isinstance(error, BlockingIOError):  # A writer has it open. Let that start now, not during the step.
                time.sleep(_WRITER_SECONDS)

    def _release(self) -> None:
        self._renew_at = 0.0
        if sys.platform == "linux":
            with suppress(OSError):  # None was held.
                fcntl.fcntl(self._descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)

    def _require_unchanged(self) -> None:
        if self._state() != self._first_state:
            raise ArtifactError(
                f"{self._path} was overwritten while the model was using it. Load the model again. "
                "To replace an artifact that is in use, write the new one elsewhere and rename it into place."
            )

    def _state(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns
