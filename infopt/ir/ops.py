"""The closed op set. Each op's PyTorch definition is its specification, and the oracle for every backend.

Values are token-major: float32 `[tokens, width]`, or `[tokens]` for ids, positions and flags. A node's positional
arguments are values, and its keyword arguments are attributes.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from infopt.ir.weights import Weight

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
    "tanh": torch.tanh,
}


def embedding(index: Tensor, *, table: Weight, offset: int) -> Tensor:
    return table.rows(index + offset)


def linear(x: Tensor, *, weight: Weight, bias: Weight | None) -> Tensor:
    return functional.linear(x, weight.dense(), bias.dense() if bias else None)


def norm(
    x: Tensor, *, kind: Literal["rms", "layer"], size: int, eps: float, weight: Weight | None, bias: Weight | None
) -> Tensor:
    """Normalize each run of `size` columns, which is the whole row or one head."""
    y = x.unflatten(1, (-1, size))
    if kind == "layer":
        y = y - y.mean(-1, keepdim=True)
    y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + eps)
    if weight:
        y = y * weight.dense()
    if bias:
        y = y + bias.dense()
    return y.flatten(1)


def rotary(x: Tensor, positions: Tensor, *, head_size: int, frequencies: Weight, amplitude: float) -> Tensor:
    """With `n` frequencies, turn columns `i` and `n + i` of each head together. Columns past `2n` pass through."""
    angles = positions[:, None, None].float() * frequencies.dense()
    cos, sin = angles.cos() * amplitude, angles.sin() * amplitude
    pairs = angles.shape[-1]
    low, high, rest = x.unflatten(1, (-1, head_size)).split([pairs, pairs, head_size - 2 * pairs], -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1).flatten(1)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: Tensor,
    *,
    layer: int,
    heads: int,
    kv_heads: int,
    scale: float,
    window: int | None,
    softcap: float | None,
    cache: Literal["float32", "float16", "int8"],
) -> Tensor:
    """Causal attention within each run of consecutive positions, so that sequences can be laid end to end.

    A token sees the `window` latest positions, its own included. `cache` is the least precision in which a backend
    may keep keys and values, and `layer` names where it keeps them: graphs that give the same number share a cache.
    """
    starts = (positions.diff() != 1).nonzero().flatten() + 1
    results = []
    for tokens in torch.arange(len(positions), device=positions.device).tensor_split(starts.tolist()):
        q = query[tokens].unflatten(1, (kv_heads, heads // kv_heads, -1))
        k, v = (x[tokens].unflatten(1, (kv_heads, -1)) for x in (key, value))
        scores = torch.einsum("thgd,shd->hgts", q * scale, k)
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        age = tokens[:, None] - tokens
        hidden = (age < 0) | (age >= (window or len(tokens)))
        results.append(torch.einsum("hgts,shd->thgd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v))
    return torch.cat(results).flatten(1)


def activation(x: Tensor, *, kind: str) -> Tensor:
    return ACTIVATIONS[kind](x)


def add(x: Tensor, y: Tensor) -> Tensor:
    return x + y


def mul(x: Tensor, y: Tensor) -> Tensor:
    return x * y


def scale(x: Tensor, *, factor: float) -> Tensor:
    return x * factor


def gain(x: Tensor, *, weight: Weight) -> Tensor:
    return x * weight.dense()


def hadamard(x: Tensor, *, size: int) -> Tensor:
    """The orthogonal Walsh-Hadamard transform of each run of `size` columns. It is its own inverse."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return (x.reshape(-1, size) @ (matrix / size**0.5).to(x.device)).view(x.shape)


def sparsify(x: Tensor, generated: Tensor, *, thresholds: Weight) -> Tensor:
    """Zero the values of generated tokens that are smaller than their column's threshold. A prompt's are all kept."""
    return x.masked_fill((x.abs() < thresholds.dense()) & generated[:, None], 0)


def rows(x: Tensor, wanted: Tensor) -> Tensor:
    return x[wanted]


def linears(x: Tensor, *, weights: tuple[Weight, ...], biases: tuple[Weight | None, ...]) -> tuple[Tensor, ...]:
    """Several linears of one format that read one value."""
    return tuple(linear(x, weight=weight, bias=bias) for weight, bias in zip(weights, biases, strict=True))


def add_norm(x: Tensor, y: Tensor, **attributes: Any) -> tuple[Tensor, Tensor]:
    """A sum and its norm, with the attributes of `norm`."""
    total = x + y
    return total, norm(total, **attributes)


pick = operator.getitem
"""One result of an op that has several."""

CANONICAL = (embedding, linear, norm, rotary, attention, activation, add, mul, scale, gain, hadamard, sparsify)
"""What capture produces, passes rewrite and artifacts store."""

FUSED = (rows, linears, add_norm, pick)
"""What the fusions add on the way to a backend."""
