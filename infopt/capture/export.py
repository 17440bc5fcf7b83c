"""Exports a model without its cache, and if it can with attention as one opaque op, as NVIDIA's AutoDeploy does.

transformers looks up its attention and mask functions in public registries, so no model's code is patched. A model that
bypasses them is exported as it is, and `scores.py` finds its attention in the trace.
"""

import warnings
from contextlib import suppress
from typing import Any, Self

import torch
from torch import Tensor
from torch.export import ExportedProgram
from transformers import AttentionInterface, AttentionMaskInterface

from infopt.capture.experts import opaque_experts
from infopt.capture.float_model import FloatModel
from infopt.capture.recurrent import opaque_recurrences
from infopt.errors import UnsupportedModelError, first_line

TOKENS = 11
"""The traced length, by which the tokens' axis is known. No model has 11 heads, or 11 of anything else in a tensor."""


@torch.library.custom_op("infopt::attention", mutates_args=())
def _attention(query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float, sinks: Tensor | None) -> Tensor:
    raise RuntimeError("infopt::attention marks a place in a trace; infopt.ir.ops.attention computes it")


@_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float, sinks: Tensor | None) -> Tensor:
    batch, heads, tokens, _ = query.shape
    return query.new_empty(batch, tokens, heads, value.shape[-1])


class MaskStandIn:
    """Takes the place of a layer's mask, which `masks.py` reads."""

    def __getitem__(self, index: tuple[slice, ...]) -> Self:
        if any(each not in (slice(None), slice(0, None)) for each in index):
            raise UnsupportedModelError("it cuts its attention mask")
        return self


@torch.library.custom_op("infopt::cross_attention", mutates_args=())
def _cross_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    raise RuntimeError("infopt::cross_attention marks a place in a trace; infopt.ir.ops.cross_attention computes it")


@_cross_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    return torch.empty_like(query.transpose(1, 2), memory_format=torch.contiguous_format)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, MaskStandIn) or any(
        options.get(x) is not None for x in ("position_bias", "alibi")
    ):
        raise UnsupportedModelError("it builds its own attention mask")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    return _attention(query, key, value, scale, options.get("softcap") or 0.0, options.get("s_aux")), None


def _attend_with_source(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """For the decoder of an encoder-decoder. Any bias is read along with the masks."""
    if key.shape[2] == query.shape[2]:
        return _attend(module, query, key, value, attention_mask, **options | {"position_bias": None})
    return _cross_attention(query, key, value, options.get("scaling") or query.shape[-1] ** -0.5), None


for _name, _function in (("infopt", _attend), ("infopt_with_source", _attend_with_source)):
    AttentionInterface.register(_name, _function)
    AttentionMaskInterface.register(_name, lambda *_, **__: MaskStandIn())


def export(model: FloatModel) -> ExportedProgram:
    if model.has_attention_registry:
        with suppress(UnsupportedModelError):  # One that works on its mask needs a real one.
            return export_with(model, "infopt", TOKENS)
    return export_with(model, "eager", TOKENS)


def export_with(model: FloatModel, attention: str, tokens: int) -> ExportedProgram:
    try:
        with model.attending_by(attention), opaque_experts(model), opaque_recurrences(model):
            exported = torch.export.export(model, model.example(tokens), strict=False)
    except Exception as error:  # Tracing runs the model's own code, which may raise anything.
        family = model.model.config.model_type
        raise UnsupportedModelError(f"Cannot trace this {family} model: {first_line(error)}") from error
    return _functional(exported)


def is_spelled_out(exported: ExportedProgram) -> bool:
    """Whether its attention is left as elementary ops."""
    names = {getattr(node.target, "__name__", "").partition(".")[0] for node in exported.graph.nodes}
    return "attention" not in names and bool(names & {"softmax", "_softmax"})


def _functional(exported: ExportedProgram) -> ExportedProgram:
    """Without ops that change a tensor in place. Taking them out is a second trace, so it is done only if need be."""
    schemas = [node.target._schema for node in exported.graph.nodes if hasattr(node.target, "_schema")]
    if not any(schema.is_mutable and schema.name != "aten::detach_" for schema in schemas):
        return exported
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # From within torch.
        return exported.run_decompositions({})
