"""Has a backend build a program, and stamps the build with all that it depends on."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from infopt.artifact.checksums import Checksum
from infopt.artifact.folder import ENCODER, STAMP, Artifact
from infopt.artifact.manifest import damaged
from infopt.artifact.programs import read_program
from infopt.artifact.staging import staged
from infopt.calibration.data import Calibration
from infopt.compile.pipeline.run import fuse
from infopt.ir import Program
from infopt.ir.analysis import signature
from infopt.ir.reencoding import with_plain_encodings
from infopt.runtime.backend import Backend, Sample
from infopt.runtime.builds import Stamp, fingerprint
from infopt.support.progress import Progress

_log = logging.getLogger("infopt")


def write_build(
    artifact: Artifact, backend: Backend, fused: Program, folder: Path, sample: Sample, progress: Progress
) -> None:
    backend.require_kernels(fused)
    fused, notices = (fused, []) if backend.reads_every_encoding else with_plain_encodings(fused)
    for notice in notices:
        _log.warning(notice)
    backend.build(fused, folder, sample, progress)
    if fused.encoder:
        (folder / ENCODER).mkdir()
        backend.build(fused.encoder, folder / ENCODER, list, progress)
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file())
    files = {path.relative_to(folder).as_posix(): Checksum.of(path) for path in paths}
    stamp = Stamp(fingerprint=fingerprint(artifact, backend), files=files)
    (folder / STAMP).write_text(stamp.model_dump_json(indent=1), encoding="utf-8")


def build_saved(
    artifact: Artifact,
    backends: dict[Path, Backend],
    progress: Progress,
    rewrite: Callable[[Program], None] | None = None,
) -> None:
    """Build an artifact's program with each backend, replacing the folder that it stands under."""
    program = read_program(artifact.folder)
    if signature(program) != artifact.manifest.signature:
        raise damaged(artifact.folder, "the sizes in its manifest are not those of its graphs")
    if rewrite:
        rewrite(program)
    sample = partial(Calibration(None).at_hand, artifact.text_files, program, artifact.manifest.seed)
    for destination, backend in backends.items():
        with staged(destination) as folder:
            write_build(artifact, backend, fuse(program, native_ops=backend.native_ops), folder, sample, progress)
