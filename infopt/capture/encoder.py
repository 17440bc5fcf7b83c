"""From an embedder or a cross-encoder to a program that is checked to compute the same results."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

from infopt.capture.canonical import canonicalize
from infopt.capture.check import check_encoder
from infopt.capture.export import export, is_spelled_out
from infopt.capture.float_encoder import FloatEncoder
from infopt.capture.float_model import FloatModel
from infopt.capture.long_rope import modules_with
from infopt.capture.masks import registered_masks, traced_scores
from infopt.capture.scores import HIDDEN, sampled_queries
from infopt.capture.sources.encoders import EncoderSetup
from infopt.errors import UnsupportedModelError
from infopt.ir import FloatWeight, Program, ops, verify
from infopt.ir.program import attributes
from infopt.support.progress import Progress


@torch.no_grad()
def float_encoder(model: Any, setup: EncoderSetup, max_context: int | None = None) -> FloatEncoder:
    source = FloatEncoder(model, setup.ending, setup.separator is not None)
    source.limit_context(max_context, setup.max_length)
    return source


@torch.no_grad()
def capture_encoder(model: Any, setup: EncoderSetup, max_context: int | None, progress: Progress) -> Program:
    """Trace `model`, which is left unchanged, or raise `UnsupportedModelError` with the op or trait at fault."""
    with progress.working("Tracing the model"):
        program = trace_encoder(source := float_encoder(model, setup, max_context))
        program.separator = setup.separator
        verify(program)
    with progress.working("Checking the trace against the model"):
        check_encoder(program, source)
    return program


def trace_encoder(source: FloatModel) -> Program:
    refusal = f"Cannot compile this {source.model.config.model_type} model as an encoder"
    found = canonicalize(exported := export(source), source)
    if any(found.program.nodes(ops.causal_conv, ops.linear_attention)) or modules_with(source.model, "longrope"):
        raise UnsupportedModelError(f"{refusal}: it has recurrent layers or LongRoPE.")
    for node, bias in zip(found.attentions, _biases(source, is_spelled_out(exported)), strict=True):
        if (table := _by_distance(bias)) is None:
            raise UnsupportedModelError(f"{refusal}: its attention's mask or bias is not one of distance alone.")
        _make_stateless(found.program, node, table)
    return found.program


def _biases(source: FloatModel, is_spelled_out: bool) -> Iterator[Tensor]:
    """What each attention adds to the scores of the `sampled_queries`, mask included: `[heads or 1, queries, keys]`."""

    @cache
    def of_mask(mask: Any) -> Tensor:
        queries, keys = sampled_queries(source.max_context).tolist(), range(source.max_context)
        return torch.cat([mask.block(range(query, query + 1), keys) for query in queries])[None].float().log()

    return (x.bias for x in traced_scores(source)) if is_spelled_out else map(of_mask, registered_masks(source))


def _by_distance(bias: Tensor) -> Tensor | None:
    """The same by the query's position less the key's, with 0 in the middle. None unless that is all it depends on."""
    context, bias = bias.shape[2], bias.masked_fill(bias < HIDDEN, -torch.inf)
    table = torch.cat([bias[:, 0, 1:].flip(1), bias[:, -1].flip(1)], 1)
    distances = sampled_queries(context)[:, None] - torch.arange(context)
    seen = table.isfinite()
    is_one_run = bool((seen == seen[0]).all() and seen[0, context - 1] and (seen[0].nonzero().diff(dim=0) == 1).all())
    return table if is_one_run and torch.allclose(table[:, distances + context - 1], bias, atol=1e-6) else None


def _make_stateless(program: Program, node: fx.Node, table: Tensor) -> None:
    reach, seen = table.shape[1] // 2, table[0].isfinite()
    given = {name: attributes(node)[name] for name in ("heads", "kv_heads", "scale", "softcap")}
    for side, count in (("behind", int(seen[reach + 1 :].sum())), ("ahead", int(seen[:reach].sum()))):
        given[side] = count if count < reach else None
    table = table.masked_fill(~seen, 0).expand(given["heads"], -1).contiguous()
    given["bias"] = program.store("relative_bias", FloatWeight(table)) if table.any() else None
    with node.graph.inserting_before(node):
        node.replace_all_uses_with(node.graph.call_function(ops.encoder_attention, node.args, given))
    node.graph.erase_node(node)
