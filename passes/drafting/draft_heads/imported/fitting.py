"""Rounds an imported head on what the compiled model gives it, and measures how often it then guesses right."""

import itertools
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, fx

from infopt.calibration.context import Context
from infopt.calibration.stream import first_tokens
from infopt.errors import NumericalError, UsageError
from infopt.ir import FloatWeight, Program, QuantizedWeight, ops
from infopt.ir.analysis import calls, routers, signature
from infopt.ir.ops.experts import fills_tiles
from infopt.ir.ports import graph_features, graph_outputs
from infopt.ir.program import attributes, operands
from infopt.ir.weights.packing import BLOCK
from infopt.ir.weights.rounding import round_to_nearest
from infopt.runtime.executor import MAX_STEP_TOKENS, Span

from ....quantize.gptq import Gptq
from ....quantize.moments import second_moments

_TOKENS, _TOP_K = 8192, 16
_BITS, _STATE_BITS = 4, 8
"""The residual stream has channels far larger than the rest, so a linear that reads it with no norm keeps more."""
_HELD_OUT = 8
"""The last of so many parts of the rows is for measuring."""


@dataclass(frozen=True)
class Sample:
    """A row for each token of the text that has a next one."""

    states: Tensor
    next_ids: Tensor
    positions: Tensor
    answers: Tensor
    """The model's likeliest token after the next one."""
    popularity: Tensor
    """For each token of the vocabulary, how often it was among the model's likeliest."""

    @classmethod
    def of(cls, program: Program, context: Context) -> Self:
        text = [each for each in first_tokens(context.calibration, _TOKENS, MAX_STEP_TOKENS) if each[1:]]
        if sum(len(each) - 1 for each in text) < _HELD_OUT:
            raise UsageError("The calibration data is too short to round a draft head on. Give more, or none.")
        with context.progress.working("Building a model to read text"):
            executor, results = context.compile(program).engine.executor, []
        for ids in context.progress.track(text, "Reading text for the draft head"):
            executor.keep(0, ())
            executor.expect(0, len(ids))
            results.append(executor.step([Span(0, ids, range(len(ids)))], _TOP_K))
        states = np.concatenate([(x.hidden if x.features is None else x.features)[:-1] for x in results])
        top_ids = torch.cat([torch.tensor(each.token_ids)[1:] for each in results])
        return cls(
            states=torch.from_numpy(states),
            next_ids=torch.tensor([*itertools.chain(*(ids[1:] for ids in text))]),
            positions=torch.cat([torch.arange(len(ids) - 1) for ids in text]),
            answers=top_ids[:, 0],
            popularity=top_ids.flatten().bincount(minlength=signature(program).graphs["main"].logits),
        )


def fit(program: Program, graphs: list[str], sample: Sample, vocabulary: Tensor) -> float:
    """Returns the accuracy of the first graph, whose logits stand for `vocabulary`."""
    if (features := graph_features(program.main)) and features.target is ops.linear:
        name = attributes(features)["weight"]
        program.weights[name] = round_to_nearest(FloatWeight(program.weights[name].dense()), _STATE_BITS, BLOCK)
    split = len(sample.states) - len(sample.states) // _HELD_OUT
    guesses = [_quantize(program, program.graphs[name], sample, split).argmax(1) for name in graphs]
    return float((vocabulary[guesses[0]] == sample.answers[split:]).float().mean())


def _quantize(program: Program, graph: fx.Graph, sample: Sample, split: int) -> Tensor:
    """Each linear is rounded on what those before it give for the rows before `split`. Returns the others' logits."""
    inputs = program.inputs(sample.next_ids, sample.positions, sample.positions > 0) | {"states": sample.states}
    values: dict[fx.Node, Any] = {x: inputs.get(str(x.target)) for x in graph.find_nodes(op="placeholder")}
    exact, last_linear = routers(graph), max(graph.find_nodes(op="call_function", target=ops.linear))
    for node in calls(graph):
        if node.target in (ops.linear, ops.expert_linear) and node not in exact:
            _round(program, node, values[operands(node)[0]][:split])
        if node is last_linear:
            values = {x: values[x][split:] for x in operands(node)}
        values[node] = program.evaluate(node, values)
        for spent in (x for x in node.all_input_nodes if max(x.users) is node):
            del values[spent]
    return values[graph_outputs(graph)["logits"]]


def _round(program: Program, node: fx.Node, x: Tensor) -> None:
    given = attributes(node)
    weight = program.weights[name := given["weight"]]
    if isinstance(weight, QuantizedWeight):  # Equal weights are stored once.
        return
    if node.target is ops.linear:
        rounded = Gptq(second_moments([x]), BLOCK).quantize(weight.dense(), _BITS)
    elif fills_tiles(weight, given["experts"]):  # Each expert sees too few tokens to calibrate on.
        rounded = round_to_nearest(weight, _BITS, BLOCK)
    else:
        return
    if not rounded.scales.isfinite().all():
        raise NumericalError(f"The draft head's weight {name} is NaN or too large for float16 scales.")
    program.weights[name] = rounded
