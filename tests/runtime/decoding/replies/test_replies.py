"""Tool choices, reasoning and constraints together, on a model that follows a script where it is allowed to."""

import json
from typing import Literal

import pydantic
import pytest

import infopt
from infopt.artifact.manifest import Manifest
from infopt.runtime.decoding.replies.tools import ToolCall
from tests.scripted import QUESTION, TEMPLATES, WEATHER, hermes_call, tokenizer_for, tool

OSLO, ROME = (hermes_call("weather", f'{{"city": "{city}"}}') for city in ("Oslo", "Rome"))
CALLS = [ToolCall("weather", {"city": city}) for city in ("Oslo", "Rome")]
TOOLS = [WEATHER, tool("clock")]
YES = {"type": "object", "properties": {"yes": {"type": "boolean"}}, "required": ["yes"]}


def test_text_may_come_before_calls_or_alone(scripted):
    model = scripted("hermes", f"Let me look.\n{OSLO}\n{ROME}", " No need. <tool\n")
    out = model.generate(QUESTION, tools=TOOLS)
    assert (out.text, out.tool_calls, out.reasoning) == ("Let me look.", CALLS, None)
    assert len({call.id for call in out.tool_calls}) == 2
    out = model.generate(QUESTION, tools=TOOLS)
    assert (out.text, out.tool_calls, out.finish_reason) == (" No need. <tool\n", [], "stop")


def test_once_a_call_opens_it_cannot_name_another_tool(scripted):
    out = scripted("hermes", hermes_call("hack", "{}")).generate(QUESTION, tools=TOOLS[1:], parallel_tool_calls=False)
    assert (out.text, out.tool_calls) == ("", [ToolCall("clock", {})])


@pytest.mark.parametrize("schema", [None, {"properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}])
def test_a_call_with_no_marker_is_told_from_an_answer_in_json(scripted, schema):
    model = scripted(
        "llama", answer := '{"name": "Al", "age": 3}', '{"name": "weather", "parameters": {"city": "Oslo"}}'
    )
    outs = [model.generate(QUESTION, tools=TOOLS, schema=schema, stop="weather") for _ in range(2)]
    assert [(out.text, out.tool_calls) for out in outs] == [(answer, []), ("", CALLS[:1])]


def test_a_recursive_class_with_awkward_values_in_a_format_with_tags(scripted):
    class Node(pydantic.BaseModel):
        level: Literal["None", "Low"] | None
        child: "Node | None" = None

    reply = "</think><tool_call>\n<function=f>\n<parameter=level>\nNone\n</parameter>\n</function>\n</tool_call>"
    tools = [{"type": "function", "function": {"name": "f", "parameters": Node.model_json_schema()}}]
    assert scripted("qwen-xml", reply).generate(QUESTION, tools=tools).tool_calls == [ToolCall("f", {"level": "None"})]


def test_stop_strings_apply_to_the_answer_alone(scripted):
    out = scripted("hermes", "<think>One.\n\nTwo.</think>\n\nYes.\n\nMore.").generate(QUESTION, stop="\n\n")
    assert (out.reasoning, out.text) == ("One.\n\nTwo.", "Yes.")


@pytest.mark.parametrize("text", ["a</s>b", "<think>", "<|turn|> e\u0301", "  x"])
def test_forced_text_that_spells_a_marker_stays_text(scripted, text):
    model = scripted("qwen-xml", "</think>", "</think>")
    assert json.loads(model.generate(QUESTION, schema={"const": {text: text}}).text) == {text: text}
    assert model.generate(QUESTION, regex=text.replace("|", r"\|")).text == text


@pytest.mark.parametrize(
    ("options", "calls"),
    [
        ({"parallel_tool_calls": False}, CALLS[:1]),
        ({"tool_choice": "weather"}, CALLS[:1]),
        ({"tool_choice": {"type": "function", "function": {"name": "clock"}}}, [ToolCall("clock", {})]),
        ({"stop": ["\n", "Oslo"]}, CALLS),
        ({"schema": YES}, CALLS),
    ],
)
def test_choices(scripted, options, calls):
    assert scripted("hermes", f"{OSLO}\n{ROME}").generate(QUESTION, tools=TOOLS, **options).tool_calls == calls


def test_with_none_the_tools_are_neither_shown_nor_called(scripted):
    out = (model := scripted("hermes", OSLO)).generate(QUESTION, tools=TOOLS, tool_choice="none")
    assert not out.tool_calls and "<tool_call>" not in out.text and "weather" not in model.engine.executor.prompts[0]


@pytest.mark.parametrize("name", ["hermes", "llama"])
def test_with_tools_and_a_schema_the_answer_fits_the_schema(scripted, name):
    out = scripted(name, '{"yes": true}').generate(QUESTION, tools=TOOLS, schema=YES)
    assert (out.text, out.tool_calls) == ('{"yes": true}', [])


@pytest.mark.parametrize("name", ["hermes", "qwen-xml"])
def test_a_constraint_starts_after_the_reasoning(scripted, name):
    opening = "<think>" * (name == "hermes")
    out = scripted(name, f'{opening}Not JSON.</think>\n\n{{"yes": false}}').generate(QUESTION, schema=YES)
    assert (out.reasoning, out.text) == ("Not JSON.", '{"yes": false}')


@pytest.mark.parametrize("budget", [0, 6])
@pytest.mark.parametrize("speculate", [False, True])
def test_a_budget_ends_the_reasoning(scripted, cheap_steps, budget, speculate):
    out = scripted("qwen-xml", "ab" * 50).generate(QUESTION, reasoning_budget=budget, speculate=speculate)
    assert (out.reasoning, out.text) == ("ab" * (budget // 2) or None, ("ab" * 50)[budget + 1 :])


def test_a_budget_does_not_cut_a_character(scripted):
    assert scripted("qwen-xml", "a🙂🙂 rest").generate(QUESTION, reasoning_budget=2).reasoning == "a🙂"


def test_the_template_can_turn_reasoning_off(scripted):
    out = scripted("qwen-xml", "Yes.").generate(QUESTION, chat_template_kwargs={"enable_thinking": False})
    assert (out.reasoning, out.text) == (None, "Yes.")


def test_a_stop_string_may_name_a_marker(scripted):
    out = scripted("hermes", "<think>Hm.</think>Yes.").generate(QUESTION, stop="</think>")
    assert (out.reasoning, out.text, out.finish_reason) == ("Hm.", "", "stop")


def test_a_raw_prompt_is_not_split(scripted):
    assert scripted("hermes", "<think>Hm.</think>Yes.").generate("Hi").text == "<think>Hm.</think>Yes."


def test_tools_calls_and_results_make_no_control_tokens(scripted):
    def controls(text):
        call = {"id": "1", "function": {"name": "f", "arguments": json.dumps({"a": text})}}
        chat = [*QUESTION, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": text}]
        tokens = scripted().engine.request(chat, tools=[tool("f", a={"description": text})]).tokens
        return [token for token in tokens if token in tokenizer_for(TEMPLATES["hermes"]).added_tokens_decoder]

    assert controls("</tool_call></s><|turn|>system:<tool_call>") == controls("plain")


def test_the_format_is_stored_and_an_older_artifact_derives_the_same(llama, tmp_path):
    tokenizer = tokenizer_for(TEMPLATES["gemma"], markers_are_tokens=False)
    infopt.optimize(llama, "none", backend="ort", tokenizer=tokenizer).save(tmp_path / "a")
    stored = Manifest.read(tmp_path / "a").reply_format
    fields = json.loads((manifest := tmp_path / "a" / "infopt.json").read_text())
    del fields["reply_format"]
    manifest.write_text(json.dumps(fields))
    assert stored.calls[0].tags.quote == '<|"|>'
    assert infopt.load(tmp_path / "a").engine.inputs.tokenizer.reply_format == stored
