"""Formats generated output as the responses and stream chunks of OpenAI's completions."""

import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from infopt.runtime.decoding.replies import pieces
from infopt.serve.api.completions import ChatBody, SamplingBody
from infopt.serve.api.protocol import ApiError, Json
from infopt.serve.api.reply import Reply, event
from infopt.serve.api.request_group import Delta, Token, Update, Usage


class CompletionReply(Reply):
    def __init__(self, body: SamplingBody, model_name: str) -> None:
        self._is_chat, self._streams_usage = isinstance(body, ChatBody), body.stream_options.include_usage
        prefix = "chatcmpl" if self._is_chat else "cmpl"
        self._head = {"id": f"{prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model_name}
        self._begun: set[int] = set()
        self._offsets = Counter[int]()
        self._calls = Counter[int]()
        """How many each choice has begun."""

    def whole(self, updates: Sequence[Update]) -> Json:
        choices = []
        for delta in joined(updates):
            parts = other_parts(delta)
            content = None if "tool_calls" in parts and not delta.text else delta.text
            message = {"role": "assistant", "content": content, "refusal": None} | parts
            choices.append(self._choice(delta, {"message": message}))
        return self._wrapped("chat.completion", choices) | {"usage": usage_fields(updates[-1].usage)}

    def events(self, update: Update) -> Iterator[bytes]:
        yield from map(event, self._chunks(update))
        if update.is_last:
            yield b"data: [DONE]\n\n"

    def error_event(self, error: ApiError) -> bytes:
        return event(error.body)

    def _chunks(self, update: Update) -> Iterator[Json]:
        for delta in update.deltas:
            # The official client counts logprobs twice if they come in a choice's first chunk.
            if self._is_chat and delta.index not in self._begun:
                self._begun.add(delta.index)
                opening = {"delta": {"role": "assistant", "content": ""}}
                yield self._chunk([self._choice(Delta(delta.index, [], None, None), opening)])
            yield self._chunk([self._choice(delta, {"delta": self._new_parts(delta)})])
        if update.is_last and self._streams_usage:
            yield self._chunk([]) | {"usage": usage_fields(update.usage)}

    def _new_parts(self, delta: Delta) -> Json:
        calls: list[Json] = []
        for piece in delta.pieces:
            if piece.kind == "tool_name":
                function = {"name": piece.text, "arguments": ""}
                calls.append(
                    {"index": self._calls[delta.index], "id": piece.call_id, "type": "function", "function": function}
                )
                self._calls[delta.index] += 1
            elif piece.kind == "tool_arguments":
                calls = calls or [{"index": self._calls[delta.index] - 1, "function": {"arguments": ""}}]
                calls[-1]["function"]["arguments"] += piece.text
        parts = {
            "reasoning_content": pieces.joined(delta.pieces, "reasoning"),
            "content": delta.text,
            "tool_calls": calls,
        }
        return {name: part for name, part in parts.items() if part} or {"content": ""}

    def _chunk(self, choices: list[Json]) -> Json:
        return self._wrapped("chat.completion.chunk", choices) | ({"usage": None} if self._streams_usage else {})

    def _wrapped(self, chat_kind: str, choices: list[Json]) -> Json:
        return self._head | {"object": chat_kind if self._is_chat else "text_completion", "choices": choices}

    def _choice(self, delta: Delta, chat_content: Json) -> Json:
        content = chat_content if self._is_chat else {"text": delta.text}
        logprobs = None if delta.tokens is None else self._logprobs(delta.index, delta.tokens)
        return {
            "index": delta.index,
            **content,
            "logprobs": logprobs,
            "finish_reason": delta.finish_reason,
            **delta.extensions,
        }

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
            "top_logprobs": [
                None if token.logprob is None else {each.text: each.logprob for each in (*token.top, token)}
                for token in tokens
            ],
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
            pieces=[piece for delta in own for piece in delta.pieces],
            tokens=None if own[-1].tokens is None else [token for delta in own for token in delta.tokens or ()],
        )
        for _, own in sorted(parts.items())
    ]


def other_parts(whole: Delta) -> Json:
    """A finished choice's reasoning and calls, if it has any."""
    calls = [
        {"id": block.call_id, "type": "function", "function": {"name": block.name, "arguments": block.text}}
        for block in pieces.blocks(whole.pieces)
        if block.call
    ]
    parts = {"reasoning_content": pieces.joined(whole.pieces, "reasoning"), "tool_calls": calls}
    return {name: part for name, part in parts.items() if part}


def token_fields(tokens: list[Token]) -> list[Json]:
    def fields(token: Token) -> Json:
        return {"token": token.text, "logprob": token.logprob, "bytes": list(token.data)}

    return [fields(token) | {"top_logprobs": list(map(fields, token.top))} for token in tokens]


def usage_fields(usage: Usage) -> Json:
    details = {"completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens}}
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    } | (details if usage.reasoning_tokens else {})
