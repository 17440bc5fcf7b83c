"""Chooses kernels for a graph's nodes, giving a list of calls on tensors that have no memory yet."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import fx

from infopt.ir import MAIN, Program, ops, widths
from infopt.ir.ops.two_stage import RESCORED
from infopt.ir.ports import all_outputs
from infopt.ir.program import attributes, operands, weight_names
from infopt.ir.signature import Window
from infopt.ir.weights import InputMajor
from infopt.ir.weights.packing import BLOCK, STRIP, round_up
from infopt.runtime.executor import MAX_STEP_TOKENS, MAX_TOP_K

from .calls import Cache, Call, Count, Kernel, RowCall, Tensor, Value
from .interface import Interface, step_tokens
from .kernels import recurrent, routing, rowwise, whole_texts
from .kernels.append import Append
from .kernels.attention import Attention
from .kernels.experts import ExpertMatmul
from .kernels.formats import Floats, FloatSheet, Packed, PackedSheet, Rounded
from .kernels.functions import POINTWISE
from .kernels.isa import Isa
from .kernels.low_rank import LowRank
from .kernels.matmul import FloatMatmul, PackedMatmul, output_starts
from .kernels.page_choice import ChoosePages, table_length
from .kernels.rescore import Rescore
from .kernels.sparse import PARTIAL_ROWS, SparseMatmul
from .kernels.top_k import TopK
from .weights import format_of


@dataclass
class Selection:
    calls: list[Call | RowCall]
    hidden: Tensor
    logits: Tensor
    features: Tensor | None = None

    @property
    def outputs(self) -> list[Tensor]:
        return [self.hidden, self.logits, *filter(None, [self.features])]


def select(program: Program, interface: Interface, isa: Isa, graph: str = MAIN) -> Selection:
    return _Selector(program, interface, isa, program.graphs[graph]).run()


class _Selector:
    def __init__(self, program: Program, interface: Interface, isa: Isa, graph: fx.Graph) -> None:
        self.program, self.interface, self.isa, self.graph = program, interface, isa, graph
        self.widths, self.tokens = widths(program, graph), step_tokens(program)
        self.calls: list[Call | RowCall] = []
        self.waves: dict[tuple[str, float], Value] = {}

    def run(self) -> Selection:
        values: dict[fx.Node, Any] = {}
        for node in self.graph.nodes:
            if node.op == "placeholder":
                count: Count = "rows" if node.target == "wanted" else "tokens"
                values[node] = Value(self.interface.inputs[str(node.target)], count)
            elif node.op == "call_function":
                values[node] = self.node(node, *fx.map_arg(node.args, values.__getitem__))
        results = all_outputs(self.graph)
        hidden, logits, *features = (
            self.from_start(values[node], self.widths[node]).tensor for node in results.values()
        )
        if not self.program.is_encoder:
            top = (self.interface.top_logits, self.interface.top_ids)
            kernel = TopK(self.widths[results["logits"]], logits.shape[1])
            self.calls.append(Call(kernel, ("threads", "rows", "k", logits, *top)))
        return Selection(self.calls, hidden, logits, *features)

    def node(self, node: fx.Node, *inputs: Any) -> Value | tuple[Value, ...]:
        given, width, x = attributes(node), self.widths[node], inputs[0]
        match node.target:
            case ops.embedding:
                lookup = rowwise.Lookup(self.format(given["table"]), given["offset"], given.get("default_row"))
                return self.row(lookup, width, x, *self.stored(given["table"]))
            case ops.linear:
                return self.linears(x, [given["weight"]], [given["bias"]])[0]
            case ops.linears:
                return self.linears(x, given["weights"], given["biases"])
            case ops.two_stage_linear:
                return self.two_stage_linear(x, **given)
            case ops.norm:
                return self.norm(x, width, **given)
            case ops.add_norm:
                total = self.row(rowwise.Pointwise(width[0], "add"), width[0], *inputs)
                return total, self.norm(total, width[0], **given)
            case ops.rotary:
                return self.rotary(x, inputs[1], width, **given)
            case ops.attention:
                return self.attention(inputs[:3], width, given)
            case ops.cross_attention:
                return self.cross_attention(x, width, **given)
            case ops.encoder_attention:
                return self.encoder_attention(inputs[:3], width, **given)
            case ops.pool:
                result = self.scratch(width)
                kernel = whole_texts.Pooling(given["kind"], width, x.columns, result.columns)
                return self.over_texts(kernel, result, self.interface.inputs["pooled"], x.tensor, result.tensor)
            case ops.causal_conv:
                return self.recurrent(node, recurrent.Convolution(self.format(given["weight"])), inputs[1:])
            case ops.linear_attention:
                (_, key, _, decay, *_), heads = map(self.widths.__getitem__, operands(node)[1:]), given["heads"]
                sizes = (key // given["key_heads"], width // heads, heads // given["key_heads"], decay // heads)
                return self.recurrent(node, recurrent.LinearAttention(*sizes), inputs[1:])
            case ops.expert_linear:
                return self.expert_linear(node, x, inputs[1])
            case ops.top_k:
                return self.row(routing.Choose(width // given["k"], given["size"], given["k"]), width, x)
            case ops.take:
                runs = self.widths[operands(node)[0]] // given["size"]
                return self.row(routing.Take(runs, given["size"], width // runs), width, *inputs)
            case ops.expert_rows:
                table = self.format(given["table"])
                rows = routing.ExpertRows(table, width // table.shape[1])
                return self.row(rows, width, x, *self.stored(given["table"]))
            case ops.mix:
                return self.row(routing.Mix(width, self.widths[operands(node)[1]]), width, *inputs)
            case ops.activation:
                return self.row(rowwise.Pointwise(width, given["kind"]), width, x)
            case op if (name := getattr(op, "__name__", "")) in POINTWISE:
                return self.row(rowwise.Pointwise(width, name, tuple(given.items())), width, *inputs)
            case ops.gain | ops.bias:
                return self.with_vector(x, given["weight"], operator.mul if node.target is ops.gain else operator.add)
            case ops.rearrange:
                return self.rearrange(inputs, width, given["runs"], tuple(ops.Piece(*each) for each in given["pieces"]))
            case ops.sum_runs:
                return self.row(rowwise.SumRuns(width, given["size"]), width, x)
            case ops.block_linear:
                blocks = rowwise.BlockLinear(self.format(given["weight"]))
                return self.row(blocks, width, x, *self.stored(given["weight"]))
            case ops.low_rank:
                update = LowRank(self.format(given["down"]), self.format(given["up"]), given["ranks"])
                return self.row(update, width, *inputs, *self.stored(given["down"]), *self.stored(given["up"]))
            case ops.hadamard:
                return self.row(rowwise.Hadamard(width, given["size"]), width, x)
            case ops.sparsify:
                masking = rowwise.Sparsify(self.format(given["thresholds"]))
                return self.row(masking, width, *inputs, *self.stored(given["thresholds"]))
            case ops.rows:
                width = max(width, 1)  # A flag has no width of its own.
                return self.row(rowwise.Gather(width, x.start), width, inputs[1], x.tensor)
            case ops.pick:
                return x[inputs[1]]
        raise AssertionError(f"the verifier let {node.target} through")

    def scratch(self, width: int, count: Count = "tokens") -> Value:
        return Value(Tensor((self.tokens, round_up(width, BLOCK))), count)

    def row(self, op: rowwise.RowOp, width: int, first: Value, *rest: Value | Tensor) -> Value:
        result = self.scratch(width, first.count)
        self.calls.append(RowCall(op, first.count, (result, first, *rest)))
        return result

    def from_start(self, x: Value, width: int) -> Value:
        return self.row(rowwise.Rearrange(1, (ops.Piece(0, 0, width),)), width, x) if x.start else x

    def rearrange(self, inputs: tuple[Value, ...], width: int, runs: int, pieces: tuple[ops.Piece, ...]) -> Value:
        if runs == len(pieces) == pieces[0].step == 1:  # A slice is read where it lies.
            whole = inputs[pieces[0].operand]
            return Value(whole.tensor, whole.count, whole.start + pieces[0].start)
        return self.row(rowwise.Rearrange(runs, pieces), width, *inputs)

    def linears(self, x: Value, names: list[str], biases: list[str | None]) -> tuple[Value, ...]:
        form = self.format(names[0])
        x = self.matmul_input(x, form.shape[1], form)
        results = (self.sparse_matmul if isinstance(form, FloatSheet | PackedSheet) else self.matmul)(x, names)
        return tuple(
            self.with_vector(result, bias, operator.add) if bias else result
            for result, bias in zip(results, biases, strict=True)
        )

    def two_stage_linear(self, x: Value, weight: str, screen: str) -> Value:
        form = self.format(weight)
        rounded, (y,) = self.matmul_input(x, form.shape[1], form), self.linears(x, [screen], [None])
        greatest, chosen = (Tensor((self.tokens, MAX_TOP_K), dtype) for dtype in ("float32", "int32"))
        choosing = TopK(form.shape[0], y.columns.stride)
        self.calls.append(Call(choosing, ("threads", x.count, RESCORED, y.tensor, greatest, chosen)))
        tensors = (rounded.tensor, chosen, y.tensor, *self.stored(weight))
        self.calls.append(Call(Rescore(form, rounded.columns.stride), ("threads", x.count, *tensors)))
        return y

    def matmul_input(self, x: Value, width: int, form: Floats | Packed) -> Value:
        if isinstance(form, Packed):
            rounded = Rounded.of(form.encoding, self.isa)
            return self.row(rowwise.Round(width, rounded), rounded.words(width), x)
        return self.from_start(x, width)

    def expert_linear(self, node: fx.Node, x: Value, choices: Value) -> Value:
        name, experts = (attributes(node)[key] for key in ("weight", "experts"))
        form, (width, k) = self.format(name), map(self.widths.__getitem__, operands(node))
        inputs = form.shape[1]
        own_columns = Rounded.of(form.encoding, self.isa).words(inputs) if isinstance(form, Packed) else inputs
        run = 0 if width == inputs else own_columns
        tensors = [self.matmul_input(x, width, form).tensor, self.from_start(choices, k).tensor]
        tensors.append(Tensor((self.tokens, round_up(self.widths[node], BLOCK))))
        strides: Any = tuple(tensor.shape[1] for tensor in tensors)
        kernel = ExpertMatmul(form, experts, self.program.weights[name].nbytes // experts, k, run, strides)
        self.calls.append(Call(kernel, ("threads", x.count, *tensors, self.interface.expert_bytes, *self.stored(name))))
        return Value(tensors[-1], x.count)

    def recurrent(self, node: fx.Node, cell: recurrent.Cell, inputs: tuple[Value, ...]) -> Value:
        shared, width = self.interface, self.widths[node]
        result, offsets = Tensor((self.tokens, round_up(width, BLOCK))), shared.offsets[node]
        own = tuple((x.columns, self.widths[each]) for x, each in zip(inputs, operands(node)[1:], strict=True))
        weights = [part for name in weight_names(node) for part in self.stored(name)]
        tensors = (shared.spans, shared.updates, result, *(x.tensor for x in inputs), *weights)
        kernel = recurrent.Recurrent(cell, width, result.shape[1], own)
        self.calls.append(Call(kernel, ("threads", "tokens", "spans", offsets.size, offsets.inputs, *tensors)))
        return Value(result, "tokens")

    def matmul(self, x: Value, names: list[str]) -> list[Value]:
        forms = tuple(self.format(name) for name in names)
        kernel = (PackedMatmul if isinstance(forms[0], Packed) else FloatMatmul)(forms, x.columns.stride)
        *starts, width = output_starts(forms)
        y, stored = Tensor((self.tokens, width)), [part for name in names for part in self.stored(name)]
        self.calls.append(Call(kernel, ("threads", x.count, x.tensor, y, *stored)))
        return [Value(y, x.count, start) for start in starts]

    def sparse_matmul(self, x: Value, names: list[str]) -> list[Value]:
        weights = [self.program.weights[name] for name in names]
        starts = [weight.layout.start for weight in weights if isinstance(weight.layout, InputMajor)]
        first = min(starts)
        stop = round_up(max(start + weight.shape[0] for start, weight in zip(starts, weights, strict=True)), STRIP)
        kernel = SparseMatmul(self.format(names[0]), range(first // STRIP, stop // STRIP), x.columns.stride)
        y, partials = (Tensor((rows, stop - first)) for rows in (self.tokens, PARTIAL_ROWS))
        self.calls.append(Call(kernel, ("threads", x.count, x.tensor, y, partials, *self.stored(names[0]))))
        return [Value(y, x.count, start - first) for start in starts]

    def with_vector(self, x: Value, name: str, combine: Callable[[Any, Any], Any]) -> Value:
        form = self.format(name)
        return self.row(rowwise.WithVector(form, combine), form.shape[0], x, *self.stored(name))

    def norm(
        self, x: Value, width: int, kind: str, size: int, eps: float, weight: str | None, bias: str | None
    ) -> Value:
        gain, shift = (self.format(name) if name else None for name in (weight, bias))
        vectors = [part for name in (weight, bias) if name for part in self.stored(name)]
        return self.row(rowwise.Norm(width, size, kind == "layer", eps, gain, shift), width, x, *vectors)

    def rotary(
        self, x: Value, positions: Value, width: int, head_size: int, frequencies: str, amplitude: float
    ) -> Value:
        form = self.format(frequencies)
        if (frequencies, amplitude) not in self.waves:
            waves = self.row(rowwise.Waves(form, amplitude), 2 * form.shape[0], positions, *self.stored(frequencies))
            self.waves[frequencies, amplitude] = waves
        return self.row(rowwise.Rotary(width, head_size, form.shape[0]), width, x, self.waves[frequencies, amplitude])

    def attention(self, inputs: tuple[Value, ...], width: int, given: dict[str, Any]) -> Value:
        """A layer that shares an earlier one's cache writes the same entries again, which costs next to nothing."""
        shared, result = self.interface, self.scratch(width)
        (query, key, value), (pool, first_head), size = inputs, shared.layers[given["layer"]], width // given["heads"]
        weights = {slot: given[slot] for slot in ("sinks", "bias") if given.get(slot)}
        kernel = Attention(
            **{name: given[name] for name in ("heads", "kv_heads", "scale", "softcap", "cache")},
            query=query.columns,
            result=result.columns,
            append=Append(size, given["cache"], key.columns, value.columns),
            head_size=size,
            **{slot: self.format(name) for slot, name in weights.items()},
            pool_heads=shared.pools[pool].heads,
            chosen_pages=given.get("pages"),
        )
        caches = shared.caches(pool)
        pages = self.choose_pages(query, caches, given) if kernel.chosen_pages else shared.pages
        tables = (pages, shared.places, shared.paths, shared.too_old[Window.of(**given)])
        rest = key.tensor, value.tensor, *(part for name in weights.values() for part in self.stored(name))
        tensors: list[Tensor | Cache] = [query.tensor, result.tensor, *tables, *caches, *rest]
        self.calls.append(Call(kernel, ("threads", "tokens", first_head, *tensors)))
        return result

    def cross_attention(
        self, query: Value, width: int, heads: int, first_head: int, all_heads: int, scale: float, cache: str
    ) -> Value:
        shared, result = self.interface, self.scratch(width)
        kernel = Attention(heads, heads, width // heads, scale, None, cache, all_heads, query.columns, result.columns)
        tables = shared.static_pages, shared.static_places, shared.paths, shared.too_old[Window()]
        tensors: list[Tensor | Cache] = [query.tensor, result.tensor, *tables, *shared.caches(len(shared.pools))]
        self.calls.append(Call(kernel, ("threads", "tokens", first_head, *tensors)))
        return result

    def encoder_attention(self, inputs: tuple[Value, ...], width: int, bias: str | None, **given: Any) -> Value:
        rows = dict(zip(("query", "key", "value", "result"), (*inputs, self.scratch(width)), strict=True))
        given |= {name: value.columns for name, value in rows.items()}
        kernel = whole_texts.EncoderAttention(
            **given, head_size=width // given["heads"], bias=self.format(bias) if bias else None
        )
        tensors = [value.tensor for value in rows.values()] + (self.stored(bias) if bias else [])
        return self.over_texts(kernel, rows["result"], *tensors)

    def over_texts(self, kernel: Kernel, result: Value, *tensors: Tensor) -> Value:
        """An encoder wants each text's first row, so those say where the texts start."""
        self.calls.append(Call(kernel, ("threads", "rows", self.interface.inputs["wanted"], *tensors)))
        return result

    def choose_pages(self, query: Value, caches: list[Cache], given: dict[str, Any]) -> Tensor:
        shared, (pool, first_head) = self.interface, self.interface.layers[given["layer"]]
        tables = Tensor((MAX_STEP_TOKENS * given["kv_heads"] * table_length(given["pages"]),), "int32")
        own = {name: given[name] for name in ("heads", "kv_heads", "scale", "pages", "columns")}
        kernel = ChoosePages(**own, spread=self.format(given["spread"]), pool=shared.pools[pool], query=query.columns)
        tensors, spread = (query.tensor, tables, shared.pages, shared.places), self.stored(given["spread"])
        self.calls.append(Call(kernel, ("threads", "tokens", first_head, *tensors, *caches, *spread)))
        return tables

    def format(self, name: str) -> Any:
        return format_of(self.program.weights[name])

    def stored(self, name: str) -> list[Tensor]:
        weight = self.program.weights[name]
        parts = zip(weight.tensors(name).items(), format_of(weight).arrays, strict=True)
        return [Tensor(tuple(tensor.shape), array.dtype, stored=key) for (key, tensor), array in parts]
