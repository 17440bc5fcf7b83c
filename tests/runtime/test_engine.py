"""The engine, driven by its own methods. The oracle is the source model."""

import re
from pathlib import Path

import pytest

import infopt
from infopt.errors import UsageError
from tests.tiny import random_ids, source_greedy

PLAIN = {"max_new_tokens": 12, "ignore_eos": True, "speculate": False}


def counts(engine):
    stats = engine.statistics()
    return stats.running, stats.waiting


def test_the_example_in_the_docs_runs(model, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs/serving.md").read_text("utf-8")
    monkeypatch.setattr(infopt, "load", lambda _: model)
    exec(re.search(r"## The engine.*?```python\n(.*?)```", page, re.DOTALL)[1], names := {})
    assert isinstance(names["engine"], infopt.Engine)
    assert names["long"].pieces and not names["long"].is_done
    printed = capsys.readouterr().out
    assert printed.startswith(model.generate("The capital of France is", 8).text) and "running=0, waiting=0" in printed


def test_statistics_follow_submit_and_cancel_without_a_step(model):
    engine = model.engine
    engine.submit(*(requests := [engine.request(random_ids(5, seed), **PLAIN) for seed in range(3)]))
    assert counts(engine) == (0, 3) and engine.statistics().cache_bytes == 0
    engine.step()
    engine.cancel(requests[0])
    assert counts(engine) == (2, 0)
    engine.cancel(*requests)
    assert counts(engine) == (0, 0)
    held = engine.statistics().cache_bytes
    engine.drop_prefixes(keep=1)
    assert 0 < engine.statistics().cache_bytes == held // 3 < engine.statistics().cache_limit_bytes


@pytest.mark.parametrize("steps_between", [0, 2])
def test_a_cancelled_request_stops_and_goes_on_when_submitted_again(model, llama, steps_between):
    engine = model.engine
    engine.submit(request := engine.request(prompt := random_ids(5), **PLAIN))
    for _ in range(3):
        engine.step()
    engine.cancel(request)
    for _ in range(steps_between):
        engine.step()
    assert len(request.tokens) == 5 + 3
    with pytest.raises(UsageError, match="has not finished"):
        request.result()
    engine.submit(request)
    for _ in range(9):
        engine.step()
    assert request.result().token_ids == source_greedy(llama, prompt, 12)


def test_closing_a_stream_cancels_its_request(model):
    stream = model.engine.stream(model.engine.request("Hello", **PLAIN | {"max_new_tokens": 99}))
    next(stream)
    assert counts(model.engine) == (1, 0)
    stream.close()
    assert counts(model.engine) == (0, 0)
