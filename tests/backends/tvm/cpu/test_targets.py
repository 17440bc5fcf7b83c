import shutil

import numpy as np
import pytest
import tvm
from infopt.backends.tvm.cpu import codegen, targets
from infopt.backends.tvm.cpu.kernels.isa import NeonDot, best_isa

import infopt
from infopt.errors import DeviceError, UsageError
from tests.tiny import random_ids, tiny_model

AVX2 = ["SSE42", "POPCNT", "AVX2", "FMA3", "F16C"]
AVX512 = [*AVX2, "AVX512F", "AVX512BW", "AVX512CD", "AVX512DQ", "AVX512VL"]


@pytest.fixture
def pretend(monkeypatch):
    """Makes this machine one with the features that NumPy would report, and the flags that Linux would."""

    def become(architecture, features, flags=""):
        monkeypatch.setattr("platform.machine", lambda: architecture)
        monkeypatch.setattr(targets, "__cpu_features__", dict.fromkeys(features, True))
        monkeypatch.setattr(targets, "_first_cpu", lambda: {"flags": flags})
        for query in (targets.host_features, targets.host_identity):
            query.cache_clear()

    yield become
    for query in (targets.host_features, targets.host_identity):
        query.cache_clear()


@pytest.mark.parametrize(
    ("machine", "best", "kernels"),
    [
        (("x86_64", AVX2[:2]), "x86-64-v2", "portable"),
        (("AMD64", AVX2), "x86-64-v3", "AVX2"),
        (("x86_64", AVX2, "sse avx_vnni"), "x86-64-v3-vnni", "AVX-VNNI"),
        (("x86_64", AVX512), "x86-64-v4", "AVX2"),
        (("x86_64", [*AVX512, "AVX512VNNI"], "avx_vnni"), "x86-64-v4-vnni", "AVX-512 VNNI"),
        (("aarch64", ["ASIMD"]), "armv8", "portable"),
        (("arm64", ["ASIMD", "ASIMDDP"]), "armv8-dotprod", "NEON dot product"),
    ],
)
def test_the_best_target_for_each_kind_of_cpu(pretend, machine, best, kernels):
    pretend(*machine)
    assert (target := targets.fitting()[0]).name == best
    assert best_isa(codegen.Cpu.of(target).enabled).name == kernels


def test_arms_dot_product_is_found_though_llvm_does_not_list_it(pretend, monkeypatch):
    pretend("aarch64", ["ASIMD", "ASIMDDP"])
    answers = {"GetProcessTriple": "aarch64-linux-gnu", "GetHostCPUName": "generic", "GetHostCPUFeatures": {"neon": 1}}
    monkeypatch.setattr(tvm, "get_global_func", lambda name: lambda: answers[name.rpartition(".")[2]])
    assert isinstance(best_isa(codegen.Cpu.host().enabled), NeonDot)


@pytest.mark.skipif(bool(targets.TARGETS["x86-64-v3"].missing()), reason="needs AVX2")
def test_another_cpu_takes_the_best_build_that_fits(pretend, tmp_path, caplog):
    cpus, ids = ["x86-64-v2", "x86-64-v3", "x86-64-v4-vnni"], random_ids(9)
    (native := infopt.optimize(tiny_model(num_hidden_layers=1), "none", cpu=cpus)).save(tmp_path / "a")
    for features, label in ((AVX2, "tvm-x86-64-v3"), (AVX2[:2], "tvm-x86-64-v2")):
        pretend("x86_64", features)
        model = infopt.load(tmp_path / "a")
        assert model.engine.build.folder.name == label
        np.testing.assert_allclose(model.logits(ids), native.logits(ids), atol=1e-4)
    model.save(tmp_path / "b")
    assert infopt.load(tmp_path / "b").engine.build.folder.name == "tvm-x86-64-v2" and "Building" not in caplog.text


def test_bad_targets_are_refused_before_any_work(monkeypatch):
    with pytest.raises(UsageError, match="Did you mean 'x86-64-v3'"):
        infopt.optimize("absent", cpu=["x86_64_v3"])
    with pytest.raises(UsageError, match="Only the backend 'tvm'"):
        infopt.optimize("absent", backend="ort", cpu=["x86-64-v3"])
    monkeypatch.setattr(shutil, "which", lambda _: None)
    with pytest.raises(DeviceError, match=r"Install \w+-linux-gnu-gcc"):
        infopt.optimize("absent", cpu=["x86-64-v3", "armv8"])
