"""TVM's thread pool, of which each calling thread has its own."""

import logging
import os
import threading

import tvm

from infopt.backend import usable_cpus

_log = logging.getLogger("infopt")
_pool = threading.local()
_DEFAULT_MODE = 1


def use_threads(count: int) -> None:
    """Make the calling thread's next parallel loops use `count` threads, none of them pinned."""
    if getattr(_pool, "process", os.getpid()) != os.getpid() and count > 1:
        if getattr(_pool, "warned", None) != os.getpid():
            _log.warning("Using one thread: this process was forked without its parent's. Start it with 'spawn'.")
        count, _pool.warned = 1, os.getpid()
    if getattr(_pool, "count", None) != count:
        # Left alone, TVM sizes its pool at half the machine's CPUs, whatever the affinity, and pins the caller to the
        # first. The length of this list is the one way to size it without the environment; pinning has no such way.
        os.environ["TVM_BIND_THREADS"] = "0"
        pool = [str(number) for number in range(usable_cpus())]
        tvm.get_global_func("runtime.config_threadpool")(_DEFAULT_MODE, count, pool)
        _pool.count, _pool.process = count, getattr(_pool, "process", os.getpid())
