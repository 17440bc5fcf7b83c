"""The parts of the check. Each prints its report, and exits with 1 if a result is wrong."""

import json
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

from infopt.backends.tvm import cuda, executable, ffi
from infopt.backends.tvm.cuda.executor import CudaExecutor
from infopt.backends.tvm.cuda.plan import Plan
from infopt.backends.tvm.cuda.weights import DeviceWeights
from infopt.backends.tvm.executable import PLAN

import infopt
import infopt.support.cuda
from infopt.artifact.programs import read_program
from infopt.compile.pipeline.run import fuse
from infopt.ir import FloatWeight, Program
from infopt.ir.analysis import bytes_per_step, signature
from infopt.runtime.backend import choose_backend
from infopt.runtime.executor import Executor
from infopt.support.cpus import default_threads, usable_cpus

from .comparison import errors
from .shapes import Shape, in_first_layer, llama
from .timing import print_rates

_FLOAT16_ERROR, _INT8_ERROR = 0.01, 0.05
"""What rounding activations may cost, as a share of the logits' spread: on CUDA, and on the CPU."""
_THREADS = (1, 2, 4, 8, 16)
_SMALL_BYTES = 2**30


def kernels(folder: Path) -> bool:
    """A tiny artifact, loaded as a user would load it."""
    model = infopt.load(folder, device="cuda")
    is_right = _matches(model.engine.executor, read_program(folder), _FLOAT16_ERROR)
    return is_right and len(model.generate([5, 6, 7] * 4, 20, ignore_eos=True).token_ids) == 20


def on_cuda(folder: Path) -> bool:
    shape, backend = _shape(folder), choose_backend("tvm", "cuda")
    program, build = llama(shape), folder / backend.label
    plan, repacked = (
        Plan.model_validate_json((build / PLAN).read_bytes()),
        DeviceWeights(fuse(llama(replace(shape, layers=1)))),
    )
    tensors = {name: repacked.tensors[in_first_layer(name)].numpy() for name in plan.weights}
    executor = CudaExecutor(backend.gpu.load(build), backend.gpu.device(), plan, signature(program), tensors)
    is_right = _matches(executor, _widened(program), _FLOAT16_ERROR)
    _print_heading(backend.kernels(build), program)
    print_rates({"CUDA": executor}, [(1, 64), (4, 64), (16, 64), (256, 0), (1, shape.long_context)], rounds=5)
    return is_right


def on_cpu(folder: Path) -> bool:
    program = llama(shape := _shape(folder))
    backend = next(each for each in choose_backend("tvm", "cpu").substitutes() if (folder / each.label).is_dir())
    build, is_small = folder / backend.label, program.size < _SMALL_BYTES
    tensors = {
        name: tensor.clone().numpy() for name, tensor in program.tensors().items()
    }  # Or layers would share memory.
    counts = [count for count in _THREADS if count <= usable_cpus()]
    executors = {f"{count} threads": backend.open(build, signature(program), tensors, count) for count in counts}
    is_right = _matches([*executors.values()][-1], _widened(program), _INT8_ERROR)
    _print_heading(f"{backend.kernels(build)}; {usable_cpus()} CPUs, {default_threads()} threads by default", program)
    print_rates(
        executors,
        [(1, 32), (4, 32), *([(256, 0), (1, shape.long_context)] if is_small else [(32, 0)])],
        rounds=3 if is_small else 2,
    )
    return is_right


def _shape(folder: Path) -> Shape:
    return Shape(**json.loads((folder / "shape.json").read_bytes()))


def _widened(program: Program) -> Program:
    """Each weight that the layers share is unpacked once."""
    widen = cache(lambda weight: FloatWeight(weight.dense()))
    return replace(program, weights={name: widen(weight) for name, weight in program.weights.items()})


def _matches(executor: Executor, program: Program, tolerance: float) -> bool:
    is_right = True
    for graph in program.graphs:
        found = list(errors(executor, program, graph, tolerance))
        words = (
            f"{name} {error:.1e}{'' if error <= most else f' WRONG (over {most:.1e})'}" for name, error, most in found
        )
        print(f"Errors of '{graph}': {', '.join(words)}")
        is_right &= all(error <= most for _, error, most in found)
    return is_right


def _print_heading(machine: str, program: Program) -> None:
    size = bytes_per_step(program, program.main)
    print(f"{machine}. Tokens a second, by step size and context. A step reads {size / 1e9:.2f} GB.")


class _Cpu(cuda.Gpu):
    """Stands in for the GPU in a rehearsal, whose kernels were built for it."""

    def device(self) -> ffi.Device:
        return ffi.CPU

    def load(self, folder: Path) -> ffi.Object:
        return executable.load(folder)


if __name__ == "__main__":
    if (Path(__file__).parents[1] / "rehearsal").exists():
        print("A rehearsal: CUDA's kernels run on the CPU.")
        cuda.Gpu, infopt.support.cuda.device_arch, cuda.TvmCudaBackend.fingerprint = _Cpu, lambda: "sm_80", lambda _: {}
    try:
        sys.exit(not {"kernels": kernels, "cuda": on_cuda, "cpu": on_cpu}[sys.argv[1]](Path(sys.argv[2])))
    except infopt.InfoptError as error:
        sys.exit(f"error: {error}")
