"""Writes tiny GGUF files, by the conventions of llama.cpp's converter."""

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind

from tests.tiny import tiny_model

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "initializer_range": 0.1}
"""Rows of a K-quant have a multiple of 256 entries."""
_SCALES = {"Q2_K": {80: 1, 82: 1.5}, "Q4_K": {0: 1, 2: 7.5}, "Q5_K": {0: 1, 2: 15.5}}
_SCALES |= {"Q3_K": {108: 1}, "Q6_K": {208: 1}, "IQ4_NL": {0: 1}}
"""Where a block's float16 factors lie, and sizes for them that centre its values."""
_EXPERTS = {"gate_up_proj": ["ffn_gate_exps", "ffn_up_exps"], "down_proj": ["ffn_down_exps"]}


def wide_llama():
    return tiny_model(**WIDE)


def blocks_of(values, kind, spread=0.1):
    """The `gguf` package cannot round to some types. Those get random blocks of about this spread."""
    if kind.name not in _SCALES:
        return gguf.quantize(values, kind)
    (size, block_bytes), rng = gguf.GGML_QUANT_SIZES[kind], np.random.default_rng(values.view("u4").flat[0])
    blocks = rng.integers(0, 256, (values.size // size, block_bytes), "u1")

    def set_scales(scale):
        for place, share in _SCALES[kind.name].items():
            blocks[:, place : place + 2] = np.array([scale * share], "f2").view("u1")

    set_scales(1e-3)
    set_scales(1e-3 * spread / gguf.dequantize(blocks, kind).std())
    return blocks.reshape(*values.shape[:-1], -1)


def write_gguf(path, model, kind_of=lambda name: Kind.F32, architecture="llama", extra=(), tensors=(), split=0):
    """The model's weights become what the file has. `extra` is more metadata, and None leaves a key out."""
    config, writer = model.config, gguf.GGUFWriter(path, architecture, split_max_tensors=split)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    fields = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_size,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(config.rope_parameters.get("full_attention", config.rope_parameters)["rope_theta"]),
    }
    for key, value in ({f"{architecture}.{key}": value for key, value in fields.items()} | dict(extra)).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    known = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, paired = gguf.get_tensor_name_map(known, 8), torch.arange(head_size).view(2, -1).T.flatten()
    for name, weight in model.named_parameters():
        if stems := _EXPERTS.get(name.rpartition(".experts.")[2]):
            layer = name.split(".")[2]
            parts = {f"blk.{layer}.{x}.weight": y for x, y in zip(stems, weight.chunk(len(stems), 1), strict=True)}
        else:
            parts = {names.get_name(name.replace("router", "router.layer"), (".weight", ".bias")): weight}
        for stored, part in parts.items():
            order, shift = torch.arange(len(part)), architecture == "gemma3" and "norm" in stored
            if architecture in ("llama", "granite", "granitemoe") and ("attn_q" in stored or "attn_k" in stored):
                order = order.view(-1, head_size)[:, paired].flatten()
            kind = Kind.F32 if part.ndim == 1 or "gate_inp" in stored else kind_of(stored)
            blocks = blocks_of((part[order] + shift).numpy(), kind)
            part[order] = torch.from_numpy(gguf.dequantize(blocks, kind)) - int(shift)
            writer.add_tensor(stored, blocks, raw_dtype=kind)
    for name, values in dict(tensors).items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
