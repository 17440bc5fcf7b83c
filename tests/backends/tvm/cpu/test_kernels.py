"""Single kernels against NumPy and PyTorch, on every instruction set that can be run or at least compiled here."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import tvm
import tvm_ffi
from infopt.backends.tvm.cpu.codegen import Cpu, compile_kernel, compile_module
from infopt.backends.tvm.cpu.kernels import isa
from infopt.backends.tvm.cpu.kernels.dsl import Array, bitcast, cast, dtype, like
from infopt.backends.tvm.cpu.kernels.formats import Rounded
from infopt.backends.tvm.cpu.kernels.matmul import PackedMatmul, output_starts
from infopt.backends.tvm.cpu.kernels.rowwise import Operand, Pointwise, Round, RowKernel
from infopt.backends.tvm.cpu.kernels.sparse import PARTIAL_ROWS, SparseMatmul
from infopt.backends.tvm.cpu.lower import lower
from infopt.backends.tvm.cpu.weights import format_of

import infopt
from infopt.artifact.programs import read_program
from infopt.compile.pipeline.run import fuse
from infopt.ir import FloatWeight, QuantizedWeight, ops
from infopt.ir.weights import InputMajor, input_major
from infopt.ir.weights.packing import PLANES
from tests.tiny import tiny_model

HOST = Cpu.host()
ARM = Cpu("aarch64-linux-gnu", "neoverse-n1", ("+neon", "+dotprod"))
NATIVE = {"avx2": isa.Avx2(), "avxvnni": isa.AvxVnni(), "avx512vnni": isa.Avx512Vnni(), "dotprod": isa.NeonDot()}


class EmulatedVnni(isa.Avx512Vnni):
    """All of the AVX-512 path but its one instruction, which is spelled out."""

    def dot(self, total, operand, quad):
        words = bitcast(operand, "uint32")
        for byte in range(4):
            unsigned = tvm.tirx.bitwise_and(tvm.tirx.shift_right(words, like(8 * byte, words)), like(255, words))
            total += cast(unsigned, "int32") * isa._signed_byte(quad, byte)
        assert dtype(total) == "int32x16"
        return total


@pytest.fixture(scope="module", autouse=True)
def one_unpinned_thread():
    """A lone kernel runs on TVM's own pool, which would otherwise pin this thread to a core."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TVM_NUM_THREADS", "1")
        patch.setenv("TVM_BIND_THREADS", "0")
        yield


def run_here(function, *arguments):
    tensors = [x if isinstance(x, int) else tvm.runtime.tensor(x) for x in arguments]
    compile_kernel(function, HOST)["main"](*tensors)
    return [x if isinstance(x, int) else x.numpy() for x in tensors]


def emulator(folder):
    def run(function, *arguments):
        compile_kernel(function, ARM).write_to_file(str(folder / "kernel.o"))
        headers = [f"-I{path}" for path in tvm_ffi.libinfo.include_paths()]
        sources = [Path(__file__).with_name("harness.c"), folder / "kernel.o"]
        subprocess.run(
            ["aarch64-linux-gnu-gcc", "-static", *headers, *sources, "-lm", "-o", folder / "run"], check=True
        )
        words, results = [], []
        for number, x in enumerate(arguments):
            if not isinstance(x, int):
                x.tofile(path := folder / f"{number}.bin")
                x = np.memmap(path, x.dtype, "r", shape=x.shape)
                words.append(":".join(map(str, [path, "iuf".index(x.dtype.kind), 8 * x.itemsize, *x.shape])))
            else:
                words.append(str(x))
            results.append(x)
        subprocess.run(["qemu-aarch64", "-cpu", "max", folder / "run", *words], check=True)
        return [x if isinstance(x, int) else np.array(x) for x in results]

    return run


def row_kernel(op, inputs, outputs):
    return RowKernel((Array((None, outputs)), Array((None, inputs))), (), ((op, (Operand(0, 0), Operand(1, 0))),))


def check_products(run, instructions, weights, x, inputs, tokens):
    """`x` is what the kernel reads, and `inputs` what that stands for. A token's bits are the same in any step."""
    forms, partials, firsts = tuple(map(format_of, weights)), [], set()
    stored = {key: x.numpy() for n, weight in enumerate(weights) for key, x in weight.tensors(str(n)).items()}.values()
    if isinstance(weights[0].layout, InputMajor):
        starts = [*(weight.layout.start for weight in weights), weights[0].layout.columns]
        kernel = SparseMatmul(forms[0], range(starts[-1] // 64), x.shape[1]).build(instructions)
        partials = [np.zeros((PARTIAL_ROWS, starts[-1]), "f4")]
    else:
        starts, kernel = output_starts(forms), PackedMatmul(forms, x.shape[1]).build(instructions)
    for count in tokens:
        y = run(kernel, 1, count, x, np.zeros((72, starts[-1]), "f4"), *partials, *stored)[3]
        firsts.add(y[0].tobytes())
        for start, weight in zip(starts, weights, strict=False):
            expected = inputs[:count].astype("f8") @ weight.dense().numpy().T
            error = np.abs(y[:count, start : start + weight.shape[0]] - expected)
            assert (error.max(1) <= 2e-5 * np.abs(expected).max(1)).all()
    assert len(firsts) == 1


def some_zeros(rng, x):
    """Row 0 stays full, and row 2 gets an empty block."""
    x[1:] *= rng.random(x[1:].shape) < 0.5
    x[2, 32:64] = 0


def check_packed_matmul(run, instructions, bits, sparse, tokens=(1, 2, 3, 5, 7, 19, 70), group=64, offsets=False):
    """Rounds activations and multiplies them by two weights. The first rows hold the extremes that could overflow."""
    rng, inputs, half = np.random.default_rng(bits), 104 if group == 64 else 128, 2 ** (bits - 1)
    x = rng.standard_normal((72, 128)).astype("f4")
    some_zeros(rng, x)
    x[0], x[1, 5] = 3.0, 1000.0
    weights = []
    for outputs in (140, 19):
        levels = rng.integers(-half, half, (outputs, inputs)).astype("i1")
        levels[0], levels[1] = half - 1, -half
        scales, shifts = torch.tensor(rng.standard_normal((2, outputs, 128 // group)))
        shifts = shifts if offsets else None
        weights.append(QuantizedWeight.from_levels(torch.tensor(levels), scales, bits, group, shifts))
    blocks = np.pad(x[:, :inputs], ((0, 0), (0, 128 - inputs))).reshape(72, -1, 32)
    largest = np.abs(blocks).max(-1, keepdims=True).clip(1e-20)
    rounded = (np.rint(blocks * (np.float32(127) / largest)) * largest / 127).reshape(72, -1)[:, :inputs]

    form = Rounded.of(weights[0].encoding, instructions)
    rounding = row_kernel(Round(inputs, form), 128, words := form.words(inputs))
    activations = run(rounding.build(instructions), 1, 72, np.zeros((72, words), "f4"), x)[2]
    check_products(run, instructions, in_one_sheet(weights) if sparse else weights, activations, rounded, tokens)


def in_one_sheet(weights):
    moved = list(input_major({str(number): weight for number, weight in enumerate(weights)}).values())
    assert all(torch.equal(old.dense(), new.dense()) for old, new in zip(weights, moved, strict=True))
    return moved


LAYOUTS = pytest.mark.parametrize("sparse", [False, True], ids=["tiles", "input-major"])


@pytest.mark.parametrize("bits", PLANES)
@pytest.mark.parametrize("feature", [feature for feature in NATIVE if feature in HOST.enabled])
@LAYOUTS
def test_packed_matmul_on_this_cpu(feature, bits, sparse):
    check_packed_matmul(run_here, NATIVE[feature], bits, sparse)


@pytest.mark.parametrize(("bits", "group", "offsets"), [(3, 16, True), (4, 32, True), (6, 16, False), (8, 128, True)])
@pytest.mark.parametrize("instructions", [isa.best_isa(HOST.enabled), EmulatedVnni()], ids=["native", "vnni"])
def test_packed_matmul_with_offsets_or_half_blocks(instructions, bits, group, offsets):
    check_packed_matmul(run_here, instructions, bits, False, [1, 19], group, offsets)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("instructions", [isa.Isa(), EmulatedVnni()], ids=["portable", "vnni"])
@LAYOUTS
def test_packed_matmul_without_special_instructions(instructions, bits, sparse):
    check_packed_matmul(run_here, instructions, bits, sparse, tokens=[2, 11])


@pytest.mark.skipif(
    not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-gcc")),
    reason="needs qemu-user and gcc-aarch64-linux-gnu",
)
@pytest.mark.parametrize("bits", [4, 5, 8])
@LAYOUTS
def test_packed_matmul_on_emulated_arm(bits, sparse, tmp_path):
    check_packed_matmul(emulator(tmp_path), isa.NeonDot(), bits, sparse, tokens=[1, 6, 9])


@pytest.mark.parametrize("inputs", [7, 300])
def test_sparse_float_matmul(inputs):
    rng = np.random.default_rng(inputs)
    some_zeros(rng, x := rng.standard_normal((72, 320)).astype("f4"))
    weights = [FloatWeight(torch.tensor(rng.standard_normal((outputs, inputs))).half()) for outputs in (330, 19)]
    check_products(run_here, isa.best_isa(HOST.enabled), in_one_sheet(weights), x, x[:, :inputs], (1, 3, 5, 16, 19, 70))


@pytest.mark.parametrize(
    ("cpu", "instruction"),
    [
        (Cpu("x86_64-linux-gnu", "alderlake", ("+avx2", "+avxvnni")), r"vpdpbusd\t.*%ymm"),
        (Cpu("x86_64-linux-gnu", "znver4", ("+avx2", "+avx512vnni")), r"vpdpbusd\t.*%zmm"),
        (Cpu("x86_64-linux-gnu", "x86-64", ("+sse2", "-avx2")), r"pmaddwd|pmuludq"),
        (ARM, r"sdot\t"),
    ],
    ids=["avx-vnni", "avx512-vnni", "sse2", "neon"],
)
def test_a_whole_model_cross_compiles(cpu, instruction, quantized_program):

    module, _ = lower(quantized_program, isa.best_isa(cpu.enabled))
    assert re.search(instruction, compile_module(module, cpu).mod.imports[0].inspect_source("asm"))


@pytest.fixture(scope="module")
def quantized_program(tmp_path_factory):

    folder = tmp_path_factory.mktemp("cross")
    infopt.optimize(tiny_model("gpt2", num_hidden_layers=1), "quantize:bits=4:method=rtn", backend="ort").save(folder)
    return fuse(read_program(folder))


@pytest.mark.parametrize("kind", ops.ACTIVATIONS)
def test_activations(kind):
    x = np.concatenate([np.linspace(-12, 12, 1000), [0, 1e-6, -1e-4, -200, 200, 1e4, -1e4, np.nan]]).astype("f4")[None]
    kernel = row_kernel(Pointwise(x.size, kind), x.size, x.size).build(isa.Isa())
    expected = ops.ACTIVATIONS[kind](torch.tensor(x, dtype=torch.float64))
    np.testing.assert_allclose(run_here(kernel, 1, 1, np.zeros_like(x), x)[2], expected, rtol=2e-6, atol=5e-7)


def test_rounding_activations_does_not_hide_a_nan():
    x = np.ones((1, 32), "f4")
    x[0, 9] = np.nan
    rounded = run_here(
        row_kernel(Round(32, Rounded(1, -8)), 32, 10).build(isa.Isa()), 1, 1, np.zeros((1, 10), "f4"), x
    )[2]
    assert np.isnan(rounded[0, 8])
