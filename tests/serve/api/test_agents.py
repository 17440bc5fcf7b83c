"""Tools, JSON and reasoning through the official clients, on each route."""

import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import anthropic
import openai
import pydantic
import pytest

from infopt.serve.api import engine_client
from tests.scripted import QUESTION, WEATHER, hermes_call
from tests.serve.api.servers import served

ARGUMENTS = [{"city": "Oslo", "days": 2}, {"city": "Røros"}]
CALLS = "\n".join(hermes_call("weather", json.dumps(each, ensure_ascii=False)) for each in ARGUMENTS)
REPLY = f"<think>\nTwo cities.\n</think>\n\nLooking.\n{CALLS}"
HISTORY = (
    f"<|turn|>assistant:{REPLY.replace('Looking.' + chr(10), 'Looking.')}</s><|turn|>tool:Rain.</s><|turn|>tool:Sun."
)
FUNCTION = WEATHER["function"]
RESPONSES_TOOLS = [{"type": "function", **FUNCTION}]
MESSAGES_TOOLS = [{"name": "weather", "description": "", "input_schema": FUNCTION["parameters"]}]


class Verdict(pydantic.BaseModel):
    is_sure: bool


@pytest.fixture(scope="module")
def server(scripted):
    with served(model := scripted(), key="secret", cors_origins=["http://page.test"]) as address:
        address.model = model.engine.executor
        url = f"http://127.0.0.1:{address.port}"
        with anthropic.Anthropic(base_url=url, api_key="secret", max_retries=0) as address.anthropic:
            yield address


@pytest.fixture
def api(server, monkeypatch):
    """Each step's tokens are sent on their own, so that a stream has many parts."""
    monkeypatch.setattr(engine_client, "_STREAM_SECONDS", 0)
    server.model.replies.clear()
    return server


@pytest.mark.parametrize("streams", [False, True])
def test_a_chat_calls_tools_and_takes_their_results(api, streams):
    api.model.replies += [REPLY, "Wet."]
    chat, asked = api.client.chat.completions, {"model": "", "tools": [WEATHER]}
    if streams:
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in (chunks := list(chat.create(messages=QUESTION, stream=True, **asked))):
            state.handle_chunk(chunk)
        assert sum(bool(chunk.choices[0].delta.tool_calls) for chunk in chunks) > 4
    (choice,) = (state.current_completion_snapshot if streams else chat.create(messages=QUESTION, **asked)).choices
    message = choice.message
    assert (message.reasoning_content, message.content, choice.finish_reason) == (
        "Two cities.",
        "Looking.",
        "tool_calls",
    )
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == ARGUMENTS
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": text}
        for call, text in zip(message.tool_calls, ("Rain.", "Sun."), strict=True)
    ]
    assert chat.create(messages=[*QUESTION, message, *results], **asked).choices[0].message.content == "Wet."
    assert HISTORY in api.model.prompts[-1]


@pytest.mark.parametrize("streams", [False, True])
def test_responses_call_tools_and_take_their_results(api, streams):
    api.model.replies += [REPLY, "Wet."]
    asked = {"model": "", "tools": RESPONSES_TOOLS, "instructions": "Be brief."}
    if streams:
        with api.client.responses.stream(input="Well?", **asked) as stream:
            events, response = list(stream), stream.get_final_response()
        assert [event.sequence_number for event in events] == list(range(len(events)))
        deltas = [event.delta for event in events if event.type == "response.function_call_arguments.delta"]
        assert "".join(deltas) == "".join(item.arguments for item in response.output[2:])
    else:
        response = api.client.responses.create(input="Well?", **asked)
        openai.types.responses.Response.model_validate(response.to_dict())
    reasoning, _, *calls = response.output
    assert (reasoning.content[0].text, response.output_text, response.status) == (
        "Two cities.",
        "Looking.",
        "completed",
    )
    assert [json.loads(call.arguments) for call in calls] == ARGUMENTS
    assert response.usage.output_tokens_details.reasoning_tokens == len("\nTwo cities.\n")
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": text}
        for call, text in zip(calls, ("Rain.", "Sun."), strict=True)
    ]
    assert api.client.responses.create(input=[*QUESTION, *response.output, *results], **asked).output_text == "Wet."
    assert f"system:Be brief.</s><|turn|>user:Well?</s>{HISTORY}" in api.model.prompts[-1]


@pytest.mark.parametrize("streams", [False, True])
def test_messages_call_tools_and_take_their_results(api, streams):
    api.model.replies += [REPLY, "Wet. Very."]
    asked = {"model": "", "tools": MESSAGES_TOOLS, "system": [{"type": "text", "text": "Be brief."}]}
    if streams:
        with api.anthropic.messages.stream(messages=QUESTION, max_tokens=500, **asked) as stream:
            message = stream.get_final_message()
    else:
        message = api.anthropic.messages.create(messages=QUESTION, max_tokens=500, **asked)
        anthropic.types.Message.model_validate(message.to_dict())
    thinking, text, *uses = message.content
    assert (thinking.thinking, text.text, message.stop_reason) == ("Two cities.", "Looking.", "tool_use")
    assert [use.input for use in uses] == ARGUMENTS
    counted = api.anthropic.messages.count_tokens(messages=QUESTION, **asked).input_tokens
    assert counted == message.usage.input_tokens + message.usage.cache_read_input_tokens
    results = [
        {"type": "tool_result", "tool_use_id": use.id, "content": text}
        for use, text in zip(uses, ("Rain.", "Sun."), strict=True)
    ]
    chat = [*QUESTION, {"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    last = api.anthropic.messages.create(messages=chat, max_tokens=50, stop_sequences=[" Very"], **asked)
    assert (last.content[0].text, last.stop_reason, last.stop_sequence) == ("Wet.", "stop_sequence", " Very")
    assert f"system:Be brief.</s><|turn|>user:Well?</s>{HISTORY}" in api.model.prompts[-1]


def test_each_client_parses_json_that_a_schema_forced(api):
    chat = api.client.chat.completions.parse(
        model="", messages=QUESTION, response_format=Verdict, reasoning_effort="low"
    )
    response = api.client.responses.parse(model="", input="Well?", text_format=Verdict)
    message = api.anthropic.messages.parse(model="", messages=QUESTION, max_tokens=500, output_format=Verdict)
    assert {type(x) for x in (chat.choices[0].message.parsed, response.output_parsed, message.parsed_output)} == {
        Verdict
    }
    api.model.replies.append('{"a": [1]}')
    any_object = api.client.chat.completions.create(
        model="", messages=QUESTION, response_format={"type": "json_object"}
    )
    assert any_object.choices[0].message.content == '{"a": [1]}'


def test_a_call_that_is_cut_off_is_not_given_as_one(api):
    api.model.replies += [CALLS] * 4
    (choice,) = api.client.chat.completions.create(model="", messages=QUESTION, tools=[WEATHER], max_tokens=45).choices
    assert (choice.finish_reason, choice.message.tool_calls, choice.message.content) == ("length", None, "")
    message = api.anthropic.messages.create(model="", messages=QUESTION, tools=MESSAGES_TOOLS, max_tokens=45)
    with api.anthropic.messages.stream(model="", messages=QUESTION, tools=MESSAGES_TOOLS, max_tokens=45) as stream:
        for each in (message, stream.get_final_message()):
            assert (each.stop_reason, each.content) == ("max_tokens", [])
    asked = {"model": "", "input": "Well?", "tools": RESPONSES_TOOLS, "max_output_tokens": 45, "stream": True}
    *events, last = api.client.responses.create(**asked)
    assert (last.type, last.response.output) == ("response.incomplete", [])
    assert not any(event.type.endswith(".done") for event in events)


def test_thinking_settings_reach_the_template_and_the_budget(scripted):
    with served(model := scripted("qwen-xml", "abcdefgh", "Yes.", "Yes.")) as api:
        body = {"messages": QUESTION, "max_tokens": 50, "thinking": {"type": "enabled", "budget_tokens": 3}}
        assert json.loads(api.ask("/v1/messages", body)[1])["content"][0]["thinking"] == "abc"
        api.ask("/v1/messages", body | {"thinking": {"type": "disabled"}})
        api.client.chat.completions.create(model="", messages=QUESTION, reasoning_effort="none")
    assert ["</think>" in prompt for prompt in model.engine.executor.prompts] == [False, True, True]


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/v1/chat/completions", {"response_format": {"type": "json_schema"}}, "json_schema.schema"),
        ("/v1/chat/completions", {"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ("/v1/chat/completions", {"logit_bias": {"word": 1}}, "logit_bias"),
        ("/v1/chat/completions", {"tool_choice": "required"}, "needs tools"),
        ("/v1/responses", {"previous_response_id": "resp_1"}, "stores nothing"),
        ("/v1/responses", {"tools": [{"type": "web_search"}]}, "tools.0"),
        ("/v1/responses", {"input": [{"type": "item_reference", "id": "1"}]}, "item_reference"),
        ("/v1/messages", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "image"),
        ("/v1/messages", {"tools": MESSAGES_TOOLS, "tool_choice": {"type": "tool", "name": "x"}}, "Unknown tool 'x'"),
        ("/tokenize", {"messages": [{"role": "user"}]}, "content"),
    ],
)
def test_bad_requests_name_their_fault(api, path, body, named):
    start = {"input": "Hi"} if "responses" in path else {"messages": QUESTION, "max_tokens": 5}
    status, reply = api.ask(path, start | body)
    assert status == 400 and named in json.loads(reply)["error"]["message"]


def test_anthropic_errors_have_their_own_shape(api):
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        api.anthropic.with_options(api_key="wrong").messages.create(model="", messages=QUESTION, max_tokens=1)
    assert refusal.value.body["error"]["type"] == "authentication_error"


def test_tokenize_gives_the_prompt_of_a_request(api, scripted):
    for body in ({"messages": QUESTION, "tools": [WEATHER]}, {"prompt": "Hé"}, {"content": "Hé", "add_special": True}):
        expected = scripted().engine.request(body.get("messages", "Hé"), tools=body.get("tools")).tokens
        assert json.loads(api.ask("/tokenize", body)[1]) == {
            "tokens": expected,
            "count": len(expected),
            "max_model_len": 2**14,
        }
    assert api.ask("/tokenize", {"prompt": "Hi"}, Authorization="")[0] == 401


def test_only_named_origins_may_read_replies(api, scripted):
    def allowed(address, origin, method="OPTIONS"):
        with closing(address.send("/health")) as connection:
            connection.getresponse().read()
            asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
            connection.request(method, "/v1/chat/completions", headers={"Origin": origin} | asking)
            return connection.getresponse().getheader("Access-Control-Allow-Origin")

    assert allowed(api, "http://page.test") == allowed(api, "http://page.test", "POST") == "http://page.test"
    assert allowed(api, "http://other.test") is None
    with served(scripted()) as by_default:
        assert allowed(by_default, "http://page.test") is None


def test_the_example_agent_runs_its_tool_loop(scripted):
    calls = "\n".join(hermes_call("count_stock", f'{{"item": "{item}"}}') for item in ("bolts", "washers"))
    with served(model := scripted("hermes", calls, "Plenty.")) as api:
        command = [sys.executable, Path(__file__).parents[3] / "examples" / "agent.py", str(api.client.base_url)]
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.endswith("Plenty.\n") and "tool:120</s><|turn|>tool:35" in model.engine.executor.prompts[-1]
