"""Finds each layer's routed experts."""

from dataclasses import dataclass

import torch
from torch import fx

from infopt.ir import ops
from infopt.ir.analysis import ancestors
from infopt.ir.program import Program, attributes, operands
from infopt.ir.weights import FloatWeight, WeightName
from infopt.ir.weights.spilling import spilled


@dataclass(frozen=True)
class Mixture:
    stacks: tuple[fx.Node, ...]
    """Its `expert_linear`s, in order."""
    mix: fx.Node

    @property
    def choices(self) -> fx.Node:
        return operands(self.stacks[0])[1]

    @property
    def shares(self) -> fx.Node:
        return operands(self.mix)[1]

    @property
    def experts(self) -> int:
        return attributes(self.stacks[0])["among"]

    def hoist_router(self) -> None:
        """Compute the shares before the experts, so that calibration has them while it works on those."""
        for node in sorted(x for x in ancestors([self.shares]) if x > self.stacks[0]):
            self.stacks[0].prepend(node)

    def subset(self, program: Program, kept: list[int], suffix: str, among: int) -> list[fx.Node]:
        """Insert before each stack of floats one of only the `kept` experts."""
        graph, numbers, found = self.mix.graph, torch.full((self.experts, 1), -1.0), []
        numbers[kept, 0] = torch.arange(float(len(kept)))
        table = program.store(f"{attributes(self.stacks[0])['weight']}.{suffix}.numbers", FloatWeight(numbers))
        with graph.inserting_before(self.stacks[0]):
            choices = graph.call_function(ops.expert_rows, (self.choices,), {"table": table})
        for node in self.stacks:
            name, whole = WeightName(f"{attributes(node)['weight']}.{suffix}"), program.resolve(node)["weight"]
            rows = whole.tensor.unflatten(0, (self.experts, -1))[kept].flatten(0, 1)
            program.weights[name] = spilled(FloatWeight(rows))
            with graph.inserting_before(node):
                given: dict[str, fx.node.Argument] = {"weight": name, "experts": len(kept), "among": among}
                found.append(graph.call_function(ops.expert_linear, (operands(node)[0], choices), given))
        return found


def mixtures(graph: fx.Graph) -> list[Mixture]:
    found, stacks = [], list[fx.Node]()
    for node in graph.nodes:
        if node.target is ops.expert_linear:
            stacks.append(node)
        elif node.target is ops.mix and stacks:
            found.append(Mixture(tuple(stacks), node))
            stacks = []
    return found
