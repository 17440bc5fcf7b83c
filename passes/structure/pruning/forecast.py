"""What removals should cost and save, for a search. One backward pass serves every pass that removes something."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from math import prod

from infopt.calibration.context import Context
from infopt.calibration.study import Study
from infopt.ir import Program, Sublayer, ops, sublayers, widths
from infopt.ir.outline import Change, Role, roles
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

    def compute() -> list[tuple[float, list[float]]]:
        width = widths(program, program.main)
        sizes = {each.nodes[-1]: width[each.join] for each in everything}
        inner = {each: inner_value(each) for each in everything if each.kind in ("attn", "mlp")}
        for each, value in inner.items():
            heads = [attributes(node)["heads"] for node in each.nodes if node.target is ops.attention]
            sizes[value] = width[value] // heads[0] if heads and width[value] % heads[0] == 0 else 1
        found = {node: each.sensitivities.tolist() for node, each in estimate(program, sizes, True, study).items()}
        return [(found[each.nodes[-1]][0], found[inner[each]] if each in inner else []) for each in everything]

    found = study.remember_json("sublayer sensitivities", compute)
    return {each: Sensitivity(*own) for each, own in zip(everything, found, strict=True)}


def without(program: Program, removed: Collection[Sublayer]) -> Change:
    everything = sublayers(program.main)
    totals, gone = (_weights(program, some) for some in (everything, removed))
    kept = {role: 1 - gone[role] / total for role, total in totals.items()}
    left = 1 - len(removed) / len(everything)
    return Change(kept=kept, sublayers_kept=left, cache_kept=kept.get("attn", 1), calibrates=True)


def weight_count(program: Program, sublayer: Sublayer) -> int:
    return sum(prod(program.resolve(node)["weight"].shape) for node in sublayer.matrices)


def _weights(program: Program, some: Collection[Sublayer]) -> Counter[Role]:
    counts, known = Counter[Role](), roles(program)
    for name in (attributes(node)["weight"] for each in some for node in each.matrices):
        counts[known[name]] += prod(program.weights[name].shape)
    return counts
