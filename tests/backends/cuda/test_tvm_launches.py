"""What a step asks of the driver, counted on the emulator."""

import gc
import threading

import pytest
from infopt.backends.tvm.cuda import TvmCudaBackend
from infopt.backends.tvm.cuda.lower import lower
from infopt.backends.tvm.cuda.tuning import Tuning

import infopt
from infopt.artifact.programs import read_program
from infopt.compile.pipeline.run import fuse
from infopt.errors import ResourceError
from infopt.runtime.executor import Span
from tests.backends.cuda import emulator
from tests.backends.cuda.rehearsal import load
from tests.tiny import DATA, random_ids, tiny_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    source = tiny_model(num_hidden_layers=1, max_position_embeddings=4096)
    infopt.optimize(source, "none", backend="ort").save(folder := tmp_path_factory.mktemp("launches"))
    return folder


def calls_of(action):
    gc.collect()
    before = emulator.DRIVER.calls.copy()
    action()
    return emulator.DRIVER.calls - before


@pytest.mark.parametrize(
    ("family", "passes", "expected"),
    [
        ("llama", "quantize:bits=4:method=rtn", 7),
        ("qwen2", "none", 7),
        ("qwen3", "none", 8),
        ("llama", "quantize:bits=4", 9),
    ],
)
def test_the_launches_of_a_layer(family, passes, expected, tmp_path):
    """Calibration adds a change of basis before two matmuls, and Qwen3 has norms before its rotary embedding."""
    counts = []
    for layers in (2, 3):
        source = tiny_model(family, num_hidden_layers=layers, layer_types=["full_attention"] * layers)
        infopt.optimize(source, passes, backend="ort", calibration=DATA[:2]).save(tmp_path / str(layers))
        program = read_program(tmp_path / str(layers))
        _, plan = lower(fuse(program, native_ops=TvmCudaBackend.native_ops), {}, Tuning.nearest("sm_90"))
        counts.append(sum(launch.grid.blocks(1) > 0 for launch in plan.graphs["main"].launches))
    assert counts[1] - counts[0] == expected


def test_a_step_is_three_calls_in_any_thread_however_long_its_context_has_grown(folder):
    executor = load(folder, "tvm rehearsed").engine.executor

    def decode():
        executor.step([Span(0, [5])], top_k=1)

    assert [calls_of(decode)["cuStreamEndCapture"] for _ in range(3)] == [0, 1, 0]
    pages = calls_of(lambda: [executor.step([Span(0, random_ids(250), ())]) for _ in range(5)])
    assert pages["cuMemMap"] > 0 == pages["cuMemAlloc_v2"]
    thread = threading.Thread(target=decode)
    calls = calls_of(lambda: (thread.start(), thread.join()))
    assert calls == {"cuCtxSetCurrent": 1, "cuGraphLaunch": 1, "cuStreamSynchronize": 1}


def test_only_so_many_graphs_are_kept(folder, monkeypatch):
    monkeypatch.setattr("infopt.backends.tvm.cuda.device._KEPT_SHAPES", 2)
    executor = load(folder, "tvm rehearsed").engine.executor
    calls = calls_of(lambda: [executor.step([Span(0, [5] * count)]) for count in (1, 1, 2, 2, 3, 3)])
    assert (calls["cuStreamEndCapture"], calls["cuGraphExecDestroy"]) == (3, 1)


@pytest.mark.parametrize(("engine", "share"), [("tvm rehearsed", 0.75), ("ort rehearsed", 0.2)])
def test_the_cache_follows_the_free_memory(folder, engine, share, monkeypatch):
    gc.collect()
    monkeypatch.setattr(emulator, "MEMORY", emulator.DRIVER._used + 2**30)
    assert load(folder, engine).engine._scheduler.slots.capacity == pytest.approx(share * 2**30, rel=0.02)


def test_a_full_gpu_is_named_and_a_dropped_model_frees_its_memory(folder, monkeypatch):
    gc.collect()
    before, model = emulator.DRIVER._used, load(folder, "tvm rehearsed")
    with monkeypatch.context() as patch, pytest.raises(ResourceError, match="GPU is out of memory"):
        patch.setattr(emulator, "MEMORY", emulator.DRIVER._used)
        model.logits(random_ids(1100), last=1)
    assert len(model.generate([5, 6], 3, ignore_eos=True).token_ids) == 3
    del model
    gc.collect()
    assert emulator.DRIVER._used == before
