"""An encoder as an ONNX graph of `[batch, step]` tokens, padded on the right. Builds and exports share it."""

from functools import cached_property

import numpy as np
from onnx_ir import Value
from torch import fx

from infopt.ir import Program, ops
from infopt.ir.program import attributes, operands

from .lowering import Lowering
from .plan import ENCODER_INPUTS, ENCODER_OUTPUTS
from .standard_ops import StandardOps
from .writer import FLOAT, INT64, Writer

_TOKENS = ("batch_size", "sequence_length")
_HIDDEN = -1e30


class EncoderGraph(Lowering):
    def __init__(self, program: Program, writer: Writer, dialect: StandardOps) -> None:
        super().__init__(program, program.main, writer, dialect)
        self._op, self._constant = writer.op, writer.constant
        if not program.frame_width:
            writer.input(ENCODER_INPUTS["ids"], INT64, *_TOKENS)  # So that it comes first.
        self._mask = self.mask()
        self._biases: dict[tuple[object, ...], Value] = {}

    def save(self, name: str) -> None:
        task, result = self.program.task, self.results()[1]
        result, rows = (
            (result, _TOKENS) if task == "encode" else (self._op("Squeeze", result, self._constant([1])), _TOKENS[:1])
        )
        self.writer.output(ENCODER_OUTPUTS[task], result, FLOAT, *rows, self.logits_size)
        self.writer.save(name)

    def mask(self) -> Value:
        return self.writer.input("attention_mask", INT64, *_TOKENS)

    def input(self, node: fx.Node) -> Value:
        if node.target in ("positions", "wanted"):
            return self._op("Expand", self._counting, self._op("Shape", self._mask))
        if node.target == "frames":
            return self.writer.input(ENCODER_INPUTS["frames"], FLOAT, *_TOKENS, self.program.frame_width)
        given = self.writer.input(ENCODER_INPUTS[str(node.target)], INT64, *_TOKENS)
        return self._column(given) if node.target == "pooled" else given

    def rows(self, x: Value, wanted: Value) -> Value:
        return self._op("Slice", x, *(self._constant([n]) for n in (0, 1, 1)))

    def whole_texts(self, node: fx.Node) -> Value:
        return self._pool(node) if node.target is ops.pool else self.attention(node)

    def attention(self, node: fx.Node) -> Value:
        op, given, scalar = self._op, attributes(node), self.dialect.scalar
        size = self.widths[node] // given["heads"]

        def by_head(x: fx.Node, order: list[int]) -> Value:
            heads = self.dialect.runs(self.read(x, FLOAT), size)
            if (group := self.widths[node] // self.widths[x]) > 1:
                heads = op("Gather", heads, self._constant([head // group for head in range(given["heads"])]), axis=2)
            return op("Transpose", heads, perm=order)

        query, key, value, _ = operands(node)
        scores = op(
            "Mul", op("MatMul", by_head(query, [0, 2, 1, 3]), by_head(key, [0, 2, 3, 1])), scalar(given["scale"])
        )
        if cap := given["softcap"]:
            scores = op("Mul", op("Tanh", op("Div", scores, scalar(cap))), scalar(cap))
        weights = op("Softmax", op("Add", scores, self._bias(given["behind"], given["ahead"], given["bias"])))
        return self.dialect.flat(
            op("Transpose", op("MatMul", weights, by_head(value, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
        )

    @cached_property
    def _counting(self) -> Value:
        length = self._op("Gather", self._op("Shape", self._mask), self._constant(1))
        return self._op("Range", self._constant(0), length, self._constant(1))

    def _column(self, flags: Value) -> Value:
        return self._op("Unsqueeze", self._op("Cast", flags, to=FLOAT), self._constant([-1]))

    def _bias(self, behind: int | None, ahead: int | None, table: str | None) -> Value:
        """What is added to the scores, which layers of one kind share."""
        if (key := (behind, ahead, table)) not in self._biases:
            op, constant, scalar = self._op, self._constant, self.dialect.scalar
            is_seen = op("Unsqueeze", op("Greater", self._mask, constant(0)), constant([1, 2]))
            distances, added = op("Sub", op("Unsqueeze", self._counting, constant([1])), self._counting), scalar(0)
            if behind is not None:
                is_seen = op("And", is_seen, op("LessOrEqual", distances, constant(behind)))
            if ahead is not None:
                is_seen = op("And", is_seen, op("GreaterOrEqual", distances, constant(-ahead)))
            if table:
                middle = constant(self.program.weights[table].shape[1] // 2)
                added = self.by_distance(table, op("Add", distances, middle))
            self._biases[key] = op("Where", is_seen, added, scalar(_HIDDEN))
        return self._biases[key]

    def _pool(self, node: fx.Node) -> Value:
        """With one row for each text, which broadcasts to its tokens."""
        op, kind, scalar, along = self._op, attributes(node)["kind"], self.dialect.scalar, self._constant([1])
        x, _, *pooled = (self.read(each, FLOAT) for each in operands(node))
        weights = op("Mul", self._column(self._mask), *pooled) if pooled else self._column(self._mask)
        if kind == "max":
            return op("ReduceMax", op("Where", op("Greater", weights, scalar(0)), x, scalar(-np.inf)), along)
        if kind in ("cls", "lasttoken"):
            ranks = op("CumSum", weights, self._constant(1), reverse=int(kind == "lasttoken"))
            weights = op("Where", op("Equal", ranks, scalar(1)), weights, scalar(0))
        elif kind == "weightedmean":
            weights = op("Mul", weights, op("Add", self._column(self._counting), scalar(1)))
        divisor = op("ReduceSum", weights, along)
        total = op("ReduceSum", op("Mul", x, weights), along)
        return op("Div", total, op("Sqrt", divisor) if kind == "mean_sqrt_len_tokens" else divisor)
