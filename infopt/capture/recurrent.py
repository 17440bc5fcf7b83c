"""Recurrent layers. transformers computes them in a few functions, which a trace sees as one opaque op."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from infopt.capture.stand_ins import calling, forwarding, names_called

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
    values, decays = x[..., None] * steps, steps * -module.A_log.exp()
    mixed = _linear_attention(queries[:, :, None], keys[:, :, None], values, decays, None)
    return (mixed[..., 0] + x * module.D).transpose(1, 2) * functional.silu(gate)


_STAND_INS: dict[str, Callable[..., Any]] = {
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_scan_forward": _mamba2,
    "mamba_scan_forward": _mamba,
}


def opaque_recurrences(model: torch.nn.Module) -> AbstractContextManager[None]:
    callers = (module for module in model.modules() if _STAND_INS.keys() & names_called(module))
    return forwarding({module: calling(module, _STAND_INS) for module in callers})
