import itertools
import os
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import tvm_ffi
from infopt.backends.tvm.cpu import codegen

import infopt
from infopt.artifact.manifest import Manifest
from infopt.calibration.data import Calibration
from infopt.errors import DeviceError
from infopt.runtime.speculation.costs import StepCosts
from infopt.support.cuda import device_arch
from tests.scripted import TEMPLATES, scripted_model, tokenizer_for
from tests.tiny import tiny_model, tiny_tokenizer
from tests.tiny_encoder_decoders import CONTEXT, saved
from tests.tiny_encoders import encoder_model, encoder_tokenizer, save_embedder

BACKENDS = ["tvm", "ort"]


def pytest_runtest_setup(item):
    """Tests that need a GPU are skipped without one, unless they are what was asked for."""
    if item.get_closest_marker("gpu") and item.config.getoption("markexpr") != "gpu":
        try:
            device_arch()
        except DeviceError as error:
            pytest.skip(str(error))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["INFOPT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def shared_cores():
    """Parallel workers that each used every core would spin waiting for each other."""
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def shared_kernels():
    """Many tests lower to the very same module, and LLVM takes seconds over it."""
    compiled, compile_module = {}, codegen.compile_module

    def compile_once(module, cpu):
        if (key := (tvm_ffi.structural_hash(module), cpu)) not in compiled:
            compiled[key] = compile_module(module, cpu)
        return compiled[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(codegen, "compile_module", compile_once)
        yield


@pytest.fixture(scope="session")
def llama():
    return tiny_model()


@pytest.fixture(scope="session")
def source_folder(llama, tmp_path_factory):
    """The tiny Llama with a tokenizer, saved as the Hub would have it."""
    folder = tmp_path_factory.mktemp("source") / "tiny"
    llama.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def artifact(source_folder, tmp_path_factory):
    """The tiny Llama in float32, built for TVM. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("artifact") / "tiny"
    infopt.optimize(source_folder, "none").save(folder)
    return folder


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    """The artifact of a tiny BERT in float32, which pools by the mean and normalizes."""
    folder, prompts = tmp_path_factory.mktemp("embedder"), {"prompts": {"query": "query "}}
    save_embedder(folder / "source", encoder_model(), config_sentence_transformers=prompts)
    infopt.optimize(folder / "source", "none").save(folder / "embedder")
    return folder / "embedder"


@pytest.fixture(scope="session")
def reranker(tmp_path_factory):
    """The same for a cross-encoder."""
    folder = tmp_path_factory.mktemp("reranker")
    for each in (encoder_model(labels=1), encoder_tokenizer()):
        each.save_pretrained(folder / "source")
    infopt.optimize(folder / "source", "none").save(folder / "reranker")
    return folder / "reranker"


@pytest.fixture(scope="session")
def t5(tmp_path_factory):
    folder = tmp_path_factory.mktemp("t5")
    infopt.optimize(saved("flan-t5", folder / "source"), "none", max_context=CONTEXT).save(folder / "t5")
    return folder / "t5"


@pytest.fixture(scope="session")
def whisper(tmp_path_factory):
    """Its window is one second long."""
    folder = tmp_path_factory.mktemp("whisper")
    infopt.optimize(saved("whisper", folder / "source"), "none").save(folder / "whisper")
    return folder / "whisper"


@pytest.fixture
def model(artifact):
    return infopt.load(artifact)


@pytest.fixture(scope="session")
def scripted(artifact):
    """Makes a model that gives these replies. It takes a format's name, a template or a tokenizer."""
    signature = Manifest.read(artifact).signature

    def make(form="hermes", *replies, **changes):
        tokenizer = tokenizer_for(TEMPLATES.get(form, form)) if isinstance(form, str) else form
        model = scripted_model(signature, tokenizer, **changes)
        model.engine.executor.replies += replies
        return model

    return make


@pytest.fixture
def no_calibration(monkeypatch):
    """For what must be refused before any calibration starts."""
    monkeypatch.setattr(Calibration, "sequences", lambda *_: pytest.fail("calibration started"))


@pytest.fixture
def cheap_steps(monkeypatch):
    """Whatever the clock says, trees are cheap and every drafter is worth asking."""
    measure = StepCosts.measure
    monkeypatch.setattr(StepCosts, "measure", lambda self, size, *_: measure(self, size, 1000 + 20 * size))


def record(model, number=0):
    """What one of a model's passes reported."""
    return model._artifact.manifest.report.passes[number].record


@contextmanager
def counted_clock(*modules):
    """Their clock moves 10 ms each time it is read, so the work done does not depend on this machine's speed."""
    ticks = itertools.count(1)
    with pytest.MonkeyPatch.context() as patch:
        for module in modules:
            patch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: next(ticks) / 100))
        yield
