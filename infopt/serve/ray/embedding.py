"""Embeds a job's blocks on Ray actors. Only this process writes the output, so a retried block duplicates no row."""

from collections import deque
from collections.abc import Generator
from typing import Any

import ray

from infopt.errors import InfoptError
from infopt.serve.bulk.embeddings import Block, embed_block
from infopt.serve.ray import Allocation
from infopt.serve.ray.remote_model import RemoteModel

_RETRIES = 3
_QUEUED_FOR_EACH = 2


class Worker:
    def __init__(self, model: RemoteModel) -> None:
        self._encoder = model.load().encoder("embed")

    def embed(self, texts: list[str], prompt: str) -> Block:
        return embed_block(self._encoder, texts, prompt)


def embed_on_ray(
    model: RemoteModel, allocation: Allocation, blocks: list[list[str]], prompt: str
) -> Generator[Block, None, None]:
    """In order. Few are under way at once, so that results never pile up behind a slow block."""
    actor = ray.remote(num_cpus=allocation.threads, max_restarts=_RETRIES, max_task_retries=_RETRIES)(Worker)
    workers, pending = [actor.remote(model) for _ in blocks[: allocation.replicas]], deque[Any]()
    try:
        for number, block in enumerate(blocks):
            pending.append(workers[number % len(workers)].embed.remote(block, prompt))
            if len(pending) >= _QUEUED_FOR_EACH * len(workers):
                yield ray.get(pending.popleft())
        yield from map(ray.get, pending)
    except ray.exceptions.RayError as error:
        raise InfoptError(f"A worker failed: {str(error).strip().splitlines()[-1]}") from error
