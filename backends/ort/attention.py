"""Attention as GroupQueryAttention, with the rotary embedding inside it where the op allows that.

The rest of the graph is token-major, and this op wants `[batch, step]`. The inputs `spread` and `collect` index from
one layout to the other, so padding costs nothing outside attention. Trees and windows go in the bias: the op's own
window counts cache entries, which is wrong for a tree.
"""

from typing import Any

from onnx_ir import Value
from torch import fx

from infopt.ir import Program, ops
from infopt.ir.packing import round_up
from infopt.ir.program import attributes, operands
from infopt.runtime.executor import MAX_STEP_TOKENS

from .plan import Layer, bias_name, cache_name
from .weights import Weights
from .writer import CONTRIB, FLOAT, INT32, INT64, Writer

_HEAD_MULTIPLE = 8
_FUSED_ROTARY_MULTIPLE = 16


class Attention:
    def __init__(self, program: Program, writer: Writer, weights: Weights) -> None:
        self._program, self._writer, self._weights = program, writer, weights
        self._tables: dict[tuple[str, float], list[Value]] = {}
        self.layers: dict[int, Layer] = {}

    def rotary(
        self, x: Value, positions: Value, width: int, head_size: int, frequencies: str, amplitude: float
    ) -> Value:
        writer, first = self._writer, self._writer.constant([0])
        x, positions = (writer.op("Unsqueeze", value, first) for value in (x, positions))
        sizes: dict[str, Any] = {"num_heads": width // head_size, "rotary_embedding_dim": self._turned(frequencies)}
        turned = writer.op("RotaryEmbedding", x, *self._waves(frequencies, amplitude), positions, **sizes)
        return writer.op("Squeeze", turned, first)

    def attend(self, node: fx.Node, width: int, values: dict[fx.Node, Any], joined: dict[fx.Node, Value]) -> Value:
        """`joined` has the results of each fused linear side by side, before they are split."""
        writer, given = self._writer, attributes(node)
        size = width // given["heads"]
        layer = self.layers[given["layer"]] = Layer(given["kv_heads"], round_up(size, _HEAD_MULTIPLE))
        sources, rotation = self._unrotated(operands(node)[:3], size)
        projection = operands(sources[0])[0]
        is_packed = projection in joined and [x.args for x in sources] == [(projection, index) for index in range(3)]
        if is_packed and len(values[projection]) == 3 and size == layer.head_size:
            flat = [joined[projection]]
        else:
            flat = [self._pad(values[x], size, layer) for x in sources]
        spread = writer.input("spread", INT64, "batch", "step")
        query, key, value = [*(writer.op("Gather", x, spread) for x in flat), None, None][:3]

        shape = ("batch", layer.kv_heads, "capacity", layer.head_size)
        past = [writer.input(cache_name("past", given["layer"], part), FLOAT, *shape) for part in ("key", "value")]
        lengths = (writer.input("seqlens_k", INT32, "batch"), writer.input("total_sequence_length", INT32, 1))
        bias = writer.input(bias_name(given["window"] or 0), FLOAT, "batch", 1, "step", "total")
        result, *present = writer.ops(
            3,
            "GroupQueryAttention",
            *(query, key, value, *past, *lengths, *rotation, bias, *[None] * 5),
            writer.input("query_seqlens", INT32, "batch"),
            domain=CONTRIB,
            num_heads=given["heads"],
            kv_num_heads=given["kv_heads"],
            scale=float(given["scale"]),
            softcap=float(given["softcap"] or 0),
            do_rotary=int(rotation[0] is not None),
        )
        for part, cache in zip(("key", "value"), present, strict=True):
            writer.output(cache_name("present", given["layer"], part), cache)
        return self._pad(
            writer.op("GatherND", result, writer.input("collect", INT64, "tokens", 2)), size, layer, undo=True
        )

    def _unrotated(self, inputs: list[fx.Node], size: int) -> tuple[list[fx.Node], list[Value | None]]:
        """The query, key and value before a rotary that the op can apply itself, and its three inputs for that."""
        query, key, value = inputs
        if query.target is key.target is ops.rotary and query.kwargs == key.kwargs:
            given = attributes(query)
            if size % _FUSED_ROTARY_MULTIPLE == 0 == self._turned(given["frequencies"]) % _FUSED_ROTARY_MULTIPLE:
                positions = self._writer.input("position_ids", INT64, "batch", "step")
                waves = self._waves(given["frequencies"], given["amplitude"])
                return [operands(query)[0], operands(key)[0], value], [*waves, positions]
        return inputs, [None, None, None]

    def _pad(self, x: Value, size: int, layer: Layer, undo: bool = False) -> Value:
        """Widen each head with zeros to the size that the op takes, or cut it back."""
        if size == layer.head_size:
            return x
        writer, (before, after) = self._writer, (layer.head_size, size) if undo else (size, layer.head_size)
        heads = writer.op("Reshape", x, writer.constant([0, -1, before]))
        return writer.op("Flatten", writer.op("Pad", heads, writer.constant([0, 0, 0, 0, 0, after - before])))

    def _turned(self, frequencies: str) -> int:
        return 2 * self._program.weights[frequencies].shape[0]

    def _waves(self, frequencies: str, amplitude: float) -> list[Value]:
        """The cosine and sine tables, as nodes that the runtime folds into constants when it loads the graph."""
        if (frequencies, amplitude) not in self._tables:
            writer, rows = self._writer, self._program.max_context + 2 * MAX_STEP_TOKENS
            positions = writer.op("Range", *(writer.constant(float(bound)) for bound in (0, rows, 1)))
            angles = writer.op(
                "Mul", writer.op("Unsqueeze", positions, writer.constant([1])), self._weights.floats(frequencies)
            )
            waves = [writer.op("Mul", writer.op(kind, angles), writer.constant(amplitude)) for kind in ("Cos", "Sin")]
            self._tables[frequencies, amplitude] = waves
        return self._tables[frequencies, amplitude]
