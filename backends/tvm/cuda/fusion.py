"""Finds what one kernel can do: a run of row ops, or a matmul with what is done to its results."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from torch import fx

from infopt.ir import ops
from infopt.ir.program import attributes, operands

from .calls import Call, RowCall, Tensor, Value, tensors
from .kernels.dsl import WARP
from .kernels.functions import POINTWISE, Function
from .kernels.rowwise import Map, Operand, Reduce, RowKernel, Sink, Slot, Step, Team
from .plan import Grid

_SHARED_FLOATS = 11_000
"""A block may declare 48 KiB of shared memory, and reductions need a little of it."""
_SPREAD_THREADS = 256


def function_of(node: fx.Node) -> Function | None:
    """If the node is pointwise. Its `weight`, if it has one, is the function's last operand."""
    given = attributes(node)
    name = given["kind"] if node.target is ops.activation else getattr(node.target, "__name__", "")
    numbers = tuple((key, value) for key, value in given.items() if key not in ("kind", "weight"))
    return Function(name, numbers) if name in POINTWISE else None


def epilogue_nodes(results: Sequence[fx.Node]) -> list[fx.Node]:
    """The most pointwise nodes that read only these results and each other, and of which only the last is needed."""
    inside, best = list(results), list[fx.Node]()
    while ready := [
        user
        for user in {user for node in inside for user in node.users}.difference(inside)
        if function_of(user) and set(operands(user)) <= set(inside)
    ]:
        inside.append(min(ready))
        if all(set(node.users) <= set(inside) for node in inside[:-1]):
            best = inside[len(results) :]
    return best


def attention_reading(results: Sequence[fx.Node]) -> fx.Node | None:
    """The attention whose value is one of these results, and whose query and key are the others, turned alike.

    Nothing else may read any of them.
    """
    for attention in (user for result in results for user in result.users if user.target is ops.attention):
        query, key, *_ = operands(attention)
        are_alike = query.target is key.target is ops.rotary and (query.args[1], query.kwargs) == (
            key.args[1],
            key.kwargs,
        )
        if are_alike and sorted(projections(attention)) == sorted(results):
            return attention if all(len(x.users) == 1 for x in (*results, query, key)) else None
    return None


def projections(attention: fx.Node) -> list[fx.Node]:
    """Its query and key before their rotary embedding, and its value."""
    query, key, value, *_ = operands(attention)
    return [operands(query)[0], operands(key)[0], value]


def fuse_rows(calls: Sequence[Call | RowCall], outputs: Sequence[Tensor], threads: int) -> Iterator[Call]:
    """Make one kernel of each run of row ops over the same rows."""
    uses = Counter([*outputs, *(tensor for call in calls for tensor in tensors(call))])
    for count, grouped in itertools.groupby(calls, lambda call: isinstance(call, RowCall) and call.count):
        run: list[Any] = list(grouped)
        yield from [_row_kernel(run, uses, threads)] if count else run


def _row_kernel(run: list[RowCall], uses: Counter[Tensor], threads: int) -> Call:
    inside = Counter(tensor for call in run for tensor in tensors(call))
    slots = {x: Slot(x.width, x.dtype, x.is_vector) for x in inside}
    room, has_barrier = _SHARED_FLOATS, any(isinstance(call.op, Reduce) for call in run)
    for call in run:
        if (result := call.result) and inside[result] > 1:
            is_local = inside[result] == uses[result]
            if is_local and inside[result] == 2 and _computes(next(x for x in run if _reads(x, result)), call):
                slots[result] = Slot(result.width, is_argument=False)
                continue
            has_barrier = True
            if result.width <= room:
                slots[result] = Slot(result.width, is_argument=not is_local, is_shared=True)
                room -= result.width

    number, widest = {x: index for index, x in enumerate(slots)}, max(call.op.width for call in run)
    threads = min(threads if has_barrier else _SPREAD_THREADS, max(1 << (widest - 1).bit_length(), WARP))
    team = Team(threads, 1 if has_barrier else -(-widest // threads))

    def operand(x: Value | Tensor) -> Operand:
        return Operand(number[x.tensor], x.start) if isinstance(x, Value) else Operand(number[x], None)

    steps = tuple(Step(x.op, number[x.result] if x.result else None, tuple(map(operand, x.operands))) for x in run)
    arguments = tuple(tensor for tensor, slot in slots.items() if slot.is_argument)
    return Call(RowKernel(tuple(slots.values()), steps, team), Grid(run[0].count, team.blocks), arguments)


def _reads(call: RowCall, tensor: Tensor) -> bool:
    return any(isinstance(x, Value) and x.tensor is tensor for x in call.operands)


def _computes(reader: RowCall, writer: RowCall) -> bool:
    """Whether the only reader of a value should compute it as it reads."""
    if not isinstance(writer.op, Map) or writer.op.rereads or reader.op.rereads:
        return False
    first = reader.operands[0]
    is_whole = isinstance(first, Value) and first.tensor is writer.result and first.width == first.tensor.width
    return not writer.op.needs_whole_warp or (isinstance(reader.op, Sink) and is_whole)
