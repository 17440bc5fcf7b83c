"""Writes a program, and all that goes with it, as an artifact."""

from collections import Counter
from dataclasses import dataclass, field
from importlib.metadata import version
from math import prod
from pathlib import Path
from typing import Any

from infopt.artifact.checksums import Checksum
from infopt.artifact.folder import BUILDS, Artifact, write_text_files
from infopt.artifact.manifest import Manifest, PassReport, Report, Source
from infopt.artifact.programs import write_program
from infopt.artifact.staging import require_space
from infopt.artifact.text_files import TextFiles
from infopt.compile.building import write_build
from infopt.compile.pipeline.run import Dump, fuse
from infopt.ir import Program
from infopt.ir.analysis import bytes_per_step, heads, signature
from infopt.runtime.backend import Backend, Sample
from infopt.support.progress import Progress
from infopt.support.version import VERSION


@dataclass(frozen=True)
class Contents:
    program: Program
    source: Source
    text: TextFiles = field(default_factory=TextFiles)
    generation: dict[str, Any] = field(default_factory=dict)
    passes: list[PassReport] = field(default_factory=list)
    seed: int = 0


def write_artifact(
    contents: Contents, backend: Backend, folder: Path, sample: Sample, progress: Progress, dump: Dump
) -> Artifact:
    """Fill the empty `folder`, build included."""
    program = contents.program
    with progress.working("Writing the artifact"):
        require_space(folder, program.size)
        write_program(program, folder)
        write_text_files(contents.text, folder)
        manifest = Manifest(
            source=contents.source,
            recipe=[{report.name: report.options} for report in contents.passes],
            seed=contents.seed,
            backend=backend.name,
            versions={"infopt": VERSION} | {name: version(name) for name in ("torch", "transformers")},
            signature=signature(program),
            generation=contents.generation,
            special_tokens=contents.text.special_tokens,
            reply_format=contents.text.reply_format,
            encoder_text=contents.text.encoder_text,
            speech=contents.text.speech,
            report=_report(program, contents.passes),
            files={path.name: Checksum.of(path) for path in sorted(folder.iterdir())},
        )
        manifest.write(folder)
    artifact = Artifact(folder, manifest, tuple(other.label for other in backend.others))
    fused = fuse(program, dump, backend.native_ops)
    for each in (backend, *backend.others):
        (build := folder / BUILDS / each.label).mkdir(parents=True)
        write_build(artifact, each, fused, build, sample, progress)
    return artifact


def _report(program: Program, passes: list[PassReport]) -> Report:
    by_format: Counter[str] = Counter()
    weights = [item for half in program.halves for item in half.weights.items()]
    for _, weight in weights:
        by_format[weight.format] += weight.nbytes
    screens = [node.kwargs.get("screen") for node in heads(program)]  # A second copy of the head.
    return Report(
        passes=passes,
        parameters=sum(prod(weight.shape) for name, weight in weights if name not in screens),
        bytes_by_format=dict(by_format.most_common()),
        bytes_per_step=bytes_per_step(program, program.main),
    )
