"""Beams and strategies through the server. The oracle is the same call in Python."""

import json

import pytest

import infopt
from tests.serve.api.servers import served

CHAT = [{"role": "user", "content": "Hello"}]
VOTE = {"strategy": "vote", "answer": r"(\d)", "regex": "[a-d]{1,9}[1-3]"}


@pytest.fixture(scope="module")
def server(artifact):
    with served(infopt.load(artifact)) as address:
        yield address


def test_a_vote_gives_one_choice_with_its_answer(server, model):
    expected = model.search(CHAT, n=5, seed=1, **VOTE)
    (choice,) = server.client.chat.completions.create(model="", messages=CHAT, n=5, seed=1, extra_body=VOTE).choices
    assert (choice.message.content, choice.answer) == (expected.text, expected.answer)
    assert choice.candidates == [{"text": x.text, "answer": x.answer, "score": x.score} for x in expected.candidates]
    chunks = server.client.chat.completions.create(model="", messages=CHAT, n=5, seed=1, extra_body=VOTE, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected.text


def test_n_beams_for_each_prompt(server, model):
    found = server.client.completions.create(
        model="", prompt=["a", "b"], n=2, max_tokens=5, extra_body={"num_beams": 3}
    )
    assert [x.text for x in found.choices] == [x.text for x in model.generate_batch(["a", "b"], 5, n=2, num_beams=3)]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"strategy": "os.system"}, "strategy"),
        ({"strategy": "vote", "answer": "(a"}, "Bad answer"),
        ({"strategy": "best", "score": "lambda text: 1"}, "'score' is not supported"),
        ({"strategy": "first", "keep": 0.5}, "'keep'"),
        ({"answer": "a"}, "needs a 'strategy'"),
        ({"num_beams": 10**9}, "num_beams"),
        ({"num_beams": 64, "prompt": ["a"] * 3}, "128 choices"),
    ],
)
def test_bad_fields(server, fields, message):
    status, text = server.ask("/v1/completions", {"prompt": "a"} | fields)
    assert status == 400 and message in json.loads(text)["error"]["message"]


def test_a_search_that_fails_leaves_the_server_idle(server, monkeypatch):
    monkeypatch.setattr("infopt.runtime.search.answers.MAX_SECONDS", -1)
    status, text = server.ask("/v1/completions", {"prompt": "a"} | VOTE)
    assert status == 400 and "was stopped" in text
    assert server.ask("/v1/completions", {"prompt": "a"})[0] == 200
