"""Quantizes group after group, each on the inputs that the groups already quantized give it.

The calibration data goes through the graph once, a node at a time, so memory holds one sublayer's activations.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from infopt.ir import FloatWeight, Program, QuantizedWeight, linear_groups, ops
from infopt.ir.packing import TILE
from infopt.ir.program import attributes, graph_input, operands
from infopt.pipeline.base import Context

from .gptq import Gptq
from .transform import Transform

_BATCH_TOKENS = 1024
_PART_ELEMENTS = 2**23
"""A large matrix is widened and rounded this much at a time."""


def quantize_calibrated(program: Program, bits: Mapping[str, int], group_size: int, context: Context) -> None:
    """Quantize the weights in `bits` that one group of the main graph's linears reads. Others are left as they are."""
    stream, generator = _Stream(program.copy(), context.calibration), torch.Generator().manual_seed(context.seed)
    groups = list(zip(linear_groups(program.main), linear_groups(stream.program.main), strict=True))
    readers = [attributes(node)["weight"] for node in program.nodes(ops.linear)]
    for linears, (first, *_) in context.progress.track(groups, "Quantizing"):
        names = [attributes(node)["weight"] for node in linears]
        if not all(name in bits and readers.count(name) == 1 for name in names):
            continue
        hessian = stream.second_moments(first)
        matrices = {name: weight.tensor for name in names if isinstance(weight := program.weights[name], FloatWeight)}
        energy = sum(part.square().sum(0) for matrix in matrices.values() for part in _parts(matrix))
        transform = Transform.fit(names[0], hessian.diagonal(), torch.as_tensor(energy), generator)
        gptq = Gptq(transform.of_hessian(hessian))
        for name, matrix in matrices.items():
            parts = [gptq.quantize(transform.of_weights(part), bits[name], group_size) for part in _parts(matrix)]
            program.weights[name] = quantized = QuantizedWeight.stack(parts)
            if linears is not groups[-1][0]:
                restored = ops.hadamard(quantized.dense(), size=transform.size) * transform.gain
                stream.program.weights[name] = FloatWeight(restored)
            for lookup in program.nodes(ops.embedding):
                if attributes(lookup)["table"] == name:
                    transform.undo_after(lookup, program)
        transform.insert_before(linears, program)


def _parts(matrix: Tensor) -> Iterator[Tensor]:
    rows = max(1, _PART_ELEMENTS // matrix.shape[1] // TILE) * TILE
    return (part.float() for part in matrix.split(rows))


class _Stream:
    """The calibration data on its way through a program, in batches that suit the CPU's caches."""

    def __init__(self, program: Program, sequences: list[list[int]]) -> None:
        self.program = program
        starts = itertools.accumulate(map(len, sequences), initial=0)
        placed = itertools.groupby(zip(starts, sequences, strict=False), lambda item: item[0] // _BATCH_TOKENS)
        ids, positions = graph_input(program.main, "ids"), graph_input(program.main, "positions")
        self._batches: list[dict[fx.Node, Any]] = [
            {
                ids: torch.tensor([token for sequence in batch for token in sequence]),
                positions: torch.cat([torch.arange(len(sequence)) for sequence in batch]),
            }
            for batch in ([sequence for _, sequence in items] for _, items in placed)
        ]
        self._next = next(node for node in program.main.nodes if node.op == "call_function")
        self._last_reader = {operand: node for node in program.main.nodes for operand in node.all_input_nodes}

    def second_moments(self, linear: fx.Node) -> Tensor:
        """Run up to `linear`, and return the mean of `x.T @ x` over its input's rows."""
        while self._next is not linear:
            self._run(self._next)
            self._next = self._next.next
        inputs = [batch[operands(linear)[0]] for batch in self._batches]
        total, half = torch.zeros(inputs[0].shape[1], inputs[0].shape[1]), inputs[0].shape[1] // 2
        for x in inputs:  # The result is symmetric, so a quarter of it need not be computed.
            total[:half].addmm_(x[:, :half].T, x)
            total[half:, half:].addmm_(x[:, half:].T, x[:, half:])
        total[half:, :half] = total[:half, half:].T
        return total / sum(map(len, inputs))

    def _run(self, node: fx.Node) -> None:
        for batch in self._batches:
            batch[node] = self.program.evaluate(node, batch)
            for operand in node.all_input_nodes:
                if self._last_reader[operand] is node:
                    del batch[operand]
        if node.target is ops.linear and len(self._readers(name := attributes(node)["weight"])) == 1:
            del self.program.weights[name]

    def _readers(self, name: str) -> list[fx.Node]:
        return [node for node in self.program.nodes(ops.linear, ops.embedding) if name in node.kwargs.values()]
