"""From an encoder-decoder to a program that is checked to compute the same logits."""

from typing import Any

import torch
from torch import Tensor

from infopt.capture.canonical import canonicalize
from infopt.capture.check import check_halves
from infopt.capture.encoder import trace_encoder
from infopt.capture.export import TOKENS, export_with
from infopt.capture.float_halves import FloatDecoder, float_halves
from infopt.capture.masks import attention_windows, registered_calls
from infopt.errors import UnsupportedModelError
from infopt.ir import FloatWeight, Program, ops, verify
from infopt.ir.ports import graph_outputs
from infopt.support.progress import Progress

_PROBED_TOKENS = 512
"""A bias is read from a run of so many. It must have stopped changing by half of them, as T5's has."""


@torch.no_grad()
def capture_encoder_decoder(model: Any, max_context: int | None, usual: int | None, progress: Progress) -> Program:
    """Trace `model`, which is left unchanged, or raise `UnsupportedModelError` with the op or trait at fault."""
    with progress.working("Tracing the model"):
        encoder, decoder = float_halves(model, max_context, usual)
        if not decoder.has_attention_registry:
            raise _refusal(model, "its attention is not one that transformers lets others replace")
        found = canonicalize(export_with(decoder, "infopt_with_source", TOKENS), decoder)
        if found.static_weight is None:
            raise _refusal(model, "its decoder has no cross-attention of its own")
        program, windows = found.program, attention_windows(decoder, is_spelled_out=False)
        for node, window, bias in zip(found.attentions, windows, _biases(decoder), strict=True):
            node.update_kwarg("chunk" if window.is_chunk else "window", window.size or None)
            if bias is not None:
                node.update_kwarg("bias", program.store("relative_bias", FloatWeight(bias)))
        program.encoder, program.start_token = trace_encoder(encoder), _start_token(model)
        _end_with(program.encoder, found.static_weight)
        verify(program)
    with progress.working("Checking the trace against the model"):
        check_halves(program, encoder, decoder)
    return program


def _refusal(model: Any, fault: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"Cannot compile this {model.config.model_type} model: {fault}.")


def _start_token(model: Any) -> int:
    """In the order in which transformers looks for it."""
    for name in ("decoder_start_token_id", "bos_token_id"):
        for config in (model.generation_config, model.config):
            if isinstance(token := getattr(config, name, None), int):
                return token
    raise _refusal(model, "its config has no decoder_start_token_id")


def _biases(decoder: FloatDecoder) -> list[Tensor | None]:
    """For each self-attention, `[heads, distances]`."""
    tokens, tables = min(decoder.max_context, _PROBED_TOKENS), list[Tensor | None]()
    for _, bias in registered_calls(decoder, tokens):
        if bias is None:
            tables.append(None)
            continue
        table = bias[0, :, -1].flip(1)
        reach = 1 + int(((table != table[:, -1:]).any(0) * torch.arange(1, tokens + 1)).max())
        if tokens < decoder.max_context and reach > tokens // 2:
            raise _refusal(decoder.model, f"its attention's bias still changes past {tokens // 2} tokens")
        tables.append(table[:, :reach].contiguous())
    return tables


def _end_with(encoder: Program, weight: Tensor) -> None:
    hidden, output = graph_outputs(encoder.main)["hidden"], encoder.main.output_node()
    given: dict[str, Any] = {"weight": encoder.store("encoder.static.weight", FloatWeight(weight)), "bias": None}
    with encoder.main.inserting_before(output):
        output.args = ((hidden, encoder.main.call_function(ops.linear, (hidden,), given)),)
