import errno
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import tvm

import infopt
from infopt.artifact import checksums, staging
from infopt.artifact.checksums import Checksum
from infopt.artifact.tensors import map_tensors, write_tensors
from infopt.compile import writer
from infopt.compile.compiler import Compilation
from infopt.errors import ArtifactError, UsageError
from infopt.support import installation
from tests.conftest import BACKENDS
from tests.tiny import assert_close, random_ids, relative_error, source_logits, tiny_model

FIXTURES = Path(__file__).parents[1] / "fixtures"
IDS = random_ids(9)


@pytest.fixture
def copy(artifact, tmp_path):
    return shutil.copytree(artifact, tmp_path / "copy")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("format-*")), ids=lambda folder: folder.name)
def test_artifacts_of_every_released_format_open(folder, backend, tmp_path):
    expected = json.loads((folder / "expected.json").read_text())
    model = infopt.load(shutil.copytree(folder / "artifact", tmp_path / "old"), backend=backend)
    assert relative_error(model.logits(expected["ids"])[-1], expected["last_logits"]) < 0.03
    assert model.generate(expected["chat"], 1).stats.prompt_tokens == expected["chat_tokens"]


def test_tensors_are_aligned_and_standard(tmp_path):
    tensors = {"a": torch.randn(3, 5).bfloat16(), "b": torch.arange(7, dtype=torch.uint8), "c": torch.randn(4, 9).T}
    write_tensors(tmp_path / "t", tensors)
    standard, mapped = safetensors.torch.load_file(tmp_path / "t"), map_tensors(tmp_path / "t")
    assert all(torch.equal(standard[name], tensor) for name, tensor in tensors.items())
    assert list(mapped) == list(tensors) and all(array.ctypes.data % 64 == 0 for array in mapped.values())
    safetensors.torch.save_file({"a": torch.ones(3), "b": torch.ones(3)}, tmp_path / "unaligned")
    with pytest.raises(ArtifactError, match="not aligned"):
        map_tensors(tmp_path / "unaligned")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: os.truncate(folder / "weights.safetensors", 5000), "weights.safetensors has 5,000 bytes"),
        (lambda folder: os.truncate(folder / "infopt.json", 50), "infopt.json cannot be parsed"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer.json is missing"),
        (lambda folder: (file := folder / "graphs.json").write_text(file.read_text().swapcase()), "checksum"),
        (lambda folder: edit_json(folder / "infopt.json", format_version=99), "format 99.*Upgrade"),
        (lambda folder: (folder / "infopt.json").unlink(), "not an artifact"),
    ],
)
def test_damage_is_named(copy, damage, message):
    damage(copy)
    with pytest.raises(ArtifactError, match=message):
        infopt.load(copy)


@pytest.mark.parametrize("content", [b"{}", b"[]", b"", b'{"graphs": {"main": {}}, "weights": 3}'])
@pytest.mark.parametrize("name", ["graphs.json", "weights.safetensors"])
def test_nonsense_with_a_good_checksum_is_damage_too(copy, name, content):
    (copy / name).write_bytes(content)
    files = json.loads((copy / "infopt.json").read_text())["files"]
    edit_json(copy / "infopt.json", files=files | {name: Checksum.of(copy / name).model_dump()})
    with pytest.raises(ArtifactError, match=f"damaged: {name}"):
        infopt.load(copy)
    edit_json(copy / "infopt.json", files={})
    with pytest.raises(ArtifactError, match="does not list"):
        infopt.load(copy)


def test_weights_are_hashed_again_only_once_they_change(copy, monkeypatch):
    weights, hashed = copy / "weights.safetensors", []
    monkeypatch.setattr(checksums, "_WORTH_NOTING_BYTES", weights.stat().st_size)
    monkeypatch.setattr(Checksum, "of", staticmethod(lambda path, of=Checksum.of: hashed.append(path) or of(path)))
    while not checksums._has_settled(weights.stat(), time.time_ns()):
        time.sleep(0.02)
    for _ in range(3):
        infopt.load(copy)
    assert hashed.count(weights) == 1
    before = weights.stat()
    with weights.open("r+b") as file:
        file.seek(-64, os.SEEK_END)
        file.write(b"other")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(ArtifactError, match="checksum"):
        infopt.load(copy)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.skipif(sys.platform != "linux", reason="needs file leases")
def test_files_that_are_overwritten_in_use_give_an_error_and_never_other_logits(copy, backend):
    model = infopt.load(copy, backend=backend)
    expected, files = model.logits(IDS), contents(copy)

    def overwrite():
        for path, data in files.items():
            path.write_bytes(b"")
            time.sleep(0.01)
            path.write_bytes(data[::-1])

    (writer := threading.Thread(target=overwrite)).start()
    with pytest.raises(ArtifactError, match="overwritten while the model was using it"):
        while True:
            was_writing = writer.is_alive()
            np.testing.assert_array_equal(model.logits(IDS), expected)
            assert was_writing
    writer.join()


def test_an_overwritten_library_or_a_deleted_artifact_has_no_effect(copy):
    expected = (model := infopt.load(copy)).logits(IDS)
    (copy / "build/tvm/model.so").write_bytes(b"")
    shutil.rmtree(copy)
    np.testing.assert_array_equal(model.logits(IDS), expected)


@pytest.mark.parametrize(
    "changed", ["passes/fusions/fuse_norms.py", "ir/weights/packing.py", "backends/tvm/cpu/thread_pool.ll"]
)
def test_a_change_to_any_code_outdates_a_build(changed, copy, tmp_path):
    for name, path in installation.files().items():
        (tmp_path / "infopt" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, tmp_path / "infopt" / name)
    script = (
        "from infopt.artifact import folder; from infopt.runtime import builds;"
        "from infopt.runtime.backend import choose_backend;"
        "print(bool(builds.existing_build(folder.Artifact.open('copy'), choose_backend('tvm', 'cpu'))))"
    )
    for is_current in ("True", "False"):
        assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).strip() == is_current
        with (tmp_path / "infopt" / changed).open("a") as file:
            file.write("\n")


def test_a_moved_artifact_loads_without_building(copy, llama, caplog):
    assert_close(infopt.load(copy).logits(IDS), source_logits(llama, IDS))
    assert not caplog.records


def test_a_build_for_another_cpu_or_a_truncated_one_is_made_again(copy, llama, caplog):
    stamp = copy / "build/tvm/build.json"
    edit_json(stamp, fingerprint=json.loads(stamp.read_text())["fingerprint"] | {"CPU": "pentium"})
    infopt.load(copy, backend="tvm")
    assert "another CPU" in caplog.text and "pentium" not in stamp.read_text()
    infopt.load(copy, backend="ort")
    os.truncate(copy / "build/ort/0.onnx", 100)
    assert_close(infopt.load(copy, backend="ort").logits(IDS), source_logits(llama, IDS))
    assert "0.onnx has 100 bytes" in caplog.text


def test_rebuild_ignores_a_build_that_looks_good(copy):
    infopt.load(copy, backend="ort")
    (copy / "build/ort/planted").touch()
    infopt.load(copy, backend="ort", rebuild=True)
    assert not (copy / "build/ort/planted").exists()


def test_a_read_only_artifact_is_built_once_in_the_cache(copy, monkeypatch, caplog):
    before = contents(copy)
    monkeypatch.setattr(os, "access", lambda path, mode: not Path(path).is_relative_to(copy))
    for _ in range(2):
        assert infopt.load(copy, backend="ort").generate(IDS, 2).token_ids
    assert contents(copy) == before
    assert len(caplog.records) == 1 and os.environ["INFOPT_CACHE"] in caplog.text


def test_without_a_linker_kernels_are_compiled_at_load(llama, monkeypatch, caplog, tmp_path):
    monkeypatch.setattr(tvm.support.cc, "get_cc", lambda: None)
    infopt.optimize(llama, "quantize").save(tmp_path)
    assert "no C compiler" in caplog.text and not list(tmp_path.rglob("*.so"))
    assert relative_error(infopt.load(tmp_path).logits(IDS), source_logits(llama, IDS)) < 0.2


def test_a_model_of_another_shape_at_an_old_path_is_not_stale(copy):
    old, source = infopt.load(copy), tiny_model(seed=1, hidden_size=32, num_hidden_layers=1)
    before = old.logits(IDS)
    infopt.optimize(source, "none").save(copy, force=True)
    assert_close(infopt.load(copy).logits(IDS), source_logits(source, IDS))
    np.testing.assert_array_equal(old.logits(IDS), before)


def test_only_an_artifact_is_replaced_and_only_by_force(model, copy, tmp_path):
    with pytest.raises(UsageError, match="--force"):
        model.save(copy)
    (copy / "notes.txt").write_text("mine")
    with pytest.raises(UsageError, match=r"would lose: notes\.txt"):
        model.save(copy, force=True)
    for other in (tmp_path, copy / "notes.txt"):
        with pytest.raises(UsageError, match="not an artifact"):
            model.save(other, force=True)
    assert (copy / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("fault", "reported"),
    [(OSError(errno.ENOSPC, "No space"), ArtifactError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failed_compile_leaves_the_old_artifact(artifact, copy, monkeypatch, fault, reported):
    def fail(*_):
        raise fault

    before = contents(copy)
    monkeypatch.setattr(writer, "write_build", fail)
    with pytest.raises(reported):
        Compilation(source=artifact).compile(copy, force=True)
    assert contents(copy) == before and list(copy.parent.iterdir()) == [copy]


def test_too_little_space_is_found_before_writing(model, tmp_path, monkeypatch):
    monkeypatch.setattr(staging.shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(1, 1, 0))
    with pytest.raises(ArtifactError, match="0 MiB free"):
        model.save(tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_an_edited_context_is_damage(copy):
    sizes = json.loads((copy / "infopt.json").read_text())["signature"]
    edit_json(copy / "infopt.json", signature=sizes | {"max_context": 8192})
    with pytest.raises(ArtifactError, match="not those of its graphs"):
        infopt.load(copy)


def test_a_rebuild_does_not_follow_a_link_and_is_what_gets_saved(copy, tmp_path):
    (mine := tmp_path / "mine").mkdir()
    (mine / "notes.txt").write_text("mine")
    (copy / "build/ort").symlink_to(mine)
    infopt.load(copy, backend="ort", rebuild=True).save(tmp_path / "saved")
    assert [path.name for path in mine.iterdir()] == ["notes.txt"]
    assert (tmp_path / "saved/build/ort/0.onnx").is_file()


def test_force_spares_files_among_the_builds_and_folders_that_only_look_like_artifacts(model, copy, tmp_path):
    (copy / "build/notes.txt").touch()
    with pytest.raises(UsageError, match=r"would lose: build/notes\.txt"):
        model.save(copy, force=True)
    (recipes := tmp_path / "recipes").mkdir()
    (recipes / "infopt.json").write_text('{"passes": "quantize"}')
    with pytest.raises(UsageError, match="not an artifact"):
        model.save(recipes, force=True)
