"""The Hub is stood in for by its own cache folder, with the client offline."""

import shutil

import pytest
import yaml
from huggingface_hub import constants

import infopt
from infopt.compile.model_cache import ModelSpec
from infopt.errors import ArtifactError, UsageError
from infopt.support.progress import Progress

NAME, COMMIT = "someone/tiny-infopt", "a" * 40


@pytest.fixture
def snapshot(artifact, tmp_path, monkeypatch):
    """The whole artifact, with a build that would pass every check."""
    repository = tmp_path / "hub/models--someone--tiny-infopt"
    shutil.copytree(artifact, folder := repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return folder


def test_a_hub_id_runs_on_a_build_that_was_made_here(snapshot, model, caplog):
    fetched = infopt.load(NAME)
    assert "builds from the Hub are not trusted" in caplog.text
    assert not fetched.engine.build.folder.is_relative_to(snapshot)
    assert (fetched.logits([1, 5, 9]) == model.logits([1, 5, 9])).all()
    caplog.clear()
    assert infopt.load(ModelSpec(NAME).artifact(Progress())).engine.build.folder == fetched.engine.build.folder
    assert "Building" not in caplog.text


def test_a_file_that_cannot_be_fetched_is_named(snapshot):
    (snapshot / "tokenizer.json").unlink()
    with pytest.raises(ArtifactError, match=r"Cannot fetch tokenizer\.json"):
        infopt.load(NAME)
    with pytest.raises(ArtifactError, match="there is no such folder"):
        infopt.load("someone/absent")


def test_the_card_has_the_recipe_and_the_quality_and_no_path(source_folder, tmp_path):
    model = infopt.optimize(source_folder, "quantize:bits=8", backend="ort")
    model.save(folder := tmp_path / "saved")
    card, kl = (folder / "README.md").read_text(), model.engine.artifact.manifest.report.passes[0].record["compiled_kl"]
    assert yaml.safe_load(card.split("---")[1])["library_name"] == "infopt"
    assert "quantize:bits=8" in card and str(source_folder.parent) not in card
    assert float(card.partition(" nats")[0].split()[-1]) == pytest.approx(kl, rel=0.1)

    model.save(folder, force=True)
    (folder / "README.md").write_text("My own words.\n" + card)
    with pytest.raises(UsageError, match=r"would lose: README\.md"):
        model.save(folder, force=True)
