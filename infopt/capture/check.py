"""Compares a captured program with its source, so that nothing the trace missed is silently wrong."""

import torch

from infopt.capture.twin import Twin
from infopt.errors import UnsupportedModelError
from infopt.ir import Program, head
from infopt.ir.program import attributes

_TOKENS = 12
_TOLERANCE = 2e-3
"""Of the logits' spread. Float32 rounding stays ten times below it on real models."""


def check_against_source(program: Program, twin: Twin) -> None:
    """Run both on the first and on the last positions of the context."""
    tokens = min(_TOKENS, program.max_context)
    vocabulary = program.weights[attributes(head(program.main))["weight"]].shape[0]
    ids = torch.randint(vocabulary, (2, tokens), generator=torch.Generator().manual_seed(0))
    late = program.max_context - tokens
    # Laid end to end, the late run comes first: the other way round they could be one run of positions.
    positions = torch.arange(tokens) + torch.tensor([[late], [0]])
    expected = twin(ids, positions)
    found = program.run(ids.flatten(), positions.flatten())[1].view_as(expected)
    if not expected.isfinite().all():
        raise UnsupportedModelError(
            "Cannot compile this model: its own logits are not finite. Is the checkpoint whole?"
        )
    for start, ours, theirs in zip((late, 0), found, expected, strict=True):
        error, spread = (ours - theirs).square().mean().sqrt().item(), theirs.std().item()
        if not error <= _TOLERANCE * spread:
            raise UnsupportedModelError(
                f"Cannot compile this {twin.model.config.model_type} model: at positions {start} to "
                f"{start + tokens - 1} its trace is off by {error:.2g} in logits that spread over {spread:.2g}. "
                "Its attention does something other than causal softmax attention with a window and a soft cap."
            )
