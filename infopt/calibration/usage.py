"""How much each routed expert adds to a model, on calibration text."""

import torch
from torch import Tensor

from infopt.calibration.stream import Stream, first_tokens
from infopt.calibration.study import Study
from infopt.ir import Program
from infopt.ir.mixtures import mixtures
from infopt.ir.program import operands

_TOKENS = 8192


def expert_importances(program: Program, study: Study) -> list[Tensor]:
    """For each mixture and expert, the sum over its tokens of its share times the norm of its result.

    That is REAP's measure (Lasby et al., 2025), but summed, not averaged, so that it counts how busy an expert is.
    """

    def measure() -> list[list[float]]:
        stream, found = Stream(program, first_tokens(study.text, _TOKENS)), []
        for mixture in study.context.progress.track(mixtures(program.main), "Weighing experts"):
            nodes = sorted({mixture.choices, mixture.shares, operands(mixture.mix)[0]})
            values = {node: torch.cat(stream.values(node)) for node in nodes}
            choices, shares, results = values[mixture.choices], values[mixture.shares], values[nodes[-1]]
            added = shares.abs() * results.unflatten(1, (shares.shape[1], -1)).norm(dim=2)
            found.append(choices.long().flatten().bincount(added.flatten(), mixture.experts).tolist())
        return found

    return list(map(torch.tensor, study.remember_json("expert importances", measure)))
