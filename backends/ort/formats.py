"""How ONNX stores integer weights, and what it therefore does less well than TVM."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infopt.ir import Program, QuantizedWeight, ops
from infopt.ir.analysis import sparse_after


def stored_bits(weight: QuantizedWeight) -> int:
    return 4 if weight.bits <= 4 else 8


def levels(parts: Sequence[QuantizedWeight]) -> NDArray[np.int8]:
    """`[outputs, groups, group_size]`, joined along the outputs."""
    return np.concatenate([part.encoding.levels(part.group_codes()).numpy() for part in parts])


def blocks(parts: Sequence[QuantizedWeight]) -> NDArray[Any]:
    """For ONNX Runtime's own ops: low nibble first, around the zero point that it assumes for their width."""
    bits = stored_bits(parts[0])
    codes = levels(parts).view(np.uint8) + 2 ** (bits - 1)
    return codes if bits == 8 else codes[..., 0::2] | codes[..., 1::2] << 4


def scales(parts: Sequence[QuantizedWeight]) -> NDArray[np.float32]:
    """`[outputs, groups]`."""
    return np.concatenate([part.group_scales().numpy() for part in parts])


def shortcomings(program: Program) -> Iterator[str]:
    if any(program.nodes(ops.sparsify)):
        # Gathering the active rows first is slower still, since the runtime copies them before it multiplies.
        yield "ONNX has no sparse kernels, so 'sparsify' costs its quality and is no faster. TVM has them on a CPU."
    if any(node.kwargs["cache"] == "int8" for node in program.nodes(ops.attention)):
        yield "The ONNX graphs keep the cache in floats, so it does not shrink there. TVM has 8 bits."
    if sparse_after(program):
        yield "The ONNX graphs attend to every token, so 'sparse-attention' changes nothing there. TVM on a CPU has it."
    quantized = [weight for weight in program.weights.values() if isinstance(weight, QuantizedWeight)]
    for bits, stored in sorted({(weight.bits, stored_bits(weight)) for weight in quantized}):
        if bits != stored:
            yield f"ONNX has no {bits}-bit kernels, so those weights have the size and speed of {stored} bits."
