"""The passes, the measurements and the export, for encoder-decoders."""

import json

import numpy as np
import onnxruntime
import pytest
import torch

import infopt
from infopt.artifact.programs import read_program
from infopt.errors import UsageError
from infopt.ir import FloatWeight
from tests.conftest import record
from tests.tiny import assert_close, random_ids
from tests.tiny_encoder_decoders import CONTEXT, babble, tiny_encoder_decoder, write_audio

SOURCES = [random_ids(20, seed) for seed in range(20)]


def divergence(model, source_model):
    ids = random_ids(40)
    expected = source_model(torch.tensor(SOURCES[:1]), decoder_input_ids=torch.tensor([ids])).logits[0].log_softmax(-1)
    found = torch.tensor(model.logits(ids, source=SOURCES[0])).log_softmax(-1)
    return (expected.exp() * (expected - found)).sum(-1).mean().item()


@pytest.mark.parametrize(
    ("passes", "backend", "most"), [("quantize:bits=8", "tvm", 0.002), ("quantize:bits=4.5", "ort", 0.1)]
)
def test_both_halves_are_quantized(passes, backend, most):
    source_model = tiny_encoder_decoder("bart")
    model = infopt.optimize(source_model, passes, backend=backend, calibration=SOURCES)
    for half in read_program(model.engine.artifact.folder).halves:
        floats = sum(weight.nbytes for weight in half.weights.values() if isinstance(weight, FloatWeight))
        assert floats < 60_000  # Positions and vectors.
    assert 0 < divergence(model, source_model) < most and 0 < record(model)["compiled_kl"] < most


def test_one_half_can_be_excluded():
    model = infopt.optimize(tiny_encoder_decoder("bart"), "quantize:exclude=encoder+embedding", backend="ort")
    encoder, decoder = read_program(model.engine.artifact.folder).halves
    assert [{weight.encoding.bits for weight in half.weights.values()} for half in (encoder, decoder)] == [
        {32},
        {8, 32},
    ]


@pytest.mark.parametrize("passes", ["prune-heads:ratio=0.25", "prune-mlp:ratio=0.25", "skip-layers:ratio=0.25"])
def test_structural_passes_remove_what_does_nothing(passes):
    source_model = tiny_encoder_decoder("t5").requires_grad_(False)
    source_model.decoder.block[1].layer[0].SelfAttention.o.weight.zero_()
    for block in source_model.decoder.block:
        block.layer[2].DenseReluDense.wo.weight[:, 64:] = 0
    model = infopt.optimize(source_model, passes, backend="ort", calibration=SOURCES, max_context=CONTEXT)
    assert record(model)["bytes_saved"] > 0.02 and divergence(model, source_model) < 0.01


def test_eval_and_auto_measure_the_decoders_divergence(t5, tmp_path):
    passes = "auto:max-kl=0.0002:exclude=prune-mlp+prune-heads+skip-layers"
    infopt.optimize(t5.with_name("source"), passes, backend="ort", calibration=SOURCES, max_context=CONTEXT).save(
        tmp_path
    )
    report = json.loads((tmp_path / "report.json").read_text())
    assert (
        report["rows"][-1]["kl"] <= 0.0002 < report["tried"][-1]["kl"]
        and "Tried" in (tmp_path / "report.html").read_text()
    )
    found = infopt.evaluate(infopt.load(t5), "one text\nanother")
    assert found.windows == 2 and found.kl_mean < 1e-6 and found.top1_agreement == 1


def test_speech_is_calibrated_on_audio_alone(whisper, tmp_path):
    source, recording = whisper.with_name("source"), write_audio(tmp_path / "a.wav", babble(5))
    for calibration, cause in ((None, "needs audio"), (SOURCES, "must be a recording")):
        with pytest.raises(UsageError, match=cause):
            infopt.optimize(source, "quantize:bits=5", backend="ort", calibration=calibration)
    model = infopt.optimize(source, "quantize:bits=5", backend="ort", calibration=tmp_path)
    assert 0 < infopt.evaluate(model, str(recording), windows=2).kl_mean < 0.05


def test_other_passes_are_refused_before_calibration(t5, no_calibration):
    with pytest.raises(UsageError, match="a decoder alone"):
        infopt.optimize(t5, "draft-heads")


@pytest.mark.parametrize("family", ["flan-t5", "whisper"])
def test_an_export_decodes_a_padded_batch_in_steps(family, t5, whisper, tmp_path):
    with pytest.raises(UsageError, match="use 'standard'"):
        infopt.export(t5, tmp_path / "genai")
    infopt.export(whisper if family == "whisper" else t5, tmp_path, format="standard")
    encoder, decoder = (onnxruntime.InferenceSession(tmp_path / f"{x}_model.onnx") for x in ("encoder", "decoder"))
    ids, mask = np.array([random_ids(9, seed) for seed in range(2)]), (np.arange(20) < [[20], [6]]).astype(np.int64)
    given = {"input_ids": np.array(SOURCES[:2]), "attention_mask": mask}
    if family == "whisper":
        given = {"input_features": np.random.default_rng(0).random((2, 80, 100), np.float32)}
    inputs = dict(zip([x.name for x in encoder.get_outputs()], encoder.run(None, given), strict=True))
    inputs |= {"encoder_attention_mask": mask} if family != "whisper" else {}
    shapes = {x.name: (2, x.shape[1], 0, x.shape[3]) for x in decoder.get_inputs() if x.name.startswith("past")}
    past, found = [np.zeros(shape, np.float32) for shape in shapes.values()], []
    for start, stop in ((0, 8), (8, 9)):
        step = {"input_ids": ids[:, start:stop], "attention_mask": np.ones((2, stop), np.int64)}
        step["position_ids"] = np.tile(np.arange(start, stop), (2, 1))
        logits, *past = decoder.run(None, inputs | step | dict(zip(shapes, past, strict=True)))
        found.append(logits)
    tensors = {name: torch.tensor(x) for name, x in (given | {"decoder_input_ids": ids}).items()}
    assert_close(np.concatenate(found, 1), tiny_encoder_decoder(family)(**tensors).logits.detach())
