import pytest
import torch
from torch.nn import functional

from infopt.calibration import chunks
from infopt.ir import ops


@pytest.mark.parametrize("has_beta", [False, True])
def test_chunks_give_the_results_and_gradients_of_the_definition(has_beta):
    torch.manual_seed(0)
    positions = torch.cat([torch.arange(length) for length in (150, 1, 64)])
    query, key, value, decay, beta = (torch.randn(len(positions), width) for width in (16, 16, 24, 4, 4))
    key = functional.normalize(key.view(-1, 2, 8), dim=2).flatten(1)
    decay = -(3 * decay - 2).exp()  # From none to all.
    inputs = [x.requires_grad_() for x in (query, key, value, decay, beta.sigmoid())[: 4 + has_beta]]
    found, expected = (
        f(positions, *inputs, heads=4, key_heads=2) for f in (chunks.linear_attention, ops.linear_attention)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-3 * expected.std().item())
    for ours, theirs in zip(*(torch.autograd.grad(y.square().sum(), inputs) for y in (found, expected)), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-3 * theirs.abs().max().item())
