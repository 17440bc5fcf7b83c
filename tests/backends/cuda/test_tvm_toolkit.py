"""TVM's CUDA kernels through the real compiler."""

import re

import pytest
import torch
from infopt.backends.tvm.cuda import TvmCudaBackend, codegen
from infopt.backends.tvm.cuda.lower import lower
from infopt.backends.tvm.cuda.tuning import Tuning

import infopt
from benchmarks.gpu_check.check.shapes import llama
from benchmarks.gpu_check.pack import SHAPES, unchecked
from infopt.artifact.programs import read_program
from infopt.compile.pipeline.run import fuse
from infopt.ir.exact_head import with_exact_head
from tests.backends.cuda import stand_in
from tests.backends.cuda.cases import ALL_CASES
from tests.tiny import tiny_model

pytestmark = stand_in.needs_nvcc


def assert_compiles_without_spills(program, arch, folder):
    functions, _ = lower(with_exact_head(fuse(program, native_ops=TvmCudaBackend.native_ops)), {}, Tuning.nearest(arch))
    report = codegen.compile_source(codegen.cuda_source(functions), arch, folder / "kernels.cubin")
    spills = dict(re.findall(r"properties for (\w+)\n.* (\d+) bytes spill stores", report))
    assert spills == dict.fromkeys(functions, "0") and f"for '{arch}'" in report


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_kernels_of_a_real_size_do_not_spill(arch, tmp_path):
    with torch.device("meta"):
        program = llama(SHAPES[0])
    assert_compiles_without_spills(program, arch, tmp_path)


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        ("imported", "sm_80"),
        ("caches", "sm_90"),
        ("wide heads", "sm_80"),
        ("softmax", "sm_90"),
        ("delta rule", "sm_80"),
    ],
)
def test_nor_do_the_others(case, name, arch, tmp_path):
    assert_compiles_without_spills(read_program(case(name)), arch, tmp_path)


def test_the_gpu_check_has_every_op(case):
    assert not unchecked([read_program(case(name)) for name in ALL_CASES])


def test_an_architecture_that_nvcc_does_not_know():
    with pytest.raises(infopt.InfoptError, match=r"for sm_81 failed.*Unsupported gpu architecture"):
        infopt.optimize(tiny_model(num_hidden_layers=1), "none", device="cuda", arch="sm_81")
