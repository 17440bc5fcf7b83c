"""Tiny random Hugging Face models, the oracle for most tests."""

import numpy as np
import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCABULARY = 300
SLIDING = ["sliding_attention", "full_attention"] * 2

FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 8},
    "qwen2": {"use_sliding_window": True, "sliding_window": 8, "layer_types": SLIDING},
    "qwen3": {"head_dim": 24},
    "gemma": {"head_dim": 32},
    "gemma2": {"head_dim": 32, "sliding_window": 8, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0},
    "gemma3_text": {"head_dim": 32, "sliding_window": 8, "layer_types": SLIDING},
    "phi": {},
    "phi3": {},
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64, "init_std": 0.2},
    "olmo2": {},
    "smollm3": {},
}

_LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
_SCALED_ROPE = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "llama_4_scaling_beta": 0.5}
_LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
_PER_LAYER = {
    "head_dim": 16,
    "sliding_window": 8,
    "layer_types": SLIDING,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": VOCABULARY,
    "initializer_range": 0.1,
}
_TWO = {"num_hidden_layers": 2}
ROPE_SWITCH = 32

TRAITS = {
    "interleaved rotary": ("cohere", _TWO),
    "partial interleaved rotary": ("glm4", _TWO | {"head_dim": 16}),
    "spelled-out attention": ("gptj", _TWO | {"rotary_dim": 8}),
    "one key-value head": ("falcon", _TWO),
    "ALiBi": ("bloom", _TWO),
    "ALiBi and clamps": ("mpt", _TWO | {"attn_config": {"clip_qkv": 2.0}, "max_seq_len": 256}),
    "attention sinks": ("granite_swa", {"attention_multiplier": 0.25, "sliding_window": 8, "layer_types": SLIDING}),
    "another activation": ("apertus", _TWO),
    "scales by position": (
        "ministral3",
        _TWO | {"head_dim": 16, "rope_parameters": _SCALED_ROPE | {"original_max_position_embeddings": 8}},
    ),
    "shared caches": ("gemma4_text", _PER_LAYER | {"global_head_dim": 32}),
    "several streams": (
        "gemma3n_text",
        _PER_LAYER
        | {
            "laurel_rank": 16,
            "altup_num_inputs": 2,
            "vocab_size_per_layer_input": 200,
            "activation_sparsity_pattern": [0.9, 0.0, 0.0, 0.0],
        },
    ),
    "latent attention": ("minicpm3", _TWO | _LATENT | {"num_key_value_heads": 4}),
    "gated attention": ("afmoe", _TWO | {"head_dim": 16, "num_dense_layers": 2, "sliding_window": 8}),
    "chunks": (
        "llama4_text",
        {"head_dim": 16, "moe_layers": [], "intermediate_size_mlp": 96, "attention_chunk_size": 8},
    ),
    "LongRoPE": (
        "phi3",
        _TWO | {"rope_parameters": _LONG_ROPE, "original_max_position_embeddings": ROPE_SWITCH},
    ),
}
"""A family and settings for each thing that sets a dense model apart from Llama."""

_EXPERTS = _TWO | {"num_experts_per_tok": 3, "intermediate_size": 32, "initializer_range": 0.1}
_GROUPS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "moe_intermediate_size": 32}
MIXTURES = {
    "softmax": ("granitemoe", _EXPERTS | {"num_local_experts": 8, "attention_multiplier": 0.25}),
    "biases and clamps": ("gpt_oss", _EXPERTS | {"num_local_experts": 8, "head_dim": 16, "sliding_window": 8}),
    "groups and a shared expert": (
        "deepseek_v3",
        _EXPERTS | _GROUPS | _LATENT | {"num_key_value_heads": 4, "first_k_dense_replace": 0},
    ),
}
"""The same for routed experts."""

_DELTA = {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_MAMBA = {"num_heads": 8, "head_dim": 16, "state_size": 12, "n_groups": 2, "chunk_size": 16}
HYBRIDS = {
    "convolution": ("lfm2", _TWO | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}),
    "delta rule": (
        "qwen3_5_text",
        _TWO | _DELTA | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32},
    ),
    "Mamba-2": ("mamba2", _TWO | _MAMBA),
}
"""And for recurrent layers."""


def tiny_of(kind, **overrides):
    """A model from `MIXTURES` or `HYBRIDS`."""
    family, settings = (MIXTURES | HYBRIDS)[kind]
    model = tiny_model(family, **settings | overrides)
    for name, tensor in model.state_dict().items():
        if "experts" in name and name.endswith("_bias"):
            tensor.normal_(0, 3)  # So that clamps are reached.
        elif name.endswith("e_score_correction_bias"):
            tensor.normal_(0, 0.1)
        elif name.endswith("A_log"):
            tensor.uniform_(-4, 0)  # So that a state remembers.
    return model


def tiny_model(family="llama", seed=0, **overrides):
    """Large initial weights make attention uneven, so that position faults show. Gains and biases are random too."""
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "initializer_range": 0.2,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    config = AutoConfig.for_model(family, **settings | FAMILIES.get(family, {}) | overrides)
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    model.config._experts_implementation = "eager"
    for weight in model.parameters():
        if weight.ndim == 1:
            weight += 0.1 * torch.randn_like(weight)
    return model


def random_ids(count, seed=0):
    return torch.randint(3, VOCABULARY, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def source_logits(model, ids, positions=None):
    ids = torch.tensor([ids])
    given = {} if positions is None else {"position_ids": torch.tensor([positions])}
    return model(ids, attention_mask=torch.ones_like(ids), use_cache=False, **given).logits[0].float().numpy()


def source_greedy(model, ids, count):
    ids = list(ids)
    for _ in range(count):
        ids.append(int(source_logits(model, ids)[-1].argmax()))
    return ids[-count:]


def assert_close(found, expected, tolerance=2e-4):
    """Within a share of the expected values' spread."""
    expected = np.asarray(expected)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * expected.std())


def relative_error(found, expected):
    found, expected = np.asarray(found), np.asarray(expected)
    return float(np.sqrt(np.mean((found - expected) ** 2)) / expected.std())


CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'robot' %}{{ raise_exception('no robots') }}{% endif %}"
    "{{ message.role }}: {% generation %}{{ message.content }}{% endgeneration %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def tiny_tokenizer():
    """A token for each byte, so most characters take several. Both it and its chat template write a BOS."""
    pieces = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pieces += [f"w{number}" for number in range(VOCABULARY - len(pieces))]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=CHAT_TEMPLATE, **special)


def marking_tokenizer(legacy=False, **rules):
    """Marks spaces and falls back to bytes, as Llama 2's does. `rules` are those of its control tokens' `AddedToken`.

    A `legacy` one puts a space after each control token too.
    """
    words = ["once", "upon", "a", "time", "there"]
    pieces = [
        "<unk>",
        "<s>",
        "</s>",
        "<|end|>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        "▁",
        *sorted({*"".join(words)}),
    ]
    merges = list(dict.fromkeys(("▁" + word[:end], word[end]) for word in words for end in range(len(word))))
    pieces += ["".join(merge) for merge in merges]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges, byte_fallback=True))
    if legacy:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens([AddedToken(piece, **{"normalized": False} | rules) for piece in pieces[:4]])
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "<|end|>"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=CHAT_TEMPLATE, **special)


def divergence(found, expected):
    """The mean KL divergence between two sets of logits."""
    found, expected = (torch.as_tensor(each).log_softmax(-1) for each in (found, expected))
    return float((expected.exp() * (expected - found)).sum(-1).mean())


DATA = [random_ids(120, seed) for seed in range(1, 21)]
"""Calibration data."""
