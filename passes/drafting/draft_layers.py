"""A model without some of its sublayers often picks the same token, and sooner, so it can draft for itself.

This adds such a graph (Draft & Verify, Zhang et al., 2024; SWIFT, Xia et al., 2025). It has no matrices of its own,
and it attends to the main graph's cache, so it never has a prompt to read.
"""

import copy
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from infopt.calibration.context import Context, Record
from infopt.calibration.study import Study
from infopt.compile.pipeline.base import Choice, Limits, Pass, Stage
from infopt.errors import UsageError
from infopt.ir import FloatWeight, Program, Sublayer, WeightName, ops, sublayers, widths
from infopt.ir.analysis import bytes_per_step, bytes_read
from infopt.ir.outline import Change
from infopt.ir.ports import set_features
from infopt.ir.program import attributes
from infopt.ir.verifier import recurrent_states
from infopt.runtime.speculation.layers import LAYERS

from ..structure.pruning import forecast
from ..structure.pruning.search import check_ratio, count_for, search

_MOST_KL = 0.2


class DraftLayers(Pass):
    """Draft tokens for speculation with the model's own layers, less some. The output is unchanged."""

    name = "draft-layers"
    stage = Stage.DRAFTING

    ratio: float = Field(default=0.4, gt=0, lt=1)
    """The share of the sublayers that a draft skips."""

    def check(self, program: Program) -> None:
        if recurrent_states(program):
            raise UsageError(
                f"The pass '{self.name}' does not apply to recurrent layers, whose state a draft that skips some could "
                "not share. Use draft-heads."
            )
        check_ratio(self.ratio, program, self.name)

    def foresee(self, program: Program) -> Change:
        width = widths(program, program.main)[sublayers(program.main)[0].join]
        return Change(added_bytes=4 * width * (1 + count_for(self.ratio, program)), calibrates=True)

    @classmethod
    def choices(cls, program: Program, context: Context, limits: Limits) -> list[Choice]:
        """A draft must cost well under a step, and still be right most of the time."""
        cls().check(program)
        if not limits.kl:
            raise UsageError("It is weighed only along with the lossy passes, whose estimates it shares.")
        sensitivities = sorted(each.whole for each in forecast.sensitivities(context.original, context).values())
        if (kl := sum(sensitivities[: count_for(cls().ratio, context.original)])) > _MOST_KL:
            raise UsageError(f"Predicted: a draft would be at a KL of {kl:.2f}, and wrong too often to pay.")
        return [Choice(cls(), 0, cls().foresee(program))]

    def run(self, program: Program, context: Context) -> Record:
        def size(sublayer: Sublayer) -> int:
            return sum(read[attributes(node)["weight"]] for node in sublayer.matrices)

        def choose() -> dict[str, list[float]]:
            return {each.name: mean.tolist() for each, mean in search(program, count, size, True, study).items()}

        count, study, read = count_for(self.ratio, program), Study(program, context), bytes_read(program, program.main)
        means = study.remember_json((self.name, count), choose)
        graph = program.graphs[LAYERS] = copy.deepcopy(program.main)
        set_features(graph, None)
        skipped = [each for each in sublayers(graph) if each.name in means]
        for sublayer in skipped:
            _stand_in(program, sublayer, torch.tensor(means[sublayer.name]))
        program.prune()
        names = {each.linears[-1].name: each.name for each in sublayers(context.original.main)}
        share = bytes_per_step(program, graph) / bytes_per_step(program, program.main)
        return {"skipped": [names[each.linears[-1].name] for each in skipped], "bytes_read": round(share, 3)}


def _stand_in(program: Program, sublayer: Sublayer, mean: Tensor) -> None:
    """Have the sublayer give its mean for every token. A norm with a gain of zero gives just its bias."""
    end, names = sublayer.nodes[-1], (WeightName("draft_layers.zeros"), WeightName(f"draft_layers.{sublayer.name}"))
    program.weights |= {str(names[0]): FloatWeight(torch.zeros_like(mean)), str(names[1]): FloatWeight(mean)}
    given: dict[str, Any] = {"kind": "rms", "size": len(mean), "eps": 1.0, "weight": names[0], "bias": names[1]}
    with end.graph.inserting_before(end):
        end.replace_all_uses_with(end.graph.call_function(ops.norm, (sublayer.source,), given))
