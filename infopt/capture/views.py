"""Tensors of any shape, held as views of the IR's flat rows.

The IR has no reshapes. Every column of every value gets a number of its own, and a traced tensor becomes a view: a
tensor of the same shape whose elements are `column * TOKENS + token`. Reshapes, slices and concatenations are applied
to the view alone, and cost nothing. Columns are moved only when an op reads them in another order than they lie in.
"""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from infopt.capture.export import TOKENS
from infopt.capture.terms import NoCanonicalForm, Term
from infopt.ir import FloatWeight, Program, QuantizedWeight, WeightName, ops
from infopt.ir.ops.columns import rearrangement
from infopt.ir.ops.spec import INDEX, SPECS, Op
from infopt.ir.ports import graph_input
from infopt.ir.program import attributes, operands
from infopt.ir.weights.spilling import spilled

View = Tensor


def split(view: View) -> tuple[Tensor, Tensor]:
    """Its columns, with a token axis of one, and its tokens along that axis."""
    for axis in (axis for axis, size in enumerate(view.shape) if size == TOKENS):
        first, tokens = view.narrow(axis, 0, 1), tokens_along(axis - view.ndim)
        if not (first % TOKENS).any() and torch.equal(view, first + tokens):
            return first // TOKENS, tokens
    raise NoCanonicalForm("mixes tokens")


def unmerged(view: View) -> View:
    """With an axis for the tokens, where a model has merged them with its heads into the first."""
    is_merged = TOKENS not in view.shape and len(view) % TOKENS == 0
    return view.unflatten(0, (TOKENS, -1)) if is_merged else view


def join(columns: Tensor, tokens: Tensor) -> View:
    return columns * TOKENS + tokens


def tokens_along(axis: int) -> Tensor:
    """`axis` counts from the end."""
    return torch.arange(TOKENS).view(-1, *[1] * (-1 - axis))


class Views:
    """Writes the main graph of `program`."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._widths: dict[fx.Node, int] = {}
        self.ids, self.positions = self.input("ids"), self.input("positions")
        self._nodes: dict[Any, fx.Node] = {}
        self._columns: dict[Any, Tensor] = {}
        self._owners: list[Any] = []
        self._firsts = [1]  # So that a view's elements can have a sign.

    def input(self, name: str, width: int = INDEX) -> fx.Node:
        self._widths[node := graph_input(self.program.main, name)] = width
        return node

    def emit(self, op: Op, *inputs: fx.Node, **given: Any) -> fx.Node:
        """A node that is there already is used again."""
        if (key := (op, inputs, *given.items())) not in self._nodes:
            node = self._nodes[key] = self.program.main.call_function(op, inputs, given)
            self._widths[node] = SPECS[op].width(*map(self._widths.get, inputs), **self.program.resolve(node))
        return self._nodes[key]

    def store(self, name: str | None, tensor: Tensor) -> WeightName:
        return self.program.store(name or "constant", FloatWeight(tensor))

    def store_integers(self, constant: Term) -> WeightName | None:
        """None unless it is a matrix of integers, or a stack of them, as they are stored."""
        if constant.encoded is None or constant.encoded.is_transposed:
            return None
        return self.program.store(constant.parameter or "constant", constant.encoded.weight)

    def columns(self, owner: Any, width: int | None = None) -> Tensor:
        """The numbers of a node's columns, or of so many that stand for something not yet computed."""
        if owner not in self._columns:
            self._owners.append(owner)
            self._firsts.append(self._firsts[-1] + (width or self._widths[owner]))
            self._columns[owner] = torch.arange(*self._firsts[-2:])
        return self._columns[owner]

    def owners(self, columns: Tensor) -> Iterator[tuple[Any, Tensor, Tensor]]:
        """Each that has some of the columns, with a mask of those and their places in it."""
        rest = columns.flatten()
        while len(rest):
            number = bisect.bisect(self._firsts, int(rest[0])) - 1
            first, stop = self._firsts[number : number + 2]
            is_own = (columns >= first) & (columns < stop)
            yield self._owners[number], is_own, columns[is_own] - first
            rest = rest[(rest < first) | (rest >= stop)]

    def pointwise(self, op: Op, *views: View, **given: Any) -> View:
        """The operands are broadcast, and taken in the order in which one of them lies."""
        parts = [split(view) for view in views]
        if len({tokens.shape for _, tokens in parts}) > 1:
            raise NoCanonicalForm("mixes tokens")
        columns = torch.broadcast_tensors(*(own for own, _ in parts))
        order = best_order(columns)
        node = self.emit(op, *(self.gather(own.flatten()[order]) for own in columns), **given)
        return join(self.columns(node)[order.argsort()].view(columns[0].shape), parts[0][1])

    def along_rows(self, op: Op, view: View, **given: Any) -> View:
        """For an op that works on each run of columns, which here is the last axis."""
        columns, tokens = split(view)
        if tokens.ndim == 1:
            raise NoCanonicalForm("mixes tokens")
        return join(self.columns(self.emit(op, self.gather(columns), **given)).view(*columns.shape[:-1], -1), tokens)

    def table(self, name: str | None, rows: Tensor) -> Tensor:
        """The columns of a value that is given for each position, or by one row for all."""
        rows = rows.float() if (rows != rows[:1]).any() else rows[:1].float()
        given = {"default_row": 0} if len(rows) == 1 else {}
        table = self.store(f"{name or 'positions'}.table", rows.flatten(1).contiguous())
        node = self.emit(ops.embedding, self.positions, table=table, offset=0, **given)
        return self.columns(node).view(rows.shape[1:])

    def gather(self, columns: Tensor) -> fx.Node:
        """A node with just these columns, in order."""
        columns = columns.flatten()
        nodes: list[fx.Node] = []
        which, places = torch.empty_like(columns), torch.empty_like(columns)
        for node, is_own, own in self.owners(columns):
            if not isinstance(node, fx.Node):
                raise NoCanonicalForm("reads only one column of a pair that a rotary embedding turns")
            if node.target is ops.linear:  # Its weight's rows are moved instead, which costs nothing at run time.
                outputs, own = _first_appearances(own)
                node = self._outputs(node, outputs)
            which[is_own], places[is_own] = len(nodes), own
            nodes.append(node)
        if len(nodes) == 1 and torch.equal(places, torch.arange(self._widths[nodes[0]])):
            return nodes[0]
        if (given := rearrangement(which, places)) is None:
            raise NoCanonicalForm("shuffles columns in no regular way")
        return self.emit(ops.rearrange, *nodes, **given)

    def _outputs(self, linear: fx.Node, outputs: Tensor) -> fx.Node:
        if torch.equal(outputs, torch.arange(self._widths[linear])):
            return linear
        given = {slot: name and self._rows(name, outputs) for slot, name in attributes(linear).items()}
        if made := self.program.provenance.get(attributes(linear)["weight"]):
            rows = outputs if made.rows is None else made.rows[outputs]
            self.program.provenance[given["weight"]] = replace(made, rows=rows)
        return self.emit(ops.linear, *operands(linear), **given)

    def _rows(self, name: WeightName, rows: Tensor) -> WeightName:
        whole, first = self.program.weights[name], int(rows[0])
        if isinstance(whole, QuantizedWeight):
            return self.program.store(f"{name}@{first}", spilled(whole.select(rows)))
        if not whole.tensor.stride(0):  # A model without weights takes no memory, and nor should its parts.
            return self.store(f"{name}@{first}", whole.tensor[: len(rows)])
        is_slice = bool((rows.diff() == 1).all())
        return self.store(
            f"{name}@{first}", whole.tensor[first : first + len(rows)] if is_slice else whole.tensor[rows]
        )


def best_order(operands: Sequence[Tensor]) -> Tensor:
    """Of the elements: as the first operand that is not broadcast lies, or else along the longest axis."""
    for columns in operands:
        ordered, order = columns.flatten().sort()
        if ordered.diff().all():
            return order
    shape = operands[0].shape
    return torch.arange(shape.numel()).view(shape).permute(sorted(range(len(shape)), key=shape.__getitem__)).flatten()


def _first_appearances(numbers: Tensor) -> tuple[Tensor, Tensor]:
    """Each number once, in order, and where each of the given ones lies among those."""
    distinct, which = numbers.unique(return_inverse=True)
    firsts = torch.empty_like(distinct).scatter_reduce(0, which, torch.arange(len(which)), "amin", include_self=False)
    order = firsts.argsort()
    return distinct[order], order.argsort()[which]
