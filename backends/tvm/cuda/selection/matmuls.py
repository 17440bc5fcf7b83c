"""Chooses the kernels of linears, experts and the output head."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

from torch import fx

from infopt.ir import ops
from infopt.ir.ops.two_stage import RESCORED
from infopt.ir.program import attributes, operands, weight_names
from infopt.runtime.executor import MAX_TOP_K

from ..calls import Argument, Call, Tensor, Value
from ..fusion import attention_reading, epilogue_nodes, function_of, projections
from ..interface import Matrix
from ..kernels import row_ops
from ..kernels.epilogues import AttentionEpilogue, Epilogue, PointwiseEpilogue
from ..kernels.experts import BATCH_HEADER, GroupChoices, Routed
from ..kernels.formats import Output
from ..kernels.functions import Function
from ..kernels.matmul import EveryRow, Matmul
from ..kernels.top_k import PART, Rescore, TopK
from ..plan import Count, Grid
from ..tuning import MatmulShape
from .rows import Selector


def linears(to: Selector, node: fx.Node, names: Sequence[str], biases: Sequence[str | None]) -> list[Value]:
    x, widths = to.halves(node), [to.shape(name)[0] for name in names]
    results = [node] if node.target is ops.linear else sorted(node.users, key=lambda pick: cast(int, pick.args[1]))
    is_whole = len(results) == len(names)
    if is_whole and (attention := attention_reading(results)) and _feeds(to, attention, biases):
        order = [results.index(x) for x in projections(attention)]
        return [_project(to, x, attention, *([each[n] for n in order] for each in (names, biases)))] * len(names)
    fused = epilogue_nodes(results) if is_whole and len(names) <= 2 and len(set(widths)) == 1 else []
    if len(names) > 1 and not fused:
        y, starts = _plain(to, x, to.shared.matrix(names), sum(widths)), itertools.accumulate(widths, initial=0)
        parts = [replace(y, width=width, start=start) for width, start in zip(widths, starts, strict=False)]
        return [
            to.row(row_ops.Pointwise(part.width, Function("bias")), part, to.vector(bias)) if bias else part
            for part, bias in zip(parts, biases, strict=True)
        ]
    y = to.result([node, *fused][-1], x.count, widths[0])
    epilogue, vectors = _pointwise(y, results, biases, fused)
    matrix = to.shared.matrix(names, paired=widths[0] * (len(names) - 1))
    _multiply(to, x, matrix, epilogue, [y, *map(to.shared.vector, vectors)])
    to.values |= dict.fromkeys(fused, y)
    return [y] * len(names)


def block_linear(to: Selector, node: fx.Node, weight: str) -> Value:
    blocks, _, outputs = to.shape(weight)
    return _plain(to, to.halves(node, blocks), to.shared.matrix([weight], blocks), outputs, blocks)


def two_stage_linear(to: Selector, node: fx.Node, x: Value, weight: str, screen: str) -> Value:
    y, table = _plain(to, to.halves(node), to.shared.matrix([screen]), to.widths[node]), to.shared.matrix([weight])
    to.calls += top_k(y, RESCORED, listed := Tensor.rows(2 * MAX_TOP_K))
    kernel = Rescore(table.format, x.width, (x.tensor.width, y.width))
    to.calls.append(Call(kernel, Grid(x.count, RESCORED), (x, y, listed, *table.tensors)))
    return y


def expert_linear(to: Selector, node: fx.Node, choices: Value, name: str, experts: int) -> Value:
    k, matrix, width = choices.width, to.shared.matrix([name], experts), to.widths[node]
    runs = to.widths[operands(node)[0]] // to.shape(name)[1]
    x, y = to.halves(node, runs), Value(Tensor.rows(width), choices.count, width)
    for shape, grid in _sizes(to, x.count):
        batches = experts + 1 + grid.most * k // shape.rows
        if (key := (choices, experts, grid)) not in to.made:
            to.made[key] = Tensor(4 * batches * (BATCH_HEADER + shape.rows))
            grouping = GroupChoices(experts, k, choices.tensor.width, shape.rows)
            to.calls.append(Call(grouping, replace(grid, most_blocks=1), (x.count, batches, choices, to.made[key])))
        kernel = Matmul(matrix.format, x.width, Routed(k // runs), PointwiseEpilogue(width // k, y.output), shape)
        arguments = (to.made[key], *_operands(x, matrix), y)
        to.calls.append(Call(kernel, replace(grid, y=kernel.blocks, times=k, most_blocks=batches), arguments))
    return y


def top_k(logits: Value, k: Argument, listed: Tensor) -> Iterator[Call]:
    parts, kernel = -(-logits.width // PART), TopK(logits.width, logits.tensor.width)
    lists = Tensor.rows(2 * MAX_TOP_K * parts) if parts > 1 else listed
    yield Call(kernel, Grid(logits.count, parts), (k, logits, lists))
    if parts > 1:
        yield Call(replace(kernel, merges=True), Grid(logits.count), (k, lists, listed))


def _sizes(to: Selector, count: Count) -> Iterator[tuple[MatmulShape, Grid]]:
    """Each shape, with a grid that launches it for the steps that it serves."""
    shapes = to.shared.tuning.matmul
    for below, most in itertools.pairwise([0, *shapes]):
        yield shapes[most], Grid(count, fewest=below + 1, most=most)


def _operands(x: Value, matrix: Matrix) -> list[Argument]:
    return [x, matrix.exponent + x.output.exponent, *matrix.tensors]


def _multiply(to: Selector, x: Value, matrix: Matrix, epilogue: Epilogue, own: list[Argument], blocks: int = 1) -> None:
    for shape, grid in _sizes(to, x.count):
        kernel = Matmul(matrix.format, x.width, EveryRow(blocks), epilogue, shape)
        grid = replace(grid, y=kernel.blocks, z=blocks, per=shape.rows)
        to.calls.append(Call(kernel, grid, (x.count, *_operands(x, matrix), *own)))


def _plain(to: Selector, x: Value, matrix: Matrix, outputs: int, blocks: int = 1) -> Value:
    y = Value(Tensor.rows(blocks * outputs), x.count, blocks * outputs)
    _multiply(to, x, matrix, PointwiseEpilogue(outputs, y.output), [y], blocks)
    return y


def _pointwise(
    y: Value, results: list[fx.Node], biases: Sequence[str | None], nodes: list[fx.Node]
) -> tuple[PointwiseEpilogue, list[str]]:
    """With the names of its vectors."""
    chain: list[tuple[fx.Node, Any, Sequence[fx.Node], Sequence[str]]]
    chain = [(x, Function("bias"), [x], [bias]) for x, bias in zip(results, biases, strict=True) if bias]
    chain += [(x, function_of(x), operands(x), list(weight_names(x))) for x in nodes]
    vectors = [name for *_, names in chain for name in names]
    numbers: dict[object, int] = {x: number for number, x in enumerate([*results, *vectors])}
    steps = list[tuple[Function, tuple[int, ...]]]()
    for node, function, inputs, names in chain:
        steps.append((function, tuple(numbers[x] for x in (*inputs, *names))))
        numbers[node] = len(results) + len(vectors) + len(steps) - 1
    return PointwiseEpilogue(y.width, y.output, len(results), tuple(steps)), vectors


def _feeds(to: Selector, attention: fx.Node, biases: Sequence[str | None]) -> bool:
    """Whether `AttentionEpilogue` can do all that lies between the linears and this attention."""
    given, turn = attributes(attention), attributes(operands(attention)[0])
    form, _ = to.shared.layer(given["layer"])
    turns_all = turn["head_size"] == form.head_size == 2 * to.shape(turn["frequencies"])[0]
    return turns_all and not (form.is_int8 or given.get("pages")) and len(set(map(bool, biases))) == 1


def _project(to: Selector, x: Value, attention: fx.Node, names: Sequence[Any], biases: Sequence[Any]) -> Value:
    """Returns the queries, which stand for all three results from here on."""
    given, (query, key, *_) = attributes(attention), operands(attention)
    (form, layer), table, turn = to.shared.layer(given["layer"]), to.shared.tokens, attributes(query)
    waves = to.waves(to.values[operands(query)[1]], turn["frequencies"], turn["amplitude"])
    output, size = Output(True, to.shared.exponent(query)), form.head_size
    queries = Value(Tensor.halves(given["heads"], size), x.count, size, output=output)
    own: list[Argument] = [queries, waves, table, *layer, *map(to.shared.vector, filter(None, biases))]
    epilogue = AttentionEpilogue(given["heads"], form, table.width, output)
    _multiply(to, x, to.shared.matrix(names, paired=size // 2), epilogue, own)
    to.values |= {query: queries, key: queries}
    to.written.add(given["layer"])
    return queries
