"""Packs the GPU check: a bundle with more models, a script and wheels, for a machine that has only Python and torch.

    python -m benchmarks.gpu_check.pack OUT --arch sm_90    # here, with nvcc and no GPU
    python3 OUT/check                                       # there

With --rehearse, the CUDA kernels are built for the CPU and the shapes are small, so that the check runs anywhere.
"""

import argparse
import dataclasses
import json
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import torch
from infopt.backends.tvm.cuda import codegen
from infopt.backends.tvm.cuda.lower import lower
from infopt.backends.tvm.cuda.plan import CUBIN
from infopt.backends.tvm.cuda.tuning import Tuning
from infopt.backends.tvm.executable import PLAN

from benchmarks.gpu_check.check import sweep
from benchmarks.gpu_check.check.parts import TUNING
from benchmarks.gpu_check.check.shapes import Shape, llama
from infopt.artifact.folder import Artifact
from infopt.artifact.programs import read_program
from infopt.cli.display import Bars
from infopt.compile.bundle import bundled_backends, write_bundle, write_model
from infopt.compile.bundle.requirements import pinned
from infopt.compile.pipeline.run import fuse
from infopt.ir import Program, QuantizedWeight, ops
from infopt.ir.ops.spec import SPECS
from infopt.ir.weights.packing import PLANES
from infopt.runtime.backend import Backend
from infopt.support.cpus import usable_cpus
from tests.backends.cuda import emulator
from tests.backends.cuda.cases import ALL_CASES, save_case
from tests.backends.cuda.rehearsal import rehearsal

CPUS = ["x86-64-v3", "x86-64-v4-vnni"]
LLAMA_7B = {"layers": 32, "width": 4096, "heads": 32, "kv_heads": 32, "mlp": 11008, "vocabulary": 32000}
SMOLLM_360M = {"layers": 32, "width": 960, "heads": 15, "kv_heads": 5, "mlp": 2560, "vocabulary": 49152}
SMALL = {"layers": 2, "width": 128, "heads": 4, "kv_heads": 2, "mlp": 256, "vocabulary": 512}
SHAPES = [
    Shape("7B at 4 bits", 4, ("cuda", "cpu"), **LLAMA_7B),
    Shape("7B at 8 bits", 8, ("cuda",), **LLAMA_7B),
    Shape("360M at 4 bits", 4, ("cuda", "cpu"), **SMOLLM_360M),
]
SWEPT_SHAPES = [
    Shape("7B's first layers", 4, ("cuda",), **LLAMA_7B | {"layers": 8}),
    Shape("360M", 4, ("cuda",), **SMOLLM_360M),
]
REHEARSED_SHAPES = [Shape("small", 4, ("cuda", "cpu"), long_context=300, **SMALL)]

_IMPORTED = ("llguidance", "numpy", "platformdirs", "pydantic", "safetensors")
"""By the check, beside torch and tokenizers. The latter's own dependencies are only for downloading."""
_MOST_BYTES = 60 * 2**20
"""So that the checkout fits beside it in 64 MiB."""


def pack(output: Path, arch: str, cases: list[str], is_rehearsal: bool, tunes: bool = False) -> list[Program]:
    """The first case is the bundle's own model. Returns the cases' programs."""
    progress, programs, cpus = Bars(), [], CPUS[:1] if is_rehearsal else CPUS
    with rehearsal() if is_rehearsal else nullcontext(), tempfile.TemporaryDirectory() as scratch:
        (on_gpu, *on_cpus), tuning = bundled_backends(cpus, "cuda", arch), Tuning.nearest(arch)
        for number, name in enumerate(cases):
            progress.say(f"Case: {name}")
            programs.append(read_program(saved := save_case(name, Path(scratch, name))))
            if number:
                write_model(Artifact.open(saved), [on_gpu], output / "cases" / name, progress)
            else:
                write_bundle(saved, output, cpus=cpus, device="cuda", arch=arch, progress=progress)
        for shape in REHEARSED_SHAPES if is_rehearsal else SHAPES:
            with progress.working(f"Shape: {shape.name}"):
                build_shape(shape, arch, {on_gpu.label: tuning}, on_cpus, output / "shapes" / shape.name)
        for shape in SWEPT_SHAPES if tunes else ():
            with progress.working(f"Launch shapes for {shape.name}"):
                tunings = {f"{number:02}": each for number, each in enumerate(sweep.candidates(tuning))}
                build_shape(shape, arch, tunings, [], Path(scratch, "sweep", shape.name))
        if tunes:  # The builds have most of their kernels in common.
            shutil.make_archive(str(output / "sweep"), "xztar", scratch, "sweep")
    shutil.copytree(Path(__file__).with_name("check"), output / "check", ignore=shutil.ignore_patterns("__pycache__"))
    if is_rehearsal:
        shutil.copyfile(emulator.__file__, output / "check/emulator.py")
    return programs


def build_shape(shape: Shape, arch: str, tunings: dict[str, Tuning], on_cpus: list[Backend], folder: Path) -> None:
    """From weights that have only shapes. The check makes up their numbers."""
    with torch.device("meta"):
        program = fuse(llama(shape))
    for backend in on_cpus if "cpu" in shape.devices else ():
        (folder / backend.label).mkdir(parents=True)
        backend.build(program, folder / backend.label, list, Bars())
    with ThreadPoolExecutor(usable_cpus()) as pool:
        compilations = []
        for name, tuning in tunings.items():
            (build := folder / name).mkdir(parents=True)
            functions, plan = lower(program, {}, tuning)
            compilations.append(
                pool.submit(codegen.compile_source, codegen.cuda_source(functions), arch, build / CUBIN)
            )
            (build / PLAN).write_text(plan.model_dump_json(exclude_defaults=True), encoding="utf-8")
            (build / TUNING).write_text(tuning.model_dump_json(), encoding="utf-8")
        for compilation in compilations:
            compilation.result()
    (folder / "shape.json").write_text(json.dumps(dataclasses.asdict(shape)), encoding="utf-8")


def unchecked(programs: list[Program]) -> set[str]:
    """The ops, activations and widths that have kernels and appear in none of these."""
    primitives = {op for op, spec in SPECS.items() if not (spec.decomposition or spec.reads_whole_texts)}
    primitives.remove(ops.cross_attention)  # A GPU runs no model that has an encoder.
    nodes = [node for program in programs for each in (program, fuse(program)) for node in each.nodes(*SPECS)]
    weights = [weight for program in programs for weight in program.weights.values()]
    found = {node.target for node in nodes} | {node.kwargs.get("kind") for node in nodes}
    found |= {weight.bits for weight in weights if isinstance(weight, QuantizedWeight)}
    return set(map(str, {*primitives, *ops.ACTIVATIONS, *PLANES} - found))


def _fetch_wheels(folder: Path, python: str) -> None:
    platforms = [f"--platform={tag}_x86_64" for tag in ("manylinux_2_31", "manylinux_2_28", "manylinux2014")]
    options = ["--quiet", "--only-binary=:all:", f"--python-version={python}", *platforms, "--dest", str(folder)]
    for wanted in ([*map(pinned, _IMPORTED)], ["--no-deps", pinned("tokenizers")]):
        subprocess.run([sys.executable, "-m", "pip", "download", *options, *wanted], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path, help="a new folder")
    parser.add_argument("--arch", default="sm_90", help="the GPU there (default: %(default)s, an H100)")
    parser.add_argument("--python", default="3.12", help="the version there (default: %(default)s)")
    parser.add_argument("--cases", nargs="+", choices=ALL_CASES, default=list(ALL_CASES), help="fewer, for a quick try")
    parser.add_argument("--tune", action="store_true", help="also build the launch shapes that the check sweeps")
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    programs = pack(arguments.output, arguments.arch, arguments.cases, arguments.rehearse, arguments.tune)
    _fetch_wheels(arguments.output / "wheels", arguments.python)
    size = sum(path.stat().st_size for path in arguments.output.rglob("*") if path.is_file())
    print(f"{size / 2**20:.1f} MiB. Copy it to the GPU's machine, and run: python3 {arguments.output}/check")
    if size > _MOST_BYTES:
        sys.exit(f"That is more than {_MOST_BYTES // 2**20} MiB.")
    if len(arguments.cases) == len(ALL_CASES) and (missing := unchecked(programs)):
        sys.exit(f"No case has {', '.join(sorted(missing))}.")


if __name__ == "__main__":
    main()
