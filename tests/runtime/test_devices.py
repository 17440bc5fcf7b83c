"""Asking for CUDA gives CUDA, or an error that says what is missing."""

import ctypes
import shutil
from types import SimpleNamespace

import onnxruntime
import pytest

import infopt
from infopt.errors import DeviceError, UsageError
from infopt.support import cuda
from tests.backends.cuda.rehearsal import rehearsal
from tests.conftest import BACKENDS
from tests.tiny import assert_close, random_ids, source_logits


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.usefixtures("no_calibration")
def test_without_a_driver_nothing_starts(artifact, backend, monkeypatch):
    monkeypatch.setattr(cuda, "_DRIVER", "libcuda-absent.so")
    with pytest.raises(DeviceError, match=r"driver \(libcuda-absent.so\) is not installed"):
        infopt.load(artifact, backend=backend, device="cuda")
    with pytest.raises(DeviceError, match=r"driver.*--arch"):
        infopt.optimize(artifact, "quantize:bits=4", backend=backend, device="cuda")


@pytest.mark.parametrize(("status", "message"), [(100, "finds no GPU"), (803, "CUDA error 803")])
def test_a_driver_that_fails(status, message, monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(cuInit=lambda _: status))
    with pytest.raises(DeviceError, match=message):
        cuda.device_arch()


def test_the_cpu_build_of_ort_is_not_used_instead(artifact, monkeypatch):
    monkeypatch.setattr(cuda, "device_arch", lambda: "sm_80")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(DeviceError, match=r"the CPU build.*\.\[gpu\]"):
        infopt.load(artifact, backend="ort", device="cuda")


@pytest.mark.usefixtures("no_calibration")
def test_a_missing_nvcc_is_reported_before_the_passes(artifact, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name, which=shutil.which: None if name == "nvcc" else which(name))
    with pytest.raises(DeviceError, match="needs nvcc"):
        infopt.optimize(artifact, "quantize:bits=4", device="cuda", arch="sm_80")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arch": "sm_80"}, "needs the device 'cuda'"),
        ({"device": "cuda", "arch": "A100"}, "such as sm_80"),
        ({"device": "cuda", "arch": "sm_61"}, "sm_75 or later"),
        ({"device": "cuda", "arch": "sm_75"}, "sm_80 or later"),
        ({"device": "gpu"}, "Choices: cpu, cuda"),
    ],
)
def test_bad_devices_and_architectures(artifact, options, message):
    with pytest.raises(infopt.InfoptError, match=message):
        infopt.optimize(artifact, **options)


def test_an_artifact_for_a_gpu_is_saved_without_one_and_loads_on_either_device(llama, tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("INFOPT_CACHE", str(tmp_path.with_name("empty-cache")))  # Another test leaves this build there.
    model, ids = infopt.optimize(llama, "none", backend="ort", device="cuda", arch="sm_90"), random_ids(9)
    with pytest.raises(UsageError, match="can only be saved"):
        model.generate(ids)
    model.save(tmp_path)
    with rehearsal():
        assert infopt.load(tmp_path, device="cuda").device == "cuda"
    assert "Building" not in caplog.text
    assert_close(infopt.load(tmp_path).logits(ids), source_logits(llama, ids))
    assert sorted(path.name for path in (tmp_path / "build").iterdir()) == ["ort", "ort-cuda"]
