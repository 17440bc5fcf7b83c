import os

import pytest

import infopt
from tests.tiny import tiny_model, tiny_tokenizer

BACKENDS = ["tvm", "ort"]


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["INFOPT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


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


@pytest.fixture
def model(artifact):
    return infopt.load(artifact)
