"""Medusa (Cai et al., 2024): from the last hidden state, each head guesses the token that lies so many places ahead."""

import itertools

from torch import Tensor, fx

from infopt.ir import Program, ops
from infopt.runtime.speculation.medusa import graph_name

from .builder import Builder, ImportedHead, model_sizes
from .files import HeadFiles


class Medusa(ImportedHead):
    """Its tensors are numbered by head and then by layer. The configs that were published miscount the heads."""

    kind = "Medusa"

    def __init__(self, files: HeadFiles) -> None:
        tensors = {name.removeprefix("medusa_head."): tensor for name, tensor in files.tensors.items()}
        self._files = HeadFiles(files.name, files.config, tensors)
        self._layers = next(layer for layer in itertools.count() if f"0.{layer}.linear.weight" not in tensors)
        self._heads = next(head for head in itertools.count(1) if f"{head}.{self._layers}.weight" not in tensors)

    def check(self, program: Program) -> None:
        sizes = zip(self._files.tensor(f"0.{self._layers}.weight").shape, model_sizes(program), strict=False)
        for what, (its, ours) in zip(("vocabulary", "hidden size"), sizes, strict=False):
            self._files.require_match(what, its, ours)

    def graphs(self, program: Program, rows: Tensor) -> dict[str, fx.Graph]:
        return {graph_name(head): self._graph(Builder(program), head, rows) for head in range(self._heads)}

    def _graph(self, build: Builder, head: int, rows: Tensor) -> fx.Graph:
        x, tensor = build.input("states"), self._files.tensor
        for name in (f"{head}.{layer}.linear" for layer in range(self._layers)):
            inner = build.linear(x, name, tensor(f"{name}.weight"), tensor(f"{name}.bias"))
            x = build.op(ops.add, x, build.op(ops.activation, inner, kind="silu"))
        name = f"{head}.{self._layers}"
        build.graph.output((x, build.linear(x, name, tensor(f"{name}.weight")[rows])))
        return build.graph
