"""Answers a job's rows on Ray Data. Only this process writes the output, so a retried block duplicates no row."""

import logging
import math
from collections.abc import Generator
from typing import Any

import ray
import ray.data

from infopt.errors import InfoptError
from infopt.serve.bulk.answers import answer
from infopt.serve.bulk.rows import JobSettings, Row
from infopt.serve.ray import Allocation
from infopt.serve.ray.remote_model import RemoteModel

_BLOCK_ROWS = 128
"""Adjacent rows go to one worker, which caches their shared prefix. A kill loses only the blocks in progress."""


class Worker:
    def __init__(self, model: RemoteModel, settings: JobSettings) -> None:
        self._engine, self._settings = model.load().engine, settings

    def __call__(self, block: dict[str, Any]) -> dict[str, list[str]]:
        columns = zip(block["line"], block["key"], block["text"], strict=True)
        rows = [Row(int(line), str(key), text.decode(errors="surrogateescape")) for line, key, text in columns]
        return {"output": list(answer(self._engine, rows, self._settings))}


def answer_on_ray(
    model: RemoteModel, allocation: Allocation, rows: list[Row], settings: JobSettings
) -> Generator[str, None, None]:
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    items = [{"line": row.line, "key": row.key, "text": row.text.encode(errors="surrogateescape")} for row in rows]
    blocks = min(max(math.ceil(len(rows) / _BLOCK_ROWS), allocation.replicas), len(rows))
    answers = ray.data.from_items(items, override_num_blocks=blocks).map_batches(
        Worker,
        batch_size=math.ceil(len(rows) / blocks) if allocation.gpus else None,  # Ray insists on one for a GPU.
        fn_constructor_args=(model, settings),
        compute=ray.data.ActorPoolStrategy(size=min(allocation.replicas, blocks), max_tasks_in_flight_per_actor=1),
        num_cpus=allocation.threads,
        num_gpus=allocation.gpus,
    )
    try:
        for block in answers.iter_batches(batch_size=None, prefetch_batches=0):
            yield from map(str, block["output"])
    except ray.exceptions.RayError as error:
        raise InfoptError(f"A worker failed: {str(error).strip().splitlines()[-1]}") from error
