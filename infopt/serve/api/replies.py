"""Formats generated output as OpenAI's responses and stream chunks."""

import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from infopt.serve.api.protocol import Body, ChatBody, Json
from infopt.serve.api.request_group import Delta, Token, Update, Usage


class Reply:
    def __init__(self, body: Body, model_name: str) -> None:
        self._is_chat, self._streams_usage = isinstance(body, ChatBody), body.stream_options.include_usage
        prefix = "chatcmpl" if self._is_chat else "cmpl"
        self._head = {"id": f"{prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model_name}
        self._begun: set[int] = set()
        self._offsets = Counter[int]()

    def whole(self, updates: Sequence[Update]) -> Json:
        choices = []
        for delta in joined(updates):
            message = {"message": {"role": "assistant", "content": delta.text, "refusal": None}}
            choices.append(self._choice(delta, message))
        return self._wrapped("chat.completion", choices) | {"usage": usage_fields(updates[-1].usage)}

    def chunks(self, update: Update) -> Iterator[Json]:
        for delta in update.deltas:
            # The official client counts logprobs twice if they come in a choice's first chunk.
            if self._is_chat and delta.index not in self._begun:
                self._begun.add(delta.index)
                opening = {"delta": {"role": "assistant", "content": ""}}
                yield self._chunk([self._choice(Delta(delta.index, "", None, None), opening)])
            yield self._chunk([self._choice(delta, {"delta": {"content": delta.text}})])
        if update.is_last and self._streams_usage:
            yield self._chunk([]) | {"usage": usage_fields(update.usage)}

    def _chunk(self, choices: list[Json]) -> Json:
        return self._wrapped("chat.completion.chunk", choices) | ({"usage": None} if self._streams_usage else {})

    def _wrapped(self, chat_kind: str, choices: list[Json]) -> Json:
        return self._head | {"object": chat_kind if self._is_chat else "text_completion", "choices": choices}

    def _choice(self, delta: Delta, chat_content: Json) -> Json:
        content = chat_content if self._is_chat else {"text": delta.text}
        logprobs = None if delta.tokens is None else self._logprobs(delta.index, delta.tokens)
        return {"index": delta.index, **content, "logprobs": logprobs, "finish_reason": delta.finish_reason}

    def _logprobs(self, index: int, tokens: list[Token]) -> Json:
        if self._is_chat:
            return {"content": token_fields(tokens), "refusal": None}
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in token.data)  # Bytes that start a character.
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [{each.text: each.logprob for each in (*token.top, token)} for token in tokens],
            "text_offset": offsets,
        }


def joined(updates: Sequence[Update]) -> list[Delta]:
    """Each choice as one delta."""
    parts = defaultdict[int, list[Delta]](list)
    for update in updates:
        for delta in update.deltas:
            parts[delta.index].append(delta)
    return [
        replace(
            own[-1],
            text="".join(delta.text for delta in own),
            tokens=None if own[-1].tokens is None else [token for delta in own for token in delta.tokens or ()],
        )
        for _, own in sorted(parts.items())
    ]


def token_fields(tokens: list[Token]) -> list[Json]:
    def fields(token: Token) -> Json:
        return {"token": token.text, "logprob": token.logprob, "bytes": list(token.data)}

    return [fields(token) | {"top_logprobs": list(map(fields, token.top))} for token in tokens]


def usage_fields(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
