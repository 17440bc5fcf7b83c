"""The routes that generate: how each reads its body, and how it replies."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from infopt.serve.api import messages
from infopt.serve.api.completion_reply import CompletionReply
from infopt.serve.api.completions import ChatBody, CompletionBody
from infopt.serve.api.protocol import ApiError, Body, Json
from infopt.serve.api.reply import Reply
from infopt.serve.api.responses import ResponsesBody, ResponsesReply


@dataclass(frozen=True)
class Route:
    body: type[Body]
    reply: Callable[[Any, str], Reply]
    """Takes the body and the model's name."""


ROUTES = {
    "/v1/chat/completions": Route(ChatBody, CompletionReply),
    "/v1/completions": Route(CompletionBody, CompletionReply),
    "/v1/responses": Route(ResponsesBody, ResponsesReply),
    "/v1/messages": Route(messages.MessagesBody, messages.MessagesReply),
}


def error_body(path: str, error: ApiError) -> Json:
    return messages.error_body(error) if path.startswith("/v1/messages") else error.body
