"""What it costs to refuse a body. Memory stands in for time, since both went into describing each wrong item."""

import json
import tracemalloc

import pytest

from infopt.serve.api.completions import ChatBody, CompletionBody
from infopt.serve.api.protocol import MAX_CONTAINERS, MAX_DEPTH, ApiError, parse_json

MANY = 100_000
HELLO = {"role": "user", "content": "Hello"}
PLACES = {
    "prompt": (CompletionBody, lambda items: {"prompt": items}),
    "prompts": (CompletionBody, lambda items: {"prompt": [items]}),
    "stop": (CompletionBody, lambda items: {"prompt": "a", "stop": items}),
    "suppress_tokens": (CompletionBody, lambda items: {"prompt": "a", "suppress_tokens": items}),
    "bad_words_ids": (CompletionBody, lambda items: {"prompt": "a", "bad_words_ids": [items]}),
    "unknown keys": (CompletionBody, lambda items: {"prompt": "a"} | {f"k{n}": x for n, x in enumerate(items)}),
    "messages": (ChatBody, lambda items: {"messages": items}),
    "content": (ChatBody, lambda items: {"messages": [HELLO | {"content": items}]}),
}


@pytest.mark.parametrize("items", [[{}] * (MAX_CONTAINERS - 9), [0.5] * MANY], ids=["objects", "floats"])
@pytest.mark.parametrize("place", PLACES)
def test_a_long_list_of_wrong_items_is_refused_at_the_first(place, items):
    kind, make = PLACES[place]
    fields = make(items)
    tracemalloc.start()
    try:
        with pytest.raises(ApiError) as refusal:
            kind.parse(fields)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert refusal.value.status == 400 and len(refusal.value.message) < 200 and peak < 2**20


def test_json_is_limited_in_depth_and_in_containers():
    def nested(depth):
        return "[" * depth + "]" * depth

    assert parse_json(nested(MAX_DEPTH)) and parse_json(json.dumps([{}] * (MAX_CONTAINERS - 1)))
    for text in (nested(MAX_DEPTH + 1), nested(MANY), json.dumps({"a": [{}] * (MAX_CONTAINERS - 1)})):
        with pytest.raises(ApiError, match="past the limit"):
            parse_json(text)
