"""Chooses kernels for a graph's nodes."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import fx
from tvm import tirx

from infopt.ir import ops, widths
from infopt.ir.ops.two_stage import RESCORED
from infopt.ir.ports import all_outputs
from infopt.ir.program import attributes, operands, weight_names
from infopt.ir.signature import Window
from infopt.runtime.executor import MAX_STEP_TOKENS, MAX_TOP_K

from ..pages import most_pages
from .calls import Argument, Call, RowCall, Tensor, Value
from .fusion import epilogue_nodes, function_of
from .interface import Interface, Matrix
from .kernels import recurrent, row_ops
from .kernels.attention import Attention
from .kernels.formats import Output
from .kernels.functions import Function, square
from .kernels.matmul import BATCH_HEADER, Epilogue, GroupChoices, Matmul, Routed
from .kernels.page_choice import ChoosePages, EstimatePages, PageChoice
from .kernels.paging import Append
from .kernels.rowwise import Reduce, RowOp
from .kernels.top_k import PART, Rescore, TopK
from .pages import Line
from .plan import CHUNK, TILE, Address, Column, Count, Grid, Region, table_width
from .tuning import MatmulShape

_PLAIN = Epilogue()
_MOST_PARTS = 32
_PART_DIVISORS = {16: 1, 64: 4, MAX_STEP_TOKENS: _MOST_PARTS}
"""By the most tokens of a step. The more it has, the less a context needs to be split to fill the GPU."""


@dataclass
class Selection:
    calls: list[Call | RowCall]
    top_k: list[Call]
    outputs: list[Tensor]


def select(interface: Interface, graph: fx.Graph) -> Selection:
    return _Selector(interface, graph).run()


class _Selector:
    def __init__(self, interface: Interface, graph: fx.Graph) -> None:
        self.shared, self.graph, self.widths = interface, graph, widths(interface.program, graph)
        self.calls: list[Call | RowCall] = []
        self.values: dict[fx.Node, Any] = {}
        self.made: dict[tuple, Any] = {}
        """What several nodes may need, such as a value in float16."""

    def run(self) -> Selection:
        for node in self.graph.nodes:
            if node.op == "placeholder":
                self.values[node] = self.input(str(node.target), self.widths[node])
            elif node.op == "call_function" and node not in self.values:  # Or it is part of a matmul's epilogue.
                self.values[node] = self.node(node, *fx.map_arg(node.args, self.values.__getitem__))
        outputs = [self.whole(self.values[node]) for node in all_outputs(self.graph).values()]
        top_k = list(_top_k(outputs[1], "k", self.shared.region(Region.TOP)))
        return Selection(self.calls, top_k, [x.tensor for x in outputs])

    def input(self, name: str, width: int) -> Value:
        if name == "states":
            return Value(Tensor(address=Address(Region.STATES), width=width), "tokens", width)
        return Value(self.shared.tokens, "rows" if name == "wanted" else "tokens", 1, int(Column[name.upper()]))

    def node(self, node: fx.Node, *inputs: Any) -> Any:
        given, width, x = attributes(node), self.widths[node], inputs[0]
        if function := function_of(node):
            return self.row(row_ops.Pointwise(width, function), *inputs, *map(self.vector, weight_names(node)))
        match node.target:
            case ops.embedding:
                table, rows = self.shared.matrix([given["table"]]), self.shape(given["table"])[0]
                known = (table.format, table.exponent, rows, given["offset"], given.get("default_row"))
                return self.row(row_ops.Lookup(width, *known), x, *table.tensors)
            case ops.linear:
                return self.linears(node, [given["weight"]], [given["bias"]])[0]
            case ops.linears:
                return self.linears(node, given["weights"], given["biases"])
            case ops.two_stage_linear:
                return self.two_stage_linear(node, x, **given)
            case ops.block_linear:
                runs, result = self.shape(given["weight"])[0], Value(Tensor.rows(width), x.count, width)
                return self.matmul(self.halves(node, runs), self.shared.matrix([given["weight"]], runs), result, runs)
            case ops.expert_linear:
                return self.expert_linear(node, inputs[1], given["weight"], given["experts"])
            case ops.attention:
                return self.attention(node, *inputs[:3], given)
            case ops.causal_conv:
                return self.recurrent(
                    node, recurrent.Convolution(self.shape(given["weight"])[0] - 1, width), inputs[1:]
                )
            case ops.linear_attention:
                heads, key_heads = given["heads"], given["key_heads"]
                sizes = (inputs[2].width // key_heads, width // heads, heads // key_heads, inputs[4].width // heads)
                return self.recurrent(node, recurrent.LinearAttention(*sizes), inputs[1:])
            case ops.norm:
                return self.norm(x, **given)
            case ops.add_norm:
                total = self.row(row_ops.Pointwise(x.width, Function("add")), *inputs)
                return total, self.norm(total, **given)
            case ops.rotary:
                return self.rotary(*inputs, **given)
            case ops.rearrange:
                pieces = tuple(ops.Piece(*each) for each in given["pieces"])
                if given["runs"] == len(pieces) == pieces[0].step == 1:  # A slice is read where it lies.
                    whole = inputs[pieces[0].operand]
                    return replace(whole, width=width, start=whole.start + pieces[0].start)
                return self.row(row_ops.Rearrange(width, pieces), *inputs)
            case ops.sum_runs:
                return self.reduce(Reduce(x.width, given["size"], operator.add), x)
            case ops.hadamard:
                return self.row(row_ops.Hadamard(width, given["size"]), x)
            case ops.sparsify:
                return self.row(row_ops.Sparsify(width), *inputs, self.vector(given["thresholds"]))
            case ops.top_k:
                ranks = self.row(row_ops.Ranks(x.width, given["size"]), x)
                return self.row(row_ops.Firsts(width, given["size"], given["k"]), ranks)
            case ops.take:
                return self.row(row_ops.Take(width, given["size"], width * given["size"] // x.width), *inputs)
            case ops.expert_rows:
                rows = row_ops.ExpertRows(width, *self.shape(given["table"]))
                return self.row(rows, x, self.shared.vector(given["table"]))
            case ops.mix:
                return self.row(row_ops.Mix(width, inputs[1].width), *inputs)
            case ops.rows:
                return self.row(row_ops.Gather(x.width, x.tensor.width, x.start, x.tensor.dtype), inputs[1], x.tensor)
            case ops.pick:
                return x[inputs[1]]
        raise AssertionError(f"the verifier let {node.target} through")

    def shape(self, name: str) -> tuple[int, ...]:
        return self.shared.program.weights[name].shape

    # Row ops

    def row(self, op: RowOp, first: Value, *rest: Value | Tensor, width: int = 0) -> Value:
        result = Value(Tensor.rows(width or op.width), first.count, width or op.width)
        self.calls.append(RowCall(op, first.count, result.tensor, (first, *rest)))
        return result

    def reduce(self, op: Reduce, x: Value) -> Value:
        return self.row(op, x, width=op.width // op.size)

    def vector(self, name: str) -> Value:
        return Value(tensor := self.shared.vector(name), "tokens", tensor.width)

    def whole(self, x: Value) -> Value:
        """In a tensor that has no other columns."""
        return x if x.width == x.tensor.width else self.row(row_ops.Rearrange(x.width, (ops.Piece(0, 0, x.width),)), x)

    def norm(self, x: Value, kind: str, size: int, eps: float, weight: str | None, bias: str | None) -> Value:
        if kind == "layer":
            x = self.row(row_ops.Centre(x.width, size), x, self.reduce(Reduce(x.width, size, operator.add), x))
        squares = self.reduce(Reduce(x.width, size, operator.add, square), x)
        vectors = {Function(op): self.vector(name) for op, name in (("gain", weight), ("bias", bias)) if name}
        return self.row(row_ops.Normalize(x.width, size, eps, tuple(vectors)), x, squares, *vectors.values())

    def rotary(self, x: Value, positions: Value, head_size: int, frequencies: str, amplitude: float) -> Value:
        vector = self.vector(frequencies)
        if (key := (frequencies, amplitude)) not in self.made:
            self.made[key] = self.row(row_ops.Waves(2 * vector.width, amplitude), positions, vector)
        return self.row(row_ops.Rotary(x.width, head_size, vector.width), x, self.made[key])

    def halves(self, reader: fx.Node, runs: int = 1) -> Value:
        """A node's first operand in float16, with a row for each of its runs. The value's width is a run's."""
        source = operands(reader)[0]
        if (x := self.values[source]).output.is_half:
            return x
        if (source, runs) not in self.made:
            size, output = x.width // runs, Output(True, self.shared.exponent(source))
            self.made[source, runs] = made = Value(Tensor.halves(runs, size), x.count, size, output=output)
            self.calls.append(RowCall(row_ops.ToHalves(x.width, size, output), x.count, None, (x, made.tensor)))
        return self.made[source, runs]

    def result(self, node: fx.Node, count: Count, width: int) -> Value:
        """For a kernel that can write float16, as it does if only matmuls read it."""
        if all(user.target in (ops.linear, ops.linears) for user in node.users):
            return Value(Tensor.halves(1, width), count, width, output=Output(True, self.shared.exponent(node)))
        return Value(Tensor.rows(width), count, width)

    # Matmuls

    def sizes(self, count: Count) -> Iterator[tuple[MatmulShape, Grid]]:
        """Each shape, with a grid that launches it for the steps that it serves."""
        shapes = self.shared.tuning.matmul
        for below, most in itertools.pairwise([0, *shapes]):
            yield shapes[most], Grid(count, fewest=below + 1, most=most)

    def matmul(
        self, x: Value, matrix: Matrix, y: Value, runs: int = 1, epilogue: Epilogue = _PLAIN, *vectors: Tensor
    ) -> Value:
        for shape, grid in self.sizes(x.count):
            kernel = Matmul(matrix.format, shape, epilogue=epilogue, output=y.output)
            self.launch(kernel, replace(grid, z=runs, per=shape.rows), x.count, x, matrix, y, y.width // runs, *vectors)
        return y

    def launch(
        self, kernel: Matmul, grid: Grid, rows: Argument, x: Value, matrix: Matrix, y: Value, width: int, *more: Tensor
    ) -> None:
        blocks = -(-width * kernel.epilogue.linears // (TILE * kernel.shape.block_tiles))
        numbers = (-(-x.width // CHUNK), width, matrix.exponent + x.output.exponent)
        self.calls.append(Call(kernel, replace(grid, y=blocks), (rows, x, y, *numbers, *more, *matrix.tensors)))

    def linears(self, node: fx.Node, names: Sequence[str], biases: Sequence[str | None]) -> list[Value]:
        x, own = self.halves(node), [self.shape(name)[0] for name in names]
        results = [node] if node.target is ops.linear else sorted(node.users, key=lambda pick: pick.args[1])
        fused = epilogue_nodes(results) if len(results) == len(names) <= 2 and len(set(own)) == 1 else []
        if len(names) > 1 and not fused:
            y = self.matmul(x, self.shared.matrix(names), Value(Tensor.rows(sum(own)), x.count, sum(own)))
            starts = itertools.accumulate(own, initial=0)
            parts = [replace(y, width=width, start=start) for width, start in zip(own, starts, strict=False)]
            return [
                self.row(row_ops.Pointwise(part.width, Function("bias")), part, self.vector(bias)) if bias else part
                for part, bias in zip(parts, biases, strict=True)
            ]
        epilogue, vectors = _epilogue(results, biases, fused)
        matrix, y = self.shared.matrix(names, 1, len(names) > 1), self.result([node, *fused][-1], x.count, own[0])
        self.values |= dict.fromkeys(fused, y)
        return [self.matmul(x, matrix, y, 1, epilogue, *map(self.shared.vector, vectors))] * len(names)

    def two_stage_linear(self, node: fx.Node, x: Value, weight: str, screen: str) -> Value:
        y, table = Value(Tensor.rows(self.widths[node]), x.count, self.widths[node]), self.shared.matrix([weight])
        self.matmul(self.halves(node), self.shared.matrix([screen]), y)
        self.calls += _top_k(y, RESCORED, listed := Tensor.rows(2 * MAX_TOP_K))
        kernel = Rescore(table.format, x.width, (x.tensor.width, y.width))
        self.calls.append(Call(kernel, Grid(x.count, RESCORED), (x, y, listed, *table.tensors)))
        return y

    def expert_linear(self, node: fx.Node, choices: Value, name: str, experts: int) -> Value:
        k, matrix = choices.width, self.shared.matrix([name], experts)
        runs = self.widths[operands(node)[0]] // self.shape(name)[1]
        x, y = self.halves(node, runs), Value(Tensor.rows(self.widths[node]), choices.count, self.widths[node])
        for shape, grid in self.sizes(x.count):
            batches = experts + 1 + grid.most * k // shape.rows
            if (key := (choices, experts, grid)) not in self.made:
                self.made[key] = Tensor(4 * batches * (BATCH_HEADER + shape.rows))
                grouping = GroupChoices(experts, k, choices.tensor.width, shape.rows)
                self.calls.append(
                    Call(grouping, replace(grid, most_blocks=1), (x.count, batches, choices, self.made[key]))
                )
            kernel, own = Matmul(matrix.format, shape, Routed(k // runs)), replace(grid, times=k, most_blocks=batches)
            self.launch(kernel, own, self.made[key], x, matrix, y, y.width // k)
        return y

    # Ops with state

    def attention(self, node: fx.Node, query: Value, key: Value, value: Value, given: dict[str, Any]) -> Value:
        shared, (form, layer) = self.shared, self.shared.layer(given["layer"])
        queries, table = self.halves(node, given["heads"]), shared.tokens
        if ("written", given["layer"]) not in self.made:  # Layers may share a cache.
            self.made["written", given["layer"]] = True
            for part, x in ((Line.KEYS, key), (Line.VALUES, value)):
                peaks = [self.reduce(Reduce(x.width, form.head_size, tirx.max, tirx.abs), x)] if form.is_int8 else []
                append = Append(x.width, form, part, table.width)
                self.calls.append(RowCall(append, x.count, None, (x, table, *layer, *peaks)))
        choice, chosen = self.choose_pages(query, given) if given.get("pages") else (None, [])
        sinks = [shared.vector(given["sinks"])] if given.get("sinks") else []
        y = self.result(node, "tokens", query.width)
        kernel = Attention(
            format=form,
            heads=given["heads"],
            scale=given["scale"] * 2.0**queries.output.exponent,
            softcap=given["softcap"],
            has_sinks=bool(sinks),
            choice=choice,
            table_width=table.width,
            window=table_width(shared.windows.index(Window.of(**given))),
            shape=shared.tuning.attention,
            output=y.output,
        )
        most = min(kernel.shape.blocks // kernel.tiles, _MOST_PARTS)
        bounds = itertools.pairwise([0, *_PART_DIVISORS])
        grids = [
            Grid("tokens", kernel.tiles, max(most // _PART_DIVISORS[b], 1), fewest=a + 1, most=b) for a, b in bounds
        ]
        records = max(grid.most * grid.z * (grid.z > 1) for grid in grids) * kernel.heads * kernel.slices
        partials = Tensor(4 * records * (kernel.columns + 2))
        counters = Tensor(4 * MAX_STEP_TOKENS * kernel.tiles, kind="counters")
        arguments = (table, queries, y, partials, counters, *layer, *sinks, *chosen)
        self.calls += [Call(kernel, grid, arguments) for grid in grids]
        return y

    def choose_pages(self, query: Value, given: dict[str, Any]) -> tuple[PageChoice, list[Tensor]]:
        table, (form, layer) = self.shared.tokens, self.shared.layer(given["layer"])
        heads, pages = given["heads"], most_pages(self.shared.program.max_context)
        choice = PageChoice(form.kv_heads, heads // form.kv_heads, given["pages"], pages)
        estimates, chosen = Tensor.rows(heads * pages), Tensor(MAX_STEP_TOKENS * form.kv_heads * pages)
        estimating = EstimatePages(choice, form, given["scale"], given["columns"], query.tensor.width, table.width)
        arguments = (table, query, self.shared.vector(given["spread"]), estimates, *layer)
        parts = max(min(self.shared.tuning.attention.blocks // form.kv_heads, pages // 8), 1)
        self.calls.append(Call(estimating, Grid("tokens", form.kv_heads, parts), arguments))
        self.calls.append(
            Call(ChoosePages(choice, table.width), Grid("tokens", form.kv_heads), (table, estimates, chosen))
        )
        return choice, [chosen]

    def recurrent(self, node: fx.Node, cell: recurrent.Cell, inputs: Sequence[Value]) -> Value:
        width, offsets = self.widths[node], self.shared.offsets[node]
        y, tables = Value(Tensor.rows(width), "tokens", width), map(self.shared.region, (Region.SPANS, Region.UPDATES))
        kernel = recurrent.Recurrent(cell, width, tuple((x.tensor.width, x.width) for x in inputs))
        arguments = (*tables, offsets.size, offsets.inputs, y, *inputs, *map(self.shared.vector, weight_names(node)))
        self.calls.append(Call(kernel, Grid("spans", kernel.blocks), arguments))
        return y


def _epilogue(results: list[fx.Node], biases: Sequence[str | None], nodes: list[fx.Node]) -> tuple[Epilogue, list[str]]:
    """With the names of its vectors."""
    vectors = [*filter(None, biases), *(name for node in nodes for name in weight_names(node))]
    numbers = {node: number for number, node in enumerate(results)}
    steps: list[tuple[Any, tuple[int, ...]]] = []
    biased = [(node, Function("bias"), [node], [bias]) for node, bias in zip(results, biases, strict=True) if bias]
    for node, function, inputs, own in [*biased, *((x, function_of(x), operands(x), weight_names(x)) for x in nodes)]:
        steps.append((function, (*(numbers[x] for x in inputs), *(len(results) + vectors.index(x) for x in own))))
        numbers[node] = len(results) + len(vectors) + len(steps) - 1
    return Epilogue(len(results), len(vectors), tuple(steps)), vectors


def _top_k(logits: Value, k: Argument, listed: Tensor) -> Iterator[Call]:
    parts, kernel = -(-logits.width // PART), TopK(logits.width, logits.tensor.width)
    lists = Tensor.rows(2 * MAX_TOP_K * parts) if parts > 1 else listed
    yield Call(kernel, Grid(logits.count, parts), (k, logits, lists))
    if parts > 1:
        yield Call(replace(kernel, merges=True), Grid(logits.count), (k, lists, listed))
