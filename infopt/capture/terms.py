"""The exported graph as terms that `match` statements can take apart."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from infopt.capture.encoded import Encoded
from infopt.capture.float_model import source_name

LAYOUT_OPS = {
    *("reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand"),
    *("transpose", "permute", "t", "numpy_T", "movedim", "flip", "roll", "repeat", "repeat_interleave"),
    *("slice", "select", "narrow", "split", "split_with_sizes", "tensor_split", "chunk", "unbind", "getitem"),
    *("cat", "concat", "stack", "copy", "slice_scatter", "select_scatter"),
}
"""Those that only move numbers."""
_IDENTITIES = {"alias", "clone", "contiguous", "detach", "detach_", "dropout", "lift_fresh_copy"}
_RESHAPES = {"expand_as", "reshape_as", "view_as", "view", "_unsafe_view"}
_CASTS = {"to", "type_as", "_to_copy"}
_FILLS = {"new_empty": 0, "new_zeros": 0, "new_ones": 1, "empty_like": 0, "zeros_like": 0, "ones_like": 1}
_AS_IDS = ("token_types", "frames")
"""These inputs count as ids too, since they also come from the text or the speech."""


class NoCanonicalForm(Exception):
    """Completes the sentence "The op X in module Y ..." for the term that is being rewritten."""


class Term:
    """A call. `Term("mul", x, 0.5)` as a pattern matches its op's name and its first arguments."""

    __match_args__ = ("op", "first", "second", "third")

    def __init__(self, node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.node, self.args, self.kwargs = node, args, kwargs
        self.op = getattr(node.target, "__name__", node.op).split(".")[0]
        padded: list[Any] = [*args, None, None, None]
        self.first, self.second, self.third = padded[:3]
        self.sources: frozenset[str] = frozenset()
        """What it depends on: inputs such as "ids", and "count" where the model numbers the tokens by itself."""
        self.parameter: str | None = None
        """The name of the first parameter or buffer that a constant is made from."""
        self.encoded: Encoded | None = None
        """Its integers, if it is a parameter that has them, or one transposed."""
        self._value: Any = None
        self._of_input: Callable[[Tensor], Tensor] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.node.meta["val"].shape)

    @property
    def is_constant(self) -> bool:
        return not self.sources

    @property
    def is_positional(self) -> bool:
        """Whether it depends on positions, and on nothing else."""
        return bool(self.sources) and "ids" not in self.sources

    @property
    def is_transposition(self) -> bool:
        """Of a matrix."""
        is_permutation = self.op == "permute" and list(self.second) == [1, 0]
        return is_permutation or self.op in ("t", "numpy_T")

    def argument(self, place: int, name: str, default: Any = None) -> Any:
        return self.args[place] if place < len(self.args) else self.kwargs.get(name, default)

    def call(self, of_term: Callable[["Term"], Any]) -> Any:
        """Apply this term's op, with something else in the place of each term among its arguments."""
        given: Any = fx.node.map_aggregate((self.args, self.kwargs), lambda x: of_term(x) if isinstance(x, Term) else x)
        assert callable(self.node.target)
        return self.node.target(*given[0], **given[1])

    def value(self) -> Any:
        """Its result when ids and positions are 0, 1, 2... Weights keep their stored type until an op reads them."""
        if self._value is None:
            self._value = self.encoded.decode() if self.encoded else self._compute(Term.value)
        return self._value

    def value_at(self, inputs: Tensor) -> Any:
        """Its result for other ids or positions, as many as were traced. It must not depend on both."""
        known: dict[Term, Any] = {}

        def of(term: Term) -> Any:
            if term.is_constant:
                return term.value()
            if term not in known:
                known[term] = term._of_input(inputs) if term._of_input else term._compute(of)
            return known[term]

        return of(self)

    def _compute(self, of: Callable[["Term"], Any]) -> Any:
        return self.call(of if self.op in LAYOUT_OPS else lambda term: _widened(of(term)))


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value


def scalar(argument: Any) -> float | None:
    """The number that an argument is, if it is one."""
    if isinstance(argument, Term):
        return float(argument.value()) if argument.is_constant and argument.value().numel() == 1 else None
    return None if argument is None else float(argument)


def terms(exported: ExportedProgram, tokens: int, encoded: Mapping[int, Encoded]) -> list[Term]:
    """Every call and input of a trace of so many `tokens`, in order, ending with the output."""
    stored = _stored_tensors(exported)
    names = map(str, exported.graph_signature.user_inputs)
    inputs = {name: frozenset([name, "ids"] if name in _AS_IDS else [name]) for name in names}
    made: dict[fx.Node, Any] = {}
    for node in exported.graph.nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), made.__getitem__)
        term, result = Term(node, tuple(args), dict(kwargs)), node.meta.get("val")
        if node.name in inputs:
            term.sources, term._value = inputs[node.name], torch.arange(tokens)[None]
            term._of_input = lambda given: given[None]
        elif node.name in stored:
            term.parameter, tensor = stored[node.name]
            term.encoded = encoded.get(tensor.data_ptr())
            term._value = None if term.encoded else tensor
        elif term.op in _IDENTITIES or (term.op in _CASTS and result.dtype == _dtype(term.first)):
            term = term.first
        elif term.op in _CASTS and result.is_floating_point() and _dtype(term.first).is_floating_point:
            term = term.first  # In a float32 model, this only widens a weight.
        elif term.op in _FILLS:
            term._value = torch.tensor(_FILLS[term.op], dtype=result.dtype).expand(term.shape)
        elif term.op == "arange" and term.shape == (tokens,) and (term.value().diff() == 1).all():
            term.sources, term._of_input = frozenset(["count"]), term.value()[0].add
        else:
            if term.op in _RESHAPES and result.dtype == _dtype(term.first):
                # What stands in for its operand may lie otherwise in memory, and only a reshape takes any strides.
                node.target = getattr(torch.ops.aten, "expand" if term.op == "expand_as" else "reshape").default
                term = Term(node, (term.first, term.shape), {})
            read: list[Any] = []
            fx.node.map_aggregate((term.args, term.kwargs), read.append)
            term.sources = frozenset().union(*(x.sources for x in read if isinstance(x, Term)))
            term.parameter = next((x.parameter for x in read if isinstance(x, Term) and x.parameter), None)
            if term.op == "transpose" and (stack := term.first.encoded) and term.args[1:] == (1, 2):
                term.encoded = replace(stack, is_transposed=not stack.is_transposed)
        made[node] = term
    return list(dict.fromkeys(made.values()))


def _dtype(term: Term) -> torch.dtype:
    return term.node.meta["val"].dtype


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
