"""Writes what routers and experts compute. An index is a view like any other, of whole numbers."""

import functools

import torch

from infopt.capture.arithmetic import Arithmetic
from infopt.capture.terms import NoCanonicalForm, Term
from infopt.capture.views import View, Views, join, split, tokens_along
from infopt.ir import ops
from infopt.ir.ops.spec import Op


class RoutingWriter:
    """Each method works along the last axis."""

    def __init__(self, views: Views, math: Arithmetic) -> None:
        self._views, self._math = views, math

    def top_k(self, x: View, k: int) -> tuple[View, View]:
        """The values, and their places."""
        places = self._views.along_rows(ops.top_k, x, k=k, size=x.shape[-1])
        return self.take(x, places), places

    def take(self, x: View, places: View) -> View:
        if x.shape[:-1] != places.shape[:-1]:
            raise NoCanonicalForm("gathers from only some rows")
        return self._emit(ops.take, x, places, size=x.shape[-1]).view(places.shape)

    def marks(self, places: View, size: int) -> View:
        """`size` columns, each 1 if it is among the `places` and otherwise 0."""
        math, tokens = self._math, split(places)[1]
        numbers = join(self._views.table("numbers", torch.arange(size)[None]), tokens)
        distances = (math.apply(ops.composites.absolute, math.sub(place, numbers)) for place in places.split(1, -1))
        nearest = functools.reduce(functools.partial(math.apply, ops.composites.minimum), distances)
        return math.apply(ops.select, nearest, 0.0, 1.0)

    def rows(self, table: Term, choices: View) -> View:
        matrix = self._views.store(table.parameter, table.value().reshape(table.shape[0], -1))
        return self._emit(ops.expert_rows, choices, table=matrix).view(*choices.shape, *table.shape[1:])

    def expert_linear(self, x: View, choices: View, stack: Term) -> View:
        views, experts = self._views, stack.shape[0]
        weight = views.store_integers(stack) or views.store(stack.parameter, stack.value().flatten(0, 1))
        results = self._emit(ops.expert_linear, x, choices, weight=weight, experts=experts, among=experts)
        return results.view(*choices.shape, -1)

    def mix(self, x: View, shares: View) -> View:
        return self._emit(ops.mix, x, shares)

    def _emit(self, op: Op, *inputs: View, **given: object) -> View:
        """The result is `[tokens, width]`, so the tokens must come first in each input."""
        parts = [split(x) for x in inputs]
        if any(x.shape[: -tokens.ndim].numel() > 1 for x, (_, tokens) in zip(inputs, parts, strict=True)):
            raise NoCanonicalForm("does not take the tokens along its first axis")
        node = self._views.emit(op, *(self._views.gather(columns) for columns, _ in parts), **given)
        return join(self._views.columns(node), tokens_along(-2))
