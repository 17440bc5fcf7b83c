"""Turns a program into a Relax module of kernels that have no schedule yet."""

import itertools
from collections.abc import Sequence, Set
from functools import cache, partial
from typing import Any

import tvm
from torch import fx
from tvm import relax, tirx

from infopt.ir import Program, ops, widths
from infopt.ir.analysis import signature, windows
from infopt.ir.ports import all_outputs
from infopt.ir.program import attributes
from infopt.ir.signature import MAIN, Window
from infopt.ir.verifier import kv_caches
from infopt.runtime.executor import MAX_STEP_TOKENS, MAX_TOP_K

from ..pages import PAGE, Pool
from . import attention, kernels
from .emitter import Emitter
from .kernels import Tensor, pointwise, table
from .plan import MOVE, Column, Plan, Size
from .schedules import Kind
from .weights import DeviceWeights, waves_name

_PRODUCTS = {Size.ONE: Kind.ONE_ROW, Size.FEW: Kind.FEW_ROWS, Size.MANY: Kind.MANY_ROWS}
_COLUMNS = {"ids": Column.ID, "positions": Column.POSITION, "generated": Column.GENERATED}


def lower(program: Program, weights: DeviceWeights, wide: Set[fx.Node]) -> tuple[tvm.IRModule, Plan]:
    """The `wide` linears keep their inputs in float32 even where float16 would be faster."""
    layers = {
        layer: Pool(each.kv_heads, each.head_size, "float32" if each.dtype == "float32" else "float16")
        for layer, each in kv_caches(program).items()
    }
    plan = Plan(
        weights=list(weights.tensors),
        layers=list(layers.values()),
        windows=windows(program),
        graphs=list(program.graphs),
    )

    builder, sizes = relax.BlockBuilder(), signature(program).graphs
    for name, graph in program.graphs.items():
        for size in Size:
            step = _Step(Emitter(builder), plan, list(layers), weights, wide, size, sizes[MAIN].hidden)
            # Arguments after the first `num_input` are not checked on every call.
            bounds: dict[str, object] = {"tir_var_upper_bound": dict.fromkeys(("tokens", "rows"), MAX_STEP_TOKENS)}
            # Unless results are planned too, the VM keeps a buffer for each number of rows that it meets.
            bounds["relax.memory_plan_dynamic_func_output"] = True
            settings = {"num_input": len(step.emit.parameters) - 1, **bounds}
            with builder.function(plan.step_name(name, size), step.emit.parameters, settings):
                builder.emit_func_output([*map(step.emit.value, step.run(graph, widths(program, graph)))])
        _top(builder, plan.top_name(name), sizes[name].logits)
    _move(builder, plan.layers)
    return builder.get(), plan


def _extent(name: str) -> Any:
    return tirx.Var(name, "int64")


def _caches(emit: Emitter, layers: Sequence[Pool]) -> list[Sequence[Tensor]]:
    pages = _extent("pages")
    shapes = [([pages, x.heads, *page], x.dtype) for x in layers for page in ((x.head_size, PAGE), (PAGE, x.head_size))]
    tensors = emit.tuple_parameter(shapes)
    return list(zip(tensors[::2], tensors[1::2], strict=True))


def _top(builder: relax.BlockBuilder, name: str, width: int) -> None:
    emit = Emitter(builder)
    logits = emit.parameter([_extent("rows"), width], "float32")

    def best(x: Tensor) -> Tensor:
        return emit.launch(kernels.firsts(emit.launch(kernels.ranks(emit.launch(x))), MAX_TOP_K))

    with builder.function(name, emit.parameters):
        candidates = kernels.members(best(kernels.group_maxima(logits)))
        tokens = emit.launch(kernels.take(candidates, best(kernels.logits_of(logits, candidates))))
        builder.emit_func_output([emit.value(emit.launch(kernels.logits_of(logits, tokens))), emit.value(tokens)])


def _move(builder: relax.BlockBuilder, layers: Sequence[Pool]) -> None:
    emit, count = Emitter(builder), _extent("count")
    olds, news = _caches(emit, layers), _caches(emit, layers)
    sources, targets = (emit.parameter([count], "int64") for _ in range(2))
    with builder.function(MOVE, emit.parameters):
        entries = [attention.read(keys, values, sources) for keys, values in olds]
        written = [emit.write(new, moved, targets) for new, moved in zip(news, entries, strict=True)]
        builder.emit_func_output([emit.value(x) for pair in written for x in pair])


class _Step:
    def __init__(
        self,
        emit: Emitter,
        plan: Plan,
        layers: list[int],
        weights: DeviceWeights,
        wide: Set[fx.Node],
        size: Size,
        hidden: int,
    ) -> None:
        self.emit, self.matrices, self.wide, self.size = emit, weights.matrices, wide, size
        tokens, rows = (1, 1) if size is Size.ONE else map(_extent, ("tokens", "rows"))
        self.tokens = emit.parameter([tokens, len(Column)], "int64")
        self.inputs = {"wanted": emit.parameter([rows], "int64"), "states": emit.parameter([tokens, hidden], "float32")}
        self.inputs |= {name: self.column(column) for name, column in _COLUMNS.items()}
        self.inputs["is_long"] = table(
            [tokens, 1], lambda at, _: self.tokens[at, int(Column.IS_LONG)].astype("float32")
        )
        self.seen = {x: emit.parameter([tokens, _extent(f"seen{n}")], "int32") for n, x in enumerate(plan.windows)}
        self.written: dict[int, Sequence[Tensor]] = {}
        self.caches = dict(zip(layers, _caches(emit, plan.layers), strict=True))
        types = [
            (x.shape, str(x.dtype).removeprefix("torch.").replace("bfloat", "uint")) for x in weights.tensors.values()
        ]
        self.weights = dict(zip(weights.tensors, emit.tuple_parameter(types), strict=True))
        self.entries = cache(lambda: emit.launch(self.column(Column.ENTRY)))

    def column(self, column: Column) -> Tensor:
        return table([self.tokens.shape[0]], lambda token: self.tokens[token, int(column)])

    def run(self, graph: fx.Graph, width: dict[fx.Node, Any]) -> list[Tensor]:
        values: dict[fx.Node, Any] = {}
        for node in graph.nodes:
            if node.op == "placeholder":
                values[node] = self.inputs[str(node.target)]
            elif node.op == "call_function":
                result = self.node(node, width[node], *fx.map_arg(node.args, values.__getitem__))
                is_shared = len(node.users) > 1 and not isinstance(result, tuple)
                values[node] = self.emit.launch(result) if is_shared else result
        return [self.emit.launch(values[node]) for node in all_outputs(graph).values()]

    def node(self, node: fx.Node, width: Any, x: Any, *others: Any) -> Tensor | tuple[Tensor, ...]:
        given, weights = attributes(node), self.weights
        match node.target:
            case ops.embedding:
                matrix = self.matrices[given["table"],]
                tensors = [weights[name] for name in matrix.tensors]
                return kernels.lookup(x, given["offset"], given.get("default_row"), matrix, tensors)
            case ops.linear:
                return self.linears(node, x, [width], (given["weight"],), [given["bias"]])[0]
            case ops.linears:
                return self.linears(node, x, width, **given)
            case ops.norm:
                return self.norm(x, **given)
            case ops.add_norm:
                total = self.emit.launch(pointwise(tirx.Add, x, *others))
                return total, self.norm(total, **given)
            case ops.rotary:
                waves = weights[waves_name(given["frequencies"], given["amplitude"])]
                return kernels.rotary(x, others[0], waves, given["head_size"])
            case ops.attention:
                return self.attention(x, others[:2], given)
            case ops.activation:
                return pointwise(kernels.POINTWISE[given["kind"]], x)
            case op if (name := getattr(op, "__name__", "")) in kernels.POINTWISE:
                return pointwise(partial(kernels.POINTWISE[name], **given), x, *others)
            case ops.gain | ops.bias:
                return pointwise(tirx.Mul if node.target is ops.gain else tirx.Add, x, weights[given["weight"]])
            case ops.rearrange:
                return kernels.rearrange([x, *others], **given)
            case ops.sum_runs:
                return self.emit.launch(kernels.sum_runs(self.emit.launch(x), given["size"]))
            case ops.block_linear:
                return self.emit.launch(kernels.block_product(self.emit.launch(x), weights[given["weight"]]))
            case ops.hadamard:
                return self.emit.launch(kernels.hadamard(self.emit.launch(x), given["size"]))
            case ops.sparsify:
                return kernels.sparsify(x, others[0], weights[given["thresholds"]])
            case ops.rows:
                return table([*others[0].shape, *x.shape[1:]], lambda row, *at: x[others[0][row], *at])
            case ops.pick:
                return x[others[0]]
        raise AssertionError(f"the verifier let {node.target} through")

    def linears(
        self, node: fx.Node, x: Tensor, widths: Sequence[int], weights: Sequence[str], biases: Sequence[str | None]
    ) -> tuple[Tensor, ...]:
        launch, matrix = self.emit.launch, self.matrices[tuple(weights)]
        tensors = [self.weights[name] for name in matrix.tensors]
        if matrix.is_input_major and self.size is not Size.MANY:
            y = launch(kernels.sum_parts(launch(kernels.sparse_parts(launch(x), matrix, tensors), Kind.SPARSE)))
        else:
            if self.size is Size.MANY and node not in self.wide:  # For the tensor cores. Sums stay float32.
                x = pointwise(lambda value: value.astype("float16"), x)
            y = launch(kernels.product(launch(x), matrix, tensors), _PRODUCTS[self.size])
        parts = map(kernels.columns, itertools.repeat(y), itertools.accumulate(widths, initial=0), widths)
        return tuple(
            pointwise(tirx.Add, part, self.weights[bias]) if bias else part
            for part, bias in zip(parts, biases, strict=True)
        )

    def norm(self, x: Tensor, kind: str, size: int, eps: float, weight: str | None, bias: str | None) -> Tensor:
        is_whole, vectors = size == int(x.shape[1]), (self.weights[name] if name else None for name in (weight, bias))
        runs = self.emit.launch(x if is_whole else kernels.runs(x, size))
        y = self.emit.launch(kernels.normalize(runs, kind == "layer", eps, *vectors), Kind.ROW_SUMS)
        return y if is_whole else kernels.flat(y)

    def attention(self, query: Tensor, new: Sequence[Tensor], given: dict[str, Any]) -> Tensor:
        launch, seen, layer = self.emit.launch, self.seen[Window.of(**given)], given["layer"]
        if layer not in self.written:  # Layers may share a cache.
            self.written[layer] = self.emit.write(self.caches[layer], new, self.entries())
        (keys, values), sinks = self.written[layer], self.weights[given["sinks"]] if given.get("sinks") else None
        scores = launch(attention.scores(launch(query), keys, seen))
        shares = launch(attention.shares(scores, seen, given["scale"], given["softcap"], sinks), Kind.ROW_SUMS)
        parts = 1 if self.size is Size.MANY else PAGE  # A few tokens alone would leave most of the GPU idle.
        return launch(kernels.sum_parts(launch(attention.mixed_parts(shares, values, seen, parts))))
