"""The packed GPU check, rehearsed on one case."""

import subprocess
import sys

import pytest

from benchmarks.gpu_check.pack import pack, unchecked
from infopt.support.cpus import host_architecture


@pytest.mark.skipif(host_architecture() != "x86_64", reason="it is packed for x86-64")
def test_it_passes_and_can_fail(tmp_path):
    def check(*words):
        return subprocess.run([sys.executable, tmp_path / "check", *words], capture_output=True, text=True, cwd="/")

    assert {"3", "relu"} <= unchecked(pack(tmp_path, "sm_80", ["head norms"], is_rehearsal=True))
    assert "3 passed, 0 failed" in (output := check().stdout), output
    assert "| 1 threads |" in output and "| CUDA |" in output

    script = tmp_path / "check/comparison.py"
    script.write_text(script.read_text().replace("[*range(47), 48, 50]", "[*range(47), 47, 50]"))
    failed = check("--only", "kernels")
    assert failed.returncode == 1 and "moved entries" in failed.stdout.split("WRONG")[0].rpartition(",")[2]
