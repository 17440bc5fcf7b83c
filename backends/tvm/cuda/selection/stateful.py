"""Chooses the kernels of attention and of recurrent layers."""

import itertools
from collections.abc import Sequence
from typing import Any

from torch import fx
from tvm import tirx

from infopt.ir.program import weight_names
from infopt.ir.signature import Window
from infopt.runtime.executor import MAX_STEP_TOKENS

from ...pages import most_pages
from ..calls import Argument, Call, RowCall, Tensor, Value
from ..kernels.attention import Attention
from ..kernels.page_choice import ChoosePages, EstimatePages, PageChoice
from ..kernels.paging import Append
from ..kernels.recurrent import Cell, Recurrent
from ..kernels.rowwise import Reduce
from ..pages import Line
from ..plan import Grid, Region, table_width
from .rows import Selector

_MOST_PARTS = 32
_PART_DIVISORS = {16: 1, 64: 4, MAX_STEP_TOKENS: _MOST_PARTS}
"""By the most tokens of a step. The more it has, the less a context needs to be split to fill the GPU."""


def attention(to: Selector, node: fx.Node, query: Value, key: Value, value: Value, given: dict[str, Any]) -> Value:
    shared, (form, layer) = to.shared, to.shared.layer(given["layer"])
    queries, table = to.halves(node, given["heads"]), shared.tokens
    if given["layer"] not in to.written:  # Layers may share a cache.
        to.written.add(given["layer"])
        for part, x in ((Line.KEYS, key), (Line.VALUES, value)):
            peaks = [to.reduce(Reduce(x.width, form.head_size, tirx.max, tirx.abs), x)] if form.is_int8 else []
            append = Append(x.width, form, part, table.width)
            to.calls.append(RowCall(append, x.count, None, (x, table, *layer, *peaks)))
    choice, chosen = _choose_pages(to, query, given) if given.get("pages") else (None, [])
    sinks = [shared.vector(given["sinks"])] if given.get("sinks") else []
    y = to.result(node, "tokens", to.widths[node])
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
    grids = [Grid("tokens", kernel.tiles, max(most // _PART_DIVISORS[b], 1), fewest=a + 1, most=b) for a, b in bounds]
    records = max(grid.most * grid.z * (grid.z > 1) for grid in grids) * kernel.heads * kernel.slices
    partials = Tensor(4 * records * (kernel.columns + 2))
    counters = Tensor(4 * MAX_STEP_TOKENS * kernel.tiles, kind="counters")
    arguments: tuple[Argument, ...] = (table, queries, y, partials, counters, *layer, *sinks, *chosen)
    to.calls += [Call(kernel, grid, arguments) for grid in grids]
    return y


def _choose_pages(to: Selector, query: Value, given: dict[str, Any]) -> tuple[PageChoice, list[Tensor]]:
    table, (form, layer) = to.shared.tokens, to.shared.layer(given["layer"])
    heads, pages = given["heads"], most_pages(to.shared.program.max_context)
    choice = PageChoice(form.kv_heads, heads // form.kv_heads, given["pages"], pages)
    estimates, chosen = Tensor.rows(heads * pages), Tensor(MAX_STEP_TOKENS * form.kv_heads * pages)
    estimating = EstimatePages(choice, form, given["scale"], given["columns"], query.tensor.width, table.width)
    arguments: tuple[Argument, ...] = (table, query, to.shared.vector(given["spread"]), estimates, *layer)
    parts = max(min(to.shared.tuning.attention.blocks // form.kv_heads, pages // 8), 1)
    to.calls.append(Call(estimating, Grid("tokens", form.kv_heads, parts), arguments))
    to.calls.append(Call(ChoosePages(choice, table.width), Grid("tokens", form.kv_heads), (table, estimates, chosen)))
    return choice, [chosen]


def recurrent(to: Selector, node: fx.Node, cell: Cell, inputs: Sequence[Value]) -> Value:
    width, offsets = to.widths[node], to.shared.offsets[node]
    y, tables = Value(Tensor.rows(width), "tokens", width), map(to.shared.region, (Region.SPANS, Region.UPDATES))
    kernel = Recurrent(cell, width, tuple((x.tensor.width, x.width) for x in inputs))
    arguments: tuple[Argument, ...] = (
        *tables,
        offsets.size,
        offsets.inputs,
        y,
        *inputs,
        *map(to.shared.vector, weight_names(node)),
    )
    to.calls.append(Call(kernel, Grid("spans", kernel.blocks), arguments))
    return y
