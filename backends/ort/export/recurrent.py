"""Recurrent layers in an export. Each takes and gives its state, and a token that the mask hides leaves that alone."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from onnx_ir import Value
from torch import fx

from infopt.ir import ops
from infopt.ir.program import attributes, operands

from ..recurrent import conv_weight
from ..writer import CONTRIB, FLOAT

if TYPE_CHECKING:
    from .graphs import Decoder

KINDS = CONV, RECURRENT = "conv_state", "recurrent_state"


class StandardRecurrence:
    def __init__(self, decoder: "Decoder") -> None:
        self._decoder, self._writer = decoder, decoder.writer
        self.states: dict[str, list[tuple[Value, tuple[int, ...]]]] = {kind: [] for kind in KINDS}
        """The new ones, each with its shape for one sequence."""

    def write(self, node: fx.Node) -> Value:
        inputs = [self._decoder.read(x, FLOAT) for x in operands(node)[1:]]
        return (self._convolution if node.target is ops.causal_conv else self._linear_attention)(node, *inputs)

    def finish(self) -> None:
        for kind, states in self.states.items():
            for number, (present, shape) in enumerate(states):
                self._writer.output(f"present.{number}.{kind}", present, FLOAT, "batch_size", *shape)

    def past(self, kind: str, *shape: int) -> Value:
        return self._writer.input(f"past_key_values.{len(self.states[kind])}.{kind}", FLOAT, "batch_size", *shape)

    @cached_property
    def _mask(self) -> Value:
        """`[batch, step]`."""
        op, decoder = self._writer.op, self._decoder
        return op("Slice", decoder.mask, op("Neg", decoder.step), decoder.total, self._writer.constant([1]))

    def _masked(self, x: Value) -> Value:
        op = self._writer.op
        return op("Mul", x, op("Unsqueeze", op("Cast", self._mask, to=FLOAT), self._writer.constant([2])))

    def _convolution(self, node: fx.Node, x: Value) -> Value:
        op, constant = self._writer.op, self._writer.constant
        taps, width = self._decoder.program.resolve(node)["weight"].shape
        by_channel = op("Transpose", self._masked(x), perm=[0, 2, 1])
        window = op("Concat", self.past(CONV, width, taps - 1), by_channel, axis=2)
        numbers = op("CumSum", op("Expand", constant(1), self._decoder.step), constant(0))
        end = op("Unsqueeze", op("ReduceMax", op("Mul", self._mask, numbers), constant([1])), constant([2]))
        latest = op("Add", end, op("Expand", constant(list(range(taps - 1))), constant([width, taps - 1])))
        self.states[CONV].append((op("GatherElements", window, latest, axis=2), (width, taps - 1)))
        return op("Transpose", op("Conv", window, conv_weight(self._decoder, node), group=width), perm=[0, 2, 1])

    def _linear_attention(
        self, node: fx.Node, query: Value, key: Value, value: Value, decay: Value, *beta: Value
    ) -> Value:
        op, constant, width = self._writer.op, self._writer.constant, self._decoder.widths
        heads, key_heads = (attributes(node)[name] for name in ("heads", "key_heads"))
        shape = (heads, width[operands(node)[2]] // key_heads, width[node] // heads)
        owners = constant([head * key_heads // heads for head in range(heads)])
        dialect = self._decoder.dialect
        query, key = (
            dialect.flat(op("Gather", dialect.runs(x, shape[1]), owners, axis=2)) for x in (query, self._masked(key))
        )
        result, present = self._scan(self.past(RECURRENT, *shape), heads, query, key, value, self._masked(decay), *beta)
        self.states[RECURRENT].append((present, shape))
        return result

    def _scan(self, past: Value, heads: int, *inputs: Value) -> Sequence[Value]:
        """The result and the new state. Within the loop, each input is `[batch, heads, 1, columns]`."""
        op, constant, body = self._writer.op, self._writer.constant, self._writer.subgraph()
        state, query, key, value, decay, *beta = (
            body.input(f"scanned.{n}", FLOAT, *[None] * 4) for n in range(1 + len(inputs))
        )
        key_column, factors = (body.op("Transpose", x, perm=[0, 1, 3, 2]) for x in (key, body.op("Exp", decay)))
        state = body.op("Mul", state, factors)
        if beta:
            value = body.op("Mul", body.op("Sub", value, body.op("MatMul", key, state)), beta[0])
        state = body.op("Add", state, body.op("Mul", key_column, value))
        body.output("scanned.state", state, FLOAT, *[None] * 4)
        body.output("scanned.result", body.op("MatMul", query, state), FLOAT, *[None] * 4)
        by_head = [op("Reshape", x, constant([0, 0, heads, 1, -1])) for x in inputs]
        axes: dict[str, Any] = {"scan_input_axes": [1] * len(inputs), "scan_output_axes": [1]}
        present, result = self._writer.ops(
            2, "Scan", past, *by_head, body=body.graph, num_scan_inputs=len(inputs), **axes
        )
        return self._decoder.dialect.flat(result), present


class FusedRecurrence(StandardRecurrence):
    def finish(self) -> None:
        """GenAI wants the two kinds in pairs, so the rarer is made up with states that pass through."""
        for kind, shape in ((CONV, (1, 1)), (RECURRENT, (1, 1, 1))):
            while len(self.states[kind]) < max(map(len, self.states.values())):
                self.states[kind].append((self._writer.op("Identity", self.past(kind, *shape)), shape))
        super().finish()

    def _scan(self, past: Value, heads: int, *inputs: Value) -> Sequence[Value]:
        rule, sizes = "gated_delta" if len(inputs) > 4 else "gated", {"q_num_heads": heads, "kv_num_heads": heads}
        return self._writer.ops(
            2, "LinearAttention", *inputs[:3], past, *inputs[3:], domain=CONTRIB, scale=1.0, update_rule=rule, **sizes
        )
