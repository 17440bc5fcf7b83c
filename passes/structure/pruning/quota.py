"""Spreads a number of removals over layers that each allow only certain numbers: a multiple-choice knapsack."""

import functools
import operator
from collections.abc import Collection, Sequence

import numpy as np


def reachable(allowed: Sequence[Collection[int]]) -> list[int]:
    """The numbers that the layers can make up, each from its `allowed` ones, in rising order."""
    bits = 1  # Bit n is set if they can make up n.
    for counts in allowed:
        bits = functools.reduce(operator.or_, (bits << count for count in counts))
    return [count for count, bit in enumerate(reversed(f"{bits:b}")) if bit == "1"]


def cheapest(options: Sequence[Sequence[tuple[int, float]]], count: int) -> list[int]:
    """For each layer, which of its `(removals, cost)` to take so that `count` are removed at the least cost."""
    least, choices = np.where(np.arange(count + 1), np.inf, 0.0), []
    for own in options:
        totals = np.full((len(own), count + 1), np.inf)
        for total, (removals, cost) in zip(totals, own, strict=True):
            total[removals:] = least[: max(count + 1 - removals, 0)] + cost
        least = totals.min(0)
        choices.append(totals.argmin(0))
    taken = []
    for own, choice in zip(reversed(options), reversed(choices), strict=True):
        taken.append(int(choice[count]))
        count -= own[taken[-1]][0]
    return taken[::-1]
