"""Compares a captured program with its source, so that nothing the trace missed is silently wrong."""

import math

import torch
from torch import Tensor

from infopt.capture.float_encoder import FloatEncoder
from infopt.capture.float_halves import FloatDecoder, FloatTextEncoder
from infopt.capture.float_model import FloatModel
from infopt.errors import UnsupportedModelError
from infopt.ir import Program, head
from infopt.ir.analysis import signature, windows
from infopt.ir.program import attributes
from infopt.runtime.speech.features import COLUMNS_PER_FRAME, STRIDE, framed

_TOKENS, _ENCODED_TOKENS = 12, 40
_TOLERANCE = 2e-3
"""Of the logits' spread. Float32 rounding stays ten times below it on real models."""


def check_against_source(program: Program, source: FloatModel, follows_positions: bool) -> None:
    """Run both on the first positions of the context and, if the source can be told its positions, on the last."""
    tokens = min(_TOKENS, program.max_context)
    vocabulary = program.weights[attributes(head(program.main))["weight"]].shape[0]
    ids = torch.randint(vocabulary, (tokens,), generator=torch.Generator().manual_seed(0))
    chunk = math.lcm(*(each.size for each in windows(program) if each.is_chunk))
    late = (program.max_context - tokens) // chunk * chunk  # The source's chunks start at its first token.
    for start in {0, late if follows_positions else 0}:
        positions = start + torch.arange(tokens)
        expected = source(ids[None], positions[None] if start else None)[0]
        if not expected.isfinite().all():
            raise UnsupportedModelError(
                "Cannot compile this model: its own logits are not finite. Is the checkpoint whole?"
            )
        found = program.run(ids, positions)[1]
        if not _is_close(found, expected):
            cause = "Its attention does something that the trace does not show"
            if not start and _is_close(found, source(ids[None], positions[None])[0]):
                cause = "It does not number its tokens 0, 1, 2 and so on"
            raise UnsupportedModelError(
                f"Cannot compile this {source.model.config.model_type} model: at positions {start} to "
                f"{start + tokens - 1} its trace is off by {_error(found, expected):.2g} in logits that spread over "
                f"{expected.std():.2g}. {cause}."
            )


def check_encoder(program: Program, source: FloatEncoder) -> None:
    """On a text, or a pair of them. A lone score has no spread, so its error is taken beside its size, or 1."""
    ids = source.any_ids(tokens := min(_ENCODED_TOKENS, program.max_context))[0]
    if program.separator is not None:
        ids[tokens // 2] = program.separator
    positions = torch.arange(tokens)
    types = program.inputs(ids, positions, positions > 0)["token_types"]
    hidden, result = source.hidden(ids[None], None, types[None])[0], source.result(ids.tolist(), types.tolist())
    found_hidden, found = program.run(ids)
    size = max(result.square().mean().sqrt().item(), program.task == "rerank")
    if not (_is_close(found_hidden, hidden) and _error(found[0], result) <= _TOLERANCE * size):
        raise UnsupportedModelError(
            f"Cannot compile this {source.model.config.model_type} model: its trace is off by "
            f"{_error(found_hidden, hidden):.2g} in the hidden states, and by {_error(found[0], result):.2g} in the "
            "result. It does something that the trace does not show, or its checkpoint is not whole."
        )


def check_halves(program: Program, encoder: FloatTextEncoder, decoder: FloatDecoder) -> None:
    random, sizes = torch.Generator().manual_seed(0), signature(program)
    assert sizes.encoder
    ids = torch.randint(sizes.vocabulary, (min(_ENCODED_TOKENS, sizes.max_context),), generator=random)
    if width := sizes.encoder.frame_width:
        given = torch.rand(width // COLUMNS_PER_FRAME, STRIDE * sizes.encoder.max_context, generator=random)
        source = torch.from_numpy(framed(given.numpy()))
    else:
        given = source = torch.randint(sizes.encoder.vocabulary, (max(len(ids) - 3, 1),), generator=random)
    expected, found = decoder(ids[None], None, encoder.hidden(given[None]))[0], program.run(ids, source=source)[1]
    if not _is_close(found, expected):
        raise UnsupportedModelError(
            f"Cannot compile this {decoder.model.config.model_type} model: its trace is off by "
            f"{_error(found, expected):.2g} in logits that spread over {expected.std():.2g}. It does something that "
            "the trace does not show, or its checkpoint is not whole."
        )


def _error(found: Tensor, expected: Tensor) -> float:
    return (found - expected).square().mean().sqrt().item()


def _is_close(found: Tensor, expected: Tensor) -> bool:
    return _error(found, expected) <= _TOLERANCE * expected.std().item()
