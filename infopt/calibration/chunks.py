"""`ops.linear_attention` a chunk of tokens at a time (Yang et al., 2024).

The definition takes a Python step for each token, and its gradient keeps every state. This takes a few matmuls a chunk.
"""

import torch
from torch import Tensor

from infopt.ir import ops
from infopt.ir.ops.recurrent import by_head, sequences

_TOKENS = 64


def linear_attention(positions: Tensor, *inputs: Tensor, heads: int, key_heads: int) -> Tensor:
    if inputs[3].shape[1] != heads:  # A decay for each key column does not factor out of the products.
        return ops.linear_attention(positions, *inputs, heads=heads, key_heads=key_heads)
    results = []
    for own in sequences(positions, *by_head(*inputs, heads=heads, key_heads=key_heads)):
        state = own[0].new_zeros(heads, own[1].shape[2], own[2].shape[2])
        for query, key, written, decay, *beta in zip(*(x.transpose(0, 1).split(_TOKENS, 1) for x in own), strict=True):
            total = decay.cumsum(1)
            between = (total - total.mT).tril().exp().tril()
            if beta:  # What each token writes depends on what those before it in the chunk wrote.
                overlaps, missed = beta[0] * (key @ key.mT) * between, beta[0] * (written - total.exp() * (key @ state))
                written = torch.linalg.solve_triangular(overlaps, missed, upper=False, unitriangular=True)
            results.append((total.exp() * (query @ state) + (query @ key.mT * between) @ written).transpose(0, 1))
            state = total[:, -1:].exp() * state + ((total[:, -1:] - total).exp() * key).mT @ written
    return torch.cat(results).flatten(1)
