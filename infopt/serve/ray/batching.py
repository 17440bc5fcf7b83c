"""Answers a job's rows on Ray Data. Only this process writes the output, so a retried block doubles no row."""

import logging
import math
from collections.abc import Generator
from typing import Any

import ray
import ray.data

from infopt.errors import InfoptError
from infopt.serve.bulk.answers import answer
from infopt.serve.bulk.rows import Row, Settings
from infopt.serve.ray import Layout
from infopt.serve.ray.shipment import Shipment

_BLOCK_ROWS = 128
"""Neighbours go to one worker, which keeps their shared prefix. A kill loses the blocks that are being worked on."""


class Worker:
    def __init__(self, shipment: Shipment, settings: Settings) -> None:
        self._engine, self._settings = shipment.load().engine, settings

    def __call__(self, block: dict[str, Any]) -> dict[str, list[str]]:
        columns = zip(block["line"], block["key"], block["text"], strict=True)
        rows = [Row(int(line), str(key), text.decode(errors="surrogateescape")) for line, key, text in columns]
        return {"output": list(answer(self._engine, rows, self._settings))}


def answer_on_ray(
    shipment: Shipment, layout: Layout, rows: list[Row], settings: Settings
) -> Generator[str, None, None]:
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    items = [{"line": row.line, "key": row.key, "text": row.text.encode(errors="surrogateescape")} for row in rows]
    blocks = min(max(math.ceil(len(rows) / _BLOCK_ROWS), layout.replicas), len(rows))
    answers = ray.data.from_items(items, override_num_blocks=blocks).map_batches(
        Worker,
        batch_size=math.ceil(len(rows) / blocks) if layout.gpus else None,  # Ray insists on one for a GPU.
        fn_constructor_args=(shipment, settings),
        compute=ray.data.ActorPoolStrategy(size=min(layout.replicas, blocks), max_tasks_in_flight_per_actor=1),
        num_cpus=layout.threads,
        num_gpus=layout.gpus,
    )
    try:
        for block in answers.iter_batches(batch_size=None, prefetch_batches=0):
            yield from map(str, block["output"])
    except ray.exceptions.RayError as error:
        raise InfoptError(f"A worker failed: {str(error).strip().splitlines()[-1]}") from error
