"""Gives a text config a causal model, even one that transformers only ever runs inside a multimodal wrapper."""

import importlib
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, GenerationMixin, PreTrainedModel
from transformers.initialization import no_init_weights
from transformers.modeling_outputs import CausalLMOutput

from infopt.capture.float_model import STORED_TYPES
from infopt.errors import UnsupportedModelError


class DecoderWithHead(PreTrainedModel):
    """The logits are the head's output, with no scale or soft cap."""

    base_model_prefix = "model"
    _supports_attention_backend = _supports_sdpa = True

    def __init__(self, decoder: Any, head: nn.Module) -> None:
        super().__init__(decoder.config)
        self.model, self.lm_head = decoder, head

    def forward(self, input_ids: Tensor, **options: Any) -> CausalLMOutput:
        return CausalLMOutput(logits=self.lm_head(self.model(input_ids=input_ids, **options)[0]))


def causal_model(config: Any, trust_remote_code: bool = False) -> Any:
    """A new model. Its weights are not loaded."""
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(config, "auto_map"):
        return AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
    for model_class in _classes_for(config):
        if issubclass(model_class, GenerationMixin):
            return model_class._from_config(config)
    for model_class in _classes_for(config):
        decoder = model_class._from_config(config)
        table = decoder.get_input_embeddings().weight
        head = nn.Linear(table.shape[1], config.vocab_size, bias=False, dtype=table.dtype)
        if getattr(config, "tie_word_embeddings", False):
            head.weight = table
        return DecoderWithHead(decoder, head)
    raise UnsupportedModelError(f"transformers has no model class for a {config.model_type} config.")


def _classes_for(config: Any) -> list[Any]:
    """The models beside the config's class that take it. The Auto classes do not list them all."""
    try:
        module = importlib.import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
    except ImportError:
        return []
    classes = (each for each in vars(module).values() if isinstance(each, type))
    models: list[Any] = [each for each in classes if issubclass(each, PreTrainedModel)]
    return [each for each in models if each.config_class is type(config) and each.forward is not nn.Module.forward]


def weightless_model(config: Any, trust_remote_code: bool) -> Any:
    """Its parameters have their shapes and types, but take no memory."""

    def without_memory(module: nn.Module, name: str, weight: nn.Parameter | None) -> Any:
        if weight is None or not any(weight.stride()):  # A tied one comes by again.
            return None
        if isinstance(module, nn.Conv1d):  # It writes to its weight as it is made, and that is small.
            return None
        dtype = torch.float32 if weight.is_floating_point() and weight.dtype not in STORED_TYPES else weight.dtype
        return nn.Parameter(torch.zeros((), dtype=dtype).expand(weight.shape), requires_grad=False)

    with nn.modules.module.register_module_parameter_registration_hook(without_memory), no_init_weights():
        model = causal_model(config, trust_remote_code)
    model.tie_weights()
    return model
