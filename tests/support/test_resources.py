import re
import shutil
from types import SimpleNamespace

import psutil
import pytest
from transformers import AutoConfig

import infopt
from infopt.capture import capture
from infopt.cli.display import Bars
from infopt.compile.compiler import Compilation
from infopt.compile.needs import ExtraSteps, needs
from infopt.compile.pipeline.recipe import resolve
from infopt.errors import ResourceError, UsageError
from infopt.support import cgroups, resources
from infopt.support.resources import Download, Needs, require_resources
from tests.tiny import DATA, tiny_model

GIB = 2**30


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """16 GiB of memory, no swap, no cgroup, and 100 GiB of free disk."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=16 * GIB, available=12 * GIB))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=0))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100 * GIB))
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "own")
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path)


@pytest.fixture
def llama_70b(tmp_path):
    """Its config alone."""
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128_256}
    config = AutoConfig.for_model("llama", num_attention_heads=64, num_key_value_heads=8, dtype="bfloat16", **sizes)
    config.save_pretrained(tmp_path / "source")
    return tmp_path / "source"


def test_a_model_that_is_too_large_is_refused_from_its_config(machine, llama_70b, monkeypatch):
    # 70.55e9 weights take 69.8 GiB at 8.5 bits, and 131.4 GiB at 16. The bounds are 95% of those.
    with pytest.raises(ResourceError, match=r"66.3 GiB for the artifact and 66.3 GiB for its weights while"):
        infopt.optimize(llama_70b)
    with pytest.raises(ResourceError, match=r"124.8 GiB for the artifact.* has 100.0 GiB free"):
        infopt.optimize(llama_70b, "none")
    monkeypatch.setenv(resources.OVERRIDE, "1")
    with pytest.raises(UsageError, match="Cannot load the weights"):
        infopt.optimize(llama_70b)


@pytest.mark.parametrize(
    "passes", ["none", "fuse-linears", "quantize:bits=3:method=rtn:exclude=layers.0", "quantize:exclude=layers.3"]
)
def test_the_bound_from_the_first_layers_is_no_more_than_the_artifact(llama, passes):
    bound = needs(capture(tiny_model(num_hidden_layers=2)), 2, [resolve(passes)], ExtraSteps(100, False))
    size = sum(infopt.optimize(llama, passes, backend="ort")._artifact.manifest.report.bytes_by_format.values())
    assert bound.least_spilled <= size >= bound.least_disk


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/pod/job", {"pod/memory.max": 2 * GIB, "pod/job/memory.max": "max"}),
        ("5:cpu:/\n4:memory:/outside/the/container", {"memory/memory.limit_in_bytes": 2 * GIB}),
    ],
)
def test_a_cgroups_limit_counts(machine, tmp_path, own, files):
    for name, content in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    require_resources(Needs(least_memory=GIB), tmp_path)
    with pytest.raises(ResourceError, match=r"cgroup allows 2\.0 GiB"):
        require_resources(Needs(least_memory=3 * GIB), tmp_path)


def test_a_download_and_an_artifact_on_one_disk_add_up(machine, tmp_path):
    require_resources(Needs(least_disk=60 * GIB), tmp_path, Download(tmp_path / "not/made/yet", 30 * GIB))
    with pytest.raises(ResourceError, match=r"50.0 GiB for the download and 60.0 GiB for the artifact"):
        require_resources(Needs(least_disk=60 * GIB), tmp_path, Download(tmp_path, 50 * GIB))


def test_what_may_not_fit_gets_only_a_notice(machine, tmp_path, caplog):
    require_resources(Needs(least_memory=8 * GIB, peak_memory=22 * GIB), tmp_path)
    assert "about 22.0 GiB of memory" in caplog.text


def test_a_compile_says_what_it_will_take_before_it_fetches_weights(machine, llama_70b, capsys):
    def said(passes):
        with pytest.raises(UsageError, match="Cannot load the weights"):
            Compilation(source=llama_70b, passes=passes, calibration=DATA, progress=Bars()).model()
        found = re.search(
            r"about ([\d,]+) min, (\S+) GiB of memory and (\S+) GiB of disk\.(.*)", capsys.readouterr().err
        )
        return int(found[1].replace(",", "")), float(found[2]), float(found[3]), found[4]

    quick, slow = said("quantize:bits=4:method=rtn"), said("prune-mlp:ratio=0.1,quantize:bits=4")
    # 70.55e9 weights take 37 GiB at 4.5 bits, and the head takes 3.9 GiB in float32.
    assert quick[2] == pytest.approx(2 * 37, rel=0.03) and 3.9 < quick[1] < 6
    assert slow[0] > 3 * quick[0] and (quick[3], slow[3]) == ("", " The time does not include prune-mlp.")
