"""The figure that every lossy compile gives, against transformers on the same passages."""

import json
import weakref

import pytest

import infopt
from infopt.calibration.data import bundled_lines
from infopt.cli.reporting import print_report
from infopt.compile import compiler
from infopt.compile.report.contents import CompileReport
from infopt.support.units import nats
from tests.conftest import record
from tests.tiny import DATA, divergence, source_logits, tiny_tokenizer

COARSE = "quantize:bits=3:method=rtn"


def report_of(model):
    return CompileReport.model_validate_json((model._artifact.folder / "report.json").read_bytes())


def test_a_large_loss_is_measured_shown_kept_and_warned_of(source_folder, llama, caplog, capsys, tmp_path):
    model = infopt.optimize(source_folder, COARSE, backend="ort")
    texts = [tiny_tokenizer()(line).input_ids[:160] for line in bundled_lines("infopt.compile.report", "passages.txt")]
    expected = sum(divergence(model.logits(ids)[40:], source_logits(llama, ids)[40:]) for ids in texts) / len(texts)
    kl = report_of(model).rows[-1].kl
    assert kl == pytest.approx(expected, rel=0.01) and f"about {nats(kl)}" in caplog.text and "gptq" in caplog.text
    print_report(report_of(model))
    assert nats(kl) in capsys.readouterr().out
    model.save(tmp_path)
    assert record(infopt.load(tmp_path))["compiled_kl"] == pytest.approx(kl, rel=0.01)

    caplog.clear()
    added = infopt.optimize(tmp_path, "compress-kv", backend="ort", calibration=DATA[:1])
    assert record(added, 1)["compiled_kl"] < 0.1 * kl and "KL divergence of about" in caplog.text


def test_a_small_loss_is_measured_in_silence_even_with_no_tokenizer(llama, caplog, monkeypatch):
    opened, open_model = [], compiler.open_model

    def watched(*arguments):
        assert not any(each() for each in opened), "a model still maps its files, which Windows could not then move"
        opened.append(weakref.ref((model := open_model(*arguments))._executor))
        return model

    monkeypatch.setattr(compiler, "open_model", watched)
    assert 0 < record(infopt.optimize(llama))["compiled_kl"] < 0.03 and "KL" not in caplog.text and len(opened) == 2


def test_a_build_for_an_absent_gpu_is_measured_on_its_graph(source_folder, caplog):
    row = report_of(infopt.optimize(source_folder, COARSE, backend="ort", device="cuda", arch="sm_80")).rows[-1]
    assert row.kl is None and row.graph_kl > 0.15 and "KL divergence of about" in caplog.text


def test_a_lossless_compile_measures_nothing(artifact):
    assert [row["kl"] for row in json.loads((artifact / "report.json").read_text())["rows"]] == [None]
