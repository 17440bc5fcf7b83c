"""Asks the installed passes for their choices, and turns those into candidates."""

import json
import math
import platform
from collections.abc import Collection, Sequence

from infopt.calibration.context import Context
from infopt.compile.auto.candidates import Candidate, combine
from infopt.compile.auto.deadline import Deadline
from infopt.compile.auto.probe import Shape, WeightFormat
from infopt.compile.auto.roofline import Roofline, kinds_for
from infopt.compile.pipeline.base import Choice, Limits, Pass
from infopt.errors import NumericalError, UsageError
from infopt.ir import Program
from infopt.ir.outline import Outline
from infopt.support.hashing import content_key
from infopt.support.units import nats

_CHOOSING_SHARE = 0.5
"""After this share of the time no more passes are asked for choices, so that there is time to build candidates."""
_REACH = 3
"""Candidates may be predicted at this many times the budget, since predictions can be too high."""


class SearchSpace:
    def __init__(self, context: Context, deadline: Deadline, max_kl: float | None, machine: str) -> None:
        """`machine` names all that speed depends on here, besides the hardware."""
        self._context, self._deadline, self._machine = context, deadline, machine
        self._max_kl = math.inf if max_kl is None else max_kl
        self.offers: dict[str, Sequence[Choice]] = {}
        self.refusals: dict[str, str] = {}

    def ask(self, kind: type[Pass], program: Program) -> Sequence[Choice]:
        try:
            limits = Limits(_REACH * self._max_kl, self._deadline.minutes_left)
            if not (choices := kind.choices(program, self._context, limits)):
                raise UsageError("It has no choice that leaves the predictions as they are.")
        except (UsageError, NumericalError) as error:
            self.refusals[kind.name] = str(error)
            return ()
        self.offers[kind.name] = choices
        return choices

    def candidates(self, kinds: Sequence[type[Pass]], program: Program) -> list[Candidate]:
        for kind in reversed(kinds):  # The later stages gain most for their loss.
            if self.offers and self._deadline.share_used > _CHOOSING_SHARE:
                self.refusals[kind.name] = "There was no time to weigh it. Allow more minutes."
            else:
                self.ask(kind, program)
        most, base = _REACH * self._max_kl, Outline.of(program)
        offers = [[each for each in self.offers.get(kind.name, ()) if each.kl <= most] for kind in kinds]
        if not (changes := [choice.change for offer in offers for choice in offer]):
            for name, offer in self.offers.items():
                mildest = min(choice.kl for choice in offer)
                self.refusals[name] = f"Predicted: its mildest choice costs a KL of {nats(mildest)}."
            return []
        needed = kinds_for([base, *map(base.after, changes)], any(change.read for change in changes))
        return combine(base, offers, self._roofline(Shape.of(program), needed), most)

    def _roofline(self, shape: Shape, kinds: Collection[WeightFormat]) -> Roofline:
        """It is cached so that a resumed search picks the same candidates, whose results are cached too."""

        def fit() -> bytes:
            with self._context.progress.working("Fitting the cost model"):
                found = Roofline.fit(shape, kinds, self._context.compile)
            return json.dumps([found.step, found.sublayer, {repr(kind): x for kind, x in found.per_weight}]).encode()

        key = content_key(["roofline", platform.node(), self._machine, repr(shape), *sorted(map(repr, kinds))])
        step, sublayer, rates = json.loads(self._context.cache.remember(key, fit))
        return Roofline(step, sublayer, [(kind, rates[repr(kind)]) for kind in kinds])
