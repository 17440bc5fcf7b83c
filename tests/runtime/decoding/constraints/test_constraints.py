"""Constrained decoding on a tiny real model. The oracles are `jsonschema`, Python's `re` and the model's own logits."""

import enum
import json
import re
from collections import Counter
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest
import scipy.special
import scipy.stats

import infopt
from infopt.runtime.request import Request
from tests.scripted import QUESTION
from tests.tiny import marking_tokenizer, tiny_tokenizer

SHORT = {"type": "string", "maxLength": 6}
SCHEMA = {
    "type": "object",
    "properties": {
        "a long name": SHORT,
        "day": {"type": "string", "format": "date"},
        "items": {"type": "array", "items": {"enum": ["one thing", "one more", None]}, "minItems": 2, "maxItems": 4},
        "count": {"type": "integer", "minimum": -5, "maximum": 500, "nullable": True},
    },
    "required": ["a long name", "items"],
}


class Colour(enum.StrEnum):
    RED = "red"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    colour: Colour


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    is_good: bool = True


class Home(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


@pytest.fixture(scope="module")
def model(artifact):
    return infopt.load(artifact)


@pytest.mark.parametrize("temperature", [0, 1.5])
def test_json_fits_its_schema_and_is_the_same_with_drafts(model, cheap_steps, temperature):
    for seed in range(4):
        options = {"schema": SCHEMA, "temperature": temperature, "seed": seed}
        plain, drafted = (model.generate(f"Hi {seed}", 200, speculate=each, **options) for each in (False, True))
        jsonschema.validate(json.loads(plain.text), SCHEMA | {"properties": SCHEMA["properties"] | {"count": {}}})
        assert (drafted.token_ids, drafted.finish_reason) == (plain.token_ids, "stop")
        assert drafted.stats.drafting.accepted["grammar"] > 15 and drafted.stats.steps < plain.stats.steps / 1.5


def test_a_pydantic_class(model):
    outs = model.generate(QUESTION, schema=Home, n=12, temperature=3, seed=0)
    assert {type(Home.model_validate_json(out.text).pet) for out in outs} == {Cat, Dog}


def test_one_of_whose_branches_differ_in_a_property_that_their_parent_requires(model):
    branches = [{"properties": {"kind": {"const": kind}}, "additionalProperties": False} for kind in "ab"]
    schema = {"type": "object", "required": ["kind"], "oneOf": branches}
    jsonschema.validate(json.loads(model.generate("Hi", schema=schema).text), schema)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"regex": r"[0-9]{2}/(é|🙂)\n"}, r"[0-9]{2}/(é|🙂)\n"),
        ({"regex": ""}, ""),
        ({"grammar": 'start: "(" start ")" | "x"', "logit_bias": {90: 3}}, r"\(*x\)*"),
        ({"grammar": 'root ::= ("yes" | "no") "!"'}, "(yes|no)!"),
    ],
)
def test_a_regex_or_a_grammar(model, options, pattern):
    for out in model.generate("Hi", n=4, temperature=1, seed=1, **options):
        assert re.fullmatch(pattern, out.text) and out.finish_reason == "stop"


def test_sampling_keeps_the_masked_distribution(model):
    ids = tiny_tokenizer().convert_tokens_to_ids(list("abcd"))
    expected = scipy.special.softmax(model.logits(tiny_tokenizer().encode("Hi"))[-1, ids].astype(float) / 2)
    outs = [x for seed in range(6) for x in model.generate("Hi", regex="[a-d]", temperature=2, n=100, seed=seed)]
    counts = Counter(out.text for out in outs)
    assert scipy.stats.chisquare([counts[each] for each in "abcd"], 600 * expected).pvalue > 0.001


def test_greedy_takes_the_likeliest_allowed_token(model):
    out, tokenizer = model.generate("Hi", 20, regex="[a-m]{20}", logprobs=1), tiny_tokenizer()
    allowed = np.array(tokenizer.convert_tokens_to_ids(list("abcdefghijklm")))
    logits = model.logits(tokenizer.encode("Hi") + out.token_ids[:-1], last=20)
    assert out.token_ids == allowed[logits[:, allowed].argmax(1)].tolist()


def test_forced_tokens_have_the_models_own_logprobs(model, cheap_steps):
    out = model.generate("Hi", regex="no choice at all", logprobs=0)
    logits = scipy.special.log_softmax(model.logits(tiny_tokenizer().encode("Hi" + out.text[:-1]), last=16), 1)
    np.testing.assert_allclose([x.logprob for x in out.logprobs], logits[range(16), out.token_ids], atol=1e-4)


def test_constrained_and_free_requests_share_a_batch(model, cheap_steps):
    asked = [{"schema": SCHEMA}, {}, {"regex": "[a-z ]{30}", "temperature": 1, "seed": 2}, {"top_k": 5, "seed": 3}]
    together = model.engine.run([model.engine.request("Hi", max_new_tokens=60, **options) for options in asked])
    assert [x.token_ids for x in together] == [model.generate("Hi", 60, speculate=False, **x).token_ids for x in asked]


def test_a_request_keeps_its_place_in_the_grammar_after_an_interrupt(model, monkeypatch):
    options = {"max_new_tokens": 200, "schema": SCHEMA, "temperature": 1, "seed": 5}
    expected, follow = model.generate("Hi", **options), Request._follow

    def interrupted(self, token):
        if len(self.tokens) == self.prompt_length + 20:
            monkeypatch.undo()
            raise KeyboardInterrupt
        follow(self, token)

    monkeypatch.setattr(Request, "_follow", interrupted)
    model.engine.submit(request := model.engine.request("Hi", **options))
    with pytest.raises(KeyboardInterrupt):
        while not request.is_done:
            model.engine.step()
    assert model.engine.run([request])[0].text == expected.text


def test_a_tokenizer_that_marks_spaces_keeps_the_first_one(scripted):
    assert scripted(marking_tokenizer()).generate(QUESTION, regex=" once upon é").text == " once upon é"
