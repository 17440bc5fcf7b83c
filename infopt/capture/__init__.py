"""From a Hugging Face model to a program that is checked to compute the same logits."""

import logging

import torch

from infopt.capture.canonical import canonicalize
from infopt.capture.check import check_against_source
from infopt.capture.export import export, is_spelled_out
from infopt.capture.float_model import float_model
from infopt.capture.long_rope import add_long_rope
from infopt.capture.masks import attention_windows
from infopt.ir import Program, ops, verify
from infopt.support.progress import Progress

_log = logging.getLogger("infopt")

_SPELLED_OUT_CONTEXT = 4096
"""The default where the mask has to be made whole to be read, which takes memory by the square of the context."""


def capture(model: torch.nn.Module, max_context: int | None = None, progress: Progress | None = None) -> Program:
    """Trace `model`, which is left unchanged, or raise `UnsupportedModelError` with the op or trait at fault."""
    progress, source = progress or Progress(), float_model(model, max_context)
    with torch.no_grad():
        with progress.working("Tracing the model"):
            exported = export(source)
            if is_cut := is_spelled_out(exported) and not max_context and source.max_context > _SPELLED_OUT_CONTEXT:
                source.max_context = _SPELLED_OUT_CONTEXT
            found = canonicalize(exported, source)
            for node, window in zip(found.attentions, attention_windows(source, is_spelled_out(exported)), strict=True):
                node.update_kwarg("chunk" if window.is_chunk else "window", window.size or None)
            add_long_rope(found.program, source.model)
            verify(found.program)
        with progress.working("Checking the trace against the model"):
            check_against_source(found.program, source, found.follows_positions and not is_spelled_out(exported))
    for node in found.program.nodes(ops.attention) if source.encoded else ():
        node.update_kwarg("cache", "float16")  # As `quantize` has it.
    if is_cut:
        _log.warning("The context is limited to %d tokens. For more, give --max-context.", _SPELLED_OUT_CONTEXT)
    return found.program
