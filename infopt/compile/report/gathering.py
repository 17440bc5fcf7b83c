"""Takes the measurements that a report lacks, and puts it together."""

from collections.abc import Iterator, Mapping, Sequence

from torch import fx

from infopt.artifact.manifest import PassReport
from infopt.compile.pipeline.recipe import resolved_spec
from infopt.compile.pipeline.run import Run
from infopt.compile.report.contents import (
    CompileReport,
    Findings,
    Linears,
    ReportRow,
    Roof,
    RooflinePoint,
    SampleOutput,
    SublayerState,
    Timing,
)
from infopt.ir import FloatWeight, Program, ops, sublayers
from infopt.ir.analysis import routing
from infopt.ir.outline import Outline, Role
from infopt.ir.program import attributes
from infopt.ir.weights import InputMajor
from infopt.measure.agreement import MEASURES
from infopt.measure.evaluator import Evaluator, Measurement
from infopt.measure.speed import BandwidthProbe, bytes_read
from infopt.runtime.executor import MAX_STEP_TOKENS
from infopt.runtime.model import Model

_ENDS = (ops.linear, ops.mix)
"""The last of these in a sublayer keeps its name through every pass."""
_SLOWER = 0.98
_SAMPLE_TOKENS = 64
_QUESTIONS = ["Why is the sky blue?", "Write a Python function that reverses a string."]
_OPENINGS = ["The history of the bicycle begins", "To make good bread, you first"]


def plain_report(name: str, start: Run, run: Run) -> CompileReport:
    """With what is known without running the model."""
    rows = [ReportRow(passes=_label(start), size=start.program.size)]
    rows += [_row(each) for each in run.reports[len(start.reports) :]]
    layers = list(_layers(start.program, run.program))
    measure = MEASURES.get(run.program.task)
    return CompileReport(model=name, passes=resolved_spec(run.reports), rows=rows, layers=layers, measure=measure)


def measured_report(
    name: str, start: Run, run: Run, evaluator: Evaluator, known: Mapping[int, Measurement], findings: Findings | None
) -> CompileReport:
    """Measures the first and last programs, and any that `run` kept. `known` is keyed by the number of passes run."""
    first, last = len(start.reports), len(run.reports)
    measurements = dict(known)
    for count, program in sorted({**(run.earlier or {}), first: start.program, last: run.program}.items()):
        if count not in measurements:
            nearest = min(measurements, key=lambda other: abs(other - count), default=None)
            measurements[count] = evaluator.measure(program, None if nearest is None else measurements[nearest])
    before, after = measurements[first], measurements[last]
    level = evaluator.tokens_per_second(after.model) / after.speed

    report, speed = plain_report(name, start, run), 0.0
    rows = list(report.rows)
    for count, measurement in sorted(measurements.items()):
        figures = {
            "kl": measurement.kl,
            "kl_error": measurement.kl_error,
            "tokens_per_second": level * measurement.speed,
        }
        figures["is_slower"], speed = measurement.speed < _SLOWER * speed, measurement.speed
        rows[count - first] = rows[count - first].model_copy(update=figures)
    decoders = {"Before": (start.program, before), "After": (run.program, after)}
    timing = Timing(
        machine=evaluator.machine,
        held_out_tokens=sum(map(len, evaluator.held_out)),
        start_tokens_per_second=level,
        roof=_roof(decoders, level) if after.model.device == "cpu" and not run.program.encoder else None,
        samples=_samples(before.model, after.model),
    )
    return report.model_copy(update={"rows": rows, "measured": timing, "search": findings})


def _label(start: Run) -> str:
    return f"artifact ({resolved_spec(start.reports)})" if start.reports else "source"


def _row(done: PassReport) -> ReportRow:
    graph_kl, added_kl = (x if isinstance(x, int | float) else None for x in map(done.record.get, ("kl", "added_kl")))
    return ReportRow(
        passes=resolved_spec([done]), size=done.size or 0, added_kl=added_kl, seconds=done.seconds, graph_kl=graph_kl
    )


def _layers(before: Program, after: Program) -> Iterator[SublayerState]:
    def linears(node: fx.Node) -> Linears:
        weight = after.resolve(node)["weight"]
        kinds = {"is_float": isinstance(weight, FloatWeight), "is_sparse": isinstance(weight.layout, InputMajor)}
        return Linears(bits=weight.encoding.bits, **kinds)

    def size(program: Program, nodes: Sequence[fx.Node]) -> int:
        """How many experts there are, or else how many columns the last linear reads."""
        stacks = [node for node in nodes if node.target is ops.expert_linear]
        return attributes(stacks[-1])["among"] if stacks else program.resolve(nodes[-1])["weight"].shape[1]

    left = {node.name: each for each in sublayers(after.main) for node in each.nodes if node.target in _ENDS}
    for each in sublayers(before.main):
        if found := left.get(max(node for node in each.nodes if node.target in _ENDS).name):
            now = [node for node in found.matrices if node.target is ops.expert_linear] or list(found.matrices)
            kept = size(after, found.matrices) / size(before, each.matrices)
            yield SublayerState(
                layer=each.layer, kind=each.kind, kept=kept, first=linears(now[0]), last=linears(now[-1])
            )
        else:
            yield SublayerState(layer=each.layer, kind=each.kind, kept=0)


def _roof(decoders: Mapping[str, tuple[Program, Measurement]], level: float) -> Roof:
    """With a load for each decoder, and one for the last of them as it reads a prompt."""
    loads = [_decoding(name, program, measurement, level) for name, (program, measurement) in decoders.items()]
    *_, (program, measurement) = decoders.values()
    loads.append(_prompting(program, measurement.model, loads[-1].operations_per_byte))
    bandwidth = 1e9 * BandwidthProbe(measurement.model.threads).gigabytes_per_second()
    return Roof(
        bytes_per_second=bandwidth, operations_per_second=max(x.operations_per_second for x in loads), loads=loads
    )


def _decoding(name: str, program: Program, measurement: Measurement, level: float) -> RooflinePoint:
    operations = _weights(program, but=("lookup",))
    intensity, rate = operations / bytes_read(measurement.model), operations * level * measurement.speed
    return RooflinePoint(name=name, operations_per_byte=intensity, operations_per_second=rate)


def _prompting(program: Program, model: Model, token_intensity: float) -> RooflinePoint:
    prompt, times = [0] * min(MAX_STEP_TOKENS, model.max_context - 1), []
    for _ in range(3):
        model.reset()
        times.append(model.generate(prompt, 1, num_beams=1).stats.prefill_seconds)
    rate = _weights(program, but=("lookup", "head")) * len(prompt) / min(times)
    intensity = token_intensity * len(prompt)
    if read := routing(program):
        intensity *= (read.dense + read.chosen) / (read.dense + read.woken(len(prompt)))
    return RooflinePoint(name="Prompt", operations_per_byte=intensity, operations_per_second=rate)


def _weights(program: Program, but: tuple[Role, ...]) -> float:
    """That one token is multiplied by."""
    outline = Outline.of(program)
    return sum(count * outline.share_read(role) for (role, _), count in outline.weights.items() if role not in but)


def _samples(before: Model, after: Model) -> list[SampleOutput]:
    if (tokenizer := after.engine.inputs.tokenizer) is None or after.task != "generate":
        return []
    samples, chats = [], tokenizer.has_chat_template
    for text in _QUESTIONS if chats else _OPENINGS:
        ids = tokenizer.encode_chat([{"role": "user", "content": text}]) if chats else tokenizer.encode(text)
        ids = ids[: after.max_context // 2]
        old, new = (model.generate(ids, _SAMPLE_TOKENS, temperature=0).text for model in (before, after))
        samples.append(SampleOutput(prompt=text, before=old, after=new))
    return samples
