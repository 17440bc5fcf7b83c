"""An encoder-decoder as two graphs. The encoder's outputs are inputs of the decoder, by the same names."""

from functools import cached_property

import numpy as np
from onnx_ir import Value
from torch import fx

from infopt.ir import Program, ops
from infopt.ir.program import attributes, operands
from infopt.runtime.speech.features import COLUMNS_PER_FRAME, STRIDE

from ..encoder_graph import EncoderGraph
from ..plan import PARTS
from ..writer import FLOAT, INT64
from .graphs import TOKENS, StandardDecoder

_SOURCE = "encoder_sequence_length"


def _ports(decoder: Program, node: fx.Node) -> list[str]:
    number = [*decoder.nodes(ops.cross_attention)].index(node)
    return [f"cross_attention.{number}.{part}" for part in PARTS]


class FirstHalf(EncoderGraph):
    """For speech it takes Whisper's features as transformers makes them, and no mask."""

    def save_for(self, decoder: Program, name: str) -> None:
        op, constant, state = self.writer.op, self.writer.constant, self.results()[1]
        for node in decoder.nodes(ops.cross_attention):
            first, heads, every = (attributes(node)[key] for key in ("first_head", "heads", "all_heads"))
            size = self.logits_size // (len(PARTS) * every)
            for port, start in zip(_ports(decoder, node), (first, every + first), strict=True):
                own = op("Slice", state, *(constant([x]) for x in (start * size, (start + heads) * size, 2)))
                by_head = op("Transpose", self.dialect.runs(own, size), perm=[0, 2, 1, 3])
                self.writer.output(port, by_head, FLOAT, TOKENS[0], heads, _SOURCE, size)
        self.writer.save(name)

    def mask(self) -> Value:
        op = self.writer.op
        return (
            op("Expand", self.writer.constant(1), op("Shape", self._frames, end=2))
            if self.program.frame_width
            else super().mask()
        )

    def input(self, node: fx.Node) -> Value:
        return self._frames if node.target == "frames" else super().input(node)

    @cached_property
    def _frames(self) -> Value:
        writer, tokens, reach = self.writer, self.program.max_context, COLUMNS_PER_FRAME // 2
        features = writer.input(
            "input_features", FLOAT, TOKENS[0], self.program.frame_width // COLUMNS_PER_FRAME, STRIDE * tokens
        )
        padded = writer.op("Pad", writer.op("Transpose", features, perm=[0, 2, 1]), writer.constant([0, reach, 0] * 2))
        columns = writer.weight(
            "frame_columns", lambda: STRIDE * np.arange(tokens)[:, None] + np.arange(COLUMNS_PER_FRAME)
        )
        return self.dialect.flat(writer.op("Gather", padded, columns, axis=1))


class SecondHalf(StandardDecoder):
    def cross_attention(self, node: fx.Node) -> Value:
        op, dialect, heads = self.writer.op, self.dialect, attributes(node)["heads"]
        shape = (TOKENS[0], heads, _SOURCE, size := self.widths[node] // heads)
        keys, values = (self.writer.input(port, FLOAT, *shape) for port in _ports(self.program, node))
        query = op("Mul", self.read(operands(node)[0], FLOAT), dialect.scalar(attributes(node)["scale"]))
        query = op("Transpose", dialect.runs(query, size), perm=[0, 2, 1, 3])
        scores = op("MatMul", query, op("Transpose", keys, perm=[0, 1, 3, 2]))
        if self.program.task != "transcribe":
            scores = op("Where", self._is_seen, scores, dialect.scalar(-1e30))
        return dialect.flat(op("Transpose", op("MatMul", op("Softmax", scores), values), perm=[0, 2, 1, 3]))

    @cached_property
    def _is_seen(self) -> Value:
        mask, constant = self.writer.input("encoder_attention_mask", INT64, TOKENS[0], _SOURCE), self.writer.constant
        return self.writer.op("Unsqueeze", self.writer.op("Greater", mask, constant(0)), constant([1, 2]))
