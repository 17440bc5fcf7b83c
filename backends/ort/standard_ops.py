"""Each op but experts and those with a state, in standard ONNX."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from onnx_ir import Value

from infopt.ir import Program, QuantizedWeight, ops
from infopt.ir.ops.columns import source_columns
from infopt.ir.ops.two_stage import RESCORED
from infopt.support.hashing import content_key

from . import formats
from .writer import FLOAT, INT64, Writer

_ACTIVATIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "gelu": ("Gelu", {}),
    "gelu_tanh": ("Gelu", {"approximate": "tanh"}),
    "relu": ("Relu", {}),
    "tanh": ("Tanh", {}),
}


class StandardOps:
    """For values of one `dtype`, whose tokens lie along `axes` axes: `[tokens, width]` or `[batch, step, width]`."""

    def __init__(self, program: Program, writer: Writer, axes: int, dtype: ir.DataType = FLOAT) -> None:
        self.program, self.writer, self.axes, self.dtype = program, writer, axes, dtype
        self._tables = {node.kwargs["table"] for node in program.nodes(ops.embedding)}
        self._waves: dict[tuple[str, float], list[Value]] = {}

    # Constants and shapes

    def scalar(self, value: float) -> Value:
        return self.writer.constant(value, self.dtype)

    def array(self, name: str, make: Callable[[], NDArray[Any]]) -> Value:
        name = name if self.dtype == FLOAT else f"{name}.{self.dtype.name.lower()}"
        return self.writer.weight(name, lambda: make().astype(self.dtype.numpy(), copy=False))

    def floats(self, *names: str) -> Value:
        """Float weights, joined along their first axis."""
        return self.array("+".join(names), lambda: self._joined(names))

    def gain(self, name: str | None, size: int) -> Value:
        return self.floats(name) if name else self.array(f"ones.{size}", lambda: np.ones(size))

    def runs(self, x: Value, size: int) -> Value:
        return self.writer.op("Reshape", x, self.writer.constant([*[0] * self.axes, -1, size]))

    def flat(self, x: Value) -> Value:
        return self.writer.op("Reshape", x, self.writer.constant([*[0] * self.axes, -1]))

    def split(self, x: Value, widths: Sequence[int]) -> Sequence[Value]:
        return self.writer.ops(len(widths), "Split", x, self.writer.constant(list(widths)), axis=-1)

    def rearrange(self, values: list[Value], widths: list[int], runs: int, pieces: Sequence[Sequence[int]]) -> Value:
        """By slices where they will do, since Gather moves one number at a time."""
        op, constant = self.writer.op, self.writer.constant
        if not all(step == 1 and (runs == 1 or stride * runs == widths[x]) for x, _, _, step, stride in pieces):
            columns = source_columns(widths, runs, pieces).numpy()
            index = self.writer.weight(f"columns.{content_key([columns.data])}", lambda: columns)
            return op("Gather", op("Concat", *values, axis=-1), index, axis=-1)
        parts = [
            op("Slice", self.runs(values[x], widths[x] // runs), *map(constant, ([start], [start + length], [-1])))
            for x, start, length, _, _ in pieces
        ]
        return self.flat(op("Concat", *parts, axis=-1))

    def _joined(self, names: Sequence[str]) -> NDArray[Any]:
        return torch.cat([self.program.weights[name].dense() for name in names]).numpy()

    def _quantized(self, names: Sequence[str]) -> list[QuantizedWeight]:
        return [part for name in names if isinstance(part := self.program.weights[name], QuantizedWeight)]

    # Matrices

    def linear(self, x: Value, names: Sequence[str], biases: Sequence[str | None]) -> Value:
        """The outputs of linears of one format, side by side."""
        writer, name, bias = self.writer, "+".join(names), self._bias(names, biases)
        if parts := self._quantized(names):
            return self.integer_linear(x, name, parts, bias)
        if self.axes == 1:
            return writer.op("Gemm", x, self.floats(*names), bias, transB=1)
        if name in self._tables:
            return self.plus(writer.op("MatMul", x, writer.op("Transpose", self.floats(name))), bias)
        return self.plus(writer.op("MatMul", x, self.array(f"{name}.T", lambda: self._joined(names).T)), bias)

    def integer_linear(self, x: Value, name: str, parts: list[QuantizedWeight], bias: Value | None) -> Value:
        """In the pattern that runtimes with kernels for blocks of integers look for."""
        writer, inputs = self.writer, parts[0].shape[1]
        kind = (ir.DataType.INT4 if formats.stored_bits(parts[0]) == 4 else ir.DataType.INT8).numpy()

        def transposed() -> NDArray[Any]:
            levels = formats.levels(parts)
            return levels.reshape(len(levels), -1)[:, :inputs].T.astype(kind)

        scales = self.array(f"{name}.scales.T", lambda: formats.scales(parts).T)
        stored = writer.weight(f"{name}.levels.T", transposed)
        matrix = writer.op("DequantizeLinear", stored, scales, axis=0, block_size=parts[0].group_size)
        return self.plus(writer.op("MatMul", x, matrix), bias)

    def two_stage_linear(self, x: Value, weight: str, screen: str) -> Value:
        op, constant, rough = self.writer.op, self.writer.constant, self.linear(x, [screen], [None])
        _, chosen = self.writer.ops(2, "TopK", rough, constant([RESCORED]), sorted=0)
        rows = type(self)(self.program, self.writer, self.axes + 1, self.dtype).lookup(chosen, weight, None)
        exact = self.flat(op("MatMul", rows, op("Unsqueeze", x, constant([-1]))))
        return op("ScatterElements", rough, chosen, exact, axis=-1)

    def block_linear(self, x: Value, name: str) -> Value:
        rows = self.writer.op(
            "Unsqueeze", self.runs(x, self.program.weights[name].shape[1]), self.writer.constant([-2])
        )
        return self.flat(self.writer.op("MatMul", rows, self.floats(name)))

    def lookup(self, index: Value, name: str, default_row: int | None) -> Value:
        writer = self.writer
        if default_row is not None:
            is_inside = writer.op("Less", index, writer.constant([self.program.weights[name].shape[0]]))
            index = writer.op("Where", is_inside, index, writer.constant([default_row]))
        if not (parts := self._quantized([name])):
            return writer.op("Gather", self.floats(name), index)
        rows, width = self.flat(self.integer_lookup(index, name, parts[0])), parts[0].shape[1]
        if width % parts[0].group_size == 0:
            return rows
        return writer.op("Slice", rows, *(writer.constant([n]) for n in (0, width, -1)))

    def integer_lookup(self, index: Value, name: str, table: QuantizedWeight) -> Value:
        """Rows as `[groups, group_size]`. Gather takes no 4-bit integers."""
        writer = self.writer
        levels = writer.op("Gather", writer.weight(f"{name}.levels", lambda: formats.levels([table])), index)
        scales = writer.op("Gather", self.array(f"{name}.scales", lambda: formats.scales([table])[..., None]), index)
        return writer.op("Mul", writer.op("Cast", levels, to=self.dtype), scales)

    def _bias(self, names: Sequence[str], biases: Sequence[str | None]) -> Value | None:
        weights = self.program.weights
        if not any(biases):
            return None
        parts = [
            weights[bias].dense() if bias else torch.zeros(weights[name].shape[0])
            for name, bias in zip(names, biases, strict=True)
        ]
        return self.array("+".join(map(str, [*names, *biases])), torch.cat(parts).numpy)

    # Rows

    def plus(self, x: Value, bias: Value | None) -> Value:
        return x if bias is None else self.writer.op("Add", x, bias)

    def norm(
        self, x: Value, width: int, kind: str, size: int, eps: float, weight: str | None, bias: str | None
    ) -> Value:
        runs, gain = x if size == width else self.runs(x, size), self.gain(weight, size)
        shift = self.floats(bias) if bias else None
        if kind == "layer":
            y = self.writer.op("LayerNormalization", runs, gain, shift, epsilon=eps)
        else:
            y = self.plus(self.rms_norm(runs, gain, eps), shift)
        return y if size == width else self.flat(y)

    def rms_norm(self, x: Value, gain: Value, eps: float) -> Value:
        op = self.writer.op
        energy = op("ReduceMean", op("Pow", x, self.scalar(2)), self.writer.constant([-1]))
        return op("Mul", op("Div", x, op("Sqrt", op("Add", energy, self.scalar(eps)))), gain)

    def add_norm(self, x: Value, y: Value, **given: Any) -> tuple[Value, Value]:
        total = self.writer.op("Add", x, y)
        return total, self.norm(total, given["size"], **given)

    def activation(self, x: Value, kind: str) -> Value:
        if kind == "silu":
            return self.writer.op("Mul", x, self.writer.op("Sigmoid", x))
        op, settings = _ACTIVATIONS[kind]
        return self.writer.op(op, x, **settings)

    def top_k(self, x: Value, k: int, size: int) -> Value:
        _, places = self.writer.ops(2, "TopK", self.runs(x, size), self.writer.constant([k]))
        return self.flat(self.writer.op("Cast", places, to=self.dtype))

    def take(self, x: Value, places: Value, runs: int) -> Value:
        op, shape = self.writer.op, self.writer.constant([*[0] * self.axes, runs, -1])
        indexes = op("Reshape", op("Cast", places, to=INT64), shape)
        return self.flat(op("GatherElements", op("Reshape", x, shape), indexes, axis=-1))

    def hadamard(self, x: Value, size: int) -> Value:
        matrix = self.array(f"hadamard.{size}", ops.hadamard(torch.eye(size), size=size).numpy)
        return self.flat(self.writer.op("MatMul", self.runs(x, size), matrix))

    def sparsify(self, x: Value, generated: Value, thresholds: str) -> Value:
        op = self.writer.op
        return op("Where", op("Less", op("Abs", x), op("Mul", self.floats(thresholds), generated)), self.scalar(0), x)

    def rotary(
        self, x: Value, positions: Value, width: int, head_size: int, frequencies: str, amplitude: float
    ) -> Value:
        op, pairs = self.writer.op, self.program.weights[frequencies].shape[0]
        if (frequencies, amplitude) not in self._waves:
            column = op("Unsqueeze", op("Cast", positions, to=FLOAT), self.writer.constant([-2, -1]))
            self._waves[frequencies, amplitude] = self.waves(column, frequencies, amplitude)
        cos, sin = self._waves[frequencies, amplitude]
        widths = [*filter(None, (pairs, pairs, head_size - 2 * pairs))]
        low, high, *rest = self.split(self.runs(x, head_size), widths)
        first = op("Sub", op("Mul", low, cos), op("Mul", high, sin))
        second = op("Add", op("Mul", high, cos), op("Mul", low, sin))
        return self.flat(op("Concat", first, second, *rest, axis=-1))

    def waves(self, positions: Value, frequencies: str, amplitude: float) -> list[Value]:
        """Cosines and sines for a column of float32 positions. Angles are float32 whatever the `dtype`."""
        writer = self.writer
        angles = writer.op("Mul", positions, writer.weight(frequencies, lambda: self._joined([frequencies])))
        waves = [
            writer.op("Mul", writer.op(kind, angles), writer.constant(amplitude, FLOAT)) for kind in ("Cos", "Sin")
        ]
        return waves if self.dtype == FLOAT else [writer.op("Cast", wave, to=self.dtype) for wave in waves]
