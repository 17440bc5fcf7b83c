"""A stand-in for the source model that shares its weights, computes in float32 and may be changed freely."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from infopt.capture.encoded import Decode, Encoded
from infopt.capture.experts import experts_modules, run_experts_by
from infopt.capture.indexers import indexer_budget, without_indexers
from infopt.capture.long_rope import modules_with, short_frequencies
from infopt.capture.traits import refuse_by_trait
from infopt.errors import UsageError
from infopt.ir.signature import Task

_log = logging.getLogger("infopt")

DEFAULT_MAX_CONTEXT = 32_768
"""Caps the context of models that allow more, unless the caller asks for it."""

STORED_TYPES = (torch.float32, torch.float16, torch.bfloat16)
"""Weights of any other float type, such as float64, are converted to float32."""

_CONTEXT_FIELDS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


@contextmanager
def without_kernel_advice() -> Iterator[None]:
    """Hide transformers' warnings that its recurrent layers lack their fast kernels, which infopt would not use."""

    def is_shown(record: logging.LogRecord) -> bool:
        return "reference PyTorch implementation" not in record.getMessage()

    logger = logging.getLogger("transformers.integrations.hub_kernels")
    logger.addFilter(is_shown)
    try:
        yield
    finally:
        logger.removeFilter(is_shown)


class FloatModel(nn.Module):
    """Maps `[batch, tokens]` ids and positions to logits, without a cache."""

    task: Task = "generate"
    frame_width = 0
    """As in a `Program`."""

    def __init__(self, model: Any, asked_context: int | None, encoded: dict[int, Encoded]) -> None:
        """`encoded` has the matrices that are integers, by the addresses of the parameters that stand for them."""
        super().__init__()
        self.model, self.asked_context, self.encoded = model, asked_context, encoded
        config = model.config.get_text_config()
        limit = next(filter(None, (getattr(config, name, None) for name in _CONTEXT_FIELDS)), 0)
        if (budget := indexer_budget(model)) and budget < (limit or DEFAULT_MAX_CONTEXT):
            cause, limit = "past that its attention is sparse, which is not supported", budget
            if asked_context and asked_context > budget:
                raise UsageError(f"max_context is {asked_context}, but this model's limit is {budget}: {cause}.")
            if not asked_context:
                _log.warning("The context is limited to %d tokens: %s.", budget, cause)
        if asked_context and 0 < limit < asked_context:
            raise UsageError(f"max_context is {asked_context}, but this model has only {limit} positions.")
        self.max_context = asked_context or (limit if 0 < limit < DEFAULT_MAX_CONTEXT else DEFAULT_MAX_CONTEXT)
        if modules_with(model, "dynamic"):
            _log.warning("The context is limited to %d tokens: dynamic RoPE changes its frequencies past that.", limit)

    def example(self, tokens: int) -> tuple[Tensor, ...]:
        """Arguments to trace with."""
        return torch.zeros(1, tokens, dtype=torch.long), torch.arange(tokens)[None]

    def forward(self, ids: Tensor, positions: Tensor | None) -> Any:
        """With no `positions`, the model numbers the tokens by itself."""
        with without_kernel_advice():
            return self.model(input_ids=ids, position_ids=positions, use_cache=False).logits

    @property
    def has_attention_registry(self) -> bool:
        return self.model.is_backend_compatible() or self.model._can_set_attn_implementation()

    @contextmanager
    def attending_by(self, implementation: str) -> Iterator[None]:
        """Use the attention and mask functions that are registered with transformers under this name."""
        self._attend_by(implementation)
        try:
            with short_frequencies(self.model), without_indexers(self.model):
                yield
        finally:
            self._attend_by("eager")

    def _attend_by(self, implementation: str) -> None:
        if self.has_attention_registry:
            self.model.set_attn_implementation(implementation)
        else:
            self.model.config._attn_implementation = implementation


class _Widen(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


def source_name(name: str) -> str:
    """The source model's name for a parameter of a `FloatModel`."""
    return name.removeprefix("model.").replace("parametrizations.", "").removesuffix(".original")


def float_model(model: Any, max_context: int | None) -> FloatModel:
    refuse_by_trait(model.config)
    clone, encoded = float_clone(model)
    return FloatModel(clone, max_context, encoded)


def float_clone(model: Any) -> tuple[Any, dict[int, Encoded]]:
    """Each weight is widened only while an op reads it, so this needs little memory of its own."""
    shared = {id(weight): nn.Parameter(_storable(weight), requires_grad=False) for weight in model.parameters()}
    encoded = {weight.data_ptr(): found for weight in model.parameters() if (found := Encoded.of(weight))}
    clone = copy.deepcopy(model, shared).cpu().eval()
    for module in list(clone.modules()):
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, _storable(buffer))
        for name, weight in list(module.named_parameters(recurse=False)):
            if found := encoded.get(weight.data_ptr()):
                parametrize.register_parametrization(module, name, Decode(found), unsafe=True)
            elif weight.is_floating_point() and weight.dtype != torch.float32:
                parametrize.register_parametrization(module, name, _Widen(), unsafe=True)
    run_experts_by(clone, "eager")
    for module in experts_modules(clone):  # Or its whole stack would be widened again for each expert.
        module.forward = parametrize.cached()(module.forward)
    return clone, encoded


def _storable(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu()
    return tensor.float() if tensor.is_floating_point() and tensor.dtype not in STORED_TYPES else tensor
