"""Graphs with the inputs and outputs that other runtimes expect: `[batch, step]` tokens, and a cache that grows."""

from abc import abstractmethod
from functools import cached_property
from typing import ClassVar

from onnx_ir import Value
from torch import fx

from infopt.errors import UnsupportedModelError
from infopt.ir import Program
from infopt.ir.program import attributes, operands
from infopt.ir.signature import Window
from infopt.runtime.speculation.head import HEAD

from ..attention import GroupedAttention
from ..lowering import Lowering
from ..plan import PARTS, Layer
from ..standard_ops import StandardOps
from ..writer import FLOAT, INT32, INT64, Writer
from .recurrent import FusedRecurrence, StandardRecurrence

TOKENS = ("batch_size", "sequence_length")
_PAST, _TOTAL = "past_sequence_length", "total_sequence_length"


class _Exported(Lowering):
    def rows(self, x: Value, wanted: Value) -> Value:
        return x

    def input(self, node: fx.Node) -> Value:
        if node.target == "states":
            return self.writer.input("last_hidden_states", FLOAT, *TOKENS, self.widths[node])
        return self.writer.input("position_ids" if node.target == "positions" else "input_ids", INT64, *TOKENS)


class DraftHead(_Exported):
    def attention(self, node: fx.Node) -> Value:
        raise UnsupportedModelError("A draft head with attention cannot be exported.")

    def save(self, name: str) -> None:
        writer, tables, (hidden, logits) = self.writer, self.program.draft_tables, self.results()
        assert tables
        writer.output("logits", logits, FLOAT, *TOKENS, self.logits_size)
        writer.output("hidden_states", hidden, FLOAT, *TOKENS, self.hidden_size)
        vocabulary = writer.weight("draft_head.vocabulary", lambda: tables.vocabulary.astype("int64"))
        writer.output("token_ids", writer.op("Identity", vocabulary), INT64, self.logits_size)
        writer.save(name)


class Decoder(_Exported):
    recurrence: ClassVar[type[StandardRecurrence]] = StandardRecurrence

    def __init__(self, program: Program, writer: Writer, dialect: StandardOps) -> None:
        super().__init__(program, program.main, writer, dialect)
        self.layers: list[tuple[int, Layer]] = []
        """The query heads and the sizes of each cache that is left. They are numbered afresh."""
        self._numbers: dict[int, int] = {}
        self._present: list[tuple[str, Value, Layer]] = []
        self._biases: dict[Window, Value] = {}
        self.recurrent_layers = self.recurrence(self)
        self.ids = writer.input("input_ids", INT64, *TOKENS)
        self.mask = writer.input("attention_mask", INT64, TOKENS[0], _TOTAL)
        self.positions = writer.input("position_ids", INT64, *TOKENS)

    def save(self, name: str) -> None:
        writer, (hidden, logits) = self.writer, self.results()
        writer.output("logits", logits, FLOAT, *TOKENS, self.logits_size)
        for output, value, layer in self._present:
            writer.output(output, value, FLOAT, TOKENS[0], layer.kv_heads, _TOTAL, layer.head_size)
        self.recurrent_layers.finish()
        if HEAD in self.program.graphs:
            writer.output("hidden_states", hidden, FLOAT, *TOKENS, self.hidden_size)
        writer.save(name)

    def input(self, node: fx.Node) -> Value:
        op, one = self.writer.op, self.writer.constant([1])
        if node.target == "generated":  # No runtime says which those are. They come singly, after the first.
            return op("Cast", op("And", op("Equal", self.step, one), op("Greater", self.total, one)), to=FLOAT)
        if node.target == "is_long":
            last = op("Expand", op("ReduceMax", self.positions, one), op("Shape", self.positions))
            is_long = op("GreaterOrEqual", last, self.writer.constant(self.program.rope_switch or 0))
            return op("Unsqueeze", op("Cast", is_long, to=FLOAT), self.writer.constant([2]))
        return super().input(node)

    @cached_property
    def step(self) -> Value:
        return self.writer.op("Shape", self.ids, start=1)

    @cached_property
    def total(self) -> Value:
        return self.writer.op("Shape", self.mask, start=1)

    def past(self, node: fx.Node, layer: Layer) -> list[Value]:
        number = self._numbers.setdefault(attributes(node)["layer"], len(self._numbers))
        shape = (TOKENS[0], layer.kv_heads, _PAST, layer.head_size)
        return [self.writer.input(f"past_key_values.{number}.{part}", FLOAT, *shape) for part in PARTS]

    def attention(self, node: fx.Node) -> Value:
        result, present, layer = self.attend(node)
        if (number := len(self.layers)) < len(self._numbers):  # Otherwise it shares an earlier layer's cache.
            self._present += [(f"present.{number}.{x}", y, layer) for x, y in zip(PARTS, present, strict=True)]
            self.layers.append((attributes(node)["heads"], layer))
        return result

    def recurrent(self, node: fx.Node) -> Value:
        return self.recurrent_layers.write(node)

    def bias(self, window: Window) -> Value:
        if window not in self._biases:
            self._biases[window] = self.writer.op("Where", self.hidden(window), *map(self.dialect.scalar, (-1e30, 0)))
        return self._biases[window]

    def entries(self, start: Value) -> Value:
        """The numbers of the cache's entries, from `start` to the last of the step."""
        return self.writer.op("Range", start, self.writer.op("Squeeze", self.total), self.writer.constant(1))

    def into_chunk(self, window: Window) -> Value:
        """`[batch, step]`: how far each token lies into its chunk."""
        return self.writer.op("Mod", self.positions, self.writer.constant(window.size))

    @abstractmethod
    def hidden(self, window: Window) -> Value:
        """Which scores the `bias` hides."""

    @abstractmethod
    def attend(self, node: fx.Node) -> tuple[Value, list[Value], Layer]:
        """The result, and the new cache with its sizes."""


class FusedDecoder(Decoder):
    recurrence = FusedRecurrence
    fuses_rotary = True

    @cached_property
    def _lengths(self) -> list[Value]:
        op, one = self.writer.op, self.writer.constant([1])
        last = op("Sub", op("ReduceSum", self.mask, one, keepdims=0), one)
        return [op("Cast", x, to=INT32) for x in (last, op("Squeeze", self.total))]

    def attend(self, node: fx.Node) -> tuple[Value, list[Value], Layer]:
        op = GroupedAttention(self, node, (lambda: self.positions) if self.fuses_rotary else None)
        bias = self.bias(window) if (window := Window.of(**attributes(node))).is_chunk else None
        result, present = op.write(op.inputs(), self.past(node, op.layer), self._lengths, bias)
        return op.unpadded(result), present, op.layer

    def hidden(self, window: Window) -> Value:
        """Only chunks need it. The op takes rows that are padded on the right, so an entry's number is its position."""
        op, constant = self.writer.op, self.writer.constant
        first_seen = op("Unsqueeze", op("Sub", self.positions, self.into_chunk(window)), constant([1, 3]))
        return op("Less", self.entries(constant(0)), first_seen)


class WebDecoder(FusedDecoder):
    fuses_rotary = False  # Not all of the browser's attention kernels take positions.


class StandardDecoder(Decoder):
    def attend(self, node: fx.Node) -> tuple[Value, list[Value], Layer]:
        """Scores are `[batch, kv_heads, group, step, total]`, so that a group's keys are not repeated."""
        op, constant, dialect, given = self.writer.op, self.writer.constant, self.dialect, attributes(node)
        layer = Layer(given["kv_heads"], self.widths[node] // given["heads"])
        query, *new = (self.read(x, FLOAT) for x in operands(node)[:3])
        present = [
            op("Concat", past, op("Transpose", dialect.runs(x, layer.head_size), perm=[0, 2, 1, 3]), axis=2)
            for past, x in zip(self.past(node, layer), new, strict=True)
        ]
        keys, values = (op("Unsqueeze", x, constant([2])) for x in present)
        query = op("Mul", query, dialect.scalar(given["scale"]))
        query = op("Reshape", query, constant([0, 0, layer.kv_heads, -1, layer.head_size]))
        scores = op("MatMul", op("Transpose", query, perm=[0, 2, 3, 1, 4]), op("Transpose", keys, perm=[0, 1, 2, 4, 3]))
        if cap := given["softcap"]:
            scores = op("Mul", op("Tanh", op("Div", scores, dialect.scalar(cap))), dialect.scalar(cap))
        if table := given.get("bias"):
            by_head = constant([layer.kv_heads, given["heads"] // layer.kv_heads])
            shape = op("Concat", by_head, self.step, self.total, axis=0)
            scores = op("Add", scores, op("Reshape", self.by_distance(table, self._ages), shape))
        shares = self._softmax(op("Add", scores, self.bias(Window.of(**given))), given.get("sinks"), layer.kv_heads)
        return dialect.flat(op("Transpose", op("MatMul", shares, values), perm=[0, 3, 1, 2, 4])), present, layer

    def _softmax(self, scores: Value, sinks: str | None, kv_heads: int) -> Value:
        op, constant = self.writer.op, self.writer.constant
        if not sinks:
            return op("Softmax", scores, axis=-1)
        by_head = op("Reshape", self.dialect.floats(sinks), constant([kv_heads, -1, 1, 1]))
        kept = op("Sigmoid", op("Sub", op("ReduceLogSumExp", scores, constant([-1])), by_head))
        return op("Mul", op("Softmax", scores, axis=-1), kept)

    @cached_property
    def _ages(self) -> Value:
        """`[step, total]`: how far each entry lies before each token."""
        op, constant = self.writer.op, self.writer.constant
        own = self.entries(op("Squeeze", op("Sub", self.total, self.step)))
        return op("Sub", op("Unsqueeze", own, constant([1])), self.entries(constant(0)))

    def hidden(self, window: Window) -> Value:
        op, constant, age = self.writer.op, self.writer.constant, self._ages
        hidden = op("Less", age, constant(0))
        if window.is_chunk:
            hidden = op("Or", hidden, op("Greater", age, op("Unsqueeze", self.into_chunk(window), constant([1, 2, 4]))))
        elif window.size:
            hidden = op("Or", hidden, op("GreaterOrEqual", age, constant(window.size)))
        return op("Or", hidden, op("Unsqueeze", op("Equal", self.mask, constant(0)), constant([1, 2, 3])))
