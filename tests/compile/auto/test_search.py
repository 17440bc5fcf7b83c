"""Whole searches on tiny models. Speed is dictated by the bytes that a step reads, so nothing here is timed."""

from types import SimpleNamespace

import pytest
from infopt.passes import Auto, Change, Choice, Pass, Stage
from infopt.passes.quantize import calibrated

import infopt
from infopt.artifact.programs import read_program
from infopt.artifact.text_files import TextFiles
from infopt.calibration.data import Calibration
from infopt.compile.auto.deadline import Deadline
from infopt.compile.auto.roofline import Roofline
from infopt.compile.pipeline.recipe import installed_passes, resolve
from infopt.compile.report.contents import CompileReport
from infopt.errors import BudgetError, UsageError
from infopt.ir import sublayers
from infopt.measure.evaluator import Evaluator
from infopt.measure.speed import bytes_read
from infopt.support import plugins
from tests.tiny import DATA, divergence, random_ids, source_logits, tiny_model

QUICK = "minutes=9"
"""Too few for a draft head."""


@pytest.fixture(autouse=True)
def speed_follows_bytes(monkeypatch):
    def fit(shape, kinds, compile_program):
        return Roofline(0, 0, [(kind, kind.encoding.bytes_per_weight) for kind in kinds])

    monkeypatch.setattr(Roofline, "fit", fit)
    monkeypatch.setattr(Evaluator, "_turns", lambda _, models: [[(bytes_read(each) / 1e9,) * 2 for each in models]])
    monkeypatch.setattr(Evaluator, "drafting_gain", lambda *_: 1.0)
    monkeypatch.setattr("infopt.measure.speed._BANDWIDTH_BYTES", 2**20)


@pytest.fixture(scope="module")
def source():
    return tiny_model(num_hidden_layers=2, initializer_range=0.08)


def search(source, passes, **options):
    model = infopt.optimize(source, passes, backend="ort", calibration=DATA, **options)
    return model, CompileReport.model_validate_json((model._artifact.folder / "report.json").read_bytes())


def unseen_divergence(model, source):
    texts = [random_ids(120, seed) for seed in range(100, 108)]
    return sum(divergence(model.logits(ids)[30:], source_logits(source, ids)[30:]) for ids in texts) / len(texts)


@pytest.mark.parametrize("budget", [0.002, 0.02])
def test_the_winner_fits_on_unseen_text_and_reads_no_more_than_any_uniform_width(source, budget):
    model, report = search(source, f"auto:max-kl={budget}:{QUICK}")
    assert budget / 4 < unseen_divergence(model, source) < 1.15 * budget
    assert report.rows[-1].kl == pytest.approx(unseen_divergence(model, source), rel=0.2)
    for bits in (3, 4, 5, 6, 8):
        uniform = infopt.optimize(source, f"quantize:bits={bits}", backend="ort", calibration=DATA)
        assert unseen_divergence(uniform, source) > budget or bytes_read(model) <= bytes_read(uniform)
    used = {step.name for step in resolve(report.passes)}
    assert report.search.left_out.keys() == {x.name for x in installed_passes() if x.stage < Stage.FUSION} - used


def test_a_sublayer_that_does_nothing_is_skipped(source):
    idle = tiny_model(num_hidden_layers=2, initializer_range=0.08)
    idle.model.layers[1].mlp.down_proj.weight *= 1e-4
    _, report = search(idle, f"auto:max-kl=0.002:{QUICK}:exclude=prune-mlp+sparsify")
    assert [(each.layer, each.kind) for each in report.layers if not each.kept] == [(1, "mlp")]
    assert report.search.left_out["prune-mlp"] == "It was excluded."


def test_the_saved_recipe_rebuilds_the_winner_without_the_cache(source, tmp_path, monkeypatch):
    infopt.optimize(source, f"auto:max-kl=0.01:{QUICK}", backend="ort", calibration=DATA).save(tmp_path / "found")
    monkeypatch.setenv("INFOPT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(Evaluator, "__init__", lambda *_: pytest.fail("it searched"))
    infopt.optimize(source, recipe=tmp_path / "found/recipe.yaml", backend="ort", calibration=DATA).save(
        tmp_path / "again"
    )
    first, second = ((tmp_path / name / "weights.safetensors").read_bytes() for name in ("found", "again"))
    assert first == second


def test_an_interrupted_search_does_no_work_twice(source, tmp_path, monkeypatch):
    done, work = [], calibrated._quantize_group

    def counted(program, group, stream, encodings, *rest):
        if len(done) == 4 and not done.append("interrupted"):
            raise KeyboardInterrupt
        done.append((group[0].name, *encodings.values()))
        return work(program, group, stream, encodings, *rest)

    monkeypatch.setenv("INFOPT_CACHE", str(tmp_path))
    monkeypatch.setattr(calibrated, "_quantize_group", counted)
    with pytest.raises(KeyboardInterrupt):
        search(source, f"auto:max-kl=0.01:{QUICK}")
    monkeypatch.setattr(Roofline, "fit", lambda *_: pytest.fail("it fitted again"))
    monkeypatch.setattr("infopt.calibration.gradients.Stream", lambda *_: pytest.fail("it took gradients again"))
    monkeypatch.setattr("infopt.compile.auto.search._MOST_FINALISTS", 1)
    search(source, f"auto:max-kl=0.01:{QUICK}:exclude=draft-layers")
    assert len(done) == len(set(done)) == 1 + 9


def test_a_size_alone_gets_the_closest_model_that_fits(source):
    uniform = infopt.optimize(source, "quantize:bits=4", backend="ort", calibration=DATA)
    size = sum(uniform._artifact.manifest.report.bytes_by_format.values()) + 4000
    model, report = search(source, [Auto(max_size=size, minutes=9)])
    assert report.rows[-1].size <= size
    assert unseen_divergence(model, source) < unseen_divergence(uniform, source)


def test_lossless_changes_no_logit(source):
    model, report = search(source, f"lossless:{QUICK}")
    assert report.passes == "none" and unseen_divergence(model, source) < 1e-6


@pytest.mark.parametrize(
    ("budget", "message"),
    [("max-size=12KB", r"closest .* 'quantize.*smallest, .* is predicted"), ("max-size=60KB:max-kl=0.0002", "closest")],
)
def test_a_budget_that_cannot_be_met_names_the_closest_result(source, budget, message):
    with pytest.raises(BudgetError, match=message):
        search(source, f"auto:{budget}:{QUICK}")


def test_out_of_time_the_best_verified_result_is_kept(source, monkeypatch, caplog):
    def slow_fit(*_):
        monkeypatch.setattr(Deadline, "seconds", 1e6)
        return fit(*_)

    fit = Roofline.fit
    monkeypatch.setattr(Roofline, "fit", slow_fit)
    _, report = search(source, f"auto:max-kl=0.05:{QUICK}", threads=1, max_context=200)
    assert report.search.ran_out_of_time and "ran out of time" in caplog.text
    assert report.passes.startswith("quantize:bits=8:method=rtn") and report.rows[-1].kl < 0.05


class DropLast(Pass):
    """It claims to do no harm."""

    name = "drop-last"
    stage = Stage.STRUCTURE

    @classmethod
    def choices(cls, program, context, limits):
        return [Choice(cls(), 1e-5, Change(kept={"mlp": 0.5}))]

    def run(self, program, context):
        last = sublayers(program.main)[-1]
        last.join.replace_all_uses_with(last.source)
        return {}


@pytest.mark.parametrize("is_harmless", [True, False])
def test_a_plugin_joins_the_search_and_is_held_to_its_word(is_harmless, monkeypatch):
    source = tiny_model(num_hidden_layers=2, initializer_range=0.08)
    source.model.layers[1].mlp.down_proj.weight *= 0 if is_harmless else 1
    points = {
        name: plugins.installed("pass")[name] for name in ("quantize", "select-rows", "fuse-linears", "fuse-norms")
    }
    entry = type("Entry", (), {"load": lambda _: DropLast})()
    monkeypatch.setattr(
        plugins,
        "installed",
        lambda kind, real=plugins.installed: points | {"drop-last": entry} if kind == "pass" else real(kind),
    )
    model, report = search(source, f"auto:max-kl=0.002:{QUICK}")
    assert report.passes.startswith("drop-last") == is_harmless
    assert is_harmless or report.search.left_out["drop-last"].startswith("Measured")
    assert unseen_divergence(model, source) < 0.0023 and report.rows[-1].size < 0.25 * report.rows[0].size


def test_passes_beside_auto_are_applied_and_count_against_the_budget(source):
    with pytest.raises(BudgetError):
        search(source, f"skip-layers:layers=1,auto:max-kl=0.0005:{QUICK}")
    _, report = search(source, f"draft-layers,auto:max-kl=0.5:{QUICK},skip-layers:layers=1.attn", report=True)
    names = [row.passes.partition(":")[0] for row in report.rows]
    assert names[:2] == ["source", "skip-layers"] and names[-2:] == ["quantize", "draft-layers"]
    assert (
        all(row.kl is not None for row in report.rows) and report.search.left_out["prune-mlp"] == "Its stage is past."
    )


def test_an_artifact_is_not_charged_for_its_own_rounding_and_a_named_drafter_counts_in_the_size(source, tmp_path):
    infopt.optimize(source, backend="ort").save(tmp_path)
    _, report = search(tmp_path, f"lossless:{QUICK}", max_context=2)
    assert [row.passes[:8] for row in report.rows] == ["artifact"]
    size = report.rows[0].size + 1
    assert search(source, f"draft-layers,auto:max-size={size}:max-kl=0.001:{QUICK}")[1].rows[-1].size <= size


def test_a_drafter_is_kept_only_if_it_pays(source, monkeypatch):
    monkeypatch.setattr("infopt.passes.drafting.draft_layers._MOST_KL", 1e9)
    for gain in (1.0, 1.2):
        monkeypatch.setattr(Evaluator, "drafting_gain", lambda *_, gain=gain: gain)
        _, report = search(source, f"auto:max-kl=0.002:{QUICK}")
        assert ("draft-layers" in report.passes) == (gain > 1) != ("draft-layers" in report.search.left_out)


@pytest.mark.parametrize("count", [11, 140, 200])
def test_held_out_text_is_never_calibrated_on(artifact, count):
    calibration = Calibration([random_ids(120, seed) for seed in range(count)], holds_out=True)
    context = SimpleNamespace(original=read_program(artifact), seed=0)
    seen, kept = (method(TextFiles(), context, "tvm") for method in (calibration.sequences, calibration.held_out))
    assert seen and kept and not {tuple(ids[:9]) for ids in seen} & {tuple(ids[:9]) for ids in kept}


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        ("auto:max-size=200", "Give a unit"),
        ("auto:max-kl=-1", "max_kl"),
        ("auto:exclude=quantise", "Did you mean 'quantize'"),
        ("auto,fast", "given twice"),
        ("balansed", "Did you mean 'balanced'"),
        ("quantize:bits=4:widths=4+8", "a mean between"),
        ("quantize:bits=3.5:widths=4+8", "a mean between"),
    ],
)
def test_mistakes_are_refused_before_the_model_is_looked_for(passes, message):
    with pytest.raises(UsageError, match=message):
        infopt.optimize("no/model", passes)


def test_presets_and_sizes():
    assert resolve("auto") == resolve("balanced") == resolve("auto:max-kl=0.05")
    assert resolve("auto:fast:minutes=5") == [Auto(max_kl=0.15, minutes=5)]
    assert resolve("auto:max-size=1.5GiB") == [Auto(max_size=3 * 2**29)]
