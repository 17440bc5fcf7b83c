"""A `FloatModel` for an encoder, in which every token ends with the result of its text, so that no axis is lost."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from infopt.capture.float_model import DEFAULT_MAX_CONTEXT, FloatModel, float_clone
from infopt.errors import UnsupportedModelError, UsageError
from infopt.ir import ops
from infopt.ir.ops.whole_texts import Pooling

_PROBED_TOKENS = 7


@torch.library.custom_op("infopt::pool", mutates_args=())
def _pool(hidden: Tensor, kind: str, pools_prompt: bool) -> Tensor:
    return ops.pool(hidden[0], torch.arange(hidden.shape[1]), kind=kind)[None].clone()


@_pool.register_fake
def _(hidden: Tensor, kind: str, pools_prompt: bool) -> Tensor:
    return torch.empty_like(hidden)


def _pooled(hidden: Tensor, kinds: Sequence[Pooling], pools_prompt: bool = True) -> Tensor:
    """A result is read at the first token, so that token's own row needs no op."""
    if [*kinds] == ["cls"] and pools_prompt:
        return hidden
    return torch.cat([_pool(hidden, kind, pools_prompt) for kind in kinds], -1)


class Normalize(nn.Module):
    """To unit length."""

    def forward(self, x: Tensor) -> Tensor:
        width = x.shape[-1]
        return functional.rms_norm(x, [width], eps=1e-24 / width) * width**-0.5


class Ending(nn.Module):
    """Makes an embedding of the last hidden states."""

    def __init__(self, poolings: Sequence[Pooling], pools_prompt: bool, layers: Sequence[nn.Module]) -> None:
        super().__init__()
        self.poolings, self.pools_prompt, self.layers = poolings, pools_prompt, nn.Sequential(*layers)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.layers(_pooled(hidden, self.poolings, self.pools_prompt))


class FloatEncoder(FloatModel):
    """Maps one text's ids, positions and token types to its hidden states and its result, each `[1, tokens, width]`.

    How a model numbers its positions, and which tokens a classifier reads, are found by trying.
    """

    def __init__(self, model: Any, ending: Ending | None, has_types: bool) -> None:
        """With no `ending`, the model is a classifier."""
        clone, encoded = float_clone(model)
        super().__init__(clone, None, encoded)
        self.ending, self.has_types = ending, has_types
        self.task = "rerank" if ending is None else "embed"
        ids = self.any_ids(_PROBED_TOKENS)
        self._first_position = self._find_first_position(ids)
        self._pooling = self._find_pooling(ids) if ending is None else "cls"

    def limit_context(self, asked: int | None, usual: int | None) -> None:
        """`usual` is the length at which the model's own library cuts a text."""
        positions = getattr(self.model.config, "max_position_embeddings", 0)
        most = positions - self._first_position if positions > 0 else DEFAULT_MAX_CONTEXT
        if asked and asked > most:
            raise UsageError(f"max_context is {asked}, but this model has only {most} positions.")
        self.max_context = asked or min(usual or most, most, DEFAULT_MAX_CONTEXT)

    def example(self, tokens: int) -> tuple[Tensor, ...]:
        return (*super().example(tokens), torch.zeros(1, tokens, dtype=torch.long))

    def any_ids(self, count: int) -> Tensor:
        """Without the padding token, which some models treat apart."""
        size = self.model.get_input_embeddings().num_embeddings
        ids = torch.randint(size, (1, count), generator=torch.Generator().manual_seed(count))
        return torch.where(ids == self._padding, (ids + 1) % size, ids)

    def forward(self, ids: Tensor, positions: Tensor | None, token_types: Tensor | None = None) -> Any:
        hidden = self.hidden(ids, None if positions is None else positions + self._first_position, token_types)
        return hidden, self._scores(hidden, self._pooling) if self.ending is None else self.ending(hidden)

    def result(self, ids: Sequence[int], token_types: Sequence[int], unpooled: int = 0) -> Tensor:
        """One text's, with the model called as its own library calls it."""
        tokens, types = torch.tensor([ids]), torch.tensor([token_types])
        if self.ending is None:
            return self.model(input_ids=tokens, **self._types(types)).logits[0]
        hidden, positions = self.hidden(tokens, None, types)[0], torch.arange(len(ids))
        pooled = (positions >= unpooled)[:, None]
        rows = [ops.pool(hidden, positions, pooled, kind=kind)[0] for kind in self.ending.poolings]
        return self.ending.layers(torch.cat(rows))

    @property
    def _padding(self) -> int:
        return -1 if (given := getattr(self.model.config, "pad_token_id", None)) is None else given

    def _types(self, token_types: Tensor | None) -> dict[str, Tensor]:
        return {"token_type_ids": token_types} if self.has_types and token_types is not None else {}

    def hidden(self, ids: Tensor, positions: Tensor | None, token_types: Tensor | None) -> Tensor:
        body = self.model.base_model
        return body(input_ids=ids, position_ids=positions, use_cache=False, **self._types(token_types))[0]

    def _scores(self, hidden: Tensor, pooling: Pooling) -> Tensor:
        """The classifier is run without its body, on a batch of texts that each have one token: the pooled one."""
        rows, pooler = _pooled(hidden, [pooling]).transpose(0, 1), getattr(self.model.base_model, "pooler", None)
        given = BaseModelOutputWithPoolingAndCrossAttentions(rows, None if pooler is None else pooler(rows))
        head = copy.copy(self.model)
        head.config = copy.copy(head.config)
        head.config.pad_token_id = max(self._padding, 0)  # A decoder takes no batch without one.
        vars(head)[head.base_model_prefix] = lambda *_, **__: given
        return head.forward(input_ids=torch.zeros(len(rows), 1, dtype=torch.long)).logits[None]

    def _find_first_position(self, ids: Tensor) -> int:
        """RoBERTa and its like start after the padding token's id."""
        own, positions = self.hidden(ids, None, None), torch.arange(ids.shape[1])[None]
        return 0 if torch.equal(own, self.hidden(ids, positions, None)) else self._padding + 1

    def _find_pooling(self, ids: Tensor) -> Pooling:
        hidden, expected = self.hidden(ids, None, None), self.result(ids[0].tolist(), [0] * ids.shape[1])
        kinds: tuple[Pooling, ...] = ("cls", "mean", "lasttoken")
        try:
            return min(kinds, key=lambda kind: float((self._scores(hidden, kind)[0, 0] - expected).abs().sum()))
        except Exception as error:  # The model's own code, which may raise anything.
            family = self.model.config.model_type
            raise UnsupportedModelError(f"Cannot compile this {family} model: its head cannot be run alone.") from error
