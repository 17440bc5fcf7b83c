"""Turns a program into a Relax module: fuses row ops, gives every tensor its memory, and emits the calls."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any, get_args

import tvm
from tvm import relax, tirx

from infopt.ir import Program
from infopt.ir.exact_head import with_exact_head

from .calls import Cache, Call, Count, Kernel, RowCall, Tensor, Value
from .interface import Interface
from .kernels.isa import Isa
from .kernels.low_rank import LowRank
from .kernels.matmul import PackedMatmul, ReadAhead
from .kernels.rowwise import Operand, RowKernel
from .plan import FILL_STATIC, Io, Outputs, Plan, Scratch, Stored
from .selection import Selection, select

_GET_ITEM = relax.ExternFunc("vm.builtin.tuple_getitem")
_WIDEST_LOCAL = 32_768
"""Floats in a row that may still live on a thread's stack."""


def lower(program: Program, isa: Isa) -> tuple[tvm.IRModule, Plan]:
    program, isa = with_exact_head(program), isa.for_encoders() if program.is_encoder else isa
    interface, memory, emitter = Interface.of(program), _Memory(), _Emitter(isa)
    outputs = {}
    for name in program.graphs:
        selection = select(program, interface, isa, name)
        calls = list(_read_ahead(list(_fuse_rows(selection))))
        memory.assign(calls, keep=selection.outputs)
        emitter.function(name, calls, memory)
        outputs[name] = Outputs(*map(memory.slot, selection.outputs))
    if interface.static_pool:
        emitter.function(FILL_STATIC, [interface.static_filling()], memory)
    names = ("pages", "places", "paths", "spans", "updates", "expert_bytes", "top_logits", "top_ids")
    named = {name: getattr(interface, name) for name in (*names, "static_pages", "static_places")}
    io = Io(
        too_old=[(window, memory.slot(tensor)) for window, tensor in interface.too_old.items()],
        **{name: memory.slot(tensor) for name, tensor in (interface.inputs | named).items()},
    )
    plan = Plan(tensors=memory.slots, pools=interface.pools, static_pool=interface.static_pool, io=io, outputs=outputs)
    return emitter.builder.get(), plan


def _tensors(call: Call | RowCall) -> list[Tensor]:
    arguments = call.arguments if isinstance(call, Call) else call.operands
    return [x.tensor if isinstance(x, Value) else x for x in arguments if isinstance(x, Value | Tensor)]


def _fuse_rows(selection: Selection) -> Iterator[Call]:
    """Make one kernel of each run of row ops over the same rows."""
    uses = Counter([*selection.outputs, *(tensor for call in selection.calls for tensor in _tensors(call))])
    for count, grouped in itertools.groupby(selection.calls, lambda call: isinstance(call, RowCall) and call.count):
        run: list[Any] = list(grouped)
        if not count:
            yield from run
            continue
        inside = Counter(tensor for call in run for tensor in _tensors(call))
        results = [call.operands[0].tensor for call in run]
        local = [tensor for tensor in results if inside[tensor] == uses[tensor] and tensor.shape[1] <= _WIDEST_LOCAL]
        passed = [tensor for tensor in inside if tensor not in local]
        number = {tensor: index for index, tensor in enumerate(passed + local)}
        ops = tuple((call.op, tuple(_operand(x, number) for x in call.operands)) for call in run)
        arrays, widths = tuple(tensor.array for tensor in passed), tuple(tensor.shape[1] for tensor in local)
        kernel = RowKernel(arrays, widths, ops, is_heavy=any(isinstance(call.op, LowRank) for call in run))
        yield Call(kernel, ("threads", count, *passed))


def _operand(x: Value | Tensor, number: dict[Tensor, int]) -> Operand:
    return Operand(number[x.tensor], x.start) if isinstance(x, Value) else Operand(number[x], None)


def _read_ahead(calls: list[Call]) -> Iterator[Call]:
    """Before each packed matmul, name the weights of the next. After the last come those of the next step's first."""
    hints = [
        Call(ReadAhead(call.kernel.weights), ("threads", *call.arguments[-2 * len(call.kernel.weights) :: 2]))
        for call in calls
        if isinstance(call.kernel, PackedMatmul)
    ]
    upcoming = iter(hints[1:] + hints[:1])
    for call in calls:
        if isinstance(call.kernel, PackedMatmul):
            yield next(upcoming)
        yield call


class _Memory:
    """Gives each tensor a slot of the plan. Scratch slots are used again once their last reader has run."""

    def __init__(self) -> None:
        self.slots: list[Stored | Scratch] = []
        self._given: dict[Tensor | str, int] = {}
        self._free: list[int] = []

    def slot(self, tensor: Tensor) -> int:
        key = tensor.stored or tensor
        if key not in self._given:
            wanted = Stored(tensor.stored) if tensor.stored else Scratch(tensor.shape, tensor.dtype)
            spare = [] if tensor.pinned else [slot for slot in self._free if self.slots[slot] == wanted]
            if spare:
                self._free.remove(spare[-1])
            else:
                self.slots.append(wanted)
            self._given[key] = spare[-1] if spare else len(self.slots) - 1
        return self._given[key]

    def assign(self, calls: list[Call], keep: list[Tensor]) -> None:
        last_use = {tensor: index for index, call in enumerate(calls) for tensor in _tensors(call)}
        for index, call in enumerate(calls):
            for tensor, slot in {tensor: self.slot(tensor) for tensor in _tensors(call)}.items():
                if last_use[tensor] == index and not (tensor.stored or tensor.pinned or tensor in keep):
                    self._free.append(slot)


class _Emitter:
    """Writes the Relax functions. Equal kernels are built once, so all layers of one shape share their code."""

    def __init__(self, isa: Isa) -> None:
        self.builder = relax.BlockBuilder()
        self._isa = isa
        self._kernels: dict[Kernel, Any] = {}

    def function(self, name: str, calls: list[Call], memory: _Memory) -> None:
        arrays = {key: relax.Var(key, relax.AnyType()) for key in ("tensors", "caches")}
        counts = {key: relax.Var(key, tvm.ir.PrimType("int64")) for key in get_args(Count)}
        items: dict[tuple[str, int], Any] = {}

        def argument(x: str | int | Tensor | Cache, kind: Any) -> Any:
            if isinstance(x, str | int):
                return counts[x] if isinstance(x, str) else _integer(x)
            array, index = key = ("caches", x.index) if isinstance(x, Cache) else ("tensors", memory.slot(x))
            if key not in items:
                tensor = relax.TensorType(dtype=kind.dtype, ndim=kind.ndim)
                getter = relax.Call(_GET_ITEM, [arrays[array], _integer(index)], ty_args=[tensor])
                items[key] = self.builder.emit(getter)
            return items[key]

        with self.builder.function(name, [*arrays.values(), *counts.values()], pure=False):
            for call in calls:
                kernel = self._kernel(call.kernel)
                self.builder.emit(relax.Call(kernel, list(map(argument, call.arguments, kernel.ty.params))))
            self.builder.emit_func_output(relax.Tuple([]))

    def _kernel(self, kernel: Kernel) -> Any:
        if kernel not in self._kernels:
            name = f"{type(kernel).__name__}{len(self._kernels)}"
            self._kernels[kernel] = self.builder.add_func(kernel.build(self._isa), name)
        return self._kernels[kernel]


def _integer(value: int) -> Any:
    return tirx.IntImm("int64", value)
