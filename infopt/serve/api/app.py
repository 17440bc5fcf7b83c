"""The HTTP routes."""

import asyncio
import json
import logging
import secrets
import time
import traceback
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from infopt.errors import InfoptError
from infopt.serve.api.catalog import Catalog
from infopt.serve.api.completions import tokenize_body
from infopt.serve.api.encodings import ENCODER_ROUTES
from infopt.serve.api.engine_client import EngineClient, Tokenized
from infopt.serve.api.messages import CountedBody
from infopt.serve.api.metrics import Metrics
from infopt.serve.api.protocol import MAX_BODY_BYTES, ApiError, Body, CompletionParams, Json, parse_json
from infopt.serve.api.reply import Reply
from infopt.serve.api.request_group import Update, Usage
from infopt.serve.api.request_log import DISCONNECTED, STATUS, USAGE, RequestLog
from infopt.serve.api.routes import ROUTES, error_body
from infopt.serve.api.transcriptions import MAX_UPLOAD_BYTES, MAX_UPLOADS, SPEECH_ROUTES, upload
from infopt.serve.api.turn_clients import Admissions

_log = logging.getLogger("infopt")

_STALLED_SECONDS = 60
"""A client that does not read its stream for this long is disconnected."""
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


@dataclass(frozen=True)
class ServerSettings:
    model_name: str
    api_key: str | None
    max_requests: int
    cors_origins: Sequence[str] = ()
    """The web pages that may read its replies."""
    adapters: Sequence[str] = ()
    """A request whose `model` is one of these names gets that adapter."""


def create_app(catalog: Catalog, settings: ServerSettings) -> ASGIApp:
    app, metrics, uploads = FastAPI(openapi_url=None), Metrics(), Admissions()
    completions = _Completions(catalog, settings, metrics)
    card = {"object": "model", "created": int(time.time()), "owned_by": "infopt"}
    cards = {name: {"id": name, **card} for name in catalog.clients}
    cards |= {name: {"id": name, **card, "parent": settings.model_name} for name in settings.adapters}

    async def authorize(request: Request) -> None:
        _authorize(request, settings.api_key)

    @app.get("/health")
    async def health() -> Json:
        await catalog.statistics()
        return {"status": "ok"}

    @app.get("/metrics", dependencies=[Depends(authorize)])
    async def render_metrics() -> Response:
        return Response(metrics.render(await catalog.statistics()), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models", dependencies=[Depends(authorize)])
    async def models() -> Json:
        return {"object": "list", "data": list(cards.values())}

    @app.get("/v1/models/{name:path}", dependencies=[Depends(authorize)])
    async def model(name: str) -> Json:
        if name not in cards:
            raise catalog.not_found()
        return cards[name]

    async def tokenized(request: Request, parse: Callable[[Any], Body]) -> Tokenized:
        with _as_api_errors():
            body = parse(parse_json(await _read_body(request)))
            return await catalog.choose(body.model, "generate")[1].tokenize(body.params({}))

    async def take_turns(request: Request) -> Response:
        try:
            with _as_api_errors():
                if request.url.path in SPEECH_ROUTES:
                    with uploads.admitted(MAX_UPLOADS):
                        response = await _transcribe(request, catalog, settings.max_requests)
                else:
                    response = await _encode(request, catalog, settings.max_requests)
        except ApiError as error:
            response = _refusal(request, error)
        metrics.count(Usage(), request.scope.get(USAGE, Usage()))
        metrics.requests.labels(response.status_code).inc()
        return response

    @app.post("/tokenize", dependencies=[Depends(authorize)])
    async def tokenize(request: Request) -> Response:
        found = await tokenized(request, tokenize_body)
        return _json(
            200, {"tokens": found.token_ids, "count": len(found.token_ids), "max_model_len": found.max_context}
        )

    @app.post("/v1/messages/count_tokens", dependencies=[Depends(authorize)])
    async def count_tokens(request: Request) -> Json:
        return {"input_tokens": len((await tokenized(request, CountedBody.parse)).token_ids)}

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return _refusal(request, error)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        return _refusal(request, ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}."))

    for path in (*ENCODER_ROUTES, *SPEECH_ROUTES):
        app.post(path, dependencies=[Depends(authorize)])(take_turns)
    for path in ROUTES:
        app.router.add_route(path, completions, ["POST"])  # type: ignore[arg-type]
    if settings.cors_origins:
        allowed: Json = {"allow_methods": ["GET", "POST"], "allow_headers": ["*"], "allow_private_network": True}
        return RequestLog(CORSMiddleware(app, settings.cors_origins, **allowed))
    return RequestLog(app)


@contextmanager
def _as_api_errors() -> Iterator[None]:
    try:
        yield
    except ClientDisconnect:
        raise ApiError(DISCONNECTED, "The body did not arrive.") from None
    except Exception as error:
        raise _logged(error) from None


async def _encode(request: Request, catalog: Catalog, max_requests: int) -> Response:
    body = ENCODER_ROUTES[request.url.path].parse(parse_json(await _read_body(request)))
    name, client = catalog.choose(body.model, body.task)
    with client.admitted(max_requests):
        texts = await asyncio.to_thread(body.texts, client.encoder)
        results = await client.run(texts, request.is_disconnected)
        request.scope[USAGE] = Usage(prompt_tokens=(tokens := sum(len(text.ids) for text in texts)))
        rest: Json = {"model": name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
        if cut := sum(text.was_cut for text in texts):
            rest["warning"] = client.encoder.inputs.cut_notice(cut, len(texts))
        return await asyncio.to_thread(lambda: _json(200, body.reply(results) | rest))


async def _transcribe(request: Request, catalog: Catalog, max_requests: int) -> Response:
    task = SPEECH_ROUTES[request.url.path]
    async with upload(request.headers, _chunks(request, MAX_UPLOAD_BYTES)) as (body, file):
        _, client = catalog.choose(body.model, "transcribe")
        with client.admitted(max_requests):
            return body.reply(await client.run(file, body.options(task), request.is_disconnected), task)


class _Completions:
    """Plain ASGI, so that a disconnect cancels a request at any stage, streamed or not."""

    def __init__(self, catalog: Catalog, settings: ServerSettings, metrics: Metrics) -> None:
        self._catalog, self._settings, self._metrics = catalog, settings, metrics
        self._choices = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, arrived, status = Request(scope, receive), time.monotonic(), DISCONNECTED
        try:
            _authorize(request, self._settings.api_key)
            body = ROUTES[request.url.path].body.parse(parse_json(await _read_body(request)))
            params, (name, engine) = body.params({}), self._catalog.choose(body.model, "generate")
            if name in self._settings.adapters:
                params = replace(params, options=params.options | {"adapter": name})
            with self._admitted(params):
                updates = self._updates(engine, params, scope, arrived)
                answer = asyncio.create_task(self._answer(request, send, body, name, updates))
                watch = asyncio.create_task(receive())  # type: ignore[arg-type, var-annotated]
                try:  # After the body, the only message that can come is a disconnect.
                    await asyncio.wait([answer, watch], return_when=asyncio.FIRST_COMPLETED)
                    status = answer.result() if answer.done() else status
                finally:
                    answer.cancel()
                    watch.cancel()
        except ClientDisconnect:
            status = scope.get(STATUS, status)  # The server may be the one that hung up.
        except Exception as error:
            status = (refusal := _logged(error)).status
            await _refusal(request, refusal)(scope, receive, send)
        finally:
            scope[STATUS] = status
            self._metrics.requests.labels(status).inc()

    @contextmanager
    def _admitted(self, params: CompletionParams) -> Iterator[None]:
        if self._choices and self._choices + params.choices > self._settings.max_requests:
            raise ApiError(429, "The server's queue is full. Try again shortly.", "queue_full")
        self._choices += params.choices
        try:
            yield
        finally:
            self._choices -= params.choices

    async def _updates(
        self, engine: EngineClient, params: CompletionParams, scope: Scope, arrived: float
    ) -> AsyncGenerator[Update, None]:
        counted = Usage()
        async with aclosing(engine.run(params)) as updates:
            async for update in updates:
                if not counted.prompt_tokens:
                    self._metrics.first_token.observe(time.monotonic() - arrived)
                self._metrics.count(counted, counted := update.usage)
                scope[USAGE] = counted
                yield update
        self._metrics.duration.observe(time.monotonic() - arrived)

    async def _answer(
        self, request: Request, send: Send, body: Body, name: str, updates: AsyncGenerator[Update, None]
    ) -> int:
        """Returns the status for the metrics. An error before the first token is raised, and sets the HTTP status."""
        reply = ROUTES[request.url.path].reply(body, name)
        async with aclosing(updates):
            if body.stream:
                return await _stream(send, reply, updates)
            await _json(200, reply.whole([each async for each in updates]))(request.scope, request.receive, send)
            return 200


async def _stream(send: Send, reply: Reply, updates: AsyncGenerator[Update, None]) -> int:
    update: Update | None = await anext(updates)
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    status, end = 200, b""
    try:
        while update:
            events = b"".join(reply.events(update))
            try:
                async with asyncio.timeout(_STALLED_SECONDS):
                    await send({"type": "http.response.body", "body": events, "more_body": True})
            except TimeoutError:
                return DISCONNECTED
            update = await anext(updates, None)
    except Exception as error:
        refusal = _logged(error)
        status, end = refusal.status, reply.error_event(refusal)
    await send({"type": "http.response.body", "body": end})
    return status


def _authorize(request: Request, key: str | None) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    keys = [
        given if scheme.lower() == "bearer" else "",
        request.headers.get("x-api-key", ""),
    ]  # The second is Anthropic's.
    if key and not any(secrets.compare_digest(each.encode("latin-1"), key.encode()) for each in keys):
        raise ApiError(
            401, "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.", "invalid_api_key"
        )


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in _chunks(request, MAX_BODY_BYTES):
        body += chunk
    return bytes(body)


async def _chunks(request: Request, most: int) -> AsyncGenerator[bytes, None]:
    too_large = ApiError(413, f"The body is larger than the limit of {most // 2**20} MiB.", "body_too_large")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    async for chunk in request.stream():
        if (most := most - len(chunk)) < 0:
            raise too_large
        yield chunk


def _logged(error: Exception) -> ApiError:
    """Another library's error may quote a prompt, so only its type and its traceback are logged."""
    if (refusal := ApiError.of(error)).status >= 500:
        frames = [] if isinstance(error, InfoptError | ApiError) else traceback.format_tb(error.__traceback__)
        _log.error("A request failed: %r%s", refusal.message, "".join(f"\n{frame.rstrip()}" for frame in frames))
    return refusal


def _refusal(request: Request, error: ApiError) -> Response:
    return _json(error.status, error_body(request.url.path, error))


def _json(status: int, content: Json) -> Response:
    """In ASCII, since an error may quote text that is not valid Unicode."""
    return Response(json.dumps(content), status, _ERROR_HEADERS.get(status), "application/json")
