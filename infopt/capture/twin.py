"""A stand-in for the source model that shares its weights, computes in float32 and may be changed freely."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from infopt.capture.traits import refuse_by_trait
from infopt.errors import UsageError

_log = logging.getLogger("infopt")

DEFAULT_MAX_CONTEXT = 32_768
"""Caps the context of models that allow more, unless the caller asks for it."""

STORED_TYPES = (torch.float32, torch.float16, torch.bfloat16)
"""Weights of any other float type, such as float64, are converted to float32."""


class Twin(nn.Module):
    """Maps `[batch, tokens]` ids and positions to logits, without a cache."""

    def __init__(self, model: Any, max_context: int) -> None:
        super().__init__()
        self.model = model
        self.max_context = max_context

    def forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        return self.model(input_ids=ids, position_ids=positions, use_cache=False).logits

    @contextmanager
    def attending_by(self, implementation: str) -> Iterator[None]:
        """Use the attention and mask functions that are registered with transformers under this name."""
        self.model.set_attn_implementation(implementation)
        try:
            yield
        finally:
            self.model.set_attn_implementation("eager")


class _Widen(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


def source_name(name: str) -> str:
    """The source model's name for a parameter of the twin."""
    return name.removeprefix("model.").replace("parametrizations.", "").removesuffix(".original")


def float32_twin(model: Any, max_context: int | None) -> Twin:
    """Each weight is widened only while an op reads it, so the twin needs little memory of its own."""
    refuse_by_trait(model.config)
    shared = {id(weight): nn.Parameter(_storable(weight), requires_grad=False) for weight in model.parameters()}
    clone = copy.deepcopy(model, shared).cpu().eval()
    for module in list(clone.modules()):
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, _storable(buffer))
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.is_floating_point() and weight.dtype != torch.float32:
                parametrize.register_parametrization(module, name, _Widen(), unsafe=True)
    limit = _freeze_rotary(clone) or getattr(clone.config.get_text_config(), "max_position_embeddings", None)
    if max_context and limit and max_context > limit:
        raise UsageError(f"max_context is {max_context}, but this model has only {limit} positions.")
    return Twin(clone, max_context or min(limit or DEFAULT_MAX_CONTEXT, DEFAULT_MAX_CONTEXT))


def _storable(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu()
    return tensor.float() if tensor.is_floating_point() and tensor.dtype not in STORED_TYPES else tensor


def _freeze_rotary(model: Any) -> int | None:
    """Pin rotary frequencies that change with sequence length, and return the length up to which that is exact."""
    limit = None
    for module in model.modules():
        kind = getattr(module, "rope_type", None)
        if kind in ("dynamic", "longrope"):
            config = module.config
            short = config.rope_parameters.get("original_max_position_embeddings") if kind == "longrope" else None
            limit = short or config.max_position_embeddings
            module.rope_type, module.inv_freq = "default", module.original_inv_freq
            _log.warning("The context is limited to %d tokens: %s RoPE changes its frequencies past that.", limit, kind)
    return limit
