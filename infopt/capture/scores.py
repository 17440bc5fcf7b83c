"""Recognizes attention that a model spells out: a matmul, scales, biases and masks, a softmax and another matmul."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from infopt.capture.terms import Term, scalar

_ROWS = 32
HIDDEN = -1e3
"""A bias this far below that of a token's own key is a mask. ALiBi's is steady, and is told from one by that."""


@dataclass(frozen=True)
class Scores:
    """`query @ key * scale + bias`."""

    query: Term
    key: Term
    scale: float
    bias: Tensor
    """`[heads, queries, keys]`, for the `sampled_queries`."""

    @property
    def slopes(self) -> Tensor:
        """For each head, how much lower the bias is for the key before a token's own."""
        return self.bias[:, 1, 1] - self.bias[:, 1, 0]

    def seen(self) -> Tensor | None:
        """`[queries, keys]`, or None unless the bias is just the slopes and a mask that all heads share."""
        queries, keys = sampled_queries(self.bias.shape[2]), torch.arange(self.bias.shape[2])
        own = self.bias[:, torch.arange(len(queries)), queries]
        rest = self.bias - own[..., None] - self.slopes[:, None, None] * (keys - queries[:, None])
        seen = rest > HIDDEN
        return seen[0] if (seen == seen[0]).all() and rest[seen].abs().max() < 1e-5 * len(keys) else None


def sampled_queries(tokens: int) -> Tensor:
    """The first two, and others up to the last."""
    return torch.cat([torch.arange(2), torch.linspace(1, tokens - 1, _ROWS).long()]).unique()


def match_attention(term: Term) -> tuple[Scores, Term] | None:
    """The scores and the values of `softmax(scores) @ values`."""
    if term.op not in ("matmul", "bmm") or "ids" not in term.second.sources:
        return None
    weights = term.first
    while weights.op == "reshape":
        weights = weights.first
    is_softmax = weights.op in ("softmax", "_softmax") and weights.second in (-1, len(weights.shape) - 1)
    scores = _scores(weights.first) if is_softmax and weights.shape[-1] == weights.shape[-2] else None
    return (scores, term.second) if scores else None


def _scores(term: Any) -> Scores | None:
    def sampled(known: Any) -> Tensor:
        value = torch.as_tensor(known.value() if isinstance(known, Term) else known).expand(term.shape)
        return value[..., sampled_queries(term.shape[-1]), :].flatten(0, -3)

    if not _is_unknown(term):
        return None
    match term:
        case Term("matmul" | "bmm", query, key):
            return Scores(query, key, 1.0, sampled(0.0))
        case Term("baddbmm", bias, query, key) if not _is_unknown(bias):
            beta = term.kwargs.get("beta", 1)
            return Scores(query, key, term.kwargs.get("alpha", 1), sampled(bias) * beta if beta else sampled(0.0))
        case Term("reshape", x) if x.shape[-2:] == term.shape[-2:]:
            return _scores(x)
        case Term("mul" | "div" as op, x, y) if (number := scalar(y)) and (found := _scores(x)):
            factor = number if op == "mul" else 1 / number
            return replace(found, scale=found.scale * factor, bias=found.bias * factor)
        case Term("add", x, y) if _is_unknown(x) != _is_unknown(y):
            x, y = (x, y) if _is_unknown(x) else (y, x)
            return (found := _scores(x)) and replace(found, bias=found.bias + sampled(y))
        case Term("masked_fill", x, hidden, fill) if not _is_unknown(hidden) and (scalar(fill) or 0) < HIDDEN:
            return (found := _scores(x)) and replace(found, bias=found.bias.masked_fill(sampled(hidden), -torch.inf))
        case Term("where", seen, x, fill) if not _is_unknown(seen) and (scalar(fill) or 0) < HIDDEN:
            return (found := _scores(x)) and replace(found, bias=found.bias.masked_fill(~sampled(seen), -torch.inf))
        case Term("max" | "maximum" | "clamp" | "clamp_min", x, least, None) if (scalar(least) or 0) < -1e30:
            return _scores(x)
    return None


def _is_unknown(argument: Any) -> bool:
    return isinstance(argument, Term) and "ids" in argument.sources
