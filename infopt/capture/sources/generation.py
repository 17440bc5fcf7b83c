"""Reads a source model's generation config as defaults for `generate`."""

import logging
import reprlib
from typing import Any

from transformers import GenerationConfig

from infopt.artifact.speech_tokens import SpeechTokens
from infopt.errors import UnsupportedModelError, UsageError
from infopt.runtime.decoding.bans import NO_BANS
from infopt.runtime.decoding.options import BEAM_OPTIONS, GenerationOptions

_log = logging.getLogger("infopt")

_APPLIED = ("eos_token_id", "top_k", "top_p", "min_p", "repetition_penalty", *NO_BANS, *BEAM_OPTIONS)
_WITHOUT_EFFECT = (
    *("_", "transformers_version", "bos_token_id", "pad_token_id", "output_", "return_dict_in_generate"),
    *("use_cache", "cache_", "max_cache_len", "compile_config", "disable_compile", "prefill_chunk_size"),
)
"""The settings whose names start with one of these have no bearing on the tokens."""
_OF_ENCODER_DECODERS = ("forced_bos_token_id", "forced_eos_token_id")
_READ_ELSEWHERE = (
    *("decoder_start_token_id", "forced_decoder_ids", "alignment_heads", "is_multilingual", "return_timestamps"),
    *("lang_to_id", "task_to_id", "no_timestamps_token_id", "prev_sot_token_id", "max_initial_timestamp_index"),
)
"""An encoder-decoder's start, and Whisper's tokens. Its language and task are chosen by `transcribe`."""


def generation_defaults(model: Any) -> dict[str, Any]:
    """Each setting that bears on the output, and is not among these, is named in a warning."""
    config = getattr(model, "generation_config", None) or GenerationConfig.from_model_config(model.config)
    given = {name: value for name, value in config.to_dict().items() if value is not None}
    settings = {name: given.pop(name) for name in _APPLIED if name in given}
    if model.config.is_encoder_decoder:
        settings |= {name: given.pop(name) for name in _OF_ENCODER_DECODERS if name in given}
        if length := given.pop("max_new_tokens", given.pop("max_length", 1) - 1):  # Less the start token.
            settings["max_new_tokens"] = length
        given = {name: value for name, value in given.items() if name not in _READ_ELSEWHERE}
    if settings.get("eos_token_id", []) == [] and (eos := _config_eos(model.config)) is not None:
        settings["eos_token_id"] = eos
    temperature = given.pop("temperature", 1.0)
    if given.pop("do_sample", False):
        settings["temperature"] = temperature
    for name, value in list(settings.items()):
        try:
            GenerationOptions(**{name: value})
        except UsageError:
            _log.warning("Leaving out %s of the model's generation config, which is out of range.", _shown(name, value))
            del settings[name]
    neutral = GenerationConfig._get_default_generation_params()
    if unapplied := [
        _shown(name, value)
        for name, value in given.items()
        if value != neutral.get(name, False) and not name.startswith(_WITHOUT_EFFECT)
    ]:
        _log.warning("infopt does not apply these settings of the model's generation config: %s.", ", ".join(unapplied))
    return settings


def speech_tokens(model: Any) -> SpeechTokens:
    given = model.generation_config.to_dict()
    if (no_timestamps := given.get("no_timestamps_token_id")) is None:
        raise UnsupportedModelError(
            "Cannot compile this Whisper model: its generation config has no no_timestamps_token_id. Copy "
            "generation_config.json from the model that it was tuned from."
        )
    return SpeechTokens(
        languages={name.strip("<|>"): token for name, token in (given.get("lang_to_id") or {}).items()},
        tasks=given.get("task_to_id") or {},
        no_timestamps=no_timestamps,
        previous=given.get("prev_sot_token_id") or no_timestamps - 2,
        latest_start=given.get("max_initial_timestamp_index"),
    )


def _config_eos(config: Any) -> Any:
    eos = getattr(config, "eos_token_id", None)
    return getattr(config.get_text_config(), "eos_token_id", None) if eos is None else eos


def _shown(name: str, value: Any) -> str:
    return f"{name}={reprlib.repr(value)}"
