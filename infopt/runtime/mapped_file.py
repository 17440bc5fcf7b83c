"""Guards a file that a model reads straight from disk against being overwritten in place."""

import os
import signal
import sys
import weakref
from contextlib import suppress
from pathlib import Path

from infopt.errors import ArtifactError

if sys.platform == "linux":
    import fcntl


class MappedFile:
    """Entered for each step, it raises if the file has been written to. Renaming or deleting it has no effect.

    Reading a map past the end of its file kills the process, and `cp` starts by emptying the file. So on Linux a step
    holds a lease, which makes a writer wait until the step is over. Only a file's owner and root are given leases.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._first_state = self._state()

    def __enter__(self) -> None:
        if sys.platform == "linux":
            with suppress(OSError):
                # A writer's arrival is signalled. This signal is ignored by default, and the usual one is fatal.
                fcntl.fcntl(self._descriptor, fcntl.F_SETSIG, signal.SIGURG)
                fcntl.fcntl(self._descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        if self._state() != self._first_state:
            self.__exit__()

    def __exit__(self, *_: object) -> None:
        has_changed = self._state() != self._first_state
        if sys.platform == "linux":
            with suppress(OSError):
                fcntl.fcntl(self._descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        if has_changed:
            raise ArtifactError(
                f"{self._path} was overwritten while the model was using it. Load the model again. "
                "To replace an artifact that is in use, write the new one elsewhere and rename it into place."
            )

    def _state(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns
