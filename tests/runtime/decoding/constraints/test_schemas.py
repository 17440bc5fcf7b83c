"""What is refused, and how clearly."""

import functools
import json
import re

import jsonschema
import pytest

from infopt.errors import UsageError
from infopt.runtime.decoding.constraints import matcher
from infopt.runtime.decoding.replies.tools import MAX_TOOLS
from tests.scripted import QUESTION, WEATHER, tool


def within(schema):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"]}


def chain(length):
    links = {str(number): {"items": {"$ref": f"#/$defs/{number + 1}"}} for number in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        (within({"type": "array", "uniqueItems": True}), "'uniqueItems' at #/properties/a is not supported"),
        (within({"type": "string", "minLenght": 3}), "Did you mean 'minLength'"),
        ({"$schema": "http://json-schema.org/draft-07/schema#", "dependentRequired": {}}, "'dependentRequired'"),
        ({"$defs": {"unused": {"not": {"type": "null"}}}}, "'not'"),
        (within({"type": "text"}), "type: text"),
        (within({"type": "string", "format": "colour"}), "format: colour"),
        (within({"type": "string", "pattern": "(?=a)"}), "'pattern': look-around"),
        (within({"type": "string", "maxLength": "3"}), "'maxLength'"),
        (within({"type": "integer", "minimum": "3"}), "'minimum'"),
        (within({"type": "integer", "minimum": 5, "maximum": 3}), "property 'a' is unsatisfiable"),
        (within({"type": "integer", "multipleOf": 999983}), "'multipleOf'"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "'oneOf'"),
        ({"required": True}, "'required'"),
        ({"properties": []}, "'properties'"),
        ({"enum": []}, "'enum'"),
        (within("string"), "At #/properties/a, a schema must be an object"),
        ({"$ref": "other.json#/a"}, "Nothing is ever fetched"),
        ({"$ref": "#/$defs/missing"}, "points at no schema"),
        ({"$ref": "#"}, "no text can match"),
        (functools.reduce(lambda inner, _: {"items": inner}, range(25), {}), "more than 24 deep"),
        (functools.reduce(lambda inner, _: {"items": inner}, range(5000), {}), "nested too deeply"),
        ({"description": "a" * 2**18}, "limit is 262,144"),
        ({"enum": [2**53 + 1]}, "'enum' at # has a whole number past 2^53"),
        (chain(1500), "lead too deep"),
        ({"const": float("nan")}, "JSON's types"),
        ("schema.json", "must be an object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_schema_is_refused_by_its_keyword(scripted, schema, named):
    with pytest.raises(UsageError, match=f"^The schema .*{re.escape(named)}"):
        scripted().engine.request("Hi", schema=schema)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"regex": "("}, "The regex cannot be used.*unclosed group"),
        ({"regex": "\ud800"}, "regex"),
        ({"grammar": "start: missing"}, "The grammar cannot be used.*missing"),
        ({"grammar": f"start: {'(' * 1900}{')' * 1900}"}, "The grammar cannot be used"),
        ({"regex": "a?" * 60_000}, "takes over 2 s to compile"),
        ({"tools": [{"type": "function", "function": {"name": "f", "parameters": {"not": {}}}}]}, "allows no"),
        ({"chat_template_kwargs": {"self": 1}}, "cannot set 'self'"),
        ({"grammar": "?!"}, "is not GBNF either"),
        ({"regex": "a", "schema": {}}, "only one of"),
        ({"tools": [WEATHER] * (MAX_TOOLS + 1)}, "the limit is 512"),
        ({"tools": [WEATHER] * 2}, "Two tools are named 'weather'"),
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\] must be like"),
        ({"tools": [tool('a"b')]}, r"The name of tools\[0\]"),
        ({"tools": [WEATHER, tool("paint", a={"type": "string", "format": "colour"})]}, "tool 'paint'.*format"),
        ({"tools": [WEATHER], "tool_choice": "wether"}, "Did you mean 'weather'"),
        ({"tools": [WEATHER], "tool_choice": {"type": "any"}}, "tool_choice must be"),
        ({"tool_choice": "required"}, "needs tools"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set 'messages'"),
        ({"logit_bias": {9999: 1}}, "9999 in logit_bias"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_bad_options_are_refused_before_any_step(scripted, options, named):
    with pytest.raises(UsageError, match=named):
        scripted().engine.request(QUESTION, **options)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        {"type": "number", "maximum": 1.7976931348623157e308},
        {"type": "string", "format": "path", "maxLength": 3, "x-order": 1},
        {"$ref": "#/$defs/Größe [m]", "$defs": {"Größe [m]": {"type": "null"}}},
        {"enum": [f"choice {number}" for number in range(1000)]},
    ],
    ids=lambda schema: str(schema)[:30],
)
def test_what_real_schemas_have_is_taken(scripted, schema):
    jsonschema.validate(json.loads(scripted().generate("Hi", schema=schema).text), schema)


def test_tools_need_a_chat(scripted):
    with pytest.raises(UsageError, match="need chat messages"):
        scripted().generate("Well?", tools=[WEATHER])


def test_a_keyword_that_tags_cannot_hold_is_named(scripted):
    either = {"anyOf": [within({"type": "string"}), within({"type": "null"})]}
    with pytest.raises(UsageError, match="'anyOf' is not supported at the top of the parameters of 'f'"):
        scripted("qwen-xml").generate(
            QUESTION, tools=[{"type": "function", "function": {"name": "f", "parameters": either}}]
        )


def test_a_slow_grammar_fails_alone(scripted, monkeypatch):
    monkeypatch.setattr(matcher, "MAX_SECONDS", -1)
    engine = scripted().engine
    slow, free = engine.request("a", regex="[a-z]+"), engine.request("b", max_new_tokens=9, ignore_eos=True)
    engine.submit(slow, free)
    while not free.is_done:
        engine.step()
    assert "The grammar was stopped" in str(slow.error) and len(free.result().token_ids) == 9
