"""Exports a model without its cache and with attention as one opaque op, as NVIDIA's AutoDeploy does.

transformers looks up its attention and mask functions in public registries, so no model's code is patched.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from infopt.capture.twin import Twin
from infopt.errors import UnsupportedModelError, first_line

TOKENS = 5
"""The traced length. Canonical ops have no token count in them, and the self-check runs another."""

_REFUSED_ARGUMENTS = {"s_aux": "attention sinks", "position_bias": "an attention bias", "alibi": "ALiBi"}


@torch.library.custom_op("infopt::attention", mutates_args=())
def _attention(query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float) -> Tensor:
    raise RuntimeError("infopt::attention marks a place in a trace; infopt.ir.ops.attention computes it")


@_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float) -> Tensor:
    batch, heads, tokens, _ = query.shape
    return query.new_empty(batch, tokens, heads, value.shape[-1])


class _Mask:
    """Stands in for a layer's mask, which `infopt.capture.masks` reads."""


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> tuple[Tensor, None]:
    for name, trait in _REFUSED_ARGUMENTS.items():
        if options.get(name) is not None:
            raise UnsupportedModelError(f"it uses {trait}")
    if not isinstance(mask, _Mask):
        raise UnsupportedModelError("it builds its own attention mask")
    if query.shape[-1] != value.shape[-1]:
        raise UnsupportedModelError("its value heads differ in size from its query heads")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    return _attention(query, key, value, scale, options.get("softcap") or 0.0), None


AttentionInterface.register("infopt", _attend)
AttentionMaskInterface.register("infopt", lambda *_, **__: _Mask())


def export(twin: Twin) -> torch.export.ExportedProgram:
    family = twin.model.config.model_type
    if not twin.model.is_backend_compatible() and not twin.model._can_set_attn_implementation():
        raise UnsupportedModelError(
            f"Cannot compile this {family} model: its attention (ALiBi, recurrent or custom code) "
            "does not go through transformers' AttentionInterface."
        )
    example = (torch.zeros(1, TOKENS, dtype=torch.long), torch.arange(TOKENS)[None])
    try:
        with twin.attending_by("infopt"):
            return torch.export.export(twin, example, strict=False)
    except Exception as error:  # Tracing runs the model's own code, which may raise anything.
        raise UnsupportedModelError(f"Cannot trace this {family} model: {first_line(error)}") from error
