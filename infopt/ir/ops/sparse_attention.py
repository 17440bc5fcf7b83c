"""Which keys a query skips, when `attention` is given a number of `pages`.

A sequence is cut into pages. A token always reads the first, and those that hold its `RECENT` latest keys. Of the pages
between, each key-value head reads the ones that score highest on a few of the keys' columns (SparQ, Ribar et al., 2024;
Double Sparsity, Yang et al., 2024).
"""

import torch
from torch import Tensor

PAGE = 32
RECENT = 256


def tokens_read(pages: int) -> int:
    """In a sequence no longer than this, nothing is skipped. In a longer one, a token reads no more."""
    return (1 + pages) * PAGE + RECENT + PAGE - 1


def skipped_keys(queries: Tensor, keys: Tensor, spread: Tensor, pages: int, columns: int) -> Tensor:
    """`[kv_heads, 1, tokens, tokens]`, for one sequence.

    Args:
        queries: `[tokens, kv_heads, group, head_size]`, times attention's scale.
        keys: `[tokens, kv_heads, head_size]`.
        spread: `[kv_heads, head_size]`, the standard deviation of each of the keys' columns.
    """
    every = torch.arange(len(keys), device=keys.device)
    number = every[: len(keys) // PAGE]
    is_candidate = (number > 0) & (number < (every[:, None] + 1 - RECENT) // PAGE)
    is_used = _ranks(queries.square().sum(2) * spread.square()) < columns
    scores = torch.einsum("thgd,shd->hgts", queries * is_used[:, :, None], keys[: len(number) * PAGE])
    estimates = scores.unflatten(-1, (len(number), PAGE)).amax(-1).masked_fill(~is_candidate, -torch.inf)
    # The queries of a group read the same pages, and each has an equal say.
    shares = estimates.softmax(-1).sum(1, keepdim=True).masked_fill(~is_candidate, -1)
    is_skipped = is_candidate & (_ranks(shares) >= pages)
    return torch.nn.functional.pad(is_skipped.repeat_interleave(PAGE, -1), (0, len(keys) % PAGE))


def _ranks(values: Tensor) -> Tensor:
    """From 0 for the greatest. Ties go to the lower index."""
    return values.argsort(dim=-1, descending=True, stable=True).argsort(-1)
