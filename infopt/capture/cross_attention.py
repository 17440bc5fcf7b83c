"""Writes a decoder's cross-attention, and gathers the weights by which its encoder makes the keys and values."""

from typing import Any

import torch
from torch import Tensor, fx

from infopt.capture.arithmetic import Arithmetic
from infopt.capture.terms import LAYOUT_OPS, NoCanonicalForm, Term
from infopt.capture.views import View, Views, join, split, tokens_along
from infopt.ir import ops


class CrossAttentionWriter:
    """The keys' bias is left out, since a softmax ignores it. That of the values is added to the result."""

    def __init__(self, views: Views, math: Arithmetic) -> None:
        self._views, self._math = views, math
        self._nodes: list[fx.Node] = []
        self._keys: list[Tensor] = []
        self._values: list[Tensor] = []
        self._heads = 0

    def write(self, query: View, key: Term, value: Term, scale: float) -> View:
        """The query is `[heads, tokens, head_size]`, and the result `[tokens, width]`."""
        views, (keys, _), (values, bias) = self._views, _projection(key), _projection(value)
        if not len(keys) == len(values) == query.shape[0] * query.shape[2]:
            raise NoCanonicalForm("shares keys or values among its heads")
        given: dict[str, Any] = {"heads": len(query), "first_head": self._heads, "scale": scale, "cache": "float32"}
        self._heads += len(query)
        inputs = views.gather(split(query)[0]), views.positions, views.input("static")
        self._nodes.append(views.emit(ops.cross_attention, *inputs, **given, all_heads=self._heads))
        self._keys.append(keys)
        self._values.append(values)
        mixed = join(views.columns(self._nodes[-1]), tokens_along(-2))
        return self._math.add(mixed, bias) if bias else mixed

    def finish(self) -> Tensor | None:
        """The matrix that makes the static state of an encoder's last hidden states, if there is any such state."""
        for node in self._nodes:
            node.update_kwarg("all_heads", self._heads)
        return torch.cat([*self._keys, *self._values]) if self._nodes else None


def _projection(term: Term) -> tuple[Tensor, Term | None]:
    while term.op in LAYOUT_OPS and isinstance(term.first, Term):
        term = term.first
    match term:
        case Term("linear", Term("placeholder"), weight, bias) if weight.is_constant:
            return weight.value(), bias
    raise NoCanonicalForm("has keys or values that are not one linear away from the encoder's output")
