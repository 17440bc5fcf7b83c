"""Runs a model on a Ray cluster. Ray is imported only once `connect` has set its environment."""

import importlib
import logging
import math
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any
from unittest import mock

from infopt.errors import UsageError, first_line
from infopt.support.cpus import usable_cpus

_log = logging.getLogger("infopt")

LOCAL = "local"


@dataclass(frozen=True)
class Allocation:
    replicas: int
    threads: int
    gpus: int
    """For each replica."""
    is_local: bool


@contextmanager
def connect(address: str, replicas: int | None, threads: int | None, device: str) -> Iterator[Allocation]:
    """By default each node gets one replica, with as many threads as the smallest node has CPUs."""
    if find_spec("ray") is None:
        raise UsageError("--ray needs Ray. Run `pip install '.[ray]'` in infopt's folder.")
    try:
        ray = _start_local() if address == LOCAL else _join(address)
    except (OSError, ValueError, RuntimeError) as error:
        raise UsageError(f"Cannot use the Ray cluster '{address}': {first_line(error)}") from error
    try:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        yield _allocate(nodes, replicas, threads, gpus=int(device == "cuda"), is_local=address == LOCAL)
    finally:
        ray.shutdown()


def _join(address: str) -> Any:
    ray = importlib.import_module("ray")
    ray.init(address, logging_level=logging.WARNING)
    return ray


def _start_local() -> Any:
    """On loopback, behind a token that only this process and its children know, and reporting to nobody."""
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # On any system, this keeps Ray's servers on loopback.
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
    )
    ray = importlib.import_module("ray")
    # Even with reporting and the dashboard off, Ray's API server asks the clouds' metadata services where it is.
    # Nothing here needs that process, and there is no option to leave it out.
    with mock.patch("ray._private.node.Node.start_api_server"):
        ray.init(LOCAL, num_cpus=usable_cpus(), include_dashboard=False, logging_level=logging.WARNING)
    return ray


def _allocate(
    nodes: list[dict[str, float]], replicas: int | None, threads: int | None, gpus: int, is_local: bool
) -> Allocation:
    nodes = [node for node in nodes if node.get("CPU", 0) >= 1 and node.get("GPU", 0) >= gpus]
    replicas = replicas or max(len(nodes), 1)
    smallest = int(min((node["CPU"] for node in nodes), default=1))
    threads = threads or max(smallest // math.ceil(replicas / max(len(nodes), 1)), 1)
    room = int(sum(min(node["CPU"] // threads, node["GPU"] if gpus else math.inf) for node in nodes))
    if room < replicas:
        shortage = f"The cluster has room for {room} of {replicas} replicas with {threads} threads each"
        if is_local:
            raise UsageError(f"{shortage}. Lower --replicas or --threads.")
        _log.warning("%s, so this waits until it grows.", shortage)
    return Allocation(replicas, threads, gpus, is_local)
