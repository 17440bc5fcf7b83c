"""Writes the graphs that the executor steps.

They are token-major, and attention wants `[batch, step]`. The inputs `spread` and `collect` index from one layout to
the other, so padding costs nothing outside attention.
"""

from collections.abc import Set
from functools import partial
from pathlib import Path

from onnx_ir import Value
from torch import fx

from infopt.calibration.ranges import FLOAT16_MAX, needing_float32, peaks
from infopt.calibration.stream import Sequences
from infopt.errors import UnsupportedModelError
from infopt.ir import Program, ops
from infopt.ir.analysis import windows
from infopt.ir.exact_head import with_exact_head
from infopt.ir.ports import FEATURES, graph_features
from infopt.ir.program import attributes, operands
from infopt.ir.signature import Window
from infopt.ir.verifier import static_state

from .attention import GroupedAttention
from .encoder_graph import EncoderGraph
from .fused_ops import CudaOps, FusedOps
from .lowering import FLOAT_INPUTS, Lowering
from .plan import DATA, ENCODER, MOVER, PARTS, Graph, Layer, Plan, Stored, bias_name, cache_name, static_name
from .recurrent import RecurrentLayers
from .standard_ops import StandardOps
from .writer import FLOAT, FLOAT16, INT32, INT64, DataFile, Writer


def lower_for_cpu(program: Program, folder: Path) -> Plan:
    if program.is_encoder:
        EncoderGraph(program, writer := Writer(DataFile(folder / DATA)), FusedOps(program, writer, 2)).save(ENCODER)
        return Plan(graphs={}, windows=[])
    program, data, graphs = with_exact_head(program), DataFile(folder / DATA), {}
    for number, (name, graph) in enumerate(program.graphs.items()):
        writer = Writer(data)
        graphs[name] = _Step(program, graph, writer, FusedOps(program, writer, 1)).save(f"{number}.onnx")
    static = static_state(program)
    return Plan(
        graphs=graphs, windows=windows(program), static=Layer(static.heads, static.head_size) if static else None
    )


def lower_for_cuda(program: Program, folder: Path, sample: Sequences) -> Plan:
    """In float16, but for the nodes that `sample` shows to need more."""
    found = peaks(program, sample)
    for node in program.nodes(ops.attention):
        if (peak := max(found[x] for x in operands(node)[:3])) > FLOAT16_MAX:
            raise UnsupportedModelError(
                f"ONNX Runtime's attention on CUDA is float16, which cannot hold the {peak:.3g} that layer "
                f"{node.kwargs['layer']}'s is given. Use the device 'cpu'."
            )
    wide = needing_float32(program, found).difference(program.nodes(ops.attention))
    data, graphs, plain = DataFile(folder / DATA), {}, {}
    for number, (name, graph) in enumerate(program.graphs.items()):
        graphs[name] = _CudaStep(program, graph, Writer(data), wide, takes_trees=True).save(f"{number}.onnx")
        if graphs[name].layers and not any(window.is_chunk for window in windows(program)):  # Chunks need the bias.
            plain[name] = _CudaStep(program, graph, Writer(data), wide, takes_trees=False).save(f"{number}-plain.onnx")
    weights = {name: Stored(x.offset or 0, x.shape.numpy(), x.dtype.numpy().name) for name, x in data.tensors.items()}
    plan = Plan(graphs=graphs, windows=windows(program), plain_graphs=plain, weights=weights)
    _write_mover(Writer(data), plan.layers)
    return plan


class _Step(Lowering):
    takes_trees = fuses_rotary = fuses_experts = True

    def save(self, file: str) -> Graph:
        self._layers: dict[int, Layer] = {}
        self._writes: list[int] = []
        self._static_heads: list[tuple[int, int]] = []
        self._biases: dict[tuple[Window, str], Value] = {}
        self._recurrent = RecurrentLayers(self)
        writer, (hidden, logits) = self.writer, self.results()
        self._recurrent.finish()
        top_logits, top_ids = writer.ops(2, "TopK", logits, writer.input("k", INT64, 1))
        # TopK may pass over a NaN. Zero times the row's sum is NaN unless the whole row is finite.
        poison = writer.op("Mul", writer.op("ReduceSum", logits, writer.constant([1])), writer.constant(0, FLOAT))
        writer.output("hidden", hidden, FLOAT, "rows", self.hidden_size)
        writer.output("logits", logits, FLOAT, "rows", self.logits_size)
        writer.output("top_logits", writer.op("Add", top_logits, poison), FLOAT, "rows", "top")
        writer.output("top_ids", top_ids, INT64, "rows", "top")
        if features := graph_features(self.graph):
            copy = writer.op("Identity", self.read(features, FLOAT))
            writer.output(FEATURES, copy, FLOAT, "tokens", self.hidden_size)
        writer.save(file)
        return Graph(file, self._layers, self._writes, tuple(self._recurrent.sizes), tuple(self._static_heads))

    def recurrent(self, node: fx.Node) -> Value:
        return self._recurrent.write(node)

    def input(self, node: fx.Node) -> Value:
        if node.target in FLOAT_INPUTS:
            return self.writer.input(node.name, FLOAT, "tokens", self.widths[node] or 1)
        return self.writer.input(node.name, INT64, "rows" if node.target == "wanted" else "tokens")

    def attention(self, node: fx.Node) -> Value:
        writer, dtype, given = self.writer, self.dialect.dtype, attributes(node)
        positions = partial(writer.input, "position_ids", INT64, "batch", "step")
        op = GroupedAttention(self, node, positions if self.fuses_rotary else None)
        layer = self._layers[number := given["layer"]] = op.layer
        shape, window = ("batch", layer.kv_heads, "capacity", layer.head_size), Window.of(**given)
        result, present = op.write(
            [writer.op("Gather", x, writer.input("spread", INT64, "batch", "step")) for x in op.inputs()],
            [writer.input(cache_name("past", number, part), dtype, *shape) for part in PARTS],
            [writer.input("seqlens_k", INT32, "batch"), writer.input("total_sequence_length", INT32, 1)],
            self._bias(window, given.get("bias")) if self.takes_trees else None,
            writer.input("query_seqlens", INT32, "batch"),
        )
        for part, cache in zip(PARTS, present, strict=True):
            writer.output(cache_name("present", len(self._writes), part), cache, dtype, *shape)
        self._writes.append(number)
        return op.unpadded(writer.op("GatherND", result, writer.input("collect", INT64, "tokens", 2)))

    def cross_attention(self, node: fx.Node) -> Value:
        """All of a run's tokens have one source."""
        writer, op, given = self.writer, self.writer.op, attributes(node)
        first, heads, size = given["first_head"], given["heads"], self.widths[node] // given["heads"]
        self._static_heads.append((first, first + heads))
        keys = writer.input(static_name(first, "key"), FLOAT, heads, size, "source")
        values = writer.input(static_name(first, "value"), FLOAT, heads, "source", size)
        query = op("Mul", self.read(operands(node)[0], FLOAT), self.dialect.scalar(given["scale"]))
        shares = op("Softmax", op("MatMul", op("Transpose", self.dialect.runs(query, size), perm=[1, 0, 2]), keys))
        return self.dialect.flat(op("Transpose", op("MatMul", shares, values), perm=[1, 0, 2]))

    def _bias(self, window: Window, table: str | None) -> Value:
        writer = self.writer
        mask = writer.input(bias_name(window), self.dialect.dtype, "batch", 1, "step", "total")
        if table and (window, table) not in self._biases:
            by_head = self.by_distance(table, writer.input("distances", INT64, "batch", "step", "total"))
            self._biases[window, table] = writer.op("Add", mask, writer.op("Transpose", by_head, perm=[1, 0, 2, 3]))
        return self._biases[window, table] if table else mask


class _CudaStep(_Step):
    fuses_rotary = False  # The op's documentation does not promise that its CUDA kernels read every position.

    def __init__(
        self, program: Program, graph: fx.Graph, writer: Writer, wide: Set[fx.Node], takes_trees: bool
    ) -> None:
        super().__init__(program, graph, writer, CudaOps(program, writer, 1, FLOAT16))
        self._wide, self._float32, self.takes_trees = wide, CudaOps(program, writer, 1, FLOAT), takes_trees

    def dialect_of(self, node: fx.Node) -> StandardOps:
        return self._float32 if node in self._wide else self.dialect


def _write_mover(writer: Writer, layers: dict[int, Layer]) -> None:
    """The graph that copies cache entries on the device. Each array is seen as a list of heads' entries."""
    for number, layer in layers.items():
        sources, targets = (f"{name}.{layer.kv_heads}" for name in ("sources", "targets"))
        for part in PARTS:
            old, new = (
                writer.input(cache_name(name, number, part), FLOAT16, f"{name}.{number}", layer.head_size)
                for name in ("source", "past")
            )
            entries = writer.op("Gather", old, writer.input(sources, INT64, sources))
            places = writer.op(
                "Expand", writer.input(targets, INT64, sources, 1), writer.constant([1, layer.head_size])
            )
            moved = writer.op("ScatterElements", new, places, entries)
            writer.output(cache_name("present", number, part), moved, FLOAT16, f"past.{number}", layer.head_size)
    writer.save(MOVER)
