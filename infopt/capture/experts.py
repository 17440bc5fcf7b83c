"""Routed experts. transformers looks up their implementation in a registry, where ours leaves two opaque ops.

The router, the activation and any biases are traced like the rest of the model.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS


@torch.library.custom_op("infopt::expert_linear", mutates_args=())
def _expert_linear(x: Tensor, choices: Tensor, stack: Tensor) -> Tensor:
    raise RuntimeError("infopt::expert_linear marks a place in a trace; infopt.ir.ops.expert_linear computes it")


@_expert_linear.register_fake
def _(x: Tensor, choices: Tensor, stack: Tensor) -> Tensor:
    return x.new_empty(*choices.shape, stack.shape[1])


@torch.library.custom_op("infopt::mix", mutates_args=())
def _mix(x: Tensor, shares: Tensor) -> Tensor:
    raise RuntimeError("infopt::mix marks a place in a trace; infopt.ir.ops.mix computes it")


@_mix.register_fake
def _(x: Tensor, shares: Tensor) -> Tensor:
    return x.new_empty(len(x), x.shape[-1])


def _experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    def project(x: Tensor, name: str) -> Tensor:
        stack = getattr(module, name)
        y = _expert_linear(x, top_k_index, stack.transpose(1, 2) if module.is_transposed else stack)
        return y + getattr(module, f"{name}_bias")[top_k_index] if module.has_bias else y

    if module.has_gate:
        inner = module._apply_gate(project(hidden_states, "gate_up_proj"))
    else:
        inner = module.act_fn(project(hidden_states, "up_proj"))
    results = project(inner, "down_proj")
    if getattr(module, "has_post_expert_norm", False):
        results = module._apply_post_expert_norm(results.flatten(0, 1), top_k_index.flatten()).view_as(results)
    return _mix(results, top_k_weights)


ALL_EXPERTS_FUNCTIONS.register("infopt", _experts)


def experts_modules(model: torch.nn.Module) -> list[Any]:
    """Those that go through the registry."""
    return [module for module in model.modules() if hasattr(module, "_apply_gate") and hasattr(module, "has_gate")]


def run_experts_by(model: torch.nn.Module, implementation: str) -> None:
    for module in experts_modules(model):
        module.config._experts_implementation = implementation


@contextmanager
def opaque_experts(model: torch.nn.Module) -> Iterator[None]:
    run_experts_by(model, "infopt")
    try:
        yield
    finally:
        run_experts_by(model, "eager")
