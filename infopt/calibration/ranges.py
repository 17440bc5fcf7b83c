"""Finds the values that float16 cannot be trusted to hold. Models trained in bfloat16 tend to have a few."""

import itertools
import math
from collections.abc import Mapping

import torch
from torch import Tensor, fx

from infopt.calibration.stream import Sequences, first_tokens
from infopt.ir import MAIN, FloatWeight, Program
from infopt.ir.ports import graph_input
from infopt.ir.program import weight_names

FLOAT16_MAX = torch.finfo(torch.float16).max
_HEADROOM = 8
"""Other text may give larger values than the sample did."""
_TOKENS = 1024


@torch.no_grad()
def peaks(program: Program, sample: Sequences) -> dict[fx.Node, float]:
    """The greatest magnitude that each node of each graph gives."""
    sequences, found = first_tokens(sample, _TOKENS), {}
    ids = torch.tensor([*itertools.chain(*sequences)])
    positions = torch.cat([torch.arange(len(sequence)) for sequence in sequences])

    def watch(node: fx.Node, result: Tensor | tuple[Tensor, ...]) -> None:
        found[node] = max(map(_peak, result if isinstance(result, tuple) else [result]))

    hidden, _ = program.run(ids, positions, watch=watch)
    for name in program.graphs.keys() - {MAIN}:
        watch(graph_input(program.graphs[name], "states"), hidden)
        program.run(ids, positions, graph=name, states=hidden, watch=watch)
    return found


def needing_float32(program: Program, peaks: Mapping[fx.Node, float]) -> set[fx.Node]:
    """The nodes that read or give a value near float16's limit, or have a weight past it."""
    large = {node for node, peak in peaks.items() if peak > FLOAT16_MAX / _HEADROOM}
    floats = {name: weight for name, weight in program.weights.items() if isinstance(weight, FloatWeight)}
    heavy = {name for name, weight in floats.items() if _peak(weight.tensor) > FLOAT16_MAX}
    return {x for x in peaks if large.intersection([x, *x.all_input_nodes]) or heavy.intersection(weight_names(x))}


def float16_exponent(peak: float) -> int:
    """The least power of two that values must be divided by, for float16 to be trusted with them."""
    return max(math.frexp(peak * _HEADROOM / FLOAT16_MAX)[1], 0)


def _peak(values: Tensor) -> float:
    return float(torch.stack(values.aminmax()).float().abs().max().nan_to_num(torch.inf))
