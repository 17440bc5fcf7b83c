"""Replicas of the engine on Ray Serve. The HTTP server stays in this process, so its routes and limits are the same."""

import asyncio
import importlib
import logging
import uuid
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from typing import Any

import ray
from ray import serve

from infopt.errors import InfoptError
from infopt.runtime.engine import EngineStats
from infopt.serve.api.engine_client import EngineClient, LocalClient, Tokenized
from infopt.serve.api.protocol import ApiError, CompletionParams
from infopt.serve.api.request_group import Update
from infopt.serve.ray import Allocation
from infopt.serve.ray.remote_model import RemoteModel

_ANSWER_SECONDS = 5
_LOST = "The replica that had this request was lost. Send it again."


class Replica:
    def __init__(self, model: RemoteModel, is_local: bool) -> None:
        if is_local:
            _listen_on_loopback()
        self._engine = LocalClient(model.load().engine)

    async def run(self, params: CompletionParams) -> AsyncGenerator[Update | ApiError, None]:
        try:
            async with aclosing(self._engine.run(params)) as updates:
                async for update in updates:
                    yield update
        except InfoptError as error:  # Raised, it would come back wrapped in a traceback.
            yield ApiError.of(error)

    async def tokenize(self, params: CompletionParams) -> Tokenized | ApiError:
        try:
            return await self._engine.tokenize(params)
        except InfoptError as error:
            return ApiError.of(error)

    async def statistics(self) -> list[EngineStats]:
        return await self._engine.statistics()

    async def check_health(self) -> None:
        await self._engine.statistics()


def _listen_on_loopback() -> None:
    """Once a replica has started, Ray Serve gives it a gRPC port on every interface, and has no setting for that."""
    module: Any = importlib.import_module("ray.serve._private.replica")
    add_port = module.add_port_to_grpc_server
    module.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", "127.0.0.1"))


class _RayClient:
    def __init__(self, handle: Any) -> None:
        self._handle, self._streams = handle, handle.options(stream=True)

    async def run(self, params: CompletionParams) -> AsyncGenerator[Update, None]:
        updates = self._streams.run.remote(params)
        try:
            async for update in updates:
                if isinstance(update, ApiError):
                    raise update
                yield update
        except ray.exceptions.RayActorError:
            raise ApiError(503, _LOST) from None
        finally:
            updates.cancel()

    async def tokenize(self, params: CompletionParams) -> Tokenized:
        try:
            found = await self._handle.tokenize.remote(params)
        except ray.exceptions.RayActorError:
            raise ApiError(503, _LOST) from None
        if isinstance(found, ApiError):
            raise found
        return found

    async def statistics(self) -> list[EngineStats]:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                answers = await self._handle.broadcast("statistics").results_async(return_exceptions=True)
        except (TimeoutError, serve.exceptions.RayServeException):
            answers = []
        if loads := [load for answer in answers if isinstance(answer, list) for load in answer]:
            return loads
        raise ApiError(503, "No replica answers.")


@contextmanager
def deploy(model: RemoteModel, allocation: Allocation, max_requests: int) -> Iterator[EngineClient]:
    name, quiet = f"infopt-{uuid.uuid4().hex[:8]}", {"log_level": "WARNING", "enable_access_log": False}
    deployment = serve.deployment(
        Replica,
        num_replicas=allocation.replicas,
        ray_actor_options={"num_cpus": allocation.threads, "num_gpus": allocation.gpus},
        max_ongoing_requests=2 * max_requests + 16,  # The server keeps the limit, and /health must still get through.
        max_constructor_retry_count=2,
        logging_config=quiet,
    )
    before = serve.status()
    serve.start(proxy_location="Disabled", logging_config=quiet)
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
    try:
        try:
            handle = serve.run(deployment.bind(model, allocation.is_local), name=name, route_prefix=None)
        except RuntimeError as error:
            raise InfoptError(f"The replicas did not start: {str(error).strip().splitlines()[-1]}") from error
        yield _RayClient(handle)
    finally:
        serve.delete(name)
        if not (before.proxies or serve.status().applications):  # Left running, it would deny later users a proxy.
            serve.shutdown()
