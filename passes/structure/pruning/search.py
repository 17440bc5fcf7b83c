"""Chooses the sublayers that a model misses least, by measuring the KL divergence without them.

Errors do not add up (EvoPress, Sieberling et al., 2024), so the choice is made in rounds, and each measures its
candidates on top of what is already gone. A measurement takes up to a forward pass, so `importance` names the few that
are worth one.
"""

import statistics
from collections.abc import Callable

from torch import Tensor

from infopt.calibration.divergence import Reference
from infopt.calibration.stream import Stream, first_tokens
from infopt.calibration.study import Study
from infopt.errors import UsageError
from infopt.ir import Program, Sublayer, sublayers, widths

from .importance import estimate

_MOST_ROUNDS, _RUNNERS_UP = 6, 3
"""A round measures its share of the sublayers to be chosen, and this many more."""
_TOKENS, _SEQUENCE_TOKENS = 1536, 192


def check_ratio(ratio: float, program: Program, name: str) -> None:
    """One attention or recurrent sublayer must stay, or no token would see another."""
    total = len(sublayers(program.main))
    if not 0 < (count := round(ratio * total)) < total:
        raise UsageError(
            f"The pass '{name}' cannot meet ratio={ratio:g}, which is {count} of the model's {total} sublayers. "
            f"It can skip 1 to {total - 1}."
        )


def count_for(ratio: float, program: Program) -> int:
    """How many sublayers that is, or the nearest number possible if an earlier pass has left too few."""
    total = len(sublayers(program.main))
    return min(max(round(ratio * total), 1), total - 1)


def search(
    program: Program, count: int, saving: Callable[[Sublayer], float], keep_means: bool, study: Study
) -> dict[Sublayer, Tensor]:
    """Those that do least harm for their `saving`, each with what stands in for it: its mean result, or zeros."""
    left, text = sublayers(program.main), first_tokens(study.text, _TOKENS, _SEQUENCE_TOKENS)
    width = widths(program, program.main)[left[0].join]
    estimates = estimate(program, {each.nodes[-1]: width for each in left}, keep_means, study)
    guessed = {each: float(estimates[each.nodes[-1]].sensitivities) + 1e-12 for each in left}
    stand_ins = {each: estimates[each.nodes[-1]].remainder for each in left}
    reference, measured, chosen = Reference(program, text), dict[Sublayer, float](), dict[Sublayer, Tensor]()

    def measure(candidates: list[Sublayer]) -> dict[Sublayer, float]:
        """What each adds to the divergence. They share the work that lies before them."""
        stream, totals = Stream(program, text), {}
        for each, stand_in in chosen.items():
            stream.bypass(each, stand_in)
        for each in sorted(candidates, key=lambda each: each.source):
            stream.values(each.source)
            (trial := stream.fork()).bypass(each, stand_ins[each])
            totals[each] = reference.divergence(trial)
        so_far = reference.divergence(stream)
        return {each: total - so_far for each, total in totals.items()}

    for rounds in study.context.progress.track(range(min(count, _MOST_ROUNDS), 0, -1), "Choosing sublayers"):
        share = (count - len(chosen)) // rounds
        correction = max(statistics.median([measured[each] / guessed[each] for each in measured] or [1]), 0.1)
        ranked = sorted(left, key=lambda each: measured.get(each, correction * guessed[each]) / saving(each))
        last_mixer = next(each for each in reversed(ranked) if each.mixes_tokens)
        fresh = measure([each for each in ranked if each is not last_mixer][: share + _RUNNERS_UP])
        measured |= fresh
        for each in sorted(fresh, key=lambda each: fresh[each] / saving(each))[:share]:
            chosen[each] = stand_ins[each]
            left.remove(each)
    return chosen
