"""Tiny random multimodal wrappers, with real towers."""

from unittest import mock

import torch
from torch import nn
from transformers import AutoConfig, AutoModel, AutoModelForImageTextToText

from tests.tiny import HYBRIDS, SLIDING, VOCABULARY

_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GEMMA = {"head_dim": 16, "sliding_window": 8, "layer_types": SLIDING[:2]}
_PER_LAYER = _GEMMA | {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 16}
_SHARING = {"num_hidden_layers": 4, "layer_types": SLIDING, "num_kv_shared_layers": 2, "final_logit_softcapping": 5.0}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION = _TOWER | {"image_size": 16, "patch_size": 8}
_IMAGE = VOCABULARY - 1
_QWEN_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 3, 3]}
_QWEN = HYBRIDS["delta rule"][1] | {"rope_parameters": _QWEN_ROPE}
_QWEN_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 64, "num_heads": 2}

_WRAPPERS = {
    "gemma3": (_GEMMA, {"vision_config": _VISION, "mm_tokens_per_image": 4, "image_token_index": _IMAGE}),
    "gemma3n": (
        _PER_LAYER | _SHARING | {"laurel_rank": 16, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
        {
            "vision_config": {"hidden_size": 16, "vocab_size": 4, "vocab_offset": VOCABULARY - 8},
            "audio_config": {"hidden_size": 16, "vocab_size": 4, "vocab_offset": VOCABULARY - 4},
        },
    ),
    "gemma4": (
        _PER_LAYER | _SHARING | {"global_head_dim": 32, "use_bidirectional_attention": "vision"},
        {"vision_config": _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}},
    ),
    "llava": ({"model_type": "llama"}, {"vision_config": _VISION, "image_token_index": _IMAGE}),
    "mistral3": (
        {"model_type": "mistral", "head_dim": 16, "sliding_window": 8},
        {"vision_config": _VISION | {"head_dim": 8}, "image_token_index": _IMAGE},
    ),
    "qwen3_5": (_QWEN, {"vision_config": _QWEN_VISION}),
    "qwen3_5_moe": (_QWEN | _QWEN_EXPERTS, {"vision_config": _QWEN_VISION}),
    "qwen2_vl": (
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}},
        {"vision_config": {"depth": 1, "embed_dim": 16, "hidden_size": 64, "num_heads": 2, "patch_size": 2}},
    ),
}
WRAPPERS = list(_WRAPPERS)


def tiny_wrapper(family, text=None, **outer):
    """Gemma 3n has a linear in place of each tower, since its vision tower needs timm."""
    own_text, own_outer = _WRAPPERS[family]
    config = AutoConfig.for_model(family, text_config=_TEXT | own_text | (text or {}), **own_outer | outer)
    build = AutoModel.from_config

    def build_part(part, **options):
        is_tower = part.model_type in ("gemma3n_vision", "gemma3n_audio")
        return nn.Linear(2, 2) if is_tower else build(part, **options)

    torch.manual_seed(0)
    with mock.patch.object(AutoModel, "from_config", build_part):
        model = AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    for weight in model.parameters():
        if weight.ndim == 1:
            weight += 0.1 * torch.randn_like(weight)
    return model


def text_ids(count):
    """None is a token for images or audio."""
    return torch.randint(3, VOCABULARY - 8, (count,), generator=torch.Generator().manual_seed(0)).tolist()
