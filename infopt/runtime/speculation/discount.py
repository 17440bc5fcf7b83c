"""Learns how far to trust a tree's later drafts in the present text.

Lists and sums look like long repeats but diverge at every item, while a quotation goes on. The drafters' probabilities
are learned over all text, and adapt too slowly to tell the two apart.
"""

from collections.abc import Sequence

_USUAL, _LEAST = 0.93, 0.6
_CAUTION = 15
"""Damps the update. A tree whose expected tokens change this fast with the factor moves it half way to a fit."""
_FADING = 0.01
"""Each step takes the factor this much back toward the usual, since a low one stops the trials that would raise it."""


class Discount:
    def __init__(self) -> None:
        self.factor = _USUAL
        """What a draft's probability is multiplied by, for each likelier draft in its tree."""

    def learn(self, probabilities: Sequence[float], accepted: int) -> None:
        """From a verified tree: its drafts' probabilities, and how many of them the model took."""
        terms = [each * self.factor**rank for rank, each in enumerate(sorted(probabilities, reverse=True))]
        slope = sum(rank * term for rank, term in enumerate(terms))
        change = (accepted - sum(terms)) * slope / (slope**2 + _CAUTION**2)
        self.factor = min(max(self.factor + change + _FADING * (_USUAL - self.factor), _LEAST), 1)
