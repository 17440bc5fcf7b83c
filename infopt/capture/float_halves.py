"""A `FloatModel` for each half of an encoder-decoder. They share one clone of it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig
from transformers.modeling_outputs import BaseModelOutput

from infopt.capture.float_model import DEFAULT_MAX_CONTEXT, FloatModel, float_clone
from infopt.capture.traits import hears_speech
from infopt.errors import UsageError
from infopt.runtime.speech.features import COLUMNS_PER_FRAME

_CONTEXT_WITHOUT_LIMIT = 512
"""For relative positions, where no tokenizer says what the model was trained on. It is T5's."""
_TRACED_SOURCE = 7
"""Tokens. Cross-attention is known by having another number of keys than of queries."""


class _Half(FloatModel):
    def __init__(self, model: Any, max_context: int) -> None:
        super().__init__(model, None, {})
        self.max_context = max_context

    def _attend_by(self, implementation: str) -> None:
        """Each half may have a copy of the config, which transformers' own method misses."""
        for module in self.model.modules():
            if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
                config._attn_implementation = implementation


class FloatTextEncoder(_Half):
    """Gives its last hidden states twice. The weights that make keys and values of them are found in the decoder."""

    task = "encode"

    def forward(self, ids: Tensor, positions: Tensor | None) -> Any:
        return (self.hidden(ids),) * 2

    def hidden(self, tokens: Tensor) -> Tensor:
        """With the model called as its own library calls it."""
        return self.model.get_encoder()(tokens)[0]


class FloatSpeechEncoder(FloatTextEncoder):
    """Whisper's two convolutions become linears on frames, each of which has all the columns that one token needs."""

    def __init__(self, model: Any) -> None:
        super().__init__(model, model.config.max_source_positions)
        first, second = (encoder := model.get_encoder()).conv1, encoder.conv2
        self.frame_width, bins = COLUMNS_PER_FRAME * first.in_channels, first.in_channels
        taps = first.weight.transpose(1, 2).flatten(1)
        bands = [functional.pad(taps, (place * bins, (2 - place) * bins)) for place in range(3)]
        self.encoder = nn.ModuleDict(
            {
                "conv1": _linear(torch.cat(bands), first.bias.repeat(3)),
                "conv2": _linear(second.weight.transpose(1, 2).flatten(1), second.bias),
            }
        )

    def example(self, tokens: int) -> tuple[Tensor, ...]:
        return torch.zeros(1, tokens, self.frame_width), torch.arange(tokens)[None]

    def forward(self, frames: Tensor, positions: Tensor | None) -> Any:
        assert positions is not None
        own = self.model.get_encoder()
        earliest, rest = functional.gelu(self.encoder["conv1"](frames)).tensor_split([own.conv2.in_channels], -1)
        padded = torch.cat([earliest * (positions > 0).float()[..., None], rest], -1)
        hidden = functional.gelu(self.encoder["conv2"](padded)) + own.embed_positions(positions)
        for layer in own.layers:
            hidden = layer(hidden, None)
        return (own.layer_norm(hidden),) * 2


class FloatDecoder(_Half):
    def example(self, tokens: int) -> tuple[Tensor, ...]:
        width = self.model.config.get_text_config(encoder=True).hidden_size
        return *super().example(tokens), torch.zeros(1, _TRACED_SOURCE + (tokens == _TRACED_SOURCE), width)

    def forward(self, ids: Tensor, positions: Tensor | None, encoded: Tensor | None = None) -> Any:
        """`encoded` has the encoder's last hidden states. These models all number their tokens by themselves."""
        given = BaseModelOutput(self.example(ids.shape[1])[-1] if encoded is None else encoded)
        return self.model(encoder_outputs=given, decoder_input_ids=ids, use_cache=False).logits


@torch.no_grad()
def float_halves(model: Any, asked: int | None, usual: int | None) -> tuple[FloatTextEncoder, FloatDecoder]:
    """A source and an output may each be as long as was `asked`, or else as the tokenizer's `usual` limit."""
    clone, config = float_clone(model)[0], model.config
    limit = getattr(config, "max_target_positions" if hears_speech(config) else "max_position_embeddings", None)
    if asked and limit and asked > limit:
        raise UsageError(f"max_context is {asked}, but this model has only {limit} positions.")
    known = usual if usual and usual <= DEFAULT_MAX_CONTEXT else _CONTEXT_WITHOUT_LIMIT
    context = asked or min(limit or known, DEFAULT_MAX_CONTEXT)
    decoder = FloatDecoder(clone, context)
    if hears_speech(config):
        decoder.task = "transcribe"
        return FloatSpeechEncoder(clone), decoder
    return FloatTextEncoder(clone, context), decoder


def _linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], len(weight), device="meta")
    linear.weight, linear.bias = (nn.Parameter(x.contiguous(), requires_grad=False) for x in (weight, bias))
    return linear
