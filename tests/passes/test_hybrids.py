"""The other passes, on a model with both recurrent layers and experts."""

import json

import pytest
import torch

import infopt
from infopt.artifact.programs import read_program
from infopt.compile.compiler import Compilation
from infopt.errors import UsageError
from infopt.ir import sublayers
from tests.conftest import record
from tests.tiny import DATA, HYBRIDS, assert_close, random_ids, relative_error, source_logits, tiny_model, tiny_of

IDS = random_ids(40)
EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}


def both():
    return tiny_model("qwen3_next", **HYBRIDS["delta rule"][1], **EXPERTS, initializer_range=0.1)


def test_skipping_one_is_as_if_it_wrote_nothing(tmp_path):
    source, passes = both(), "skip-layers:layers=0.recurrent+1.experts:repair=false"
    (model := infopt.optimize(source, passes, backend="ort", calibration=DATA[:3])).save(tmp_path)
    first, second = source.model.layers
    for weight in (
        first.linear_attn.out_proj.weight,
        second.mlp.experts.down_proj,
        second.mlp.shared_expert.down_proj.weight,
    ):
        weight.zero_()
    assert_close(model.logits(IDS), source_logits(source, IDS), 1e-3)
    rows = json.loads((tmp_path / "report.json").read_text())["layers"]
    assert [(x["kind"], x["kept"]) for x in rows] == [("recurrent", 0), ("experts", 1), ("attn", 1), ("experts", 0)]


def test_the_passes_compose_and_say_what_they_leave_alone(tmp_path, caplog):
    passes = "skip-layers:ratio=0.25,prune-experts:ratio=0.25:top_k=2,distill:minutes=0.02,sparsify,quantize:bits=7"
    (model := infopt.optimize(both(), passes, backend="ort", calibration=DATA[:6])).save(tmp_path)
    program = read_program(tmp_path)
    assert len(sublayers(program.main)) == 3 and record(model, 1)["experts"] == 6
    assert relative_error(model.logits(IDS), program.run(torch.tensor(IDS))[1]) < 0.2
    assert "The pass 'sparsify' does not apply to the model's 2 layers of experts" in caplog.text


@pytest.mark.parametrize(
    ("passes", "cause"),
    [
        ("prune-mlp", "For experts, use prune-experts"),
        ("draft-layers", "does not apply to recurrent layers"),
        ("compress-kv:tokens=64", "does not apply to recurrent layers"),
        ("skip-layers:layers=0.attn", "that layer has 0.recurrent and 0.experts"),
    ],
)
def test_a_pass_that_does_not_apply_is_refused_before_any_work(passes, cause, no_calibration):
    with pytest.raises(UsageError, match=cause):
        infopt.optimize(both(), passes)


def test_heads_cannot_be_pruned_from_recurrent_layers(no_calibration):
    with pytest.raises(UsageError, match="does not apply to recurrent layers"):
        infopt.optimize(tiny_of("Mamba-2"), "prune-heads")


def test_a_dry_run_predicts_the_size_and_a_speed(tmp_path):
    both().save_pretrained(tmp_path)
    passes = "prune-experts,quantize:bits=4:busy_bits=8"
    (forecast,) = Compilation(source=tmp_path, passes=passes, backend="ort").forecast()
    made = infopt.optimize(tmp_path, passes, backend="ort", calibration=DATA[:3]).engine.artifact.manifest.report
    assert forecast.predicted_size == pytest.approx(made.passes[-1].size, rel=0.15)
    assert forecast.predicted_tokens_per_second > 0
