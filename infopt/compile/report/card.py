"""The text of an artifact's model card, for the Hub. It names no path of the machine that compiled it."""

from pathlib import PurePath

import yaml

from infopt.artifact.manifest import Manifest
from infopt.compile.pipeline.recipe import resolved_spec
from infopt.compile.report.contents import CompileReport
from infopt.ir.signature import Task
from infopt.support.units import mebibytes, nats

_USES = {
    "generate": ("text-generation", "run", '"Hello"'),
    "transcribe": ("automatic-speech-recognition", "transcribe", "speech.mp3"),
    "embed": ("sentence-similarity", "embed", "texts.txt -o embeddings.npy"),
    "rerank": ("text-ranking", "rerank", '"A query" documents.txt'),
}
"""For each task, the Hub's name for it, a command, and its arguments after the model."""


def example_command(task: Task, model: str, is_bundle: bool = False) -> str:
    _, command, arguments = _USES[task]
    return f"python {model} {command} {arguments}" if is_bundle else f"infopt {command} {model} {arguments}"


def card_text(manifest: Manifest, report: CompileReport) -> str:
    source, tag = manifest.source, _USES[manifest.signature.task][0]
    front: dict[str, object] = {"library_name": "infopt", "pipeline_tag": tag, "tags": ["infopt"]}
    if source.revision:
        front |= {"base_model": source.name, "base_model_relation": "finetune" if source.adapter else "quantized"}
    facts = {
        "source": _origin(source.name, source.revision) or "a model in memory",
        **({"adapter": _origin(source.adapter, source.adapter_revision)} if source.adapter else {}),
        "passes": resolved_spec(manifest.report.passes),
        "weights": mebibytes(sum(manifest.report.bytes_by_format.values())),
        "context": manifest.signature.max_context,
    }
    listing = "".join(f"    {line}\n" for line in yaml.safe_dump(facts, sort_keys=False, width=1000).splitlines())
    return (
        f"---\n{yaml.safe_dump(front, sort_keys=False)}---\n\n# An infopt artifact\n\n{listing}\n"
        f"## Quality\n\n{_quality(report)}\n\n"
        f"## Use\n\n    {example_command(manifest.signature.task, 'FOLDER_OR_HUB_ID')}\n\n"
        "The license of the source model applies.\n"
    )


def _origin(name: str, revision: str | None) -> str:
    return f"{name}@{revision}" if revision else PurePath(name).name


def _quality(report: CompileReport) -> str:
    last = report.rows[-1]
    if last.agreement is not None:
        return f"Mean {report.measure} with the model that this compile started with: {last.agreement:.4f}."
    if last.kl is None:
        return "Not measured by this compile. `infopt eval` measures it on your own text."
    text = "held-out text" if report.measured else "four short, model-written passages"
    return f"KL divergence from the model that this compile started with: {nats(last.kl)} nats, on {text}."
