"""Runs passes in order, verifying the program after each."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from infopt.artifact.manifest import PassReport
from infopt.calibration.context import Context
from infopt.compile.pipeline.base import Fusion, Pass, Stage
from infopt.errors import InvalidProgramError, UsageError
from infopt.ir import Program, verify
from infopt.ir.decomposition import decompose
from infopt.ir.listing import listing
from infopt.support import plugins
from infopt.support.files import PathLike

FUSIONS = ["select-rows", "fuse-linears", "fuse-norms"]
"""The lossless rewrites that every program gets on its way to a backend. An artifact stores the program before them."""
_TAKES = "takes quantize, skip-layers, prune-heads and prune-mlp."


class Dump:
    """Writes a numbered listing of the program after each phase, if it has a folder."""

    def __init__(self, folder: PathLike | None = None) -> None:
        self._folder, self._count = Path(folder) if folder else None, 0
        try:
            if self._folder:
                self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"Cannot write IR dumps to {folder}: {error.strerror}.") from None

    def __call__(self, phase: str, program: Program) -> None:
        if self._folder:
            (self._folder / f"{self._count:02}-{phase}.txt").write_text(listing(program), encoding="utf-8")
            self._count += 1


@dataclass(frozen=True)
class Run:
    """A program, and the passes that it has been through."""

    program: Program
    reports: list[PassReport]
    earlier: dict[int, Program] | None = None
    """If they are kept: the programs on the way, by the number of passes that each had been through."""


def check_passes(passes: Sequence[Pass], program: Program) -> None:
    expected = program.copy()
    for each in passes:
        if program.is_encoder and not each.takes_encoders:
            raise UsageError(f"The pass '{each.name}' is for models that generate. An encoder {_TAKES}")
        if program.encoder and not each.takes_encoders:
            raise UsageError(f"The pass '{each.name}' is for models with a decoder alone. An encoder-decoder {_TAKES}")
        each.check(expected)
        each.preview(expected)


def run_passes(passes: Sequence[Pass], context: Context, dump: Dump, run: Run) -> Run:
    """Go on from `run`, which is left as it is."""
    check_passes(passes, run.program)
    for each in passes:
        start, program = time.perf_counter(), run.program.copy()
        record = each.run(program, context)
        if each.stage <= Stage.RECOVERY:  # It is no longer the model that an adapter was trained on.
            program.provenance = {}
        _finish(each.name, program, dump)
        report = PassReport(
            name=each.name,
            stage=each.stage.name,
            options=each.model_dump(mode="json"),
            record=record,
            seconds=round(time.perf_counter() - start, 2),
            size=program.size,
        )
        earlier = None if run.earlier is None else run.earlier | {len(run.reports): run.program}
        run = Run(program, [*run.reports, report], earlier)
    return run


def fuse(program: Program, dump: Dump | None = None, native_ops: Collection[str] = ()) -> Program:
    """A copy for a backend. Of the ops that have a decomposition, it keeps only those named in `native_ops`."""
    program = decompose(program, native_ops)
    program.encoder = program.encoder and fuse(program.encoder, None, native_ops)
    for name in FUSIONS:
        fusion: Fusion = plugins.load("pass", name)()
        for graph in program.graphs.values():
            fusion.rewrite(graph, program)
        _finish(name, program, dump or Dump())
    return program


def _finish(name: str, program: Program, dump: Dump) -> None:
    program.prune()
    try:
        verify(program)
    except InvalidProgramError as error:
        raise InvalidProgramError(f"The pass '{name}' left an invalid program: {error}.") from None
    dump(name, program)
