"""Traces a model from its config alone. Its weights have their shapes and types, but take no memory."""

import copy
from typing import Any

import torch
from torch import nn

from infopt.capture.canonical import canonicalize
from infopt.capture.export import export
from infopt.capture.float_model import float_model
from infopt.capture.sources.causal import weightless_model
from infopt.capture.sources.checkpoint import Checkpoint
from infopt.errors import UnsupportedModelError
from infopt.ir import Program

_FIRST_LAYERS, _FEW_LAYERS = 2, 4


@torch.no_grad()
def weightless_program(config: Any, max_context: int | None, trust_remote_code: bool) -> Program:
    source = float_model(weightless_model(config, trust_remote_code), max_context)
    return canonicalize(export(source), source).program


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
        model = weightless_model(config, False)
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
    return canonicalize(exported, source).program, layers / kept if stacks else 1
