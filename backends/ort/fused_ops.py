"""The ops for which ONNX Runtime has one of its own that is faster."""

from typing import Any

from onnx_ir import Value

from infopt.ir import QuantizedWeight
from infopt.runtime.executor import MAX_STEP_TOKENS

from . import formats
from .standard_ops import StandardOps
from .writer import CONTRIB, FLOAT

INT8_ACTIVATIONS = 4
"""An `accuracy_level` of MatMulNBits."""
_SKIP_NORMS = {"rms": "SkipSimplifiedLayerNormalization", "layer": "SkipLayerNormalization"}


class FusedOps(StandardOps):
    def integer_linear(self, x: Value, name: str, parts: list[QuantizedWeight], bias: Value | None) -> Value:
        return self.matmul(x, name, parts, bias, accuracy_level=INT8_ACTIVATIONS)

    def matmul(self, x: Value, name: str, parts: list[QuantizedWeight], bias: Value | None, **settings: Any) -> Value:
        settings |= {"K": parts[0].shape[1], "N": sum(part.shape[0] for part in parts), **_form(parts[0])}
        return self.writer.op(
            "MatMulNBits", x, *self._blocks(name, parts), None, None, bias, domain=CONTRIB, **settings
        )

    def integer_lookup(self, index: Value, name: str, table: QuantizedWeight) -> Value:
        """A tied table is the same initializer as the head's."""
        writer, (codes, scales) = self.writer, self._blocks(name, [table])
        scales = writer.op("Unsqueeze", scales, writer.constant([2]))
        return writer.op("GatherBlockQuantized", codes, index, scales, domain=CONTRIB, quantize_axis=2, **_form(table))

    def _blocks(self, name: str, parts: list[QuantizedWeight]) -> tuple[Value, Value]:
        codes = self.writer.weight(f"{name}.codes", lambda: formats.blocks(parts))
        return codes, self.array(f"{name}.scales", lambda: formats.scales(parts))

    def rms_norm(self, x: Value, gain: Value, eps: float) -> Value:
        return self.writer.op("SimplifiedLayerNormalization", x, gain, epsilon=eps)

    def add_norm(self, x: Value, y: Value, **given: Any) -> tuple[Value, Value]:
        kind, bias = given["kind"], given["bias"]
        if bias and kind == "rms":
            return super().add_norm(x, y, **given)
        vectors = [self.gain(given["weight"], given["size"]), *([self.floats(bias)] if bias else [])]
        normed, *statistics, total = self.writer.ops(
            4, _SKIP_NORMS[kind], x, y, *vectors, domain=CONTRIB, epsilon=given["eps"]
        )
        for unwanted in statistics:
            unwanted.name = ""  # An output with a name is allocated and filled.
        return total, normed

    def activation(self, x: Value, kind: str) -> Value:
        if kind == "silu":
            return self.writer.op("QuickGelu", x, domain=CONTRIB, alpha=1.0)  # x * sigmoid(alpha * x)
        return super().activation(x, kind)

    def rotary(
        self, x: Value, positions: Value, width: int, head_size: int, frequencies: str, amplitude: float
    ) -> Value:
        writer, turned = self.writer, 2 * self.program.weights[frequencies].shape[0]
        if self.axes == 1:
            x, positions = (writer.op("Unsqueeze", value, writer.constant([0])) for value in (x, positions))
        sizes: dict[str, Any] = {"num_heads": width // head_size, "rotary_embedding_dim": turned}
        y = writer.op("RotaryEmbedding", x, positions, *self.tables(frequencies, amplitude), domain=CONTRIB, **sizes)
        return writer.op("Squeeze", y, writer.constant([0])) if self.axes == 1 else y

    def tables(self, frequencies: str, amplitude: float) -> list[Value]:
        """The waves of every position, as nodes that the runtime folds into constants when it loads the graph."""
        if (frequencies, amplitude) not in self._waves:
            writer, rows = self.writer, self.program.max_context + 2 * MAX_STEP_TOKENS
            positions = writer.op("Range", *(writer.constant(bound, FLOAT) for bound in (0, rows, 1)))
            column = writer.op("Unsqueeze", positions, writer.constant([1]))
            self._waves[frequencies, amplitude] = self.waves(column, frequencies, amplitude)
        return self._waves[frequencies, amplitude]


class CudaOps(FusedOps):
    def integer_linear(self, x: Value, name: str, parts: list[QuantizedWeight], bias: Value | None) -> Value:
        """Activations are not rounded, and a bias would rule out the fastest kernel."""
        return self.plus(self.matmul(x, name, parts, None), bias)


def _form(weight: QuantizedWeight) -> dict[str, Any]:
    return {"bits": formats.stored_bits(weight), "block_size": weight.group_size}
