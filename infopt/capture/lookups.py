"""Values that depend on a token's id alone, or on its position alone. Each becomes a lookup in a table."""

from typing import Any

import torch
from torch import Tensor

from infopt.capture.export import TOKENS
from infopt.capture.terms import LAYOUT_OPS, NoCanonicalForm, Term
from infopt.capture.views import View, Views, join, tokens_along
from infopt.ir import ops

_PAST_THE_TABLE = 1024
"""So many ids past a table's end are tried, to see what the model does with them."""


class Lookups:
    def __init__(self, views: Views) -> None:
        self._views = views
        self.counts_tokens = False
        """Whether any came from the model's own numbering of the tokens, rather than from the positions given."""

    def embedding(self, term: Term) -> View | None:
        """None if the row is not simply the id, or the position plus an offset."""
        views, table, index = self._views, term.first, term.second
        if torch.Size(index.shape).numel() != TOKENS:
            return None
        rows, context = table.shape[0], views.program.max_context
        given: dict[str, Any] = {"offset": 0}
        source = views.ids if "ids" in index.sources else views.positions
        if "token_types" in index.sources and index.op == "placeholder":
            source, given["default_row"] = views.input("token_types"), 0
        elif "ids" in index.sources:
            given |= _past_the_table(index, rows)
        else:
            numbers = index.value().flatten() if index.is_constant else _for_each(index, context).flatten()
            if (numbers.diff() != 1).any():
                return None
            given["offset"] = int(numbers[0])
            self.counts_tokens |= index.sources != {"positions"}
            if rows < context + given["offset"]:
                raise NoCanonicalForm(f"has fewer than {context} positions")
        stored = views.store_integers(table) or views.store(table.parameter, table.value())
        node = views.emit(ops.embedding, source, table=stored, **given)
        return join(views.columns(node), tokens_along(-2)).reshape(term.shape)

    def of_positions(self, term: Term) -> View:
        """For a constant too."""
        if term.op in LAYOUT_OPS and term.op != "expand" and not _has_token_axis(term):
            raise NoCanonicalForm("has a constant where a token's numbers belong")
        inner = term
        while inner.op in ("reshape", "unsqueeze") and _has_token_axis(inner.first):
            inner = inner.first
        if inner.op == "embedding" and inner.first.is_constant and (view := self.embedding(inner)) is not None:
            return view.reshape(term.shape)
        if not _has_token_axis(term):
            raise NoCanonicalForm("mixes tokens")
        axis = term.shape.index(TOKENS)
        if term.is_constant:
            rows = term.value().movedim(axis, 0)
            if (rows != rows[:1]).any():
                raise NoCanonicalForm("differs from token to token, and is not made from their positions")
        else:
            rows = _for_each(term, self._views.program.max_context)
        self.counts_tokens |= "count" in term.sources
        return join(self._views.table(term.parameter, rows).unsqueeze(axis), tokens_along(axis - len(term.shape)))


def _has_token_axis(term: Term) -> bool:
    return isinstance(term.node.meta.get("val"), Tensor) and term.shape.count(TOKENS) == 1


def _for_each(term: Term, count: int) -> Tensor:
    """A term's result for each of the first ids or positions, along a first axis."""
    inputs = torch.arange(count + -count % TOKENS).clamp(max=count - 1).view(-1, TOKENS)
    try:
        results = torch.vmap(term.value_at)(inputs)
    except (RuntimeError, IndexError) as error:
        raise NoCanonicalForm(f"cannot be computed for each of {count} positions or ids") from error
    return results.movedim(1 + term.shape.index(TOKENS), 1).flatten(0, 1)[:count]


def _past_the_table(index: Term, rows: int) -> dict[str, int]:
    if index.sources != {"ids"} or index.node.meta["val"].is_floating_point():
        raise NoCanonicalForm("looks up something other than a token's id")
    if not _is_computed_from_ids(index):
        raise NoCanonicalForm("looks up a number that the model has computed")
    found = _for_each(index, rows + _PAST_THE_TABLE).flatten()
    if torch.equal(found, torch.arange(len(found))):
        return {}
    if not torch.equal(found[:rows], torch.arange(rows)) or (found[rows:] != found[rows]).any():
        raise NoCanonicalForm("looks up something other than a token's id")
    return {"default_row": int(found[rows])}


def _is_computed_from_ids(term: Any) -> bool:
    """By integer arithmetic alone."""
    if not isinstance(term, Term) or term.is_constant:
        return True
    result = term.node.meta["val"]
    return isinstance(result, Tensor) and not result.is_floating_point() and all(map(_is_computed_from_ids, term.args))
