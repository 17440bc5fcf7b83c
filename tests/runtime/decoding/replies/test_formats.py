"""What transformers renders for a reply is allowed by the grammar, and is read back as that reply.

INFOPT_TEST_TEMPLATES may name a folder of real templates, such as llama.cpp's models/templates. Those of the
families that docs/agents.md lists are then tried too.
"""

import json
import os
import re
from pathlib import Path

import jsonschema
import pytest
from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS as RESPONSE_TEMPLATES

from infopt.runtime.decoding.replies.pieces import blocks
from infopt.runtime.decoding.replies.tools import ToolCall
from tests.scripted import QUESTION, TEMPLATES, WEATHER, hermes_call, template, tokenizer_for, tool

FOLDER = os.environ.get("INFOPT_TEST_TEMPLATES")
FAMILIES = re.compile("granite-4|^Qwen.*(QwQ|2.5|3-0|Coder|3.5)|meta-llama|[Mm]istral|-gemma-4|gpt-oss|Hermes|GLM-4.7")
REAL = (
    {x.stem: x.read_text("utf-8") for x in sorted(Path(FOLDER).iterdir()) if FAMILIES.search(x.name)} if FOLDER else {}
)
NOTE = {"type": "string", "description": "Any text."}
PLACE = {"type": "object", "properties": {"name": NOTE, "zone": {"type": "integer"}}, "required": ["name"]}
TOOLS = [
    WEATHER,
    tool("weather_now"),
    tool("trip", note=NOTE, quiet={"type": "boolean"}, stops={"type": "array", "items": PLACE}),
]
CALLS = [
    ToolCall("trip", {"note": 'Say "hé" {1}, \\ <b>\nand go', "quiet": True, "stops": [{"name": "A:}", "zone": -2}]}),
    ToolCall("weather", {"city": "42", "days": 3}),
    ToolCall("weather_now", {}),
]
WRITTEN_ID = re.compile(r', "id": "call0000\d"|\[CALL_ID\]call0000\d')


def written(tokenizer, model, calls=(), **fields):
    """What the model would write for this message, by transformers."""
    listed = [call.as_dict() | {"id": f"call0000{number}"} for number, call in enumerate(calls)]
    message = {"role": "assistant", "content": ""} | fields | ({"tool_calls": listed} if listed else {})
    prompt, whole = (
        tokenizer.apply_chat_template(chat, TOOLS, tokenize=False, add_generation_prompt=is_open).partition("Well?")[2]
        for chat, is_open in ((QUESTION, True), ([*QUESTION, message], False))
    )
    reasoning = model.engine.inputs.tokenizer.reply_format.reasoning
    if not whole.startswith(prompt):  # The prompt opens the reasoning, or closes it, and the message has none.
        is_open = reasoning and prompt.rstrip().endswith(reasoning.open)
        whole = whole[len(prompt.rpartition(reasoning.open)[0] if reasoning else prompt) :]
        whole = prompt + reasoning.close * bool(is_open) + whole.rpartition(reasoning.close)[2]
    ending = tokenizer.apply_chat_template([*QUESTION, {"role": "assistant", "content": "Z"}], TOOLS, tokenize=False)
    return WRITTEN_ID.sub("", whole.removeprefix(prompt)).removesuffix(ending.rpartition("Z")[2].lstrip())


def assert_round_trips(scripted, source, markers_are_tokens):
    model = scripted(tokenizer := tokenizer_for(source, markers_are_tokens))
    form = model.engine.inputs.tokenizer.reply_format
    for calls in [*([call] for call in CALLS), *[CALLS] * (form.calls[0].between is not None)]:
        for choice in ("auto", "required"):
            model.engine.executor.replies.append(written(tokenizer, model, calls))
            out = model.generate(QUESTION, tools=TOOLS, tool_choice=choice)
            assert (out.tool_calls, out.text, out.finish_reason) == (calls, "", "tool_calls")
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Sunny."} for call in out.tool_calls]
    model.generate([*QUESTION, out.message, *results], 1, tools=TOOLS)
    assert all(word in model.engine.executor.prompts[-1] for word in ("Does trip.", "Sunny."))


@pytest.mark.parametrize("markers_are_tokens", [True, False])
@pytest.mark.parametrize("name", TEMPLATES)
def test_calls_are_read_as_they_were_written(scripted, name, markers_are_tokens):
    assert_round_trips(scripted, TEMPLATES[name], markers_are_tokens)


@pytest.mark.parametrize("name", REAL)
def test_real_templates(scripted, name):
    assert_round_trips(scripted, REAL[name], True)


@pytest.mark.parametrize("markers_are_tokens", [True, False])
@pytest.mark.parametrize("options", [{}, {"tools": TOOLS}])
@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "gemma", "harmony"])
def test_reasoning_comes_apart_from_the_text(scripted, name, options, markers_are_tokens):
    model = scripted(tokenizer := tokenizer_for(TEMPLATES[name], markers_are_tokens))
    reply = written(tokenizer, model, content="It is 4 < 5. ", reasoning_content="Let me\n\nthink: 4 <")
    model.engine.executor.replies += [reply] * 3
    out = model.generate(QUESTION, **options)
    assert (out.reasoning, out.text, out.finish_reason) == ("Let me\n\nthink: 4 <", "It is 4 < 5. ", "stop")
    assert [(x.kind, x.text) for x in blocks(model.stream_reply(QUESTION, **options))] == [
        ("reasoning", out.reasoning),
        ("text", out.text),
    ]
    assert "".join(model.stream(QUESTION, **options)) == out.text


HARD = tool(
    "hard",
    code={"type": "string", "pattern": "^[a-c]{2}$"},
    level={"enum": ["low", "lower", 3]},
    mode={"anyOf": [{"type": "string", "enum": ["on", "only"]}, {"type": "null"}]},
    name={"type": ["string", "null"], "minLength": 2, "maxLength": 4},
    same={"$ref": "#/properties/code"},
    size={"type": "integer", "minimum": 3, "maximum": 70},
    spots={"type": "array", "items": {"$ref": "#/$defs/spot"}},
)
HARD["function"]["parameters"] |= {
    "required": ["code", "mode", "name", "spots"],
    "$defs": {"spot": {"type": "object", "properties": {"at": {"type": "boolean"}, "in": {"$ref": "#/$defs/spot"}}}},
}


@pytest.mark.parametrize("markers_are_tokens", [True, False])
@pytest.mark.parametrize("name", TEMPLATES)
def test_calls_made_of_noise_fit_their_schemas(scripted, name, markers_are_tokens):
    model, calls = scripted(tokenizer_for(TEMPLATES[name], markers_are_tokens)), []
    options = {"tools": [HARD], "tool_choice": "required", "reasoning_budget": 3, "temperature": 1, "seed": 0}
    for out in model.generate(QUESTION, 400, n=8, **options):
        assert out.text == "" and (out.finish_reason == "length" or out.tool_calls)
        calls += out.tool_calls
    assert len(calls) >= 4
    for call in calls:
        jsonschema.validate(call.arguments, HARD["function"]["parameters"])


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_that_is_cut_off_is_not_a_call(scripted, name):
    model = scripted(tokenizer := tokenizer_for(TEMPLATES[name]))
    reply = written(tokenizer, model, CALLS[1:2])
    for limit in range(1, len(tokenizer.encode(reply[: reply.rindex("3") + 1], add_special_tokens=False)) + 1):
        model.engine.executor.replies.append(reply)
        out = model.generate(QUESTION, limit, tools=TOOLS, tool_choice="required")
        assert (out.tool_calls, out.text, out.finish_reason) == ([], "", "length")


def test_harmony_takes_the_recipient_after_the_channel(scripted):
    reply = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.weather"
    out = scripted("harmony", reply + ' <|constrain|>json<|message|>{"city": "Oslo"}').generate(QUESTION, tools=TOOLS)
    assert (out.reasoning, out.tool_calls) == ("Hm.", [ToolCall("weather", {"city": "Oslo"})])


def test_a_template_that_takes_tools_but_shows_no_calls(scripted):
    reply = '<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}]'
    model = scripted(template() + "{# <|tool_call|> #}", reply)
    out = model.generate(QUESTION, tools=TOOLS)
    assert out.tool_calls == [ToolCall("weather", {"city": "Oslo"})]
    model.generate([*QUESTION, out.message, {"role": "tool", "content": "Rain."}], 1, tools=TOOLS)
    assert f"assistant:{reply}</s><|turn|>tool:Rain." in model.engine.executor.prompts[-1]


def test_a_template_with_no_tools_is_told_of_them(scripted):
    source = (
        "{% for m in messages %}{{ raise_exception('Roles must alternate.') if (m.role == 'user') == loop.index is even"
        " }}<|turn|>{{ m.content }}{% endfor %}<|turn|>"
    )
    model = scripted(source, reply := hermes_call("weather", '{"city": "Oslo"}'))
    out = model.generate(QUESTION, tools=[WEATHER], tool_choice="required")
    assert out.tool_calls == [ToolCall("weather", {"city": "Oslo"})]
    results = [{"role": "tool", "content": text} for text in ("Rain.", "Snow.")]
    model.generate([*QUESTION, out.message, *results, *QUESTION], 1, tools=[WEATHER])
    _, asked, called, answered, _ = model.engine.executor.prompts[-1].split("<|turn|>")
    assert json.dumps(WEATHER["function"]) in asked and called == reply
    assert re.fullmatch("(?s).*Rain.*Snow.*Well.", answered)


@pytest.mark.parametrize(
    ("family", "reply"),
    [
        ("qwen3", '<think>Hm.</think><tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'),
        (
            "qwen3_5",
            "<think>Hm.</think><tool_call><function=weather><parameter=city>Oslo</parameter></function></tool_call>",
        ),
        ("gemma4", '<|channel>thought\nHm.<channel|><|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>'),
    ],
)
def test_a_response_template_gives_the_format_that_transformers_parses(scripted, family, reply):
    tokenizer = tokenizer_for(template() + f"{{# {family} #}}")
    tokenizer.response_template = next(each for names, each in RESPONSE_TEMPLATES.items() if family in names)
    expected, out = (
        tokenizer.parse_response(reply, prefix=""),
        scripted(tokenizer, reply).generate(QUESTION, tools=TOOLS),
    )
    assert out.reasoning == expected["reasoning_content"]
    assert [call.as_dict()["function"] for call in out.tool_calls] == [x["function"] for x in expected["tool_calls"]]


def test_the_named_template_for_tools_is_used_with_them(scripted):
    tokenizer = tokenizer_for(TEMPLATES["hermes"] + "{# named #}")
    tokenizer.chat_template = {"default": "\n{{ messages[0].content }} \n", "tool_use": TEMPLATES["hermes"] + "\n"}
    model = scripted(tokenizer)
    for tools in (None, TOOLS):
        model.generate(QUESTION, 1, tools=tools)
        expected = tokenizer.apply_chat_template(QUESTION, tools, tokenize=False, add_generation_prompt=True)
        assert model.engine.executor.prompts[-1] == expected
