"""Turns a program into kernels and a plan: fuses row ops, gives every tensor its memory, and lists the launches."""

from collections.abc import Mapping, Sequence

from torch import fx
from tvm import tirx

from infopt.ir import Program

from .calls import Argument, Call, Tensor, Value, tensors
from .fusion import fuse_rows
from .interface import Interface
from .kernels.dsl import Kernel, prim_func
from .kernels.paging import Move
from .plan import Address, Count, GraphPlan, Grid, Launch, Plan, Region
from .selection import select
from .tuning import Tuning


def lower(program: Program, peaks: Mapping[fx.Node, float], tuning: Tuning) -> tuple[dict[str, tirx.PrimFunc], Plan]:
    """`peaks` has the greatest magnitude of any node that may come near float16's limit."""
    interface, emitter, graphs = Interface(program, peaks, tuning), _Emitter(), {}
    for name, graph in program.graphs.items():
        selection = select(interface, graph)
        calls = list(fuse_rows(selection.calls, selection.outputs, tuning.row_threads))
        launches = emitter.launches([*calls, *selection.top_k], keep=selection.outputs)
        outputs = [emitter.address(tensor) for tensor in selection.outputs]
        graphs[name] = GraphPlan(launches[: len(calls)], launches[len(calls) :], outputs)
    moves = [
        Call(
            Move(interface.pages.size, area.unit, area.lines),
            Grid("moves", -(-area.lines // Move.threads), most_blocks=1),
            ("moves", interface.region(Region.MOVES), interface.region(Region.CACHE, area.start)),
        )
        for area in interface.pages.areas
    ]
    plan = Plan(
        matrices=list(interface.matrices),
        vectors=list(interface.vectors),
        scratch=emitter.scratch,
        pages=interface.pages,
        windows=interface.windows,
        graphs=graphs,
        move=emitter.launches(moves, keep=[]),
    )
    return emitter.functions, plan


class _Emitter:
    """Equal kernels are built once, and scratch is used again once its last reader has run."""

    def __init__(self) -> None:
        self.functions: dict[str, tirx.PrimFunc] = {}
        self.scratch: dict[str, int] = {}
        self._names: dict[Kernel, str] = {}
        self._given: dict[Tensor, Address] = {}
        self._free: dict[tuple[int, str], list[Address]] = {}

    def launches(self, calls: Sequence[Call], keep: Sequence[Tensor]) -> list[Launch]:
        last_use, found = {tensor: index for index, call in enumerate(calls) for tensor in tensors(call)}, []
        for index, call in enumerate(calls):
            arguments = tuple(map(self._argument, call.arguments))
            found.append(Launch(self._name(call.kernel, len(arguments)), call.kernel.threads, call.grid, arguments))
            for tensor in dict.fromkeys(tensors(call)):
                if last_use[tensor] == index and not (tensor.address or tensor in keep):
                    self._free.setdefault((tensor.size, tensor.kind), []).append(self._given[tensor])
        return found

    def address(self, tensor: Tensor) -> Address:
        if not tensor.address and tensor not in self._given:
            spare = self._free.get((tensor.size, tensor.kind))
            self._given[tensor] = spare.pop() if spare else Address(f"@{len(self.scratch)}")
            self.scratch[self._given[tensor].region] = tensor.size
        return tensor.address or self._given[tensor]

    def _argument(self, x: Argument) -> int | Count | Address:
        if isinstance(x, Value):
            whole = self.address(x.tensor)
            return Address(whole.region, whole.offset + 4 * x.start)
        return self.address(x) if isinstance(x, Tensor) else x

    def _name(self, kernel: Kernel, arguments: int) -> str:
        if kernel not in self._names:
            self._names[kernel] = name = f"{type(kernel).__name__}{len(self._names)}"
            self.functions[name] = prim_func(kernel, arguments)
        return self._names[kernel]
