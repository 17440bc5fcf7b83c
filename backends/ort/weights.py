"""Linears and lookups, by weight format."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from onnx_ir import Value

from infopt.ir import FloatWeight, Program, QuantizedWeight, ops
from infopt.runtime.speculation.layers import LAYERS

from .writer import CONTRIB, FLOAT, UINT8, Writer

_log = logging.getLogger("infopt")

_INT8_ACTIVATIONS = 4
"""MatMulNBits' `accuracy_level`."""


class Weights:
    def __init__(self, program: Program, writer: Writer) -> None:
        self._weights, self._writer = program.weights, writer

    def floats(self, *names: str) -> Value:
        """Float weights as float32, joined along their first axis."""
        parts = [self._weights[name] for name in names]
        shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
        return self._writer.weight("+".join(names), FLOAT, shape, lambda: torch.cat([p.dense() for p in parts]).numpy())

    def linear(self, x: Value, names: Sequence[str], biases: Sequence[str | None]) -> Value:
        """The outputs of linears of one format, side by side."""
        first, bias = self._weights[names[0]], self._bias(names, biases)
        if isinstance(first, FloatWeight):
            return self._writer.op("Gemm", x, self.floats(*names), bias, transB=1)
        codes, scales = self._blocks(names)
        sizes = {"K": first.shape[1], "N": sum(self._weights[name].shape[0] for name in names)}
        form = {"bits": _stored_bits(first), "block_size": first.group_size, "accuracy_level": _INT8_ACTIVATIONS}
        return self._writer.op("MatMulNBits", x, codes, scales, None, None, bias, domain=CONTRIB, **sizes, **form)

    def lookup(self, index: Value, name: str) -> Value:
        """A tied table is the same initializer as the head's."""
        table, writer = self._weights[name], self._writer
        if isinstance(table, FloatWeight):
            return writer.op("Gather", self.floats(name), index)
        codes, scales = self._blocks([name])
        form = {"bits": _stored_bits(table), "block_size": table.group_size, "quantize_axis": 2}
        scales = writer.op("Unsqueeze", scales, writer.constant([2]))
        rows = writer.op("Flatten", writer.op("GatherBlockQuantized", codes, index, scales, domain=CONTRIB, **form))
        if table.shape[1] % table.group_size == 0:
            return rows
        return writer.op("Slice", rows, *(writer.constant([n]) for n in (0, table.shape[1], 1)))

    def _bias(self, names: Sequence[str], biases: Sequence[str | None]) -> Value | None:
        if not any(biases):
            return None
        parts = [
            self._weights[bias].dense() if bias else torch.zeros(self._weights[name].shape[0])
            for name, bias in zip(names, biases, strict=True)
        ]
        joined = torch.cat(parts).numpy()
        return self._writer.weight("+".join(names) + ".bias", FLOAT, joined.shape, lambda: joined)

    def _blocks(self, names: Sequence[str]) -> tuple[Value, Value]:
        """Codes of `[outputs, groups, bytes]` and float32 scales of `[outputs, groups]`."""
        parts = [part for name in names if isinstance(part := self._weights[name], QuantizedWeight)]
        name, first = "+".join(names), parts[0]
        shape = (sum(part.shape[0] for part in parts), -(-first.shape[1] // first.group_size))
        group_bytes = first.group_size * _stored_bits(first) // 8
        codes = self._writer.weight(f"{name}.codes", UINT8, (*shape, group_bytes), lambda: _codes(parts))
        scales = self._writer.weight(
            f"{name}.scales", FLOAT, shape, lambda: torch.cat([part.group_scales() for part in parts]).numpy()
        )
        return codes, scales


def mention_shortcomings(program: Program) -> None:
    if any(program.nodes(ops.sparsify)):
        # Gathering the active rows first is slower still, since the runtime copies them before it multiplies.
        _log.warning("ONNX Runtime has no sparse kernels, so 'sparsify' is no faster there. Use the backend 'tvm'.")
    if LAYERS in program.graphs:
        _log.warning("ONNX Runtime keeps a second copy of the weights that 'draft-layers' reads. TVM shares them.")
    quantized = [weight for weight in program.weights.values() if isinstance(weight, QuantizedWeight)]
    for bits, stored in sorted({(weight.bits, _stored_bits(weight)) for weight in quantized}):
        if bits != stored:
            _log.warning(
                "ONNX Runtime has no %d-bit kernels, so those weights run at the speed of %d bits.", bits, stored
            )


def _stored_bits(weight: QuantizedWeight) -> int:
    return 4 if weight.bits <= 4 else 8


def _codes(parts: Sequence[QuantizedWeight]) -> NDArray[Any]:
    """Row-major, low nibble first, around the zero point that the runtime assumes for their width."""
    bits = _stored_bits(parts[0])
    codes = np.concatenate([part.group_codes().numpy() for part in parts])
    codes += 2 ** (bits - 1) - 2 ** (parts[0].bits - 1)
    return codes if bits == 8 else codes[..., 0::2] | codes[..., 1::2] << 4
