"""The exported graph as terms that `match` statements can take apart."""

from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from infopt.capture.export import TOKENS
from infopt.capture.twin import source_name

_TRANSPARENT = {"to", "type_as", "_to_copy", "alias", "clone", "contiguous", "detach", "detach_", "dropout"}
"""Ops that leave values as they are in a float32 model at inference."""


class Term:
    """A call. `Term("mul", x, 0.5)` as a pattern matches its op's name and its first arguments."""

    __match_args__ = ("op", "first", "second", "third")

    def __init__(self, node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.node, self.args, self.kwargs = node, args, kwargs
        self.op = getattr(node.target, "__name__", node.op).split(".")[0]
        padded: list[Any] = [*args, None, None, None]
        self.first, self.second, self.third = padded[:3]
        self.sources: frozenset[str] = frozenset()
        """Which of the inputs, "ids" and "positions", it depends on."""
        self.parameter: str | None = None
        """The name of the first parameter or buffer that a constant is made from."""
        self._value: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.node.meta["val"].shape)

    @property
    def is_constant(self) -> bool:
        return not self.sources

    def call(self, *args: Any) -> Any:
        """Apply this term's op to other first arguments."""
        assert callable(self.node.target)
        return self.node.target(*args, *self.args[len(args) :], **self.kwargs)

    def value(self) -> Any:
        """The result of a term that does not depend on ids, at positions 0, 1, 2... Weights keep their stored type."""
        if self._value is None:
            self._value = self.call(*fx.node.map_aggregate(self.args, _widened))
        return self._value


def _widened(argument: Any) -> Any:
    value = argument.value() if isinstance(argument, Term) else argument
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value


def terms(exported: ExportedProgram) -> list[Term]:
    """Every call and input in order, ending with the output."""
    stored = _stored_tensors(exported)
    inputs = dict(zip(exported.graph_signature.user_inputs, ("ids", "positions"), strict=True))
    made: dict[fx.Node, Any] = {}
    for node in exported.graph.nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), made.__getitem__)
        term = Term(node, tuple(args), dict(kwargs))
        if node.name in inputs:
            term.sources, term._value = frozenset([inputs[node.name]]), torch.arange(TOKENS)[None]
        elif node.name in stored:
            term.parameter, term._value = stored[node.name]
        elif term.op in _TRANSPARENT:
            term = term.first
        else:
            read = [made[operand] for operand in node.all_input_nodes]
            term.sources = frozenset().union(*(operand.sources for operand in read))
            term.parameter = next((operand.parameter for operand in read if operand.parameter), None)
        made[node] = term
    return list(dict.fromkeys(made.values()))


def _stored_tensors(exported: ExportedProgram) -> dict[str, tuple[str, Tensor]]:
    """For each placeholder of a weight, its name and tensor. A tied weight goes by its first name."""
    tensors: dict[str, Any] = {**exported.state_dict, **exported.constants}
    first_names: dict[tuple[int, torch.Size], str] = {}
    stored = {}
    for spec in exported.graph_signature.input_specs:
        if spec.target in tensors:
            tensor = tensors[spec.target].detach()
            name = first_names.setdefault((tensor.data_ptr(), tensor.shape), source_name(spec.target))
            stored[spec.arg.name] = (name, tensor)
    return stored
