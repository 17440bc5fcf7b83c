"""Takes calibration data through a program a node at a time, so that memory holds about one sublayer's activations."""

import itertools
from typing import Any

import torch
from torch import Tensor, fx

from infopt.ir import FloatWeight, Program, QuantizedWeight, ops
from infopt.ir.program import graph_input, operands

_BATCH_TOKENS = 1024
"""Enough for efficient matrix products, and few enough for the CPU's caches."""


def statistics_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def device_attributes(program: Program, node: fx.Node) -> dict[str, Any]:
    """A node's attributes with its weights on the device, and widened unless only a few rows will be read."""

    def moved(value: Any) -> Any:
        if isinstance(value, FloatWeight) and node.target is ops.embedding:
            return FloatWeight(value.tensor.to(statistics_device()))
        if isinstance(value, FloatWeight | QuantizedWeight):
            return FloatWeight(value.dense().to(statistics_device()))
        return value

    return {name: moved(value) for name, value in program.resolve(node).items()}


class Stream:
    """It only goes forward, and only as far as it is asked. A pass may rewrite what it has not yet reached."""

    def __init__(self, program: Program, sequences: list[list[int]]) -> None:
        starts = itertools.accumulate(map(len, sequences), initial=0)
        placed = itertools.groupby(zip(starts, sequences, strict=False), lambda item: item[0] // _BATCH_TOKENS)
        batches = [[sequence for _, sequence in items] for _, items in placed]
        self._program, self._last = program, program.main.find_nodes(op="placeholder")[-1]
        with statistics_device():
            self._values = {
                graph_input(program.main, "ids"): [torch.tensor([*itertools.chain(*batch)]) for batch in batches],
                graph_input(program.main, "positions"): [
                    torch.cat([torch.arange(len(sequence)) for sequence in batch]) for batch in batches
                ],
            }

    def values(self, node: fx.Node) -> list[Tensor]:
        """A node's result for each batch. It is kept until the node's last reader has run."""
        while self._last < node:
            self._last = self._last.next
            self._run(self._last)
        return self._values[node]

    def _run(self, node: fx.Node) -> None:
        assert callable(node.target)
        given, inputs = device_attributes(self._program, node), [self._values[x] for x in operands(node)]
        spent = [self._values.pop(x) for x in node.all_input_nodes if max(x.users) is node]
        results = self._values[node] = []
        for number in range(len(inputs[0])):
            results.append(node.target(*(batches[number] for batches in inputs), **given))
            for batches in spent:
                batches[number] = torch.empty(0)
