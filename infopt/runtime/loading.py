"""Loads an artifact as a model: finds its build, opens an executor and creates the drafters."""

import os
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn, TypeVar

from pydantic import ByteSize, TypeAdapter, ValidationError

from infopt.artifact.folder import ENCODER, ENCODER_WEIGHTS, WEIGHTS, Artifact
from infopt.artifact.hub import artifact_folder
from infopt.artifact.tensors import map_tensors
from infopt.errors import UsageError
from infopt.ir.signature import Signature
from infopt.runtime.backend import Backend, choose_backend
from infopt.runtime.builds import Build, current_build
from infopt.runtime.decoding.text import Tokenizer
from infopt.runtime.encoding.encoder import Encoder, wrong_task
from infopt.runtime.encoding.executor import EncoderExecutor
from infopt.runtime.engine import Engine
from infopt.runtime.executor import Executor
from infopt.runtime.mapped_file import MappedFile
from infopt.runtime.model import Model
from infopt.runtime.speculation.drafter import Target, create_drafters
from infopt.support import installation
from infopt.support.cpus import choose_threads
from infopt.support.files import PathLike

MAX_ADAPTERS = 128
_FEWEST_ENTRIES = 32

_AnyExecutor = TypeVar("_AnyExecutor", Executor, EncoderExecutor)


def load(
    path: PathLike,
    *,
    threads: int | None = None,
    backend: str = "auto",
    device: str = "cpu",
    rebuild: bool = False,
    draft: PathLike | None = None,
    cache_memory: int | str | None = None,
    adapters: Mapping[str, PathLike] | None = None,
) -> Model:
    """Open an artifact.

    Args:
        path: Its folder, or as a string its Hub id. A build from the Hub is never run: one is made here instead.
        threads: The default is one for each physical core that the process may use, within any CPU quota.
        backend: "auto" is the one that the artifact was compiled for. Another is built now.
        device: "cpu" or "cuda". Any artifact runs on either, and is built for it now if need be.
        rebuild: Ignore the artifact's build and make a new one. A TVM build is native code, so use this for an
            artifact from someone you do not trust.
        draft: A smaller model's artifact, with the same vocabulary, to draft tokens. It runs on the same backend.
        cache_memory: The most that the key-value cache and any recurrent state hold for all requests and kept
            prefixes, in bytes or like "4GiB". The default is 1 GiB, or one whole context if that is more. On a GPU it
            is a share of the memory that is free. Less than a whole context shortens the context.
        adapters: By name, the folders or Hub ids of LoRA adapters. `generate(adapter=NAME)` then uses one.
    """
    memory = None if cache_memory is None else parse_memory(cache_memory)
    artifact = Artifact.open(artifact_folder(path))
    smaller = None if draft is None else Artifact.open(artifact_folder(draft))
    if smaller:
        _require_same_vocabulary(artifact, smaller)
        _require_same_sources(artifact, smaller)
    count = choose_threads(threads)
    chosen = choose_backend(artifact.manifest.backend if backend == "auto" else backend, device)
    return open_model(artifact, chosen, count, rebuild, smaller, memory, adapters)


def open_model(
    artifact: Artifact,
    backend: Backend,
    threads: int,
    rebuild: bool = False,
    draft: Artifact | None = None,
    cache_memory: int | None = None,
    adapters: Mapping[str, PathLike] | None = None,
) -> Model:
    if artifact.manifest.signature.is_encoder:
        if draft or adapters:
            raise UsageError(f"Drafts and adapters are for models that generate, and {artifact.folder} is an encoder.")
        build = current_build(artifact, backend, rebuild)
        parts = build.folder, artifact.manifest.signature, artifact.folder / WEIGHTS, threads
        return Model(Encoder(artifact, build, _opened(build.backend, build.backend.open_encoder, *parts)), threads)
    if adapters and artifact.manifest.signature.encoder:
        raise UsageError("An encoder-decoder takes no unmerged adapters. Pass a PeftModel to infopt.optimize instead.")
    build = (
        _adapted_build(artifact, backend, adapters, rebuild) if adapters else current_build(artifact, backend, rebuild)
    )
    executor = _open_executor(artifact, build, threads)
    least = _FEWEST_ENTRIES * executor.entry_bytes + executor.fixed_bytes
    if cache_memory is not None and cache_memory < least:
        raise UsageError(f"cache_memory must be at least {least:,} bytes, for {_FEWEST_ENTRIES} tokens of this model.")
    draft_executor = _open_executor(draft, current_build(draft, backend, rebuild), threads) if draft else None
    drafters = create_drafters(Target(artifact, executor, draft_executor))
    return Model(Engine(artifact, build, executor, drafters, cache_memory, [*(adapters or ())]), threads)


def model_to_save(artifact: Artifact, backend: Backend, threads: int) -> Model:
    """For a build that was made for another machine."""
    build = Build(folder=current_build(artifact, backend).folder, backend=backend)
    return Model(Engine(artifact, build, _Absent(artifact.manifest.signature, 0)), threads)


class _Absent(Executor):
    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise UsageError("A model that was compiled with arch= can only be saved. Then load it with device='cuda'.")

    _run = _move = _truncate = _copy = _read = _refuse


def parse_memory(size: int | str) -> int:
    try:
        return int(TypeAdapter(ByteSize).validate_python(size))
    except ValidationError:
        raise UsageError(f"cache_memory must be a number of bytes or a size like '4GiB', not {size!r}.") from None


def _adapted_build(artifact: Artifact, backend: Backend, adapters: Mapping[str, PathLike], rebuild: bool) -> Build:
    pairs = adapters.items() if isinstance(adapters, Mapping) else ()
    if not (pairs and all(isinstance(name, str) and isinstance(path, str | os.PathLike) for name, path in pairs)):
        raise UsageError("adapters must map names to folders or Hub ids, like {'sql': 'my-lora'}.")
    if len(adapters) > MAX_ADAPTERS:
        raise UsageError(f"There are {len(adapters)} adapters, and the limit is {MAX_ADAPTERS}.")
    if "expert_rows" in backend.missing_ops:  # It picks each token's adapter.
        raise UsageError(
            f"The backend '{backend.name}' runs no unmerged adapters on {backend.device.upper()}. Use the backend "
            "'tvm', or merge one with `infopt compile MODEL --adapter`."
        )
    if installation.IS_BUNDLE or find_spec("peft") is None:
        raise UsageError("Adapters need a full install of infopt, with torch and peft.")
    from infopt.compile.adapting import adapted_build

    return adapted_build(artifact, backend, adapters.values(), rebuild)


def _open_executor(artifact: Artifact, build: Build, threads: int) -> Executor:
    backend, signature = build.backend, artifact.manifest.signature
    if signature.is_encoder:
        raise wrong_task(signature.task, "generate")
    executor = _opened(backend, backend.open, build.folder, signature, artifact.folder / WEIGHTS, threads)
    if signature.encoder and executor.static:
        parts = build.folder / ENCODER, signature.encoder, artifact.folder / ENCODER_WEIGHTS, threads
        executor.static.encode = _opened(backend, backend.open_encoder, *parts).static_states
    return executor


def _opened(
    backend: Backend,
    open_build: Callable[..., _AnyExecutor],
    folder: Path,
    signature: Signature,
    weights: Path,
    threads: int,
) -> _AnyExecutor:
    mapped_files = [MappedFile(path) for path in backend.mapped_files(folder, weights)]
    executor = open_build(folder, signature, map_tensors(weights), threads)
    executor.mapped_files = mapped_files
    return executor


def _require_same_sources(main: Artifact, draft: Artifact) -> None:
    ours, theirs = main.manifest.signature.encoder, draft.manifest.signature.encoder
    fits = ours and theirs and ours.frame_width == theirs.frame_width and ours.max_context <= theirs.max_context
    if (ours or theirs) and not fits:
        raise UsageError(
            f"{draft.folder} cannot draft for {main.folder}. If either is an encoder-decoder, both must be, and the "
            "draft's encoder must take all that the model's does."
        )


def _require_same_vocabulary(main: Artifact, draft: Artifact) -> None:
    """By the tokenizers where both have one, since embedding tables are often padded to different sizes."""
    refusal = f"{draft.folder} cannot draft for {main.folder}, since its vocabulary is another"
    texts = main.text_files, draft.text_files
    if all(text.tokenizer for text in texts):
        ours, theirs = (Tokenizer(text).vocabulary() for text in texts)
        if differing := ours.items() ^ theirs.items():
            piece = min(differing, key=lambda item: item[::-1])[0]
            ids = [f"token {each[piece]}" if piece in each else "missing" for each in (theirs, ours)]
            raise UsageError(f"{refusal}: {piece!r} is {ids[0]} in the draft and {ids[1]} in the model.")
    elif len({*(sizes := [each.manifest.signature.vocabulary for each in (draft, main)])}) > 1:
        raise UsageError(f"{refusal}: it has {sizes[0]:,} tokens, and the model has {sizes[1]:,}.")
