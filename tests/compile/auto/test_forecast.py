"""Predictions from shapes, against what compiling really gives."""

import shutil

import numpy as np
import pytest
from infopt.passes import Choice, PruneMlp, Quantize, SkipLayers

import infopt
from infopt.capture import capture
from infopt.capture.sources.checkpoint import Checkpoint
from infopt.capture.weightless import first_layers, weightless_program
from infopt.compile.auto.candidates import combine
from infopt.compile.auto.probe import DENSITY, Shape, WeightFormat, probe
from infopt.compile.auto.roofline import Roofline
from infopt.compile.compiler import Compilation
from infopt.errors import UsageError
from infopt.ir import verify
from infopt.ir.outline import Change, Outline
from infopt.ir.weights import FloatEncoding, IntegerEncoding
from tests.conftest import BACKENDS
from tests.tiny import DATA, FAMILIES, tiny_model


@pytest.mark.parametrize("family", FAMILIES)
def test_a_config_gives_the_outline_of_its_model(family, tmp_path):
    model = tiny_model(family)
    weightless, real = Outline.of(weightless_program(model.config, None, False)), Outline.of(capture(model))
    assert (weightless.weights, weightless.cache_values) == (real.weights, real.cache_values)
    assert weightless.size == pytest.approx(sum(weight.nbytes for weight in model.parameters()), rel=0.02)
    model.config.dtype = model.dtype
    program, depth = first_layers(Checkpoint(str(tmp_path), None, model.config, False), None)
    assert depth == 2 and Outline.of(program).deepened(depth).weights == real.weights


@pytest.mark.parametrize(
    "passes",
    ["none", "quantize:bits=4.5:exclude=down_proj", "skip-layers:layers=1,prune-mlp:ratio=0.33,quantize:bits=3"],
)
def test_a_dry_run_needs_no_weights_and_predicts_the_size(source_folder, passes, tmp_path):
    shutil.copy(source_folder / "config.json", tmp_path)
    (found,) = Compilation(source=tmp_path, passes=passes, backend="ort").forecast()
    real = infopt.optimize(source_folder, passes, backend="ort", calibration=DATA[:4])
    assert found.predicted_size == pytest.approx(sum(real._artifact.manifest.report.bytes_by_format.values()), rel=0.04)
    layers = 3 if "skip" in passes else 4
    assert found.predicted_cache_bytes_per_token == layers * 2 * (2 * 16) * 4
    assert found.predicted_tokens_per_second > 0 and [*tmp_path.iterdir()] == [tmp_path / "config.json"]


def test_a_dry_run_refuses_what_a_compile_would(source_folder):
    with pytest.raises(UsageError, match="cannot skip 9"):
        Compilation(source=source_folder, passes="skip-layers:layers=9").forecast()


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_probe_runs_every_kind(llama, backend, tmp_path):
    compilation, kinds = (
        Compilation(source=llama, backend=backend),
        [
            WeightFormat(FloatEncoding("bfloat16")),
            WeightFormat(IntegerEncoding(5, 64)),
            WeightFormat(IntegerEncoding(4, 32), True),
        ],
    )
    start = compilation._starting_point(tmp_path)
    verify(probe(shape := Shape.of(start.program), kinds))
    assert {kind for kind, _ in Roofline.fit(shape, kinds, compilation._context(start).compile).per_weight} == set(
        kinds
    )


FLOAT, INTEGER = FloatEncoding("bfloat16"), IntegerEncoding(4, 32)
ROOFLINE = Roofline(
    5,
    1,
    [
        (WeightFormat(FLOAT), 4),
        (WeightFormat(FLOAT, True), 3),
        (WeightFormat(INTEGER), 1),
        (WeightFormat(INTEGER, True), 1.1),
    ],
)
BASE = Outline({("attn", FLOAT): 10, ("mlp", FLOAT): 30, ("lookup", FLOAT): 9}, {"lookup": 0}, 0, 4, 1, 32)


def test_sparsity_is_worth_less_after_quantization():
    sparse, narrow = Change(read={"mlp": DENSITY}), Change(formats={"mlp": {INTEGER: 1}})
    outlines = [BASE, BASE.after(sparse), BASE.after(narrow), BASE.after(sparse).after(narrow)]
    assert [1 / ROOFLINE.tokens_per_second(each) for each in outlines] == pytest.approx([169, 139, 79, 82])


@pytest.mark.parametrize("seed", range(10))
def test_combining_keeps_the_fastest_recipe_for_every_budget(seed):
    rng = np.random.default_rng(seed)
    offers = [
        [Choice(SkipLayers(), rng.random(), Change(kept={"attn": rng.random()})) for _ in range(4)],
        [Choice(PruneMlp(), rng.random(), Change(kept={"mlp": rng.random()})) for _ in range(4)],
        [Choice(Quantize(), rng.random(), Change(formats={"mlp": {INTEGER: rng.random()}})) for _ in range(4)],
    ]
    nothing = Choice(Quantize(), 0, Change())
    every = [
        (a.kl + b.kl + c.kl, ROOFLINE.tokens_per_second(BASE.after(a.change).after(b.change).after(c.change)))
        for a in [nothing, *offers[0]]
        for b in [nothing, *offers[1]]
        for c in [nothing, *offers[2]]
    ]
    found = combine(BASE, offers, ROOFLINE, 2)
    for budget in (0.2, 0.6, 1, 2):
        best = max(speed for kl, speed in every if kl <= budget)
        assert max(each.tokens_per_second for each in found if each.kl <= budget) > 0.9 * best
