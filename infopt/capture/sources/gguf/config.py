"""Makes a transformers config of a GGUF file's metadata.

A file leaves much to the code of its architecture in llama.cpp, and has no float model to be checked against. So only
the architectures below are read, and a setting that nothing here takes is refused rather than passed over.
"""

from dataclasses import dataclass
from typing import Any

from transformers import AutoConfig

from infopt.errors import UnsupportedModelError, UsageError, first_line

from .header import Header


@dataclass(frozen=True)
class Architecture:
    model_type: str
    pairs_neighbours: bool = False
    """Its rotary embedding turns neighbouring columns together, so the converter has moved the rows of Q and K."""
    norm_shift: float = 0
    """What the converter has added to the norms' weights."""


ARCHITECTURES = {
    "gemma3": Architecture("gemma3_text", norm_shift=1),
    "granite": Architecture("granite", pairs_neighbours=True),
    "granitemoe": Architecture("granitemoe", pairs_neighbours=True),
    "llama": Architecture("llama", pairs_neighbours=True),
    "phi3": Architecture("phi3"),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe"),
}

_REQUIRED = {
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
}
_OPTIONAL = {
    "attention.scale": "attention_multiplier",
    "attention.sliding_window": "sliding_window",
    "embedding_scale": "embedding_multiplier",
    "expert_count": "num_local_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_used_count": "num_experts_per_tok",
    "final_logit_softcapping": "final_logit_softcapping",
    "logit_scale": "logits_scaling",
    "residual_scale": "residual_multiplier",
}
"""Each is taken if the config has such a field."""
_SCALING = {"factor": "factor", "original_context_length": "original_max_position_embeddings"}
_SCALING |= {"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow"}
_IMPLIED = {"attention.value_length", "vocab_size", "rope.scaling.original_context_length", "use_parallel_residual"}
_IMPLIED |= {"expert_shared_feed_forward_length"}
_IMPLIED |= {f"ssm.{name}" for name in ("conv_kernel", "group_count", "inner_size", "state_size", "time_step_rank")}
"""By which tensors there are and their shapes, or without effect in these architectures."""
_GEMMA_27B_LAYERS = 62


def architecture_of(header: Header, path: str) -> tuple[str, Architecture]:
    if (kind := header.metadata.get("general.type", "model")) != "model":
        raise UsageError(f"{path} is not a model: its type is {kind!r}.")
    if (name := str(header.metadata.get("general.architecture"))) not in ARCHITECTURES:
        raise UnsupportedModelError(
            f"Cannot compile {path}: its architecture is {name!r}, and GGUF files are read for "
            f"{', '.join(ARCHITECTURES)}. Compile the checkpoint that it was made from."
        )
    return name, ARCHITECTURES[name]


def read_config(header: Header, path: str) -> Any:
    name, architecture = architecture_of(header, path)
    own = {key.removeprefix(f"{name}."): x for key, x in header.metadata.items() if key.startswith(f"{name}.")}
    own = {key: x[0] if isinstance(x, list) and len({*x}) == 1 else x for key, x in own.items()}  # One for each layer.
    model_type = "mixtral" if name == "llama" and own.get("expert_count") else architecture.model_type
    try:
        config = AutoConfig.for_model(model_type, **_fields(model_type, own, header))
    except KeyError as error:
        raise UsageError(f"{path} is damaged: it has no {error}.") from error
    except Exception as error:  # The config classes raise many kinds.
        raise UsageError(f"The metadata of {path} does not describe a model: {first_line(error)}") from error
    if left := sorted(key for key, value in own.items() if value and key not in _IMPLIED):
        raise UnsupportedModelError(
            f"Cannot compile {path}: its setting {name}.{left[0]} is not supported. "
            "Compile the checkpoint that it was made from."
        )
    return config


def _fields(model_type: str, own: dict[str, Any], header: Header) -> dict[str, Any]:
    """The settings that it takes are removed from `own`."""
    defaults, tensors = AutoConfig.for_model(model_type), header.tensors
    fields = {field: own.pop(key) for key, field in _REQUIRED.items()}
    fields |= {field: own.pop(key) for key, field in _OPTIONAL.items() if own.get(key) and hasattr(defaults, field)}
    if fields["num_hidden_layers"] > len(tensors):
        raise ValueError("it has fewer tensors than layers")
    heads, width = fields["num_attention_heads"], fields["hidden_size"]
    fields |= {
        "num_key_value_heads": own.pop("attention.head_count_kv", heads),
        "head_dim": (head_size := own.pop("attention.key_length", width // heads)),
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "rope_parameters": (rope := _rope(own)),
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
    }
    if model_type == "phi3" or own.get("rope.dimension_count") == head_size:
        rope["partial_rotary_factor"] = own.pop("rope.dimension_count", head_size) / head_size
    if own.pop("rope.scaling.finetuned", True) is False and model_type.startswith("granite"):
        raise ValueError("it is a Granite without rotary embeddings, which is not supported")
    if model_type == "phi3":
        fields["original_max_position_embeddings"] = fields["max_position_embeddings"]
    elif model_type == "qwen3_moe":
        fields["norm_topk_prob"] = True
    elif model_type == "gemma3_text":
        local = {"rope_type": "default", "rope_theta": own.pop("rope.freq_base_swa", 1e4)}
        fields["rope_parameters"] = {"full_attention": rope, "sliding_attention": local}
        fields["query_pre_attn_scalar"] = (
            width // heads if fields["num_hidden_layers"] == _GEMMA_27B_LAYERS else head_size
        )
        if "sliding_window" not in fields:
            fields["layer_types"] = ["full_attention"] * fields["num_hidden_layers"]
    return fields


def _rope(own: dict[str, Any]) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": own.pop("rope.freq_base", 1e4)}
    if own.get("rope.scaling.type") == "none":
        del own["rope.scaling.type"]
    elif own.get("rope.scaling.type") in ("linear", "yarn"):
        rope["rope_type"] = own.pop("rope.scaling.type")
        given = _SCALING if rope["rope_type"] == "yarn" else {"factor": "factor"}
        rope |= {field: own.pop(name) for key, field in given.items() if (name := f"rope.scaling.{key}") in own}
    return rope
