"""Writes attention over the least cache that will do: grouped, shared with an earlier layer, or latent."""

from typing import Any

import torch
from torch import Tensor, fx

from infopt.capture.rotary import with_rotary
from infopt.capture.terms import NoCanonicalForm
from infopt.capture.views import View, Views, join, split, tokens_along
from infopt.ir import FloatWeight, ops
from infopt.ir.program import attributes, operands

_TOKENS = tokens_along(-2)


class AttentionWriter:
    """Within it, a view is kept as its columns, `[heads, head_size]`."""

    def __init__(self, views: Views) -> None:
        self._views = views
        self._caches: dict[tuple[fx.Node, fx.Node], int] = {}
        self.nodes: list[fx.Node] = []
        """In the order of the model's calls."""

    def write(self, query: View, key: View, value: View, **given: Any) -> View:
        """Each is `[heads, tokens, head_size]`, like the result."""
        queries, keys, values = map(_columns, (query, key, value))
        if (mixed := self._latent(queries, keys, values, given)) is None:
            group = _repeats(torch.cat([keys, values], 1))
            keys, values, size = keys[::group], values[::group], values.shape[1]
            width = max(size, keys.shape[1])
            queries, keys, values = (self._padded(x, width) for x in (queries, keys, values))
            mixed = self._attend(queries, keys, values, given)[:, :size]
        return join(mixed[:, None], _TOKENS)

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor | None, given: dict[str, Any]) -> Tensor:
        """With no `values`, the keys serve as both."""
        views, (queries, keys) = self._views, map(self._computed, (queries, keys))
        order = keys[0].argsort()  # A dot product is the same in any order, so the keys stay as they lie.
        query, key = views.gather(queries[:, order]), views.gather(keys[:, order])
        value = key if values is None else views.gather(self._computed(values))
        layer = self._caches.setdefault((key, value), len(self._caches))
        sizes = {"layer": layer, "heads": len(queries), "kv_heads": len(keys)}
        plain = {"window": None, "softcap": None, "cache": "float32"}  # The window is set once the mask has been read.
        self.nodes.append(views.emit(ops.attention, query, key, value, views.positions, **sizes, **plain | given))
        mixed = views.columns(self.nodes[-1]).view(queries.shape)
        return mixed[:, order.argsort()] if values is None else mixed

    def _latent(self, queries: Tensor, keys: Tensor, values: Tensor, given: dict[str, Any]) -> Tensor | None:
        """For keys and values that one linear expands from a narrow value (DeepSeek-V2, 2024).

        That value is cached instead. The linear's part for the keys moves to the queries, and the rest to the results.
        """
        views, is_shared = self._views, (keys == keys[0]).all(0)
        if is_shared.all() or not is_shared.any():
            return None
        expanded = torch.cat([keys[:, ~is_shared], values], 1)
        (linear, _, outputs), *others = views.owners(expanded)
        if others or getattr(linear, "target", None) is not ops.linear or attributes(linear)["bias"]:
            return None
        name, latent = attributes(linear)["weight"], views.columns(operands(linear)[0])
        weight = views.program.weights[name]
        matrix = weight.tensor if isinstance(weight, FloatWeight) else weight.dense()
        to_keys, to_values = matrix[outputs.view(expanded.shape)].tensor_split([-values.shape[1]], 1)
        absorbed = self._by_head(queries[:, ~is_shared], f"{name}.keys", to_keys)
        cached = torch.cat([latent, keys[0, is_shared]])[None]
        mixed = self._attend(torch.cat([absorbed, queries[:, is_shared]], 1), cached, None, given)
        return self._by_head(mixed[:, : len(latent)], f"{name}.values", to_values.transpose(1, 2))

    def _by_head(self, columns: Tensor, name: str, matrices: Tensor) -> Tensor:
        views = self._views
        node = views.emit(ops.block_linear, views.gather(columns), weight=views.store(name, matrices.contiguous()))
        return views.columns(node).view(len(columns), -1)

    def _computed(self, columns: Tensor) -> Tensor:
        return _columns(with_rotary(self._views, join(columns[:, None], _TOKENS)))

    def _padded(self, columns: Tensor, width: int) -> Tensor:
        if not (spare := width - columns.shape[1]):
            return columns
        zeros = self._views.table("zeros", torch.zeros(1, spare))
        return torch.cat([self._computed(columns), zeros.expand(len(columns), -1)], 1)


def _columns(view: View) -> Tensor:
    columns, tokens = split(view)
    if tokens.shape != _TOKENS.shape:
        raise NoCanonicalForm("attends along another axis than the tokens'")
    return columns[:, 0]


def _repeats(heads: Tensor) -> int:
    """How many times in a row each head is repeated."""
    counts = heads.unique_consecutive(dim=0, return_counts=True)[1]
    return int(counts[0]) if (counts == counts[0]).all() else 1
