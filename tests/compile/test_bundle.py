"""A bundle, run where only its own requirements can be imported."""

import json
import os
import shutil
import subprocess
import sys
import urllib.request
from importlib import metadata

import pytest
from infopt.backends.tvm.cpu import targets
from packaging.requirements import Requirement

import infopt
from infopt.compile.bundle import write_bundle
from infopt.errors import UsageError

CHAT = [{"role": "user", "content": "Hello"}]
BEST = targets.fitting()[0]


@pytest.fixture(scope="module")
def bundle(artifact, tmp_path_factory):
    write_bundle(artifact, made := tmp_path_factory.mktemp("bundle") / "made", cpus=[BEST.name])
    return made.rename(made.with_name("moved here"))


@pytest.fixture(scope="module")
def python(bundle, tmp_path_factory):
    """Starts a Python that has the bundle's requirements, with theirs, and nothing else."""
    site, wanted, seen = tmp_path_factory.mktemp("site"), (bundle / "requirements.txt").read_text().split(), set()
    while wanted:
        requirement = Requirement(wanted.pop())
        if requirement.name not in seen and (not requirement.marker or requirement.marker.evaluate({"extra": ""})):
            seen.add(requirement.name)
            wanted += (installed := metadata.distribution(requirement.name)).requires or []
            for top in {file.parts[0] for file in installed.files} - {
                "..",
                "__pycache__",
                *(x.name for x in site.iterdir()),
            }:
                (site / top).symlink_to(installed.locate_file(top))
    assert not seen & {"torch", "transformers", "apache-tvm", "apache-tvm-ffi"}

    def start(*words, **variables):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        environment = os.environ | {"PYTHONPATH": str(site), "PATH": ""} | variables
        return subprocess.Popen([sys.executable, "-S", *words], env=environment, cwd=site, text=True, **pipes)

    return start


def output(process, text=""):
    out, err = process.communicate(text)
    assert process.returncode == 0, err
    return out


def test_its_commands_give_the_artifacts_tokens(bundle, python, model, tmp_path):
    expected = model.generate(CHAT, 20)
    answer = json.loads(output(python(bundle, "run", "Hello", "--max-new-tokens=20", "--json")))
    assert answer["token_ids"] == expected.token_ids
    large = json.dumps({"enum": [f"{number:05}" for number in range(1000)]})
    assert output(python(bundle, "run", "Hello", "--schema", large)).startswith('"00')
    assert output(python(bundle, "chat", "--max-new-tokens=2"), "Hello\n")
    (tmp_path / "in.jsonl").write_text(json.dumps({"messages": CHAT, "max_tokens": 20}))
    output(python(bundle, "batch", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl"))
    assert json.loads((tmp_path / "out.jsonl").read_text())["text"] == expected.text
    for words in (["inspect"], ["bench", "--rounds=1"]):
        assert f"built for {BEST.name}" in output(python(bundle, *words))


def test_it_finds_every_built_in_drafter(bundle, python):
    code = (
        "import sys; sys.path.insert(0, sys.argv[1]); from infopt.support import plugins;"
        "print(*(plugins.load('drafter', name).name for name in plugins.installed('drafter')))"
    )
    found = output(python("-c", code, bundle)).split()
    assert sorted(found) == ["eagle", "echo", "head", "layers", "lookup", "medusa", "model", "phrases", "recycling"]


def test_it_serves(bundle, python, model):
    with python(bundle, "serve", "--port=0") as server:
        try:
            url = server.stdout.readline().split()[-1]
            body = json.dumps({"messages": CHAT, "max_tokens": 8}).encode()
            reply = json.load(urllib.request.urlopen(f"{url}/chat/completions", body))
        finally:
            server.terminate()
    assert (reply["model"], reply["choices"][0]["message"]["content"]) == ("tiny", model.generate(CHAT, 8).text)


@pytest.mark.skipif("avx2" not in BEST.features, reason="hides AVX2")
def test_a_cpu_that_no_build_fits_is_told_what_there_is_and_what_it_needs(bundle, python):
    code = (
        "import runpy, sys; from numpy._core._multiarray_umath import __cpu_features__ as has; has['AVX2'] = False;"
        "sys.argv = sys.argv[1:]; runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    error = (process := python("-c", code, bundle, "run", "Hello")).communicate()[1]
    assert process.returncode == 2 and error.count("\n") == 1
    assert f"It has {BEST.name}, for which this CPU lacks avx2" in error and "needs --cpu x86-64-v2" in error


def test_the_dockerfile_copies_every_part(bundle):
    lines = (bundle / "Dockerfile").read_text().splitlines()
    copied = {name for line in lines if line.startswith("COPY") for name in line.split()[1:-1]}
    assert copied == {path.name for path in bundle.iterdir()} - {"Dockerfile", "__pycache__"}


def test_nothing_but_an_earlier_bundle_is_replaced(artifact, bundle, tmp_path):
    copy = shutil.copytree(bundle, tmp_path / "copy")
    with pytest.raises(UsageError, match="--force"):
        write_bundle(artifact, copy)
    (copy / "model/notes.txt").touch()
    with pytest.raises(UsageError, match=r"lose, such as model/notes\.txt"):
        write_bundle(artifact, copy, force=True)
    with pytest.raises(UsageError, match="not a bundle"):
        write_bundle(artifact, tmp_path, force=True)
    with pytest.raises(UsageError, match="outside each other"):
        write_bundle(artifact, artifact / "bundle")
    with pytest.raises(UsageError, match="one architecture, not for aarch64 and x86_64"):
        write_bundle(artifact, tmp_path / "new", cpus=["armv8", "x86-64-v3"])
    assert [path.name for path in tmp_path.iterdir()] == ["copy"]


def test_its_model_is_an_ordinary_artifact(bundle, model, caplog):
    assert infopt.load(bundle / "model").generate(CHAT, 8).token_ids == model.generate(CHAT, 8).token_ids
    assert not caplog.records
