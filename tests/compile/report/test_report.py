import json
from html.parser import HTMLParser

import pytest

import infopt
from infopt.cli.reporting import print_report
from infopt.compile.report.contents import CompileReport, SampleOutput
from infopt.compile.report.page import render
from infopt.measure.evaluator import Evaluator
from infopt.measure.speed import bytes_read
from tests.tiny import DATA, divergence, random_ids, source_logits

PASSES = "skip-layers:layers=1.mlp,prune-heads:ratio=0.25,sparsify,quantize:bits=4:exclude=layers.0.mlp"


def read(folder):
    return CompileReport.model_validate_json((folder / "report.json").read_bytes())


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def measured(source_folder, tmp_path_factory):
    """Its clock follows the weights' bytes, but for a penalty on sparse ones."""

    def seconds(model):
        return bytes_read(model) / 1e9 * (2 if model._executor.signature.graphs["main"].is_sparse else 1)

    data = [random_ids(256, seed) for seed in range(72)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Evaluator, "_turns", lambda _, models: [[(seconds(each),) * 2 for each in models]])
        patch.setattr("infopt.measure.speed._BANDWIDTH_BYTES", 2**20)
        model = infopt.optimize(source_folder, PASSES, backend="ort", calibration=data, report=True)
    model.save(folder := tmp_path_factory.mktemp("measured"))
    return folder


def test_every_row_is_measured_on_its_build(measured, llama):
    rows, model, texts = read(measured).rows, infopt.load(measured), [random_ids(256, seed) for seed in range(80, 88)]
    assert [row.passes.partition(":")[0] for row in rows] == [
        "source",
        "skip-layers",
        "prune-heads",
        "sparsify",
        "quantize",
    ]
    expected = sum(divergence(model.logits(ids)[64:], source_logits(llama, ids)[64:]) for ids in texts) / len(texts)
    assert rows[-1].kl == pytest.approx(expected, rel=0.1) and rows[0].kl < 1e-5
    assert rows[-1].size == pytest.approx((measured / "weights.safetensors").stat().st_size, rel=0.2)


def test_a_pass_that_makes_the_model_slower_is_named(measured, capsys):
    assert [row.is_slower for row in read(measured).rows] == [False, False, False, True, False]
    print_report(read(measured))
    assert [line[:8] for line in capsys.readouterr().out.splitlines() if "(slower)" in line] == ["sparsify"]
    assert (measured / "report.html").read_text("utf-8").count("makes the model slower") == 1


def test_the_map_has_what_the_passes_did(measured):
    states = {(each.layer, each.kind): each for each in read(measured).layers}
    heads = json.loads((measured / "infopt.json").read_text())["report"]["passes"][1]["record"]["heads"]
    assert [4 * states[layer, "attn"].kept for layer in range(4)] == heads
    assert [states[layer, "mlp"].kept for layer in range(4)] == [1, 0, 1, 1]
    assert states[0, "mlp"].last.is_float and states[2, "mlp"].last.bits == 4


def test_names_and_output_stay_text_and_nothing_is_fetched(measured):
    report, markup = read(measured), '</pre></title><script>alert("&")</script><img src=x>{{ 1 + 1 }}'
    timing = report.measured.model_copy(update={"samples": [SampleOutput(prompt=markup, before=markup, after=markup)]})
    rows = [row.model_copy(update={"passes": markup}) for row in report.rows]
    page = Page(render(report.model_copy(update={"model": markup, "passes": markup, "measured": timing, "rows": rows})))
    assert "svg" in page.tags and not page.tags & {"script", "img", "link"} and not page.attributes & {"src", "href"}
    assert page.text.count(markup) >= 5 + len(rows)


def test_a_plain_compile_reports_only_what_it_knows(source_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(Evaluator, "__init__", lambda *_: pytest.fail("it measured"))
    infopt.optimize(source_folder, "prune-mlp:ratio=0.3,quantize", backend="ort", calibration=DATA).save(tmp_path)
    source, pruned, quantized = read(tmp_path).rows
    assert source.size > pruned.size > quantized.size and pruned.graph_kl > 0
    assert pruned.kl is quantized.tokens_per_second is None and quantized.kl > 0
    (tmp_path / "report.html").unlink()
    infopt.load(tmp_path).save(tmp_path.with_name("copy"))


def test_the_real_clock_gives_a_speed(source_folder, monkeypatch):
    monkeypatch.setattr("infopt.measure.evaluator._MOST_TURNS", 8)
    monkeypatch.setattr("infopt.measure.speed._BANDWIDTH_BYTES", 2**20)
    model = infopt.optimize(source_folder, report=True, max_context=16)
    report = read(model._artifact.folder)
    assert all(row.tokens_per_second > 0 for row in report.rows) and len(report.measured.samples) == 2
