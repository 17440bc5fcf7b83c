"""The Hub is stood in for by its own cache folder, with the client offline."""

import json
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub.constants
import pytest

import infopt
from infopt.cli.app import make_app
from infopt.compile.compiler import Compilation
from infopt.compile.model_cache import ModelSpec
from infopt.errors import InfoptError
from infopt.support.progress import Progress
from tests.tiny import source_greedy

COMMIT = "0123456789" * 4


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    """The folder of compiled models, in an empty cache."""
    monkeypatch.setenv("INFOPT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "cache" / "models"


@pytest.fixture
def source(source_folder, tmp_path):
    return shutil.copytree(source_folder, tmp_path / "mine")


@pytest.fixture
def jobs(artifact, monkeypatch):
    """The compilations that were asked for. Each only copies an artifact."""
    asked = []
    monkeypatch.setattr(
        Compilation,
        "compile",
        lambda compilation, path, force: (asked.append(compilation), shutil.copytree(artifact, path)),
    )
    return asked


def find(model, **options):
    return ModelSpec(str(model), **options).artifact(Progress())


def test_a_hub_id_is_compiled_once_and_then_needs_no_compiler(source_folder, llama, tmp_path, capsys):
    repository = tmp_path / "hub" / "models--someone--tiny"
    shutil.copytree(source_folder, repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs" / "v2").write_text(COMMIT)
    words = ["run", "someone/tiny", "Hi", "--raw", "--passes", "none", "--revision", "v2", "--backend", "ort"]
    words += ["--max-new-tokens", "4", "--json"]
    make_app()(words, standalone_mode=False)
    first = capsys.readouterr()
    prompt = infopt.load(find("someone/tiny", passes="none", revision="v2", backend="ort")).engine.inputs.encode("Hi")
    assert "Compiling someone/tiny" in first.err
    assert json.loads(first.out)["token_ids"] == source_greedy(llama, prompt, 4)

    shutil.rmtree(repository)
    code = "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'huggingface_hub', 'rich']))\n"
    code += "from infopt.cli import main; main()"
    second = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True, timeout=120)
    assert (second.stderr, json.loads(second.stdout)["text"]) == ("", json.loads(first.out)["text"])


def test_a_folder_is_compiled_again_only_if_it_or_the_options_change(source, jobs, models):
    folder = find(source)
    (source / "checkpoint-500").mkdir()
    assert find("mine") == find("./mine/", threads=1, trust_remote_code=True) == folder and len(jobs) == 1
    weights, before = source / "model.safetensors", shutil.copy2(source / "model.safetensors", "before")
    weights.write_bytes(weights.read_bytes()[:-1] + b"x")
    shutil.copystat(before, weights)
    assert find(source) == folder and len(jobs) == 2 and len(list(models.iterdir())) == 1
    (folder / "tokenizer.json").unlink()
    assert find(source) == folder and len(jobs) == 3
    assert find(source, passes="none", trust_remote_code=True) != folder
    assert (jobs[-1].passes, jobs[-1].trust_remote_code) == ("none", True)


def test_an_artifact_is_used_as_it_is_unless_passes_are_added(artifact, jobs):
    assert find(artifact) == artifact and not jobs
    assert find(artifact, passes="quantize") != artifact and jobs[0].source == str(artifact)
    with pytest.raises(InfoptError, match="is for a Hub id"):
        find(artifact, revision="v2")


def test_two_at_once_compile_once(source, jobs, monkeypatch):
    class Waiting(Progress):
        def working(self, description):
            if description.startswith("Waiting"):
                is_waiting.set()
            return super().working(description)

    is_waiting, copy = threading.Event(), Compilation.compile
    monkeypatch.setattr(Compilation, "compile", lambda *given, force: is_waiting.wait(60) and copy(*given, force))
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(ModelSpec(str(source)).artifact, [Waiting(), Waiting()])
    assert first == second and len(jobs) == 1


@pytest.mark.parametrize("error", [InfoptError, KeyboardInterrupt])
def test_a_compilation_that_does_not_finish_leaves_no_entry(source, models, monkeypatch, error):
    def fail(compilation, path, force):
        path.mkdir()
        raise error

    monkeypatch.setattr(Compilation, "compile", fail)
    with pytest.raises(error):
        find(source)
    assert not list(models.iterdir())


def test_what_a_killed_compilation_left_is_removed(source, jobs, models):
    entry = find(source).parent
    entry.rename(entry.with_name(f".{entry.name}.partial-killed"))
    find(source)
    assert list(models.iterdir()) == [entry]


def test_the_cache_command_shows_and_clears_models(source, jobs, models, capsys):
    find(source)
    make_app()(["cache", "--json"], standalone_mode=False)
    assert json.loads(capsys.readouterr().out)["bytes"]["models"] > 0
    make_app()(["cache", "--clear"], standalone_mode=False)
    assert "Models" in capsys.readouterr().out and not models.exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("minee", "no such folder. Did you mean 'mine'"),
        ("./other", r"no such folder\.$"),
        ("/no/such/place", r"no such folder\.$"),
        ("someone/absent", "no such folder, and it could not be fetched from the Hub"),
        (".", "neither infopt.json nor config.json"),
        ("mine/config.json", "neither infopt.json nor config.json"),
    ],
)
def test_a_wrong_name_is_refused_before_the_compiler_is_imported(source, name, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "infopt.compile.compiler", None)
    with pytest.raises(InfoptError, match=message):
        find(name)


@pytest.mark.parametrize("name", ["mine", "someone/tiny"])
def test_without_torch_the_error_says_so(source, name, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(InfoptError, match="needs torch"):
        find(name)


def test_a_model_is_named_by_its_id_or_its_folder(source):
    assert [ModelSpec(name).name for name in ("someone/tiny", "./mine/")] == ["someone/tiny", "mine"]
