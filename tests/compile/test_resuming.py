"""A compile that is killed, or fills its disk, goes on from its last finished group and gives the same bytes."""

import errno
import json
import subprocess
import sys
from pathlib import Path

import pytest
from infopt.passes.quantize import calibrated

import infopt
from infopt.errors import ResourceError
from infopt.ir.weights import spilling
from tests.tiny import DATA

GROUPS, FINISHED = 17, 6

KILLED = f"""
import json, os, sys, torch, infopt
from infopt.passes.quantize import calibrated

def dying(*arguments, quantize=calibrated._quantize_group, left=iter(range({FINISHED}, -1, -1))):
    return quantize(*arguments) if next(left) else os.kill(os.getpid(), 9)

calibrated._quantize_group = dying
infopt.optimize(sys.argv[1], "quantize:bits=4", backend="ort", calibration=json.load(sys.stdin), threads=1)
"""


@pytest.fixture
def compile_in(source_folder, tmp_path, monkeypatch):
    """Compiles with the cache of this name, and returns the weights and how many groups were rounded."""
    rounded, quantize = [], calibrated._quantize_group
    monkeypatch.setattr(calibrated, "_quantize_group", lambda *given: rounded.append(1) or quantize(*given))

    def run(cache):
        monkeypatch.setenv("INFOPT_CACHE", str(tmp_path / cache))
        rounded.clear()
        model = infopt.optimize(source_folder, "quantize:bits=4", backend="ort", calibration=DATA, threads=1)
        return (model.engine.artifact.folder / "weights.safetensors").read_bytes(), len(rounded)

    return run


def test_after_a_kill(compile_in, source_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("INFOPT_CACHE", str(tmp_path / "killed"))
    killed = subprocess.run([sys.executable, "-c", KILLED, source_folder], input=json.dumps(DATA).encode(), check=False)
    assert killed.returncode == -9
    weights, rounded = compile_in("fresh")
    assert rounded == GROUPS and compile_in("killed") == (weights, GROUPS - FINISHED)


def test_after_a_full_disk(compile_in, tmp_path, monkeypatch):
    def write(path, data, write_bytes=Path.write_bytes):
        if len(list(tmp_path.glob("full/results/[!.]*"))) == FINISHED:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, data)

    with monkeypatch.context() as patch, pytest.raises(ResourceError, match="the same command goes on"):
        patch.setattr(spilling, "_LEAST_BYTES", 1)
        patch.setattr(Path, "write_bytes", write)
        compile_in("full")
    assert compile_in("full") == (compile_in("fresh")[0], GROUPS - FINISHED)
