"""A checkpoint that has a `quantization_config` as a source. It is read here, so no method's own library is needed."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import huggingface_hub
import safetensors.torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter, rename_source_key

from infopt.capture.sources.assembly import assemble, stacked
from infopt.capture.sources.causal import weightless_model
from infopt.capture.sources.checkpoint import Checkpoint
from infopt.errors import UnsupportedModelError, UsageError, first_line
from infopt.ir import FloatWeight, Weight
from infopt.ir.weights.spilling import spilled, spilled_half

from .formats import READERS, Settings, unsupported_part

_log = logging.getLogger("infopt")

_FILES = "model*.safetensors"
_QUANTIZED = re.compile(r"(.*)\.(?:qweight|weight_scale|weight_scale_inv)|(.*)_blocks")
"""The name of one tensor of each quantized matrix, after the stem that all of its tensors have."""
_STACKING = [[(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)]]
"""transformers' steps, with their axes, that make a stack of experts."""


_UNUSED = (r"\.(input|output|[qkv]|kv)_(scale|zero_point)$", r"\.inv_freq$", r"\.attn\.(masked_)?bias$")
"""Tensors that change no weight."""


@dataclass(frozen=True)
class QuantizedCheckpoint(Checkpoint):
    """Its config is that of the float model."""

    settings: Settings = field(kw_only=True)

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        config = checkpoint.config
        settings, is_wrapper = dict(config.quantization_config), config.get_text_config() is not config
        if part := "a multimodal model" if is_wrapper else unsupported_part(settings):
            raise UnsupportedModelError(
                f"Cannot compile {checkpoint.name}: it is already quantized, and that is not supported for {part}. "
                "Start from its float checkpoint. If it is an adapter's base, give that with --adapter."
            )
        del config.quantization_config
        return cls(**vars(checkpoint), settings=settings)

    @property
    def is_quantized(self) -> bool:
        return True

    def load(self) -> Any:
        model = weightless_model(self.config, self.trust_remote_code).eval()
        assemble(model, self._weights(model, self._stored()), self.name)
        with suppress(OSError):  # Without one, the model has made its own from the config.
            model.generation_config = GenerationConfig.from_pretrained(self.name, revision=self.commit)
        return model

    def _stored(self) -> dict[str, Tensor | dict[str, Tensor]]:
        """By the float checkpoint's names: a tensor, or those of a quantized matrix. All are mapped from disk."""
        try:
            fetch = huggingface_hub.snapshot_download
            folder = fetch(self.name, revision=self.commit, allow_patterns=_FILES) if self.commit else self.name
            files = sorted(Path(folder).glob(_FILES))
            tensors = {name: tensor for file in files for name, tensor in safetensors.torch.load_file(file).items()}
        except Exception as error:  # The Hub's client and safetensors have errors of their own.
            raise UsageError(f"Cannot load the weights of {self.name}: {first_line(error)}") from error
        if not files:
            raise UsageError(f"Cannot load the weights of {self.name}: it has no {_FILES}.")
        matches = list(filter(None, map(_QUANTIZED.fullmatch, tensors)))
        modules: dict[str, dict[str, Tensor]] = {each[1]: {} for each in matches if each[1]}
        stacks = {x[2]: {part: tensors.pop(f"{x[2]}_{part}") for part in ("blocks", "scales")} for x in matches if x[2]}
        for name in list(tensors):
            stem, _, part = name.rpartition(".")
            if stem in modules and part != "bias":
                modules[stem][part] = tensors.pop(name)
        return {**tensors, **stacks, **{f"{stem}.weight": parts for stem, parts in modules.items()}}

    def _weights(self, model: Any, stored: dict[str, Any]) -> Iterator[tuple[str, Weight]]:
        widened = 0
        for name, keys in self._sources(model, stored).items():
            is_quantized = any(isinstance(stored[key], dict) for key in keys)
            weight = stacked([self._read(key, stored[key]) for key in keys])
            if isinstance(weight, FloatWeight) and is_quantized:
                weight, widened = FloatWeight(spilled_half(weight.tensor)), widened + 1
            elif isinstance(weight, FloatWeight) and len(keys) > 1:
                weight = spilled(weight)
            yield name, weight
        if widened:
            _log.warning(
                "No integer encoding holds %d of the quantized weights, so they are widened to floats.", widened
            )

    def _read(self, key: str, stored: Tensor | dict[str, Tensor]) -> Weight:
        if isinstance(stored, Tensor):
            return FloatWeight(stored)
        try:
            return READERS[self.settings["quant_method"]](stored, self.settings)
        except (LookupError, RuntimeError, ValueError, ZeroDivisionError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
            raise UsageError(f"Cannot read {key} of {self.name} as {self.settings['quant_method']}: {cause}") from error

    def _sources(self, model: Any, stored: dict[str, Any]) -> dict[str, list[str]]:
        """The stored weights of each of the model's. A stack of experts has several, in the order of its rows."""
        rules, own = get_model_conversion_mapping(model), model.state_dict()
        converters = [each for each in rules if isinstance(each, WeightConverter)]
        renamings = [each for each in rules if not isinstance(each, WeightConverter)]
        places: dict[str, dict[tuple[int, ...], str]] = defaultdict(dict)
        for key in stored:
            name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, own)
            if name in own and pattern is None:
                places[name][()] = key
            elif name not in own and not _is_unused(key, stored[key], model):
                raise UnsupportedModelError(
                    f"Cannot compile {self.name}: its tensor {key} is not supported. Start from its float checkpoint."
                )
            elif name in own:
                rule = next(each for each in converters if pattern in each.source_patterns)
                if [(type(x), getattr(x, "dim", None)) for x in rule.operations] not in _STACKING:
                    raise UnsupportedModelError(
                        f"Cannot compile {self.name}: transformers rearranges {key} as it loads it, which is not "
                        "supported for a quantized checkpoint. Start from its float checkpoint."
                    )
                places[name][*map(int, re.findall(r"\.(\d+)(?=\.)", key)), rule.source_patterns.index(pattern)] = key
        return {name: [keys[place] for place in sorted(keys)] for name, keys in places.items()}


def _is_unused(key: str, stored: Any, model: Any) -> bool:
    """Old GPTQ checkpoints give every linear a bias of zeros. Some models have a layer more, to draft with."""
    if key.endswith(".bias") and not stored.any():
        return True
    drafting = rf"(^|\.)(mtp|layers\.{model.config.num_hidden_layers})\."
    ignored = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    return any(re.search(pattern, key) for pattern in (*_UNUSED, drafting, *ignored))
