"""Reads a source model's generation config as defaults for `generate`."""

import logging
from typing import Any

from infopt.errors import UsageError
from infopt.runtime.sampling import GenerationOptions

_log = logging.getLogger("infopt")


def generation_defaults(model: Any) -> dict[str, Any]:
    config = getattr(model, "generation_config", None) or model.config
    names = ("eos_token_id", "top_k", "top_p", "min_p", "repetition_penalty")
    settings = {name: value for name in names if (value := getattr(config, name, None)) is not None}
    if getattr(config, "do_sample", False):
        settings["temperature"] = 1.0 if config.temperature is None else config.temperature
    for name, value in list(settings.items()):
        try:
            GenerationOptions(**{name: value})
        except UsageError:
            _log.warning("Leaving out %s=%r of the model's generation config, which is out of range.", name, value)
            del settings[name]
    return settings
