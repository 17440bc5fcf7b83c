"""Changes the encoding of a quantized source's weights, for a pass or a backend that cannot read them as they are."""

from dataclasses import replace
from typing import Any

from torch import fx

from infopt.ir.decomposition import DERIVED
from infopt.ir.program import Program
from infopt.ir.weights import FloatWeight, QuantizedWeight, WeightName
from infopt.ir.weights.packing import BLOCK
from infopt.ir.weights.rounding import round_to_nearest
from infopt.ir.weights.spilling import spilled, spilled_half


def widen(program: Program) -> None:
    for half in program.halves:
        for name, weight in half.weights.items():
            if isinstance(weight, QuantizedWeight):
                half.weights[name] = FloatWeight(spilled_half(weight.dense()))


def with_plain_encodings(program: Program) -> tuple[Program, list[str]]:
    """A copy in which each weight whose encoding is not plain has been rounded to 8 bits, and a notice if any was."""
    if program.encoder:
        encoder, notices = with_plain_encodings(program.encoder)
        decoder, own = with_plain_encodings(replace(program, encoder=None))
        return replace(decoder, encoder=encoder), own or notices
    quantized = {name: weight for name, weight in program.weights.items() if isinstance(weight, QuantizedWeight)}
    others = {name: weight for name, weight in quantized.items() if not weight.encoding.is_plain}
    if not others:
        return program, []

    def renamed(leaf: Any) -> Any:
        return WeightName(DERIVED + leaf) if isinstance(leaf, WeightName) and leaf in others else leaf

    program = program.copy()
    for name, weight in others.items():
        program.weights[DERIVED + name] = spilled(round_to_nearest(FloatWeight(weight.dense()), 8, BLOCK))
    for graph in program.graphs.values():
        for node in graph.nodes:
            node.kwargs = {key: fx.node.map_aggregate(value, renamed) for key, value in node.kwargs.items()}
    program.prune()
    formats = " and ".join(sorted({weight.format for weight in others.values()}))
    return program, [f"Only TVM has kernels for {formats}, so those weights are rounded again, to 8 bits."]
