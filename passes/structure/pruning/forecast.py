"""What removals should cost and save, for a search. One backward pass serves every pass that removes something."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from math import prod

from torch import fx

from infopt.calibration.context import Context
from infopt.calibration.study import Study
from infopt.ir import Program, Sublayer, ops, sublayers
from infopt.ir.outline import Change, Role
from infopt.ir.program import attributes

from .importance import estimate
from .surgery import inner_value

RATIOS = (0.02, 0.05, 0.1, 0.2, 0.3)


@dataclass(frozen=True)
class Sensitivity:
    """The KL divergence of removing a sublayer, and each of its heads or neurons, with their means left in place."""

    whole: float
    parts: list[float]


def sensitivities(program: Program, context: Context) -> dict[Sublayer, Sensitivity]:
    everything, study = sublayers(program.main), Study(program, context)

    def compute() -> list[list[float]]:
        sizes: dict[fx.Node, int] = {}
        for each in everything:
            width, inner = program.resolve(each.linears[-1])["weight"].shape
            heads = [attributes(node)["heads"] for node in each.nodes if node.target is ops.attention]
            sizes |= {each.nodes[-1]: width, inner_value(each): inner // heads[0] if heads else 1}
        return [found.sensitivities.tolist() for found in estimate(program, sizes, True, study).values()]

    found = study.remember_json("forecast", compute)
    return {
        each: Sensitivity(whole[0], parts)
        for each, whole, parts in zip(everything, found[::2], found[1::2], strict=True)
    }


def without(program: Program, removed: Collection[Sublayer]) -> Change:
    everything = sublayers(program.main)
    totals, gone = (_weights(program, some) for some in (everything, removed))
    kept = {role: 1 - gone[role] / total for role, total in totals.items()}
    left = 1 - len(removed) / len(everything)
    return Change(kept=kept, sublayers_kept=left, cache_kept=kept["attn"], calibrates=True)


def weight_count(program: Program, sublayer: Sublayer) -> int:
    return sum(prod(program.resolve(node)["weight"].shape) for node in sublayer.linears)


def _weights(program: Program, some: Collection[Sublayer]) -> Counter[Role]:
    return sum((Counter[Role]({each.kind: weight_count(program, each)}) for each in some), Counter[Role]())
