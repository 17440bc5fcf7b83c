"""Traces a model from its config alone. Its weights have their shapes and types, but take no memory."""

import copy
from typing import Any

import torch
from torch import nn
from transformers.initialization import no_init_weights

from infopt.capture.canonical import canonicalize
from infopt.capture.export import export
from infopt.capture.float_model import STORED_TYPES, float_model
from infopt.capture.sources.causal import causal_model
from infopt.capture.sources.checkpoint import Checkpoint
from infopt.errors import UnsupportedModelError
from infopt.ir import Program

_FIRST_LAYERS, _FEW_LAYERS = 2, 4


@torch.no_grad()
def weightless_program(config: Any, max_context: int | None, trust_remote_code: bool) -> Program:
    source = float_model(_weightless_model(config, trust_remote_code), max_context)
    return canonicalize(export(source), source.max_context).program


@torch.no_grad()
def first_layers(checkpoint: Checkpoint, max_context: int | None) -> tuple[Program, float] | None:
    """The model with only enough layers to have one of each kind, and how many times as many the whole has.

    This takes seconds at any size, and refuses nearly all that the trace of the whole would. It is None where the real
    trace comes about as soon, and for a model that may need real weights, as one with code of its own does.
    """
    config = copy.deepcopy(checkpoint.config)
    layers = getattr(config.get_text_config(), "num_hidden_layers", 0)
    is_quick = checkpoint.has_local_weights and layers <= _FEW_LAYERS
    if is_quick or (checkpoint.trust_remote_code and hasattr(config, "auto_map")):
        return None
    config.dtype = config.dtype or torch.bfloat16  # The least that a checkpoint is likely to have.
    try:
        model = _weightless_model(config, False)
    except Exception:  # The model's own code. If it fails with real weights too, loading says why.
        return None
    kinds = list(getattr(config.get_text_config(), "layer_types", None) or ())
    kept = max([_FIRST_LAYERS, *(kinds.index(kind) + 1 for kind in kinds)])
    stacks = [each for each in model.modules() if isinstance(each, nn.ModuleList) and len(each) == layers > kept]
    for stack in stacks:
        del stack[kept:]
    source = float_model(model, max_context)
    try:
        exported = export(source)
    except UnsupportedModelError:  # The missing layers may be the cause. If not, this fails as early.
        return weightless_program(config, max_context, False), 1
    return canonicalize(exported, source.max_context).program, layers / kept if stacks else 1


def _weightless_model(config: Any, trust_remote_code: bool) -> Any:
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
