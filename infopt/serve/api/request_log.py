"""A line of log for each request. It holds no prompt, header or query, any of which may be secret."""

import logging
import time
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from infopt.serve.api.request_group import Usage

_log = logging.getLogger("infopt.requests")

DISCONNECTED = 499
STATUS, USAGE = "infopt.status", "infopt.usage"
"""Where in its scope a route may leave how the request ended, which can differ from how its response began."""
_LONGEST = 200


class RequestLog:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrived, status = time.monotonic(), DISCONNECTED

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        finally:
            asked = f"{_escaped(scope['method'])} {_escaped(scope['path'])}"
            seconds = time.monotonic() - arrived
            _log.info("%s %d%s %.3f s", asked, scope.get(STATUS, status), _tokens(scope.get(USAGE)), seconds)


def _escaped(text: str) -> str:
    """With no space, line end or escape code left, a client's text cannot pass for anything else."""
    return quote(text[:_LONGEST], errors="replace")


def _tokens(usage: Usage | None) -> str:
    if usage is None:
        return ""
    return f" {usage.prompt_tokens} tokens in ({usage.cached_tokens} cached), {usage.completion_tokens} out,"
