"""Spreads a number of removals over layers that each allow only certain numbers: a multiple-choice knapsack."""

import functools
import operator
from collections.abc import Collection, Sequence

import numpy as np

from infopt.errors import UsageError


def nearest_count(ratio: float, total: int, allowed: Sequence[Collection[int]], name: str, parts: str) -> int:
    """The number nearest to that share of `total` which the layers, each with its `allowed` numbers, can make up."""
    reachable = 1  # Bit n is set if they can make up n.
    for counts in allowed:
        reachable = functools.reduce(operator.or_, (reachable << count for count in counts))
    totals = [count for count, bit in enumerate(reversed(f"{reachable:b}")) if bit == "1"]
    count = min(totals, key=lambda each: abs(each - ratio * total))
    if count == 0 or round(ratio * total) > totals[-1]:
        remedy = f"It can remove {totals[1]:,} to {totals[-1]:,}." if totals[1:] else "No layer has any to spare."
        raise UsageError(
            f"The pass '{name}' cannot meet ratio={ratio:g}, which is {round(ratio * total):,} of the model's "
            f"{total:,} {parts}. {remedy}"
        )
    return count


def cheapest(options: Sequence[Sequence[tuple[int, float]]], count: int) -> list[int]:
    """For each layer, which of its `(removals, harm)` to take so that `count` are removed with the least harm."""
    least, choices = np.where(np.arange(count + 1), np.inf, 0.0), []
    for own in options:
        totals = np.full((len(own), count + 1), np.inf)
        for total, (removals, harm) in zip(totals, own, strict=True):
            total[removals:] = least[: max(count + 1 - removals, 0)] + harm
        least = totals.min(0)
        choices.append(totals.argmin(0))
    taken = []
    for own, choice in zip(reversed(options), reversed(choices), strict=True):
        taken.append(int(choice[count]))
        count -= own[taken[-1]][0]
    return taken[::-1]
