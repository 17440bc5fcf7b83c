"""A model without some of its sublayers often picks the same token, and sooner, so it can draft for itself.

This adds such a graph (Draft & Verify, Zhang et al., 2024; SWIFT, Xia et al., 2025). It has no matrices of its own,
and it attends to the main graph's cache, so it never has a prompt to read.
"""

import copy
from pathlib import Path

import torch
from pydantic import Field
from torch import Tensor, fx

from infopt.ir import FloatWeight, Program, Sublayer, WeightName, ops, sublayers
from infopt.ir.analysis import bytes_per_step
from infopt.ir.program import attributes, operands
from infopt.pipeline.base import Context, Pass, Record, Stage
from infopt.pipeline.learning import Study
from infopt.runtime.speculation.layers import LAYERS

from .pruning.search import count_for, search
from .pruning.surgery import remove_sublayers


class DraftLayers(Pass):
    """Draft tokens for speculation with the model's own layers, less some. The output is unchanged."""

    name = "draft-layers"
    stage = Stage.DRAFTING

    ratio: float = Field(0.4, gt=0, lt=1)
    """The share of the sublayers that a draft skips."""

    def check(self, program: Program) -> None:
        count_for(self.ratio, program, self.name)

    def run(self, program: Program, context: Context) -> Record:
        def size(sublayer: Sublayer) -> int:
            return sum(program.resolve(node)["weight"].nbytes for node in sublayer.linears)

        def choose() -> dict[str, list[float]]:
            return {each.name: mean.tolist() for each, mean in search(program, count, size, True, study).items()}

        count = count_for(self.ratio, program, self.name)
        study = Study(program, context, Path(__file__).parent / "pruning")
        means = study.remember_json((self.name, count), choose)
        graph = program.graphs[LAYERS] = copy.deepcopy(program.main)
        skipped = [each for each in sublayers(graph) if each.name in means]
        for sublayer in skipped:
            for survivor in remove_sublayers(graph, [sublayer]):
                _add_to(program, survivor, torch.tensor(means[sublayer.name]))
        program.prune()
        share = bytes_per_step(program, graph) / bytes_per_step(program, program.main)
        return {"skipped": [each.name for each in skipped], "bytes_read": round(share, 3)}


def _add_to(program: Program, stream: fx.Node, mean: Tensor) -> None:
    """Through the bias of the sublayer that last wrote to the stream. Where there is none, the draft does without."""
    writer = max(operands(stream)) if stream.target is ops.add else stream
    if writer.target in (ops.linear, ops.norm) and len(writer.users) == 1:
        old, name = attributes(writer)["bias"], WeightName(f"draft_layers.{writer.name}.bias")
        program.weights[name] = FloatWeight(mean + program.weights[old].dense() if old else mean)
        writer.update_kwarg("bias", name)
