"""Refuses the models whose config shows that they cannot be compiled."""

from typing import Any

import transformers

from infopt.errors import UnsupportedModelError

_REFUSED_TRAITS = {
    "is_encoder_decoder": "an encoder-decoder",
    "num_experts": "a mixture of experts",
    "num_local_experts": "a mixture of experts",
    "n_routed_experts": "a mixture of experts",
    "alibi": "biased by ALiBi",
    "attention_chunk_size": "built on chunked attention",
    "use_bidirectional_attention": "bidirectional",
    "quantization_config": "already quantized; start from its float checkpoint",
}
_OTHER_HEADS = ("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")


def refuse_by_trait(config: Any) -> None:
    if trait := _trait(config) or _trait(config.get_text_config()):
        raise UnsupportedModelError(f"Cannot compile this {config.model_type} model: it is {trait}.")


def require_language_model(name: str, config: Any, trust_remote_code: bool) -> None:
    """For a checkpoint, which has yet to be given a model class."""
    refuse_by_trait(config)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not trust_remote_code:
        raise UnsupportedModelError(
            f"Cannot compile {name}: a {config.model_type} model is not a causal language model."
        )
    saved_as = (config.architectures or [""])[0]
    if saved_as.endswith(_OTHER_HEADS) and not getattr(config, "tie_word_embeddings", False):
        raise UnsupportedModelError(f"Cannot compile {name}: it is a {saved_as}, with no head that predicts tokens.")


def _trait(config: Any) -> str | None:
    for key, trait in _REFUSED_TRAITS.items():
        if getattr(config, key, None):
            return f"{trait} ({key})"
    if getattr(config, "is_causal", None) is False:
        return "bidirectional (is_causal)"
    # transformers has a causal class for BERT and its like, which attends both ways unless the config says otherwise.
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        return "an encoder, not a causal language model"
    return None
