"""The parts of the check. Each prints its report, and exits with 1 if a result is wrong."""

import ctypes
import json
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

from infopt.backends.tvm.cuda import TvmCudaBackend
from infopt.backends.tvm.cuda.executor import CudaExecutor
from infopt.backends.tvm.cuda.plan import CUBIN, Plan
from infopt.backends.tvm.cuda.tuning import Tuning
from infopt.backends.tvm.cuda.weights import repack
from infopt.backends.tvm.executable import PLAN

import infopt
from infopt.artifact.programs import read_program
from infopt.ir import FloatWeight, Program
from infopt.ir.analysis import bytes_per_step, signature
from infopt.runtime.backend import choose_backend
from infopt.runtime.executor import Executor
from infopt.support import cuda
from infopt.support.cpus import default_threads, usable_cpus

from . import peer, sweep
from .comparison import errors, long_errors
from .shapes import Shape, in_first_layer, llama
from .timing import medians, print_table, step_timer, time_steps

TUNING = "tuning.json"
IS_REHEARSAL = Path(__file__).with_name("emulator.py").exists()

_MEMORY_KILOHERTZ, _MEMORY_BITS = 36, 37
"""Attributes of a device."""
_FLOAT16_ERROR, _INT8_ERROR = 0.01, 0.05
"""What rounding activations may cost, as a share of the logits' spread: on CUDA, and on the CPU."""
_THREADS = (1, 2, 4, 8, 16)
_SMALL_BYTES = 2**30


def kernels(folder: Path) -> bool:
    """A tiny artifact, loaded as a user would load it."""
    model, program = infopt.load(folder, device="cuda"), read_program(folder)
    is_right = _matches(model.engine.executor, program, _FLOAT16_ERROR, is_long=True)
    return is_right and len(model.generate([5, 6, 7] * 4, 20, ignore_eos=True).token_ids) == 20


def on_cuda(folder: Path) -> bool:
    program, rounds = llama(shape := _shape(folder)), 1 if IS_REHEARSAL else 5
    (executor,) = _opened(program, [folder / "tvm-cuda"])
    is_right = _matches(executor, _widened(program), _FLOAT16_ERROR)
    _print_heading(cuda.device_arch(), program)
    short = [(size, 64) for size in (1, 4, 8, 16, 64)]
    steps = [*short, (256, 0), *((size, shape.long_context) for size in (1, 8, 256))]
    print_table(time_steps({"CUDA": executor}, short[:1] if IS_REHEARSAL else steps, rounds))

    timers = {size: step_timer(executor, size, 64) for size in (1, 8)}
    groups = (32, 128) if shape.bits == 4 and shape.width % 128 == 0 and not IS_REHEARSAL else ()
    seconds = medians(timers | {f"{size}": peer.matmuls_timer(shape, 1, size) for size in groups}, 10 * rounds)
    rate, peak = bytes_per_step(program, program.main) / seconds[1], _bandwidth()
    print(f"Decoding: {1 / seconds[1]:,.0f} tokens a second, {rate / peak:.1%} of the nominal {peak / 1e9:,.0f} GB/s.")
    print(f"A step of 8 takes {seconds[8] / seconds[1]:.3f} steps of 1.")
    for size in groups:
        theirs = seconds[f"{size}"]
        print(f"PyTorch's matmuls, groups of {size}: {1000 * theirs:.3f} ms, {theirs / seconds[1]:.2f} of our steps.")
    return is_right


def tune(folder: Path) -> bool:
    """Times every candidate on every shape, and writes the table with this GPU's entry into the current folder."""
    seconds = []
    for model in sorted(folder.iterdir()):
        builds = sorted(path for path in model.iterdir() if path.is_dir())
        executors = dict(zip((x.name for x in builds), _opened(llama(_shape(model)), builds), strict=True))
        print(model.name)
        print_table(times := time_steps(executors, sweep.STEPS, rounds=3))
        seconds.append([*times.values()])
    best = sweep.best([Tuning.model_validate_json((build / TUNING).read_bytes()) for build in builds], seconds)
    table = {arch: each.model_dump() for arch, each in (Tuning.table() | {cuda.device_arch(): best}).items()}
    Path(TUNING).write_text(json.dumps(table, indent=1) + "\n", encoding="utf-8")
    print(f"The best: {best}\nWrote {Path(TUNING).resolve()}. Copy it into backends/tvm/cuda/.")
    return True


def _opened(program: Program, builds: list[Path]) -> list[Executor]:
    """Builds of one program. Its layers have the same numbers, so only one is repacked."""
    plans = [Plan.model_validate_json((build / PLAN).read_bytes()) for build in builds]
    matrices = [each for each in plans[0].matrices if each.weights[0] == in_first_layer(each.weights[0])]
    repacked = repack(program.weights, matrices, plans[0].vectors)
    tensors = {name: repacked[in_first_layer(name)].numpy() for name in plans[0].weights}
    cubins = ((build / CUBIN).read_bytes() for build in builds)
    return [CudaExecutor(*each, signature(program), tensors) for each in zip(cubins, plans, strict=True)]


def _bandwidth() -> float:
    gpu, clock, width = cuda.Gpu(), ctypes.c_int(), ctypes.c_int()
    for value, attribute in ((clock, _MEMORY_KILOHERTZ), (width, _MEMORY_BITS)):
        gpu.call("cuDeviceGetAttribute", ctypes.byref(value), attribute, 0)
    return 2 * 1000 * clock.value * width.value / 8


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
    steps = [(1, 32), (4, 32), *([(256, 0), (1, shape.long_context)] if is_small else [(32, 32)])]
    print_table(time_steps(executors, steps, rounds=3 if is_small else 1))
    return is_right


def _shape(folder: Path) -> Shape:
    return Shape(**json.loads((folder / "shape.json").read_bytes()))


def _widened(program: Program) -> Program:
    """Each weight that the layers share is unpacked once."""
    widen = cache(lambda weight: FloatWeight(weight.dense()))
    return replace(program, weights={name: widen(weight) for name, weight in program.weights.items()})


def _matches(executor: Executor, program: Program, tolerance: float, is_long: bool = False) -> bool:
    findings = {f"'{graph}'": list(errors(executor, program, graph, tolerance)) for graph in program.graphs}
    findings["a long context"] = list(long_errors(executor, program, tolerance)) if is_long else []
    for title, found in findings.items():
        if words := [f"{name} {x:.1e}{'' if x <= most else f' WRONG (over {most:.1e})'}" for name, x, most in found]:
            print(f"Errors of {title}: {', '.join(words)}")
    return all(error <= most for found in findings.values() for _, error, most in found)


def _print_heading(machine: str, program: Program) -> None:
    print(f"{machine}. A step reads {bytes_per_step(program, program.main) / 1e9:.2f} GB.")


if __name__ == "__main__":
    if IS_REHEARSAL:
        from . import emulator

        print("A rehearsal: CUDA's kernels run on the CPU.")
        cuda.load_driver, TvmCudaBackend.fingerprint = lambda: emulator.DRIVER, lambda _: {"GPU": "emulated"}
    try:
        part = {"kernels": kernels, "cuda": on_cuda, "tune": tune, "cpu": on_cpu}[sys.argv[1]]
        sys.exit(not part(Path(sys.argv[2])))
    except infopt.InfoptError as error:
        sys.exit(f"error: {error}")
