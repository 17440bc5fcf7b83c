"""A TVM build in memory: its VM, its threads, and the arrays that its plan asks for."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from infopt.runtime.memory import lazy_zeros

from .. import ffi
from .plan import FILL_STATIC, MAX_THREADS, Plan, Stored
from .thread_pool import ThreadPool


def for_vm(arrays: list[NDArray[Any]]) -> ffi.Object:
    return ffi.array(map(ffi.Tensor.over, arrays))


class Machine:
    def __init__(self, module: ffi.Object, plan: Plan, tensors: Mapping[str, NDArray[Any]], threads: int) -> None:
        self.plan, self._threads = plan, min(threads, MAX_THREADS)
        self._vm, self._thread_pool = ffi.virtual_machine(module), ThreadPool(module, self._threads)
        names = [*plan.outputs, FILL_STATIC] if plan.static_pool else plan.outputs
        self._functions = {name: ffi.module_function(self._vm, name) for name in names}
        self.arrays = [
            tensors[slot.name] if isinstance(slot, Stored) else lazy_zeros(slot.shape, slot.dtype)
            for slot in plan.tensors
        ]
        self._tensors = for_vm(self.arrays)

    def run(self, graph: str, caches: ffi.Object, tokens: int, rows: int, spans: int, top_k: int) -> None:
        self._thread_pool.prepare()
        self._functions[graph](self._tensors, caches, self._threads, tokens, rows, spans, top_k)
