"""Reads a LoRA adapter as its two factors for each matrix, so that it can run without being merged."""

import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from infopt.capture.sources.adapters import Adapter
from infopt.errors import UnsupportedModelError

MAX_RANK = 1024

_KEY = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
_PLAIN_SETTINGS = {
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern", "fan_in_fan_out"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"),
    *("task_type", "base_model_name_or_path", "revision", "inference_mode", "auto_mapping", "peft_version"),
    *("eva_config", "qalora_group_size"),
}
"""Any other setting may change what the factors mean."""
_PLAIN_STARTS = ("gaussian", "eva", "orthogonal")
"""Other values of `init_lora_weights`, such as "pissa", change the base's weights too."""


@dataclass(frozen=True)
class Factors:
    """`up @ down` is added to a matrix. The adapter's scale is in `up`."""

    down: Tensor
    up: Tensor


def lora_factors(adapter: Adapter) -> dict[str, Factors]:
    """By the name of the source's parameter."""
    from peft.utils.other import get_pattern_key

    config, tensors = adapter.config, adapter.tensors()
    if cause := _unusual_setting(config):
        raise must_merge(adapter, cause)
    found, alphas = {}, config.alpha_pattern or {}
    for module in dict.fromkeys(_module(adapter, key) for key in tensors):
        down, up = (tensors.get(f"base_model.model.{module}.lora_{side}.weight") for side in "AB")
        if down is None or up is None or down.ndim != 2 or up.shape[1:] != down.shape[:1]:
            raise must_merge(adapter, f"its factors for {module} are not a pair of matrices")
        if (rank := len(down)) > MAX_RANK:
            raise must_merge(adapter, f"its rank is {rank:,}, and the limit is {MAX_RANK:,}")
        alpha = alphas.get(get_pattern_key(alphas, module), config.lora_alpha)
        found[f"{module}.weight"] = Factors(
            down.float(), up.float() * alpha / (rank**0.5 if config.use_rslora else rank)
        )
    if not found:
        raise adapter.misfit("it has no weights")
    return found


def must_merge(adapter: Adapter, cause: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"The adapter {adapter.name} cannot run beside this artifact: {cause}. "
        "Merge it instead, with `infopt compile MODEL --adapter`."
    )


def _module(adapter: Adapter, key: str) -> str:
    if not (match := _KEY.fullmatch(key)):
        raise must_merge(adapter, f"it has {key.removeprefix('base_model.model.')}, which is not a LoRA factor")
    return match[1]


def _unusual_setting(config: Any) -> str | None:
    from peft import LoraConfig

    if not isinstance(config, LoraConfig):
        return f"it is {config.peft_type.value}, and not LoRA"
    defaults = LoraConfig().to_dict()
    for name, value in config.to_dict().items():
        is_plain = name in _PLAIN_SETTINGS or (name == "init_lora_weights" and value in _PLAIN_STARTS)
        if value and value != defaults.get(name) and not is_plain:
            return f"it sets {name} to {value}"
    return None
