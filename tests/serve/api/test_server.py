"""The official client against a real socket. The oracle is `generate` on another copy of the model."""

import json
import logging
import re
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

import infopt
from infopt.errors import NumericalError
from infopt.serve.api.protocol import MAX_BODY_BYTES
from tests.serve.api.servers import command, served, served_by_command, wait_until
from tests.tiny import source_logits, tiny_tokenizer

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello 🙂"}]
LONG = {"prompt": "Hi", "max_tokens": 250, "ignore_eos": True, "speculate": False}


@pytest.fixture(scope="module")
def api(artifact):
    with served(infopt.load(artifact)) as address:
        yield address


@pytest.fixture
def gated(model, monkeypatch):
    """A server whose steps are taken one at a time by `gate.release()`, and freely after `gate.open()`."""
    gate, step = threading.Semaphore(0), model.engine.executor.step
    gate.open = lambda: gate.release(10**6)
    monkeypatch.setattr(model.engine.executor, "step", lambda *given: gate.acquire() and step(*given))
    with served(model, max_requests=2) as address:
        try:
            yield address, gate
        finally:
            gate.open()


def test_a_chat_is_what_generate_gives_streamed_or_not(api, model):
    expected = model.generate(CHAT, 30, n=3, temperature=1, seed=7, logprobs=2)
    asked = {"model": "any", "messages": CHAT, "max_completion_tokens": 30, "n": 3, "temperature": 1, "seed": 7}
    asked |= {"logprobs": True, "top_logprobs": 2}
    with api.client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for reply in (streamed, whole := api.client.chat.completions.create(**asked)):
        for choice, out in zip(reply.choices, expected, strict=True):
            assert (choice.message.role, choice.message.content, choice.finish_reason) == (
                "assistant",
                out.text,
                out.finish_reason,
            )
            found = [(x.logprob, [y.logprob for y in x.top_logprobs]) for x in choice.logprobs.content]
            assert found == [(x.logprob, list(x.top.values())) for x in out.logprobs]
        assert reply.usage.prompt_tokens == expected[0].stats.prompt_tokens
        assert reply.usage.completion_tokens == sum(len(out.token_ids) for out in expected)
    assert whole.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())


@pytest.mark.parametrize("prompt", ["Hello", ["one", "two"], [5, 6], [[5], [6, 7]]], ids=str)
def test_completions_take_every_form_of_prompt(api, model, prompt):
    prompts = prompt if isinstance(prompt, list) and not isinstance(prompt[0], int) else [prompt]
    expected = model.generate_batch(prompts, 16, n=2, temperature=1, seed=1, logprobs=0)
    asked = {"model": "tiny", "prompt": prompt, "n": 2, "temperature": 1, "seed": 1, "logprobs": 0}
    reply, texts = api.client.completions.create(**asked), [""] * len(expected)
    for chunk in api.client.completions.create(**asked, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert [each.text for each in reply.choices] == texts == [out.text for out in expected]
    assert reply.choices[-1].logprobs.token_logprobs == [each.logprob for each in expected[-1].logprobs]
    openai.types.Completion.model_validate(reply.to_dict())


def test_token_bytes_join_to_the_text(model):
    ids = model.engine.inputs.tokenizer.encode(text := "Hello, naïve\n🙂", special_tokens=False)
    assert b"".join(map(model.engine.inputs.tokenizer.token_bytes, ids)) == text.encode()


def test_a_stop_string_ends_a_stream(api, model):
    text = model.generate("Hello", 60).text
    stop = next(text[index : index + 4] for index in range(3, len(text)) if text[index : index + 4].isascii())
    chunks = list(api.client.completions.create(model="tiny", prompt="Hello", max_tokens=60, stop=[stop], stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == text[: text.index(stop)]
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_what_clients_send_unasked_is_accepted(api, model):
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hello 🙂"}]},
    ]
    neutral = {"frequency_penalty": 0.0, "presence_penalty": 0, "user": "me", "tools": [], "stop": None, "seed": -1}
    reply = api.client.chat.completions.create(model="gpt", messages=messages, max_tokens=5, **neutral)
    assert reply.choices[0].message.content == model.generate(CHAT, 5).text
    assert api.client.completions.create(model="", prompt="Hi", max_tokens=0).choices[0].finish_reason == "length"


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"top_k": -1, "temperature": 1, "seed": 3}, {"top_k": 0, "temperature": 1, "seed": 3}),
        ({"stop": ""}, {}),
        ({"stop": ["", "e"]}, {"stop": "e"}),
        ({"max_tokens": -1}, {"max_new_tokens": 999}),
        ({"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "none"}, {}),
        ({"functions": [{"name": "f"}], "function_call": "none", "add_generation_prompt": True}, {}),
        ({"continue_final_message": True, "add_generation_prompt": False}, {"continue_final_message": True}),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_what_other_servers_accept_is_accepted(api, model, fields, options):
    def chat(silence):
        return [CHAT[1], {"role": "assistant", **silence}, CHAT[1], {"role": "assistant", "content": "Well"}]

    expected = model.generate(chat({"content": ""}), **{"max_new_tokens": 20} | options).text
    for silence in ({"content": None}, {}):
        _, text = api.ask("/v1/chat/completions", {"messages": chat(silence), "max_tokens": 20} | fields)
        assert json.loads(text)["choices"][0]["message"]["content"] == expected


def test_tokens_can_be_banned(api, model):
    free = model.generate("Hi", 60).token_ids
    bans = {"suppress_tokens": free[:1]}, {"bad_words_ids": [free[1:3]]}, {"no_repeat_ngram_size": 1}
    for ban in bans:
        expected = model.generate("Hi", 60, min_new_tokens=60, **ban)
        reply = api.client.completions.create(
            model="tiny", prompt="Hi", max_tokens=60, extra_body=ban | {"min_new_tokens": 60}
        )
        assert reply.choices[0].text == expected.text and expected.token_ids != free


@pytest.mark.parametrize("top_p", [0, 1e-50])
def test_the_least_top_p_is_greedy(api, model, top_p):
    reply = api.client.completions.create(model="tiny", prompt="Hi", temperature=1, top_p=top_p)
    assert reply.choices[0].text == model.generate("Hi", 16).text


def test_models_health_and_metrics(api):
    assert [each.id for each in api.client.models.list()] == [api.client.models.retrieve("tiny").id] == ["tiny"]
    assert api.ask("/health") == (200, '{"status":"ok"}')
    before = api.metric("completion_tokens_total"), api.metric("requests_total", status="200")
    api.ask("/v1/completions", LONG | {"max_tokens": 9})
    assert (api.metric("completion_tokens_total"), api.metric("requests_total", status="200")) == (
        before[0] + 9,
        before[1] + 1,
    )
    assert 0 < api.metric("cache_bytes") < api.metric("cache_limit_bytes")


@pytest.mark.parametrize(
    ("path", "body", "status", "code", "param"),
    [
        ("completions", "{", 400, "invalid_json", None),
        ("completions", b"\xff\xfe\xfa", 400, "invalid_json", None),
        ("completions", "[" * 10**5, 400, "invalid_json", None),
        ("completions", '{"prompt": "a", "temperature": NaN}', 400, "invalid_json", None),
        ("completions", "[]", 400, None, None),
        ("completions", {}, 400, "invalid_value", "prompt"),
        ("completions", {"prompt": []}, 400, None, None),
        ("completions", {"prompt": "\ud800"}, 400, None, None),
        ("completions", {"prompt": [10**30]}, 400, None, None),
        ("completions", {"prompt": "a", "suffix": "b"}, 400, "unsupported_parameter", "suffix"),
        ("completions", {"prompt": "a", "temprature": 1}, 400, "unsupported_parameter", "temprature"),
        ("completions", {"prompt": "a", "max_tokens": "5"}, 400, "invalid_value", "max_tokens"),
        ("completions", {"prompt": "a", "n": 129}, 400, "invalid_value", "n"),
        ("completions", {"prompt": ["a"] * 100, "n": 2}, 400, None, "prompt"),
        ("completions", {"prompt": [5] * 257, "stream": True}, 400, "context_length_exceeded", None),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": "ab " * 10**4}]},
            400,
            "context_length_exceeded",
            None,
        ),
        ("completions", {"prompt": "a", "top_k": -2}, 400, "invalid_value", "top_k"),
        ("completions", {"prompt": "a", "suppress_tokens": [300]}, 400, None, None),
        ("completions", {"prompt": "a", "bad_words_ids": [[5]] * 1025}, 400, "invalid_value", "bad_words_ids"),
        ("chat/completions", {"messages": [{"role": "user", "content": None}]}, 400, "invalid_value", "messages"),
        ("chat/completions", {"messages": []}, 400, "invalid_value", "messages"),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            400,
            "invalid_value",
            "messages",
        ),
        ("chat/completions", {"messages": CHAT, "functions": [{}]}, 400, "unsupported_parameter", "functions"),
        ("chat/completions", {"messages": CHAT, "top_logprobs": 2}, 400, "invalid_value", "top_logprobs"),
        ("completions", " " * (MAX_BODY_BYTES + 1), 413, "body_too_large", None),
        ("completions", (b" " * 2**20,) * 5, 413, "body_too_large", None),
        ("completions", None, 405, None, None),
        ("moderations", {}, 404, None, None),
        ("models/other", None, 404, "model_not_found", "model"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_bad_request_gets_an_error_in_openais_shape(api, path, body, status, code, param):
    found, text = api.ask(f"/v1/{path}", body)
    error = json.loads(text)["error"]
    assert (found, error["type"], error["code"], error["param"]) == (status, "invalid_request_error", code, param)
    assert error["message"]


def test_a_key_guards_all_but_health(model):
    with served(model, key="sesame") as api:
        assert api.client.completions.create(model="tiny", prompt="Hi").choices
        for header in ("", "Bearer sesam", "Basic sesame", "Bearer é"):
            asked = [("/health", None), ("/metrics", None), ("/v1/models", None), ("/v1/completions", LONG)]
            assert [api.ask(*each, Authorization=header)[0] for each in asked] == [200, 401, 401, 401]


def test_a_full_queue_gets_429_and_then_recovers(gated):
    api, gate = gated
    held = api.send("/v1/completions", LONG | {"n": 2})
    wait_until(lambda: api.metric("waiting") == 2)
    with pytest.raises(openai.RateLimitError) as refusal:
        api.client.completions.create(model="tiny", prompt="Hi")
    assert refusal.value.response.headers["retry-after"] == "1"
    gate.open()
    assert json.load(held.getresponse())["usage"]["completion_tokens"] == 500
    assert api.ask("/v1/completions", LONG)[0] == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_the_slot_by_the_next_step(gated, stream):
    api, gate = gated
    connection = api.send("/v1/completions", LONG | {"stream": stream})
    gate.release(3)
    wait_until(lambda: api.metric("running") == 1)
    connection.close()
    wait_until(lambda: api.metric("requests_total", status="499") == 1)
    gate.release()
    wait_until(lambda: api.metric("running") == 0)


def test_a_request_that_fails_midway_says_so_and_stops_no_other(artifact, model, monkeypatch):
    def fail_late(spans, *rest):
        if any(model.engine.executor.length(span.slot) > 100 for span in spans):
            raise NumericalError("It overflowed.")
        return step(spans, *rest)

    step, expected = model.engine.executor.step, model.generate([5], 90, ignore_eos=True).text
    monkeypatch.setattr(model.engine.executor, "step", fail_late)
    with served(model) as api, ThreadPoolExecutor() as pool:
        sound = [pool.submit(api.ask, "/v1/completions", LONG | {"prompt": [5], "max_tokens": 90}) for _ in range(4)]
        with pytest.raises(openai.APIError, match="It overflowed"):
            list(api.client.completions.create(model="tiny", prompt=[6] * 80, stream=True, extra_body=LONG))
        assert api.ask("/v1/completions", LONG)[0] == 500
        assert {json.loads(each.result()[1])["choices"][0]["text"] for each in sound} == {expected}


def test_each_request_is_one_line_of_log_without_secrets(model, caplog, monkeypatch):
    secret = "private"

    def fail(*_):
        raise ValueError(secret)

    with caplog.at_level(logging.INFO, "infopt.requests"), served(model, key="sesame") as api:
        api.ask("/v1/completions?key=sesame", LONG | {"prompt": "private", "max_tokens": 3, "stream": True})
        api.ask("/v1/completions", {"prompt": "private", "private": 1})
        api.ask("/a%0AGET%20/b%20200%1B[2J%E2%80%A8")
        monkeypatch.setattr(model.engine, "step", fail)
        api.ask("/v1/completions", {"prompt": "private"})
    lines = [re.sub(r" [\d.]+ s$", "", x.getMessage()) for x in caplog.records if x.name == "infopt.requests"]
    assert lines == [
        "POST /v1/completions 200 8 tokens in (0 cached), 3 out,",
        "POST /v1/completions 400",
        "GET /a%0AGET%20/b%20200%1B%5B2J%E2%80%A8 404",
        "POST /v1/completions 500",
    ]
    assert "ValueError" in caplog.text and "sesame" not in caplog.text and "private" not in caplog.text


def test_sigterm_finishes_what_is_running_but_leaves_a_stalled_client(artifact):
    with served_by_command(artifact, "--threads", 1) as (process, api):
        response = api.send(
            "/v1/completions", LONG | {"n": 32, "stream": True, "stream_options": {"include_usage": True}}
        ).getresponse()
        stalled = api.send("/v1/completions", "{", **{"Content-Length": "99"})
        assert api.ask("/health")[0] == 200
        process.terminate()
        *_, usage, end, _ = response.read().decode().split("\n\n")
        assert (json.loads(usage.removeprefix("data: "))["usage"]["completion_tokens"], end) == (8000, "data: [DONE]")
        assert process.wait(120) == 0
        stalled.close()


def test_a_port_in_use_is_a_plain_error(artifact):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        process = command("serve", artifact, "--port", taken.getsockname()[1], stderr=subprocess.PIPE)
        assert process.communicate(timeout=120)[1].startswith("error: Cannot listen") and process.returncode == 2


@pytest.mark.parametrize("new_tokens", [0, 3])
def test_echo_scores_the_prompt_even_from_the_cache(api, llama, new_tokens):
    prompt = "Héllo, " * 12
    asked = {"model": "", "prompt": prompt, "max_tokens": new_tokens, "ignore_eos": True}
    plain = json.loads(api.ask("/v1/completions", asked)[1])["choices"][0]["text"]
    (choice,) = json.loads(api.ask("/v1/completions", asked | {"echo": True, "logprobs": 1})[1])["choices"]
    ids, found = tiny_tokenizer().encode(prompt), choice["logprobs"]
    expected = torch.tensor(source_logits(llama, ids)).log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    assert choice["text"] == prompt + plain and len(found["tokens"]) == len(ids) + new_tokens
    assert found["token_logprobs"][0] is found["top_logprobs"][0] is None
    assert found["token_logprobs"][1 : len(ids)] == pytest.approx(expected.tolist(), abs=1e-3)
    assert found["text_offset"][len(ids) - 1] == len(prompt) - 1
