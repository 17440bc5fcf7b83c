"""Loads and traces the first multi-token prediction layer of a checkpoint (DeepSeek-V3, 2024).

transformers leaves these layers out of the model, and has a class of its own for them. The trace takes both of the
layer's inputs from small stand-in tables, `TOKENS` and `STATES`, and ends in a stand-in head.
"""

import copy
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import MtpModel
from transformers.modeling_outputs import CausalLMOutput

from infopt.capture import capture
from infopt.capture.sources.causal import causal_model
from infopt.capture.sources.checkpoint import Checkpoint
from infopt.errors import UsageError, first_line
from infopt.ir import Program

TOKENS, STATES = "tokens.weight", "states.weight"
_COUNTS = ("num_mtp_layers", "mtp_num_hidden_layers", "num_nextn_predict_layers")
_ROWS = 16


def first_layer_config(checkpoint: Checkpoint) -> Any:
    """The checkpoint's config, asking for one such layer."""
    config = copy.deepcopy(checkpoint.config)
    if not any(getattr(config, name, None) for name in _COUNTS):
        raise UsageError(
            f"{checkpoint.name} has no multi-token prediction layers: its config counts none. "
            "Leave out from=model to train a head."
        )
    if getattr(config, "layer_types", None) and not getattr(config, "mtp_layer_types", None):
        config.mtp_layer_types = ["full_attention"]
    config.num_mtp_layers = getattr(config, "num_mtp_layers", None) or 1
    return config


def trace_first_layer(checkpoint: Checkpoint, max_context: int) -> Program:
    with torch.random.fork_rng(devices=()):
        torch.manual_seed(0)
        return capture(_Traced(_load(checkpoint)), max_context)


def _load(checkpoint: Checkpoint) -> Any:
    """None of the model's own weights are read."""
    config = first_layer_config(checkpoint)
    try:
        config.name_or_path = str(_folder(checkpoint))
        with torch.device("meta"):
            model = causal_model(config)
        # These say which tensors to read. Some families name the layer by its number in their largest checkpoint.
        after_last = rf"layers\.{config.num_hidden_layers}\."
        model._keys_to_ignore_on_load_unexpected = [*(model._keys_to_ignore_on_load_unexpected or ()), after_last]
        layers = MtpModel.from_pretrained(model)
    except Exception as error:  # Loading raises many kinds.
        raise UsageError(
            f"Cannot load the multi-token prediction layer of {checkpoint.name}: {first_line(error)}"
        ) from error
    layers.embed_tokens = layers.shared_head = None
    layers.rotary_emb = layers.rotary_emb and type(layers.rotary_emb)(config)
    return layers


def _folder(checkpoint: Checkpoint) -> Path:
    """`MtpModel` takes no revision."""
    if checkpoint.commit is None:
        return Path(checkpoint.name)
    patterns: dict[str, Any] = {"allow_patterns": "model*.safetensors*", "ignore_patterns": "*/*"}
    return Path(huggingface_hub.snapshot_download(checkpoint.name, revision=checkpoint.commit, **patterns))


class _Traced(PreTrainedModel):
    _supports_attention_backend = _supports_sdpa = True

    def __init__(self, layers: Any) -> None:
        super().__init__(layers.config)
        self.mtp, width = layers, layers.config.hidden_size
        self.tokens, self.states = nn.Embedding(_ROWS, width), nn.Embedding(_ROWS, width)
        self.lm_head = nn.Linear(width, _ROWS, bias=False)

    def forward(self, input_ids: Tensor, position_ids: Tensor | None = None, **_: Any) -> CausalLMOutput:
        positions = torch.arange(input_ids.shape[1])[None] if position_ids is None else position_ids
        hidden = self.mtp.forward_layer(
            0, self.states(input_ids), positions, None, inputs_embeds=self.tokens(input_ids)
        )
        return CausalLMOutput(logits=self.lm_head(hidden))

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        return True
