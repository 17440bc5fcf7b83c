"""What each kind of imported head provides, and what it writes its graphs with."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, fx

from infopt.errors import UsageError
from infopt.ir import FloatWeight, Program, Weight, WeightName, head, ops
from infopt.ir.ports import graph_input, new_graph
from infopt.ir.verifier import kv_caches

from ..shared_ends import token_lookup


class ImportedHead(ABC):
    kind: ClassVar[str]

    def check(self, program: Program) -> None:  # noqa: B027
        """Raise `UsageError` if it is for another model."""

    @abstractmethod
    def graphs(self, program: Program, rows: Tensor) -> dict[str, fx.Graph]:
        """With logits for these `rows` of its `tokens`. Their weights are added to `program`."""

    def tokens(self, program: Program) -> Tensor:
        """Those that it can guess."""
        return torch.arange(model_sizes(program)[0])

    def add_features(self, program: Program) -> None:  # noqa: B027
        """Have the main graph give what the head attends to."""


def model_sizes(program: Program) -> tuple[int, ...]:
    """The vocabulary's and the hidden states'."""
    return program.resolve(head(program.main))["weight"].shape


def require_whole_cache(program: Program) -> None:
    if program.token_budget:
        raise UsageError(
            "A draft head with attention needs every token's cache entry, and compress-kv's budget evicts some."
        )


class Builder:
    """Appends to `graph`, or to a new one."""

    def __init__(self, program: Program, graph: fx.Graph | None = None) -> None:
        self.program, self.graph = program, graph or new_graph()

    def input(self, name: str) -> fx.Node:
        return graph_input(self.graph, name)

    def op(self, op: Callable[..., Any], *inputs: fx.Node, **attributes: Any) -> fx.Node:
        return self.graph.call_function(op, inputs, attributes)

    def store(self, name: str, weight: Tensor | Weight | None) -> WeightName | None:
        if isinstance(weight, Tensor):
            weight = FloatWeight(weight.detach().float())
        return self.program.store(f"draft_head.{name}", weight) if weight else None

    def linear(self, x: fx.Node, name: str, weight: Tensor, bias: Tensor | None = None) -> fx.Node:
        return self.op(
            ops.linear, x, weight=self.store(f"{name}.weight", weight), bias=self.store(f"{name}.bias", bias)
        )

    def embedding(self) -> fx.Node:
        """The model's own. A tied table is stored in the head's basis, and two ops bring its rows back."""
        node = token_lookup(self.program)
        copy = self.op(ops.embedding, self.input("ids"), **node.kwargs)
        for op in (ops.hadamard, ops.gain):
            if (node := next(iter(node.users))).target is not op:
                break
            copy = self.op(op, copy, **node.kwargs)
        return copy

    def own_cache(self) -> dict[str, Any]:
        """The attributes that give an attention node a cache beside the model's."""
        caches = kv_caches(self.program)
        is_exact = all(each.dtype == "float32" for each in caches.values())
        return {"layer": max(caches, default=-1) + 1, "cache": "float32" if is_exact else "float16"}
