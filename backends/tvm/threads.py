"""TVM's thread pool, which belongs to the calling thread and is configured through the environment."""

import os
import threading

import tvm

from infopt.backend import usable_cpus

_pool = threading.local()
_environment_lock = threading.Lock()
_ANY_CORE = 1


def use_threads(count: int) -> None:
    """Make the calling thread's next parallel loops use `count` threads, none of them pinned."""
    if getattr(_pool, "count", None) == count:
        return
    # Left alone, TVM takes half of the machine's CPUs whatever the affinity, and pins the caller to the first.
    settings = {"TVM_NUM_THREADS": str(usable_cpus()), "TVM_BIND_THREADS": "0"}
    with _environment_lock:
        before = {name: os.environ.get(name) for name in settings}
        os.environ.update(settings)
        try:
            tvm.get_global_func("runtime.config_threadpool")(_ANY_CORE, count)
        finally:
            for name, value in before.items():
                if value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = value
    _pool.count = count
