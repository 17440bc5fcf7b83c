"""Recurrent layers. transformers computes them in a few functions, which are swapped for one opaque op while tracing.

They have no registry. So each module of our copy that calls one is given the same code over other globals, and nothing
that the rest of the process sees is changed.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_L2_EPS = 1e-6


@torch.library.custom_op("infopt::linear_attention", mutates_args=())
def _linear_attention(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None) -> Tensor:
    """Each is `[batch, tokens, heads, ...]`."""
    raise RuntimeError("infopt::linear_attention marks a place in a trace; infopt.ir.ops.linear_attention computes it")


@_linear_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None) -> Tensor:
    return value.new_empty(value.shape)


def _delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, use_qk_l2norm_in_kernel: bool = False, **_: Any
) -> tuple[Tensor, None]:
    size = query.shape[-1]
    if use_qk_l2norm_in_kernel:  # A unit vector is an RMS norm over the root of its size.
        query, key = (functional.rms_norm(x, [size], eps=_L2_EPS / size) for x in (query, key))
        return _linear_attention(query / size, key * size**-0.5, value, g, beta), None
    return _linear_attention(query * size**-0.5, key, value, g, beta), None


def _mamba2(module: Any, x: Tensor, keys: Tensor, queries: Tensor, steps: Tensor, cache: None, **_: Any) -> Tensor:
    low, high = module.time_step_limit
    steps = functional.softplus(steps + module.dt_bias)
    steps = steps.clamp(low, high if high < torch.inf else None) if low > 0 or high < torch.inf else steps
    heads = x.unflatten(-1, (module.num_heads, -1))
    query, key = (each.unflatten(-1, (module.n_groups, -1)) for each in (queries, keys))
    mixed = _linear_attention(query, key, heads * steps[..., None], steps * -module.A_log.exp(), None)
    return (mixed + heads * module.D[:, None]).flatten(-2)


def _mamba(
    module: Any, x: Tensor, steps: Tensor, keys: Tensor, queries: Tensor, gate: Tensor, cache: None, **_: Any
) -> Tensor:
    """Each channel is a head with one value. `x`, `steps`, `gate` and the result have their tokens last."""
    x, steps, bias = x.transpose(1, 2), steps.transpose(1, 2), module.dt_proj.bias
    steps = functional.softplus(steps if bias is None else steps + bias)[..., None]
    mixed = _linear_attention(queries[:, :, None], keys[:, :, None], x[..., None] * steps, steps * -module.A_log.exp(), None)
    return (mixed[..., 0] + x * module.D).transpose(1, 2) * functional.silu(gate)


_STAND_INS: dict[str, Callable[..., Any]] = {
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_scan_forward": _mamba2,
    "mamba_scan_forward": _mamba,
}


@contextmanager
def opaque_recurrences(model: torch.nn.Module) -> Iterator[None]:
    before = {}
    for module in model.modules():
        forward = inspect.unwrap(type(module).forward)
        if isinstance(forward, FunctionType) and _STAND_INS.keys() & forward.__code__.co_names:
            names = forward.__globals__ | _STAND_INS
            copy = FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, forward.__closure__)
            copy.__kwdefaults__ = forward.__kwdefaults__
            before[module], module.forward = module.forward, MethodType(copy, module)
    try:
        yield
    finally:
        for module, forward in before.items():
            module.forward = forward
