"""The wheel and the examples, used from outside the checkout."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

import infopt

ROOT = Path(__file__).parents[1]


def build_wheel(project, folder):
    ignored = shutil.ignore_patterns(".*", "build", "demo", "*.egg-info", "__pycache__", "node_modules")
    copy = shutil.copytree(project, folder / "project", ignore=ignored)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", copy], check=True, capture_output=True)
    return next(copy.glob("dist/*-py3-none-any.whl"))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with infopt's wheel and the example pass's unpacked in it, as pip would."""
    folder = tmp_path_factory.mktemp("site")
    for project in (ROOT, ROOT / "examples/drop_sublayer"):
        zipfile.ZipFile(build_wheel(project, tmp_path_factory.mktemp("build"))).extractall(folder)
    return folder


def run(site, folder, *words):
    """`-S` keeps the editable install out of sight."""
    paths = os.pathsep.join([str(site), sysconfig.get_path("purelib")])
    command = [sys.executable, "-S", *map(str, words)]
    result = subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_wheel_has_every_source_file_under_one_name(site):
    for folder, home in (("infopt", "infopt"), ("passes", "infopt/passes"), ("backends", "infopt/backends")):
        files = [path for pattern in ("*.py", "*.txt", "*.html") for path in (ROOT / folder).rglob(pattern)]
        assert all((site / home / path.relative_to(ROOT / folder)).is_file() for path in files)
    assert not (site / "passes").exists() and not (site / "backends").exists()


def test_the_quickstart_runs(site, source_folder, tmp_path):
    assert "tokens/s" in run(site, tmp_path, ROOT / "examples/quickstart.py", source_folder)


def test_another_packages_pass_is_found_and_its_artifact_does_not_need_it(site, source_folder, tmp_path):
    passes = "quantize,drop-sublayer:which=1.attn"
    words = ["compile", source_folder, "-o", "out", "--backend", "ort", "--passes", passes, "--json"]
    described = json.loads(run(site, tmp_path, "-m", "infopt", *words))
    assert [list(step) for step in described["recipe"]] == [["drop-sublayer"], ["quantize"]]
    assert "layers.1.self_attn" not in (tmp_path / "out/graphs.json").read_text()
    assert infopt.load(tmp_path / "out", rebuild=True).generate([5], 3, ignore_eos=True).token_ids


def test_python_started_in_the_checkout_finds_passes_and_backends(site):
    assert run(site, ROOT, "-c", "import infopt.passes as p; print(p.__file__)").strip() == str(
        ROOT / "passes/__init__.py"
    )


@pytest.mark.parametrize("folder", ["tests", "benchmarks", "examples", "docs"])
def test_the_checkouts_other_folders_are_not_part_of_the_package(folder):
    assert (ROOT / folder).is_dir() and importlib.util.find_spec(f"infopt.{folder}") is None
