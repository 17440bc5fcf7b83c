"""Builds or copies a multimodal wrapper with empty modules where its vision and audio towers would be."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from torch import nn
from transformers import AutoModel, PreTrainedConfig, PreTrainedModel


class _Absent(PreTrainedModel):
    def __init__(self, config: Any, **_: Any) -> None:
        config._attn_implementation = "eager"
        super().__init__(config)


@contextmanager
def without_towers(config: Any) -> Iterator[Any]:
    """Yields a copy of a wrapper's config. A model that is made from it, inside this block, gets no towers."""
    config, kinds = copy.deepcopy(config), []
    for tower in _tower_configs(config):
        tower.__class__ = _marked(tower.__class__)
        kinds.append(type(tower))

    def replace(parent: nn.Module, name: str, module: Any) -> Any:
        """Some wrappers name a tower's class, and do not ask AutoModel. Theirs is dropped before it has memory."""
        if not _has_config(module, kinds) or _has_config(parent, kinds):
            return None
        absent = _Absent(module.config)
        absent._keys_to_ignore_on_load_unexpected = {rf"(^|\.){re.escape(name)}\."}
        return absent

    with nn.modules.module.register_module_module_registration_hook(replace):
        yield config


def copy_without_towers(wrapper: Any) -> Any:
    """The copy shares the wrapper's weights, and may otherwise be changed freely."""
    kinds = [type(tower) for tower in _tower_configs(wrapper.config)]
    towers = {id(each): _Absent(copy.deepcopy(each.config)) for each in wrapper.modules() if _has_config(each, kinds)}
    return copy.deepcopy(wrapper, towers | {id(weight): weight for weight in wrapper.parameters()})


def _tower_configs(config: Any) -> list[Any]:
    """The parts of a config that do not lead to its text config."""
    text, towers = config.get_text_config(), []
    for name in config.sub_configs:
        part = getattr(config, name, None)
        if isinstance(part, PreTrainedConfig) and type(part) is not type(text):
            towers += _tower_configs(part) if part.get_text_config() is text else [part]
    return towers


@cache
def _marked(config_class: type) -> type:
    """A subclass for which AutoModel builds nothing, so that a tower's own libraries need not be installed."""
    marked = type(f"Absent{config_class.__name__}", (config_class,), {})
    AutoModel.register(marked, type(_Absent.__name__, (_Absent,), {"config_class": marked}))
    return marked


def _has_config(module: nn.Module | None, kinds: list[type]) -> bool:
    return isinstance(module, PreTrainedModel) and type(module.config) in kinds
