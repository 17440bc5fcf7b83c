"""Takes an executor through every kind of step, and compares each result with the ops' definitions."""

from collections.abc import Iterator

import numpy as np
import torch

from infopt.ir import Program
from infopt.runtime.executor import MAX_TOP_K, Executor, Span

_PROMPT, _TOKENS = 40, 52


def errors(executor: Executor, program: Program, graph: str, tolerance: float) -> Iterator[tuple[str, float, float]]:
    """Each kind of step, its error as a share of the logits' spread, and the most that it may be."""
    ids = np.random.default_rng(0).integers(3, executor.signature.vocabulary, _TOKENS).tolist()
    expected = program.run(torch.tensor(ids), graph=graph, prompt=_PROMPT)[1].numpy()
    is_sparse = executor.signature.graphs[graph].is_sparse
    dense = program.run(torch.tensor(ids), graph=graph, prompt=_TOKENS)[1].numpy() if is_sparse else expected

    def compare(name: str, rows: slice | list[int], *spans: Span) -> tuple[str, float, float]:
        # Rounding takes a few sparse activations across their thresholds, which does less than sparsity itself.
        found = executor.step(spans, graph=graph).logits
        return name, _error(found, expected[rows]), tolerance + _error(dense[rows], expected[rows]) / 2

    yield compare("prompt", slice(_PROMPT), Span(0, ids[:_PROMPT], range(_PROMPT), prompt=_PROMPT))
    yield compare("one token", [40], Span(0, ids[40:41]))
    yield compare("few tokens", slice(41, 47), Span(0, ids[41:47], range(6)))
    yield compare("tree", [47, 48], Span(0, [5, ids[47], 6, ids[48]], [1, 3], parents=[-1, -1, 1, 1]))
    executor.keep(0, [*range(47), 48, 50])
    yield compare("moved entries", [49], Span(0, ids[49:50]))
    executor.copy_prefix(0, 1, 44)
    yield compare("batch", [50, 44], Span(0, ids[50:51]), Span(1, ids[44:45]))

    executor.copy_prefix(0, 1, 51)
    everything, top = (executor.step([Span(slot, ids[51:])], k, graph) for slot, k in enumerate((0, MAX_TOP_K)))
    greatest, named = -np.sort(-everything.logits)[:, :MAX_TOP_K], everything.logits[:, top.token_ids[0]]
    yield "top k", max(_error(top.logits, greatest), _error(named, greatest)), tolerance
    for slot in (0, 1):
        executor.keep(slot, ())


def _error(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.sqrt(np.mean((found - expected) ** 2)) / expected.std())
