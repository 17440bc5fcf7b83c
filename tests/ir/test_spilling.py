import errno
import sys
from pathlib import Path

import pytest
import torch

from infopt.errors import ResourceError
from infopt.ir import FloatWeight
from infopt.ir.weights.rounding import round_to_nearest
from infopt.ir.weights.spilling import spilled, spilled_half

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_a_spilled_weight_is_a_map_of_a_file_without_a_name(tmp_path, monkeypatch):
    def maps():
        return [line for line in Path("/proc/self/maps").read_text().splitlines() if str(tmp_path) in line]

    monkeypatch.setenv("INFOPT_CACHE", str(tmp_path))
    weight, files = (
        round_to_nearest(FloatWeight(torch.randn(1024, 1024)), 4, 32),
        len([*Path("/proc/self/fd").iterdir()]),
    )
    on_disk = spilled(weight)
    assert torch.equal(on_disk.dense(), weight.dense())
    assert len(maps()) == 1 and not any(tmp_path.iterdir()) and len([*Path("/proc/self/fd").iterdir()]) == files
    del on_disk
    assert not maps()


def test_values_past_float16s_range_stay_wide():
    assert [spilled_half(torch.tensor([x])).dtype for x in (6e4, 7e4)] == [torch.float16, torch.float32]


def test_a_full_disk_is_named(monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fail)
    with pytest.raises(ResourceError, match=r"No space left on device.*INFOPT_CACHE"):
        spilled(FloatWeight(torch.zeros(512, 512)))


def test_without_a_cache_folder_weights_stay_in_memory(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("INFOPT_CACHE", str(tmp_path / "file/cache"))
    weight = FloatWeight(torch.zeros(512, 512))
    assert spilled(weight).tensor is weight.tensor and "kept in memory" in caplog.text
