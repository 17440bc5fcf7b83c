"""What the commands for many requests share: their artifact, and the flags that send it to a Ray cluster."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

from infopt.artifact.folder import TOKENIZER
from infopt.artifact.manifest import Manifest
from infopt.cli import options
from infopt.cli.display import Bars
from infopt.compile.model_cache import ModelSpec
from infopt.errors import UsageError
from infopt.runtime.loading import parse_memory

if TYPE_CHECKING:
    from infopt.serve.ray import Allocation

Ray = Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Ray cluster. 'local' starts one here.")]
Replicas = Annotated[int | None, Option(min=1, help="With --ray, copies of the model. [default: one for each node]")]


def check_flags(context: Context) -> None:
    """Makes the checks that need no model."""
    given = context.params
    if given["replicas"] and not given["ray"]:
        raise UsageError("--replicas needs --ray. `--ray local` starts a cluster on this machine.")
    if given["threads"] is not None and given["threads"] < 1:
        raise UsageError(f"--threads must be 1 or more, not {given['threads']}.")
    if given.get("cache_memory") is not None:
        parse_memory(given["cache_memory"])


def artifact(context: Context) -> Path:
    spec = options.model_spec(context)
    if context.params["ray"]:  # These two flags are then about the workers, each of which makes its own build.
        spec = replace(spec, device="cpu", threads=None)
    return with_tokenizer(spec)


def with_tokenizer(spec: ModelSpec) -> Path:
    folder = spec.artifact(Bars())
    if TOKENIZER not in Manifest.read(folder).files:
        raise UsageError(f"{spec.model} has no tokenizer, so it cannot answer in text.")
    return folder


def send_to_cluster(folder: Path, context: Context, stack: ExitStack) -> tuple[Any, "Allocation"]:
    from infopt.serve import ray as cluster

    given = context.params
    allocation = stack.enter_context(
        cluster.connect(given["ray"], given["replicas"], given["threads"], given["device"])
    )
    from infopt.serve.ray.remote_model import RemoteModel

    settings: dict[str, Any] = {"draft": None} | options.load_options(context) | {"threads": allocation.threads}
    return RemoteModel(folder, **settings), allocation
