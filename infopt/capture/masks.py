"""Reads each layer's window from its attention mask, and refuses masks that are not causal, windowed or chunked.

transformers defines a mask as a function of a query's and a key's position. A run of two tokens collects those
functions, and each is then evaluated across the whole context, which no run of the model could afford. Attention that
is spelled out has only a tensor for a mask, so that model is traced again at the context's length.
"""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function, sdpa_mask

from infopt.capture.export import MaskStandIn, export_with
from infopt.capture.float_model import FloatModel
from infopt.capture.scores import Scores, match_attention, sampled_queries
from infopt.capture.terms import terms
from infopt.errors import UnsupportedModelError, first_line
from infopt.ir.signature import Window

_BANDS, _BAND_WIDTH = 8, 32
"""So many runs of queries are compared with every key, and as many runs of keys with every query."""


@dataclass(frozen=True, eq=False)
class _Mask(MaskStandIn):
    function: Callable[..., Tensor]
    use_vmap: bool

    def block(self, queries: range, keys: range) -> Tensor:
        """Whether each query sees each key."""
        sizes = {"q_length": len(queries), "kv_length": len(keys), "q_offset": queries.start, "kv_offset": keys.start}
        return sdpa_mask(1, mask_function=self.function, use_vmap=self.use_vmap, allow_is_causal_skip=False, **sizes)[
            0, 0
        ]


_collected: ContextVar[list[tuple[_Mask, Tensor | None]]] = ContextVar("masks")


def _make_mask(*, mask_function: Callable[..., Tensor], use_vmap: bool = False, **_: Any) -> _Mask:
    return _Mask(mask_function, use_vmap)


def _collect(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: _Mask, **options: Any
) -> tuple[Tensor, None]:
    if key.shape[2] == query.shape[2]:  # Otherwise it is cross-attention.
        _collected.get().append((attention_mask, options.get("position_bias")))
    return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3]), None


AttentionInterface.register("infopt_masks", _collect)
AttentionMaskInterface.register("infopt_masks", _make_mask)


def attention_windows(model: FloatModel, is_spelled_out: bool) -> list[Window]:
    """For each attention, in the order that they run."""
    try:
        return _traced_windows(model) if is_spelled_out else _registered_windows(model)
    except Exception as error:  # A mask function is the model's own code, which may raise anything.
        fault = error if isinstance(error, UnsupportedModelError) else f"it depends on the input ({first_line(error)})"
        raise UnsupportedModelError(
            f"Cannot compile this {model.model.config.model_type} model: its attention mask is not causal, with or "
            f"without a sliding window or chunks: {fault}."
        ) from error


def _registered_windows(model: FloatModel) -> list[Window]:
    masks = registered_masks(model)
    windows = {mask: _registered_window(mask, model.max_context) for mask in dict.fromkeys(masks)}
    return [windows[mask] for mask in masks]


def registered_masks(model: FloatModel) -> list[_Mask]:
    """For each attention, in the order that they run."""
    return [mask for mask, _ in registered_calls(model, 2)]


def registered_calls(model: FloatModel, tokens: int) -> list[tuple[_Mask, Tensor | None]]:
    """Each self-attention's mask, with any bias that it gives so many tokens."""
    calls: list[tuple[_Mask, Tensor | None]] = []
    any_id = int(getattr(model.model.config, "pad_token_id", None) == 0)  # Some models warn of padding.
    token = _collected.set(calls)
    try:
        with model.attending_by("infopt_masks"):
            model(torch.full((1, tokens), any_id), torch.arange(tokens)[None])
    finally:
        _collected.reset(token)
    return calls


def _registered_window(mask: _Mask, context: int) -> Window:
    if mask.function is causal_mask_function:
        return Window()
    window = _likely_window(mask.block(range(context), range(1))[:, 0], mask.block)
    for queries, keys in _blocks(context):
        _require_window(window, mask.block(queries, keys), torch.tensor(queries), torch.tensor(keys))
    return window


def _likely_window(sees_first: Tensor, block: Callable[[range, range], Tensor]) -> Window:
    """The first token that does not see token 0 gives the size. If it sees only itself, it starts a chunk."""
    if sees_first.all():
        return Window()
    size = int(sees_first.long().argmin())
    return Window(size, is_chunk=size > 1 and not block(range(size, size + 1), range(size - 1, size)).item())


def _traced_windows(model: FloatModel) -> list[Window]:
    context, found = model.max_context, []
    for scores in traced_scores(model):
        if (seen := scores.seen()) is None:
            raise UnsupportedModelError("far into the context, its scores have a bias other than ALiBi's")
        size = int(seen[-1].sum())
        found.append(Window(size % context))
        _require_window(found[-1], seen, sampled_queries(context), torch.arange(context))
    return found


def traced_scores(model: FloatModel) -> Iterator[Scores]:
    """For each attention that is spelled out, over the whole context."""
    traced = terms(export_with(model, "eager", model.max_context), model.max_context, model.encoded)
    return (attention[0] for attention in map(match_attention, traced) if attention)


def _require_window(window: Window, seen: Tensor, queries: Tensor, keys: Tensor) -> None:
    expected = (keys <= queries[:, None]) & (keys >= window.first_seen(queries[:, None]))
    if len(wrong := (seen != expected).nonzero()):
        row, column = wrong[0].tolist()
        verb = "sees" if seen[row, column] else "does not see"
        raise UnsupportedModelError(f"token {queries[row]} {verb} token {keys[column]}")


def _blocks(context: int) -> Iterator[tuple[range, range]]:
    """Bands that cross every row and every column. They cover all of a context of up to 256 tokens."""
    for start in torch.linspace(0, max(context - _BAND_WIDTH, 0), _BANDS).long().unique().tolist():
        band = range(start, min(start + _BAND_WIDTH, context))
        yield band, range(context)
        yield range(context), band
