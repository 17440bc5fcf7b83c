"""The models that a server holds, and the choice of one for a request."""

from collections.abc import Mapping, Sequence
from typing import Any

from infopt.ir.signature import Task
from infopt.runtime.engine import EngineStats
from infopt.serve.api.engine_client import EngineClient
from infopt.serve.api.protocol import ApiError
from infopt.serve.api.turn_clients import TurnClient

Client = EngineClient | TurnClient

_ROUTES = {
    "generate": "/v1/completions or /v1/chat/completions",
    "embed": "/v1/embeddings",
    "rerank": "/v1/rerank",
    "transcribe": "/v1/audio/transcriptions",
}


def _task(client: Client) -> Task:
    return client.task if isinstance(client, TurnClient) else "generate"


class Catalog:
    def __init__(self, clients: Mapping[str, Client], adapters: Sequence[str]) -> None:
        """The `adapters` are the first model's."""
        self.clients, self.adapters = clients, adapters

    def choose(self, asked: str | None, task: Task) -> tuple[str, Any]:
        """A name for the reply, and its client. A lone model answers to any name."""
        first = next(iter(self.clients))
        if asked in self.adapters or len(self.clients) == 1:
            name = first
        elif asked:
            name = asked
        elif len(fitting := [name for name, client in self.clients.items() if _task(client) == task]) == 1:
            name = fitting[0]
        else:
            raise ApiError(400, f"Give a 'model'. {self.listing}", "invalid_value", "model")
        if name not in self.clients:
            raise self.not_found()
        if (own := _task(self.clients[name])) != task:
            raise ApiError(400, f"The model {name!r} does not {task}. Use {_ROUTES[own]}.", "invalid_value", "model")
        return str(asked) if asked in self.adapters else name, self.clients[name]

    @property
    def listing(self) -> str:
        names = [*self.clients, *self.adapters]
        return f"The {'models here are' if names[1:] else 'only model here is'} {', '.join(map(repr, names))}."

    def not_found(self) -> ApiError:
        return ApiError(404, self.listing, "model_not_found", "model")

    async def statistics(self) -> list[EngineStats]:
        """One for each replica of each model. Raises if some model has none that can answer."""
        return [load for client in self.clients.values() for load in await client.statistics()]
