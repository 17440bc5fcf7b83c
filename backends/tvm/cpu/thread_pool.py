"""The threads that run a build's parallel loops. `thread_pool.ll` has the algorithm, and is part of each build.

TVM's own pool waits for every thread at each of a step's hundreds of loops, and so stalls on a machine that is busy.
"""

import ctypes
import os
import sys
import threading
import time
import weakref
from ctypes import c_int, c_void_p

import numpy as np

from infopt.runtime.memory import lazy_zeros

from .. import ffi

ENTRY_POINTS = {"pool_open": 4, "pool_work": 1, "pool_close": 0}
"""The functions that a build exports, with the number of integers that each takes."""

_IDLE_SPINS, _BUSY_SPINS = 100_000, 3000
"""Before a thread sleeps. A few milliseconds span the gap between steps, and save the time that waking takes. But where
other programs want the cores, a thread must soon free its own for the one that it waits for: after about 0.1 ms."""

_CHECK_SECONDS, _PAUSE_SECONDS = 0.04, 2
_BUSY_PREEMPTIONS_A_SECOND = 100
"""Two threads see about 40 on an idle machine, and 150 or more beside one busy process."""
_LOCK, _SPINS = 1, 3
"""Their places in a thread's seat, which is 8 words."""

_new_lock = ctypes.PYFUNCTYPE(c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_acquire_lock = ctypes.PYFUNCTYPE(c_int, c_void_p, c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_release_lock = ctypes.PYFUNCTYPE(None, c_void_p)(("PyThread_release_lock", ctypes.pythonapi))


class ThreadPool:
    """For one privately loaded `library`, which one thread at a time calls. Its workers end when it is dropped."""

    def __init__(self, library: ffi.Object, threads: int) -> None:
        self._library, self._threads = library, threads
        self._workers: _Workers | None = None
        self._closer: weakref.finalize | None = None

    def prepare(self) -> None:
        """Call it before each step. It starts the workers, unless this process has them: a forked child does not."""
        if not self._workers or self._workers.process != os.getpid():
            self._workers = self._start()
        self._workers.adapt_to_load()

    def _start(self) -> "_Workers":
        if self._closer:
            self._closer.detach()
        workers = _Workers(self._library, self._threads)
        self._closer = weakref.finalize(self, workers.close)
        self._closer.atexit = False
        for number in range(1, self._threads):
            threading.Thread(target=workers.work, args=[number], name="infopt-kernels", daemon=True).start()
        return workers


class _Workers:
    """The library, and the memory that it points to. Each worker keeps both alive until it has left the library."""

    def __init__(self, library: ffi.Object, threads: int) -> None:
        self._open, self._work, self._close = (ffi.module_function(library, name) for name in ENTRY_POINTS)
        self._library, self._seats = library, lazy_zeros((threads, 8), np.uint64)
        self._seats[:, _LOCK] = locks = [_new_lock() for _ in range(threads)]
        self._seats[:, _SPINS] = _BUSY_SPINS
        for lock in locks:
            _acquire_lock(lock, True)
            weakref.finalize(self, _free_lock, lock).atexit = False
        functions = (ctypes.cast(each, c_void_p).value for each in (_acquire_lock, _release_lock))
        self._open(threads, self._seats.ctypes.data, *functions)
        self.process, self._checked_at, self._preemptions = os.getpid(), time.monotonic(), _preemptions()

    def adapt_to_load(self) -> None:
        if (elapsed := time.monotonic() - self._checked_at) > _CHECK_SECONDS:
            before, self._preemptions, self._checked_at = self._preemptions, _preemptions(), time.monotonic()
            # After a pause nothing is known, and wrongly taking the machine for idle costs more than the reverse.
            is_busy = elapsed > _PAUSE_SECONDS or self._preemptions - before > _BUSY_PREEMPTIONS_A_SECOND * elapsed
            self._seats[:, _SPINS] = _BUSY_SPINS if is_busy else _IDLE_SPINS

    def work(self, number: int) -> None:
        self._work(number)

    def close(self) -> None:
        self._close()


def _preemptions() -> int:
    """How often the system has taken a core from one of this process's threads."""
    if sys.platform == "win32":  # It keeps no count, so it is taken to be always busy.
        return time.monotonic_ns()
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw
