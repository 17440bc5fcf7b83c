import json

import jsonschema
import pytest

import infopt
from infopt.calibration import data
from infopt.calibration.samples import as_samples, read_rows
from infopt.calibration.tool_chats import tool_chats
from tests.scripted import QUESTION, TEMPLATES, WEATHER, tokenizer_for
from tests.tiny import CHAT_TEMPLATE, tiny_model


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_bundled_chats_suit_every_format_and_fit_their_tools(scripted, name):
    tokenizer = scripted(name).engine.inputs.tokenizer
    chats = tool_chats(tokenizer)
    assert len(chats) > 20
    for chat in chats:
        tokenizer.encode_chat(chat, variables=chat.variables)
        schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in chat.tools}
        for call in (call["function"] for message in chat for call in message.get("tool_calls", ())):
            jsonschema.validate(call["arguments"], schemas[call["name"]])


def test_a_template_without_tools_gets_none(scripted):
    assert tool_chats(scripted(CHAT_TEMPLATE).engine.inputs.tokenizer) == []


def test_default_calibration_has_chats_with_tools(monkeypatch):
    tokenizer, written, write = tokenizer_for(TEMPLATES["hermes"]), [], data._written_by_model
    monkeypatch.setattr(data, "_WRITTEN_TOKENS", 4)
    monkeypatch.setattr(data, "_written_by_model", lambda *given: written.extend(found := write(*given)) or found)
    source = tiny_model(num_hidden_layers=1, vocab_size=len(tokenizer), max_position_embeddings=1400)
    infopt.optimize(source, "quantize:bits=4", backend="ort", tokenizer=tokenizer)
    assert any("tools: [" in text and "mix_dilution" in text for text in tokenizer.batch_decode(written))


def test_a_users_chats_keep_their_tools_and_calls():
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "weather", "arguments": "{}"}}]}
    for tools in ([WEATHER], json.dumps([WEATHER["function"]])):
        (chat,) = as_samples(read_rows([{"messages": [*QUESTION, call], "tools": tools}]))
        assert (chat, chat.tools) == ([*QUESTION, call | {"content": ""}], [WEATHER])
