"""Takes an executor through every kind of step, and compares each result with the ops' definitions."""

from collections.abc import Iterator

import numpy as np
import torch

from infopt.ir import Program, ops
from infopt.runtime.executor import MAX_STEP_TOKENS, MAX_TOP_K, Executor, Span

_PROMPT, _TOKENS, _LONG = 40, 65, 700

Finding = tuple[str, float, float]
"""A kind of step, its error as a share of the logits' spread, and the most that it may be."""


def errors(executor: Executor, program: Program, graph: str, tolerance: float) -> Iterator[Finding]:
    ids = np.random.default_rng(0).integers(3, executor.signature.vocabulary, _TOKENS).tolist()
    expected = program.run(torch.tensor(ids), graph=graph, prompt=_PROMPT)[1].numpy()
    is_sparse = executor.signature.graphs[graph].is_sparse
    dense = program.run(torch.tensor(ids), graph=graph, prompt=_TOKENS)[1].numpy() if is_sparse else expected

    def compare(name: str, rows: slice | list[int], *spans: Span) -> Finding:
        # Rounding takes a few sparse activations across their thresholds, which does less than sparsity itself.
        found = executor.step(spans, graph=graph).logits
        return (
            name,
            _error(found, expected[rows], _chooses(program)),
            tolerance + _error(dense[rows], expected[rows]) / 2,
        )

    executor.expect(0, _TOKENS)
    yield compare("prompt", slice(_PROMPT), Span(0, ids[:_PROMPT], range(_PROMPT), prompt=_PROMPT))
    yield compare("one token", [40], Span(0, ids[40:41]))
    executor.copy_prefix(0, 1, 41)
    yield compare("few tokens", slice(41, 47), Span(0, ids[41:47], range(6)))
    yield compare("tree", [47, 48], Span(0, [5, ids[47], 6, ids[48]], [1, 3], parents=[-1, -1, 1, 1]))
    executor.keep(0, [*range(47), 48, 50])
    yield compare("moved entries", [49], Span(0, ids[49:50]))
    yield compare("replayed graph", [50], Span(0, ids[50:51]))
    yield compare("batch", [*range(51, 64), 41], Span(0, ids[51:64], range(13)), Span(1, ids[41:42]))

    executor.copy_prefix(0, 1, 64)
    everything, top = (executor.step([Span(slot, ids[64:])], k, graph) for slot, k in enumerate((0, MAX_TOP_K)))
    greatest, named = -np.sort(-everything.logits)[:, :MAX_TOP_K], everything.logits[:, top.token_ids[0]]
    yield "top k", max(_error(top.logits, greatest), _error(named, greatest)), tolerance
    for slot in (0, 1):
        executor.keep(slot, ())


def long_errors(executor: Executor, program: Program, tolerance: float) -> Iterator[Finding]:
    """In a context that several blocks share, if the program has room for one."""
    if program.max_context < _LONG or executor.signature.graphs["main"].is_sparse:
        return
    ids = np.random.default_rng(1).integers(3, executor.signature.vocabulary, _LONG).tolist()
    expected = program.run(torch.tensor(ids))[1].numpy()
    executor.expect(0, _LONG)
    executor.step([Span(0, ids[:MAX_STEP_TOKENS], ())])
    for count in (MAX_STEP_TOKENS, 150, 30, 7, 1):
        rows = slice(start := executor.length(0), start + count)
        found = executor.step([Span(0, ids[rows], range(count))]).logits
        yield f"{count} after {start}", _error(found, expected[rows], _chooses(program)), tolerance
    executor.keep(0, ())


def _chooses(program: Program) -> bool:
    """Then rounding sends a few tokens to other experts or pages, so the median token is compared."""
    return any(program.nodes(ops.top_k)) or any(node.kwargs.get("pages") for node in program.nodes(ops.attention))


def _error(found: np.ndarray, expected: np.ndarray, by_median: bool = False) -> float:
    squares = np.mean((found - expected) ** 2, axis=1)
    return float(np.sqrt(np.median(squares) if by_median else squares.mean()) / expected.std())
