"""Reads each layer's window from its attention mask, and refuses masks that are not a causal window.

transformers defines a mask as a function of a query's and a key's position. A run of two tokens collects those
functions, and each is then evaluated across the whole context, which no run of the model could afford.
"""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function, sdpa_mask

from infopt.capture.twin import Twin
from infopt.errors import UnsupportedModelError, first_line

_BANDS, _BAND_WIDTH = 8, 32
"""So many runs of queries are compared with every key, and as many runs of keys with every query."""


@dataclass(frozen=True, eq=False)
class _Mask:
    function: Callable[..., Tensor]
    use_vmap: bool

    def block(self, queries: range, keys: range) -> Tensor:
        """Whether each query sees each key."""
        sizes = {"q_length": len(queries), "kv_length": len(keys), "q_offset": queries.start, "kv_offset": keys.start}
        return sdpa_mask(1, mask_function=self.function, use_vmap=self.use_vmap, allow_is_causal_skip=False, **sizes)[
            0, 0
        ]


_collected: ContextVar[list[_Mask]] = ContextVar("masks")


def _make_mask(*, mask_function: Callable[..., Tensor], use_vmap: bool = False, **_: Any) -> _Mask:
    return _Mask(mask_function, use_vmap)


def _collect(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: _Mask, **_: Any) -> tuple[Tensor, None]:
    _collected.get().append(mask)
    return query.transpose(1, 2).contiguous(), None


AttentionInterface.register("infopt_masks", _collect)
AttentionMaskInterface.register("infopt_masks", _make_mask)


def attention_windows(twin: Twin) -> list[int | None]:
    """For each attention in the order that they run: how many tokens a query sees, or None if it sees all before it."""
    masks: list[_Mask] = []
    any_id = int(getattr(twin.model.config, "pad_token_id", None) == 0)  # Some models warn of padding.
    token = _collected.set(masks)
    try:
        with twin.attending_by("infopt_masks"):
            twin(torch.full((1, 2), any_id), torch.arange(2)[None])
    finally:
        _collected.reset(token)
    try:
        windows = {mask: _window(mask, twin.max_context) for mask in dict.fromkeys(masks)}
    except Exception as error:  # A mask function is the model's own code, which may raise anything.
        fault = error if isinstance(error, UnsupportedModelError) else f"it depends on the input ({first_line(error)})"
        raise UnsupportedModelError(
            f"Cannot compile this {twin.model.config.model_type} model: its attention mask is not causal, with or "
            f"without a sliding window: {fault}."
        ) from error
    return [windows[mask] for mask in masks]


def _window(mask: _Mask, context: int) -> int | None:
    if mask.function is causal_mask_function:
        return None
    window = int(mask.block(range(context - 1, context), range(context)).sum())
    for queries, keys in _blocks(context):
        age = torch.arange(queries.start, queries.stop)[:, None] - torch.arange(keys.start, keys.stop)
        seen = mask.block(queries, keys)
        if len(wrong := (seen != ((age >= 0) & (age < window))).nonzero()):
            row, column = wrong[0].tolist()
            verb = "sees" if seen[row, column] else "does not see"
            raise UnsupportedModelError(f"token {queries[row]} {verb} token {keys[column]}")
    return window if window < context else None


def _blocks(context: int) -> Iterator[tuple[range, range]]:
    """Bands that cross every row and every column. They cover all of a context of up to 256 tokens."""
    for start in torch.linspace(0, max(context - _BAND_WIDTH, 0), _BANDS).long().unique().tolist():
        band = range(start, min(start + _BAND_WIDTH, context))
        yield band, range(context)
        yield range(context), band
