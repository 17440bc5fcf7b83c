"""Writes a Llama or Granite MoE checkpoint as a float16 GGUF file for llama.cpp."""

import json
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

_MIXTURE = {
    "router.weight": ["ffn_gate_inp"],
    "experts.gate_up_proj": ["ffn_gate_exps", "ffn_up_exps"],
    "experts.down_proj": ["ffn_down_exps"],
}


def write_gguf(model_id: str, path: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(model_id, dtype="auto").requires_grad_(False)
    config = model.config
    if config.model_type not in ("llama", "granitemoe") or config.rope_parameters["rope_type"] != "default":
        raise ValueError(f"{model_id} is neither a plain Llama nor a Granite MoE")
    writer, head_size = gguf.GGUFWriter(path, config.model_type), config.hidden_size // config.num_attention_heads
    if config.model_type == "granitemoe":
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    _add_tokenizer(writer, model_id, config.vocab_size)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    for name, weight in _tensors(model, "meta"):
        writer.add_tensor_info(name, weight.shape, np.dtype(f"float{8 * weight.itemsize}"), weight.nbytes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for _, weight in _tensors(model, "cpu"):
        writer.write_tensor_data(weight.contiguous().numpy())
    writer.close()


def _tensors(model: torch.nn.Module, device: str) -> Iterator[tuple[str, torch.Tensor]]:
    """One at a time, since memory may not hold them all."""
    config = model.config
    head_size = config.hidden_size // config.num_attention_heads
    # llama.cpp turns neighbouring columns together, where transformers turns the two halves of a head.
    interleaved = torch.arange(head_size, device=device).view(2, -1).T.flatten()
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.to(device)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = weight.unflatten(0, (-1, head_size))[:, interleaved].flatten(0, 1)
        if parts := _MIXTURE.get(name.partition("block_sparse_moe.")[2]):
            for own, part in zip(parts, weight.chunk(len(parts), 1), strict=True):
                yield f"blk.{name.split('.')[2]}.{own}.weight", part.half() if part.ndim == 3 else part.float()
        else:
            yield names.get_name(name, try_suffixes=(".weight",)), weight.half() if weight.ndim == 2 else weight.float()


def _add_tokenizer(writer: gguf.GGUFWriter, model_id: str, size: int) -> None:
    """llama-imatrix reads text, so it needs this. The splitting rule is SmolLM's, which Granite 3 shares."""
    tokenizer = AutoTokenizer.from_pretrained(model_id)
    description, kinds = json.loads(tokenizer.backend_tokenizer.to_str())["model"], gguf.TokenType
    ids = range(size)
    tokenizer.add_tokens([f"[PAD{id_}]" for id_ in ids[len(tokenizer) :]])
    added = tokenizer.added_tokens_decoder
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(ids))
    writer.add_token_types([kinds.CONTROL if id_ in added else kinds.NORMAL for id_ in ids])
    writer.add_token_merges([" ".join(pair) for pair in description["merges"]])
    writer.add_add_bos_token(False)
