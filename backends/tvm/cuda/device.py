"""A build on the GPU: its kernels, its weights and scratch, and the stream that they are used on."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from typing import Any

from numpy.typing import DTypeLike, NDArray

from infopt.support.cuda import Gpu

from . import driver
from .plan import Address, Count, Launch, Plan, Region

_KEPT_SHAPES = 256
_FIRST_OVERLAPPING = 90


class Device:
    def __init__(self, cubin: bytes, plan: Plan, tensors: Mapping[str, NDArray[Any]]) -> None:
        self.gpu = gpu = Gpu()
        self.stream = driver.Stream(gpu)
        self.cache = driver.GrowingAllocation(gpu, self.stream)
        self._function = cache(driver.Module(gpu, cubin).function)
        self._overlaps = int(gpu.arch.removeprefix("sm_")) >= _FIRST_OVERLAPPING
        self._regions: dict[str, driver.Allocation | driver.GrowingAllocation] = {Region.CACHE: self.cache}
        self._graphs: dict[Hashable, driver.Graph | None] = {}
        for name, size in plan.scratch.items():
            self.allocate(name, size)
        for name in plan.weights:
            self._regions[name] = driver.Allocation(gpu, tensors[name].nbytes)
            self.upload(name, tensors[name])
        self.stream.wait()

    def allocate(self, region: str, size: int) -> None:
        self._regions[region] = memory = driver.Allocation(self.gpu, size)
        self.stream.zero(memory.address, size)

    def mirrored(self, region: Region, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Allocates a region, and gives an array in main memory for copying to or from it."""
        self.allocate(region, (array := driver.pinned(self.gpu, shape, dtype)).nbytes)
        return array

    def address(self, at: Address) -> int:
        return self._regions[at.region].address + at.offset

    def upload(self, region: str, array: NDArray[Any]) -> None:
        self.stream.copy(self._regions[region].address, array.ctypes.data, array.nbytes)

    def download(self, array: NDArray[Any], source: Address) -> None:
        self.stream.copy(array.ctypes.data, self.address(source), array.nbytes)

    def launch(self, launches: Sequence[Launch], counts: Mapping[Count, int]) -> None:
        def number(x: int | Count | Address) -> int:
            return self.address(x) if isinstance(x, Address) else x if isinstance(x, int) else counts[x]

        follows_kernel = False
        for launch in launches:
            if blocks := launch.grid.blocks(counts[launch.grid.count]):
                grid, arguments = (blocks, launch.grid.y, launch.grid.z), [*map(number, launch.arguments)]
                self.stream.launch(self._function(launch.kernel), grid, launch.threads, arguments, follows_kernel)
                follows_kernel = self._overlaps

    def run(self, shape: Hashable, enqueue: Callable[[], None]) -> None:
        """Do the work that `enqueue` gives the stream. From the second time that a shape comes, it is a CUDA graph."""
        self.gpu.enter()
        try:
            is_known, graph = shape in self._graphs, self._graphs.pop(shape, None)
            self._graphs[shape] = graph = graph or (self.stream.capture(enqueue) if is_known else None)
            if len(self._graphs) > _KEPT_SHAPES:
                del self._graphs[next(iter(self._graphs))]
            self.stream.replay(graph) if graph else enqueue()
        finally:
            self.stream.wait()  # Even after Ctrl-C, since the next step writes the tables that this one reads.
