"""Refuses the models whose config shows that they cannot be compiled."""

from typing import Any

import transformers

from infopt.errors import UnsupportedModelError

_OTHER_HEADS = ("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")


def refuse_by_trait(config: Any) -> None:
    text = config.get_text_config()
    if trait := _trait(config) or _trait(text):
        raise UnsupportedModelError(f"Cannot compile this {config.model_type} model: it is {trait}.")


def require_causal_class(name: str, config: Any, trust_remote_code: bool) -> None:
    """For a checkpoint, which has yet to be given a model class."""
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not trust_remote_code:
        raise UnsupportedModelError(
            f"Cannot compile {name}: a {config.model_type} model is not a causal language model."
        )


def refuse_other_heads(name: str, config: Any) -> None:
    if (kind := saved_as(config)).endswith(_OTHER_HEADS) and not getattr(config, "tie_word_embeddings", False):
        raise UnsupportedModelError(f"Cannot compile {name}: it is a {kind}, with no head that predicts tokens.")


def is_encoder_family(config: Any) -> bool:
    """transformers has a causal class for BERT and its like, which attends both ways unless the config says not to."""
    is_decoder = _is_lone_decoder(config) or getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    return type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not (is_decoder or config.is_encoder_decoder)


def encoder_decoder_class(config: Any) -> Any:
    """The class that loads both halves of an encoder-decoder from text or from Whisper's features, if it is one."""
    if not config.is_encoder_decoder or _is_lone_decoder(config) or getattr(config, "quantization_config", None):
        return None
    if hears_speech(config):
        return transformers.AutoModelForSpeechSeq2Seq
    is_text = type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING and not config.sub_configs
    return transformers.AutoModelForSeq2SeqLM if is_text else None


def hears_speech(config: Any) -> bool:
    """Its features and its special tokens are a family's own, and only Whisper's are known."""
    return isinstance(config, transformers.WhisperConfig)


def _is_lone_decoder(config: Any) -> bool:
    """The decoder of an encoder-decoder family may be saved alone, with a config that still describes both halves."""
    return type(config).is_encoder_decoder and saved_as(config).endswith("ForCausalLM")


def _trait(config: Any) -> str | None:
    if config.is_encoder_decoder and not (_is_lone_decoder(config) and config.get_text_config() is config):
        return "an encoder-decoder other than a float one like T5, BART or Whisper (is_encoder_decoder)"
    if getattr(config, "quantization_config", None):
        return "already quantized, and only the folder or Hub id of such a model is read (quantization_config)"
    if getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision"):  # That leaves text causal.
        return "bidirectional (use_bidirectional_attention)"
    if getattr(config, "is_causal", None) is False:
        return "bidirectional (is_causal)"
    if is_encoder_family(config):
        return "an encoder, not a causal language model"
    return None


def saved_as(config: Any) -> str:
    return (config.architectures or [""])[0]
