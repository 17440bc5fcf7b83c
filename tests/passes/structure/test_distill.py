import pytest
from infopt.passes.structure import distill
from infopt.passes.structure.distill.lessons import Teacher

import infopt
from infopt.errors import UsageError
from tests.conftest import counted_clock, record
from tests.tiny import DATA, divergence, random_ids, source_logits, tiny_model

CUT = "prune-mlp:ratio=0.5:repair=false:select=magnitude"


@pytest.fixture(autouse=True)
def counted_time():
    with counted_clock(distill):
        yield


def small_model(family="llama"):
    return tiny_model(family, num_hidden_layers=2, max_position_embeddings=64, initializer_range=0.1)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_the_merged_model_is_closer_to_its_source_and_no_larger(family):
    source, ids = small_model(family), random_ids(64)
    cut, trained = (
        infopt.optimize(source, passes, backend="ort", calibration=DATA)
        for passes in (CUT, f"distill:minutes=0.08,{CUT}")
    )
    before, after = (divergence(model.logits(ids), source_logits(source, ids)) for model in (cut, trained))
    assert after < 0.9 * before
    assert record(trained, 1)["kl"] == pytest.approx(after, rel=0.3)
    assert trained._artifact.manifest.report.parameters == cut._artifact.manifest.report.parameters


def test_updates_that_do_harm_are_left_out(monkeypatch, caplog):
    monkeypatch.setitem(distill.updates._RATES, "up", 5.0)
    source, ids = small_model(), random_ids(20)
    cut, trained = (
        infopt.optimize(source, passes, backend="ort", calibration=DATA)
        for passes in (CUT, f"{CUT},distill:minutes=0.002")
    )
    assert "did not help" in caplog.text and (trained.logits(ids) == cut.logits(ids)).all()


def test_an_interrupted_run_resumes(monkeypatch):
    def counted(self, seed):
        if len(lessons) == limit:
            raise KeyboardInterrupt
        lessons.append(seed)
        return lesson(self, seed)

    source, lessons, limit, lesson = small_model(), [], 7, Teacher.lesson
    monkeypatch.setattr(distill, "_STAGE_SECONDS", 0.1)
    monkeypatch.setattr(Teacher, "lesson", counted)
    with pytest.raises(KeyboardInterrupt):
        infopt.optimize(source, f"{CUT},distill:minutes=0.005", backend="ort", calibration=DATA)
    limit = None
    infopt.optimize(source, f"{CUT},distill:minutes=0.005", backend="ort", calibration=DATA)
    assert 0 < lessons[7] <= lessons[6]  # Each lesson's seed is the count of tokens before it.


@pytest.mark.usefixtures("no_calibration")
def test_it_needs_something_to_recover(artifact):
    with pytest.raises(UsageError, match="nothing to recover"):
        infopt.optimize(artifact, "distill,quantize:bits=4")
