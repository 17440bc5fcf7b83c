"""Attention as GroupQueryAttention, with the rotary embedding inside it where the op allows that."""

from collections.abc import Callable
from typing import Any

from onnx_ir import Value
from torch import fx

from infopt.ir import ops
from infopt.ir.program import attributes, operands
from infopt.ir.weights.packing import round_up

from .fused_ops import FusedOps
from .lowering import Lowering
from .plan import Layer
from .writer import CONTRIB

_HEAD_MULTIPLE = 8
_FUSED_ROTARY_MULTIPLE = 16


class GroupedAttention:
    """One node's. `positions` gives the `[batch, step]` positions, if the op may apply the rotary embedding."""

    def __init__(self, lowering: Lowering, node: fx.Node, positions: Callable[[], Value] | None) -> None:
        dialect = lowering.dialect
        assert isinstance(dialect, FusedOps)
        self._lowering, self._dialect, self._given = lowering, dialect, attributes(node)
        self._size = lowering.widths[node] // self._given["heads"]
        self.layer = Layer(self._given["kv_heads"], round_up(self._size, _HEAD_MULTIPLE))
        self._sources = query, key, value = operands(node)[:3]
        self._rotation: list[Value | None] = [None] * 3
        if positions and query.target is key.target is ops.rotary and query.kwargs == key.kwargs:
            turn = attributes(query)
            turned = 2 * lowering.program.weights[turn["frequencies"]].shape[0]
            if self._size % _FUSED_ROTARY_MULTIPLE == 0 == turned % _FUSED_ROTARY_MULTIPLE:
                self._sources = [operands(query)[0], operands(key)[0], value]
                self._rotation = [*dialect.tables(turn["frequencies"], turn["amplitude"]), positions()]

    def inputs(self) -> list[Value]:
        """The query, key and value, or the three as one where a fused linear gives just them."""
        lowering, projection = self._lowering, operands(self._sources[0])[0]
        is_packed = (
            projection in lowering.joined
            and [x.args for x in self._sources] == [(projection, i) for i in range(len(lowering.widths[projection]))]
            and lowering.dialect_of(projection) is self._dialect
        )
        if is_packed and self._size == self.layer.head_size:
            return [lowering.joined[projection]]
        values = (lowering.read(x, self._dialect.dtype) for x in self._sources)
        return [self._resized(x, self._size, self.layer.head_size) for x in values]

    def write(
        self,
        inputs: list[Value],
        past: list[Value],
        lengths: list[Value],
        bias: Value | None = None,
        counts: Value | None = None,
    ) -> tuple[Value, list[Value]]:
        """The result and the new cache. `lengths` are `seqlens_k` and the total, and `counts` is `query_seqlens`.

        A `bias` must hold the window. The op's own counts cache entries, which is wrong for a tree, and has no chunks.
        """
        given = self._given
        window: dict[str, Any] = {"local_window_size": given["window"]} if given["window"] and bias is None else {}
        sinks = self._dialect.floats(given["sinks"]) if given.get("sinks") else None
        result, *present = self._lowering.writer.ops(
            3,
            "GroupQueryAttention",
            *(*[*inputs, None, None][:3], *past, *lengths, *self._rotation, bias, sinks, *[None] * 4, counts),
            domain=CONTRIB,
            num_heads=given["heads"],
            kv_num_heads=given["kv_heads"],
            scale=float(given["scale"]),
            softcap=float(given["softcap"] or 0),
            do_rotary=int(self._rotation[0] is not None),
            **window,
        )
        return result, present

    def unpadded(self, result: Value) -> Value:
        return self._resized(result, self.layer.head_size, self._size)

    def _resized(self, x: Value, before: int, after: int) -> Value:
        """Widen each head with zeros to the size that the op takes, or cut it back."""
        if before == after:
            return x
        writer, dialect = self._lowering.writer, self._dialect
        pads = writer.constant([0] * (2 * dialect.axes + 3) + [after - before])
        return dialect.flat(writer.op("Pad", dialect.runs(x, before), pads))
