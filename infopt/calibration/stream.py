"""Takes calibration data through a program a node at a time, so that memory holds about one sublayer's activations."""

import copy
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx

from infopt.calibration import chunks
from infopt.calibration.products import FrugalProduct, product
from infopt.ir import FloatWeight, Program, Sublayer, Weight, ops
from infopt.ir.ops.experts import by_expert
from infopt.ir.ports import graph_input, graph_outputs
from infopt.ir.program import attributes, operands
from infopt.ir.weights import unstack
from infopt.runtime.state.static import Conditioned, SourceSequence, source_of

Sequences = list[list[int]]

Tap = Callable[[fx.Node, list[Tensor], Tensor], Tensor]
"""Given a node, its operands and its result for one batch, it returns the result to go on with."""

_BATCH_TOKENS = 1024
"""Enough for efficient matrix products, and few enough for the CPU's caches."""
_static_states = WeakKeyDictionary[SourceSequence, tuple[str, Tensor]]()
"""The latest of each source, with its encoder's digest. A pass starts many streams on one text."""


def statistics_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def device_attributes(program: Program, node: fx.Node) -> dict[str, Any]:
    """A node's attributes with its weights on the device, and widened unless only a few rows will be read."""

    def moved(weight: Weight) -> Weight:
        if isinstance(weight, FloatWeight) and node.target is ops.embedding:
            return FloatWeight(weight.tensor.to(statistics_device()))
        return FloatWeight(_widened(weight))

    return {name: moved(value) if isinstance(value, Weight) else value for name, value in program.resolve(node).items()}


def _widened(weight: Weight) -> Tensor:
    return (weight.tensor if isinstance(weight, FloatWeight) else weight.dense()).to(statistics_device()).float()


def batched(sequences: Sequences, tokens: int = _BATCH_TOKENS) -> list[Sequences]:
    """Runs of sequences with about that many tokens each."""
    starts = itertools.accumulate(map(len, sequences), initial=0)
    placed = itertools.groupby(zip(starts, sequences, strict=False), lambda item: item[0] // tokens)
    return [[sequence for _, sequence in items] for _, items in placed]


def first_tokens(sequences: Sequences, count: int, length: int = 256) -> Sequences:
    """About `count` tokens, from as many of the first sequences as that takes when each is cut to `length`."""
    return batched([sequence[:length] for sequence in sequences], count)[0]


class Stream:
    """It only goes forward, and only as far as it is asked. A pass may rewrite what it has not yet reached.

    Where gradients are on, every result takes one. The first half of an encoder-decoder reads the sequences' sources.
    """

    def __init__(self, program: Program, sequences: Sequences, tap: Tap | None = None) -> None:
        read: list[Any] = _sources(sequences) if program.task == "encode" else sequences
        graph, batches = program.main, batched(read)
        self._program, self._tap, self._last = program, tap, graph.find_nodes(op="placeholder")[-1]
        self._stand_ins: dict[fx.Node, Tensor] = {}
        with statistics_device():
            self.positions = [torch.cat([torch.arange(len(sequence)) for sequence in batch]) for batch in batches]
            ids = [torch.cat([torch.tensor(getattr(each, "tokens", each)) for each in batch]) for batch in batches]
            inputs = [program.inputs(each, at, at > 0) for each, at in zip(ids, self.positions, strict=True)]
        known = (node for node in graph.find_nodes(op="placeholder") if node.target in inputs[0])
        self._values = {node: [each[node.target] for each in inputs] for node in known}
        if program.encoder:
            self._values[graph_input(graph, "static")] = [_static(program.encoder, batch) for batch in batches]

    def values(self, node: fx.Node) -> list[Tensor]:
        """A node's result for each batch. It is kept until the node's last reader has run."""
        while self._last < node:
            self._last = self._last.next
            self._run(self._last)
        return self._values[node]

    def logits(self) -> list[Tensor]:
        """For each batch, a row for each token, or of an embedder or a cross-encoder for each text."""
        batches = self.values(graph_outputs(self._program.main)["logits"])
        if self._program.task in ("embed", "rerank"):
            return [rows[positions == 0] for rows, positions in zip(batches, self.positions, strict=True)]
        return batches

    def fork(self) -> Self:
        """A stream that goes on from here by itself."""
        forked = copy.copy(self)
        forked._values = {node: list(batches) for node, batches in self._values.items()}  # noqa: SLF001
        forked._stand_ins = dict(self._stand_ins)  # noqa: SLF001
        return forked

    def bypass(self, sublayer: Sublayer, stand_in: Tensor) -> None:
        """Do not compute a sublayer that lies ahead. Have it add the vector `stand_in` to every token instead."""
        self._stand_ins |= dict.fromkeys(sublayer.own_nodes, stand_in)

    def _run(self, node: fx.Node) -> None:
        inputs = [self._values[x] for x in operands(node)]
        spent = [self._values.pop(x) for x in node.all_input_nodes if callable(x.target) and max(x.users) is node]
        if node in self._stand_ins:
            self._values[node] = [self._stand_ins[node].expand(len(each), -1) for each in self.positions]
            return
        compute, results = self._function(node), self._values.setdefault(node, [])
        for number in range(len(self.positions)):
            given = [batches[number] for batches in inputs]
            results.append(self._tap(node, given, compute(*given)) if self._tap else compute(*given))
            for batches in spent:
                batches[number] = torch.empty(0)

    def _function(self, node: fx.Node) -> Callable[..., Tensor]:
        if node.target is ops.linear:
            return self._linear(node)
        if node.target is ops.expert_linear:
            stack = unstack(self._program.resolve(node)["weight"], attributes(node)["experts"])
            if torch.is_grad_enabled():
                return partial(by_expert, stack=stack, multiply=FrugalProduct.apply)
            widened: list[Weight] = [FloatWeight(_widened(each)) for each in stack]
            return partial(by_expert, stack=widened, multiply=lambda x, own: product(x, own.dense()))
        op = chunks.linear_attention if node.target is ops.linear_attention else node.target
        given = device_attributes(self._program, node)
        assert callable(op)
        return lambda *inputs: op(*inputs, **given).requires_grad_(torch.is_grad_enabled())

    def _linear(self, node: fx.Node) -> Callable[[Tensor], Tensor]:
        weight, bias = (self._program.resolve(node)[name] for name in ("weight", "bias"))
        shift = bias and _widened(bias)
        multiply: Callable[[Tensor, Any], Tensor] = FrugalProduct.apply
        if not torch.is_grad_enabled():
            multiply, weight = product, _widened(weight)
        return lambda x: multiply(x, weight) if shift is None else multiply(x, weight) + shift


def _sources(sequences: Sequences) -> list[SourceSequence]:
    return [*dict.fromkeys(filter(None, map(source_of, sequences)))]


@torch.no_grad()
def _static(encoder: Program, sequences: Sequences) -> Any:
    """The static state of each."""
    digest = encoder.digest()
    if new := [source for source in _sources(sequences) if _static_states.get(source, ("",))[0] != digest]:
        states = torch.cat(Stream(encoder, [Conditioned([], source) for source in new]).logits())
        for source, state in zip(new, states.split([*map(len, new)]), strict=True):
            _static_states[source] = digest, state
    return [_static_states[source][1] for source in filter(None, map(source_of, sequences))]
