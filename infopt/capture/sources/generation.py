"""Reads a source model's generation config as defaults for `generate`."""

import logging
import reprlib
from typing import Any

from transformers import GenerationConfig

from infopt.errors import UsageError
from infopt.runtime.decoding.bans import NO_BANS
from infopt.runtime.decoding.options import BEAM_OPTIONS, GenerationOptions

_log = logging.getLogger("infopt")

_APPLIED = ("eos_token_id", "top_k", "top_p", "min_p", "repetition_penalty", *NO_BANS, *BEAM_OPTIONS)
_WITHOUT_EFFECT = (
    *("_", "transformers_version", "bos_token_id", "pad_token_id", "output_", "return_dict_in_generate"),
    *("use_cache", "cache_", "max_cache_len", "compile_config", "disable_compile", "prefill_chunk_size"),
)
"""The settings whose names start with one of these have no bearing on the tokens."""


def generation_defaults(model: Any) -> dict[str, Any]:
    """Each setting that bears on the output, and is not among these, is named in a warning."""
    config = getattr(model, "generation_config", None) or GenerationConfig.from_model_config(model.config)
    given = {name: value for name, value in config.to_dict().items() if value is not None}
    settings = {name: given.pop(name) for name in _APPLIED if name in given}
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


def _config_eos(config: Any) -> Any:
    eos = getattr(config, "eos_token_id", None)
    return getattr(config.get_text_config(), "eos_token_id", None) if eos is None else eos


def _shown(name: str, value: Any) -> str:
    return f"{name}={reprlib.repr(value)}"
