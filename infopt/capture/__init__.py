"""From a Hugging Face model to a program that is checked to compute the same logits."""

import torch

from infopt.capture.canonical import canonicalize
from infopt.capture.check import check_against_source
from infopt.capture.export import export
from infopt.capture.masks import attention_windows
from infopt.capture.twin import float32_twin
from infopt.ir import Program, ops, verify
from infopt.ir.program import attributes
from infopt.support.progress import Progress


def capture(model: torch.nn.Module, max_context: int | None = None, progress: Progress | None = None) -> Program:
    """Trace `model`, which is left unchanged, or raise `UnsupportedModelError` with the op or trait at fault."""
    progress = progress or Progress()
    twin = float32_twin(model, max_context)
    with torch.no_grad():
        with progress.working("Tracing the model"):
            program = canonicalize(export(twin), twin.max_context)
            windows = attention_windows(twin)
            for node in program.nodes(ops.attention):
                node.update_kwarg("window", windows[attributes(node)["layer"]])
            verify(program)
        with progress.working("Checking the trace against the model"):
            check_against_source(program, twin)
    return program
