"""The threads that run a build's parallel loops. `thread_pool.ll` has the algorithm, and is part of each build.

TVM's own pool waits for every thread at each of a step's hundreds of loops, and so stalls on a machine that is busy.
"""

import ctypes
import os
import threading
import weakref
from ctypes import c_int, c_void_p

import numpy as np

from infopt.runtime.memory import lazy_zeros

from .. import ffi

ENTRY_POINTS = {"pool_open": 5, "pool_work": 1, "pool_close": 0}
"""The functions that a build exports, with the number of integers that each takes."""

_SPINS = 3000
"""Before a thread sleeps: about 0.1 ms, which spans the gaps within a step."""

_new_lock = ctypes.PYFUNCTYPE(c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_acquire_lock = ctypes.PYFUNCTYPE(c_int, c_void_p, c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_release_lock = ctypes.PYFUNCTYPE(None, c_void_p)(("PyThread_release_lock", ctypes.pythonapi))


class ThreadPool:
    """For one privately loaded `library`, which one thread at a time calls. Its workers end when it is dropped."""

    def __init__(self, library: ffi.Object, threads: int) -> None:
        self._library, self._threads = library, threads
        self._process: int | None = None
        self._closer: weakref.finalize | None = None

    def start(self) -> None:
        """Start the workers, unless this process has them. A forked child does not have its parent's."""
        if self._process == os.getpid():
            return
        if self._closer:
            self._closer.detach()
        workers = _Workers(self._library, self._threads)
        self._process, self._closer = os.getpid(), weakref.finalize(self, workers.close)
        self._closer.atexit = False
        for number in range(1, self._threads):
            threading.Thread(target=workers.work, args=[number], name="infopt-kernels", daemon=True).start()


class _Workers:
    """The library, and the memory that it points to. Each worker keeps both alive until it has left the library."""

    def __init__(self, library: ffi.Object, threads: int) -> None:
        self._open, self._work, self._close = (ffi.module_function(library, name) for name in ENTRY_POINTS)
        self._library, self._seats = library, lazy_zeros((threads, 8), np.uint64)
        self._seats[:, 1] = locks = [_new_lock() for _ in range(threads)]
        for lock in locks:
            _acquire_lock(lock, True)
            weakref.finalize(self, _free_lock, lock).atexit = False
        functions = (ctypes.cast(each, c_void_p).value for each in (_acquire_lock, _release_lock))
        self._open(threads, self._seats.ctypes.data, _SPINS, *functions)

    def work(self, number: int) -> None:
        self._work(number)

    def close(self) -> None:
        self._close()
