"""The head as it is trained: a narrow residual MLP from a state and a token's embedding to the next state."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .examples import EPS, Examples

WIDTH = 512
"""In the minutes that training has, a narrow network sees more examples and guesses better than a wide one."""
BLOCKS = 2


def _linear(inputs: int, outputs: int, gain: float, generator: torch.Generator) -> nn.Linear:
    """`gain` is how much it scales its input at first. The global random state is left alone."""
    linear = nn.Linear(inputs, outputs, device="meta")
    linear.weight = nn.Parameter(torch.randn(outputs, inputs, generator=generator) * gain / inputs**0.5)
    linear.bias = nn.Parameter(torch.zeros(outputs))
    return linear


def _normalized(x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[1:], eps=EPS)


class Block(nn.Module):
    def __init__(self, width: int, generator: torch.Generator) -> None:
        super().__init__()
        self.gate, self.up = (_linear(width, 3 * width // 2, 1, generator) for _ in range(2))
        self.down = _linear(3 * width // 2, width, 0.1, generator)

    def forward(self, x: Tensor) -> Tensor:
        normal = _normalized(x)
        return x + self.down(functional.silu(self.gate(normal)) * self.up(normal))


class Network(nn.Module):
    def __init__(self, examples: Examples, seed: int) -> None:
        super().__init__()
        generator, states = torch.Generator().manual_seed(seed), len(examples.state_basis.mean)
        width = min(WIDTH, 2 * states)
        self.from_state = _linear(states, width, 0.2, generator)
        self.from_token = _linear(len(examples.token_basis.mean), width, 0.2, generator)
        self.blocks = nn.Sequential(*(Block(width, generator) for _ in range(BLOCKS)))
        self.gain = nn.Parameter(torch.full((width,), 0.3))
        self.to_state = _linear(width, states, 1, generator)
        self.logit_bias = nn.Parameter(examples.output_bias.clone())

    def forward(self, states: Tensor, embedded: Tensor) -> Tensor:
        return self.to_state(_normalized(self.blocks(self.from_state(states) + self.from_token(embedded))) * self.gain)
