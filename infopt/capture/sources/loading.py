"""Loads a source model with its tokenizer and generation settings, from the Hub, a folder or memory."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from infopt.artifact.manifest import Source
from infopt.artifact.text_files import TextFiles
from infopt.capture.sources.checkpoint import Checkpoint, folder_or_hub_id
from infopt.capture.sources.generation import generation_defaults
from infopt.capture.traits import require_language_model
from infopt.errors import UsageError, first_line
from infopt.ir.weights import raw_bytes
from infopt.support.hashing import content_key

_log = logging.getLogger("infopt")

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json")
_HASHED_TOGETHER = 2**18


@dataclass(frozen=True)
class Loaded:
    model: Any
    source: Source
    text: TextFiles
    generation: dict[str, Any]


def find_source(source: Any, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    """The `Checkpoint` that a Hub id or a folder names, or a model in memory as it is."""
    if isinstance(source, str | Path):
        checkpoint = Checkpoint.find(source, revision, trust_remote_code)
        require_language_model(checkpoint.name, checkpoint.config, trust_remote_code)
        return checkpoint
    if not isinstance(source, transformers.PreTrainedModel):
        raise UsageError(f"The source must be a Hub id, a folder or a transformers model, not {type(source).__name__}.")
    return source


def load_source(found: Any, tokenizer: Any = None, trust_remote_code: bool = False) -> Loaded:
    """`found` is from `find_source`. A model in memory has a tokenizer only if it remembers where it came from."""
    name, commit = _origin(found)
    with _quiet():
        if tokenizer is not None:
            text = text_files(tokenizer, trust_remote_code, commit if tokenizer == name else None)
        else:
            try:
                text = text_files(_own_tokenizer(name), trust_remote_code, commit)
            except UsageError as error:
                if isinstance(found, Checkpoint):
                    raise
                _log.warning("The compiled model will take token ids only. %s", error)
                text = TextFiles()
    model, origin = load_model(found)
    return Loaded(model, origin, text, generation_defaults(model))


def load_model(found: Any) -> tuple[Any, Source]:
    """`found` is from `find_source`."""
    with _quiet():
        model = _load_weights(found) if isinstance(found, Checkpoint) else found
    name, commit = _origin(found)
    digest = _weights_digest(model)
    return model, Source(name=name, model_type=model.config.model_type, revision=commit, weights_digest=digest)


def text_files(tokenizer: Any, trust_remote_code: bool, revision: str | None = None) -> TextFiles:
    if tokenizer is None:
        return TextFiles()
    if isinstance(tokenizer, str | Path):
        name = folder_or_hub_id(tokenizer)
        try:
            tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)
        except Exception as error:  # Tokenizer files fail to parse in many ways.
            raise UsageError(f"Cannot load the tokenizer of {name}: {first_line(error)}") from error
    if getattr(tokenizer, "backend_tokenizer", None) is None:
        raise UsageError(f"{type(tokenizer).__name__} is not a transformers tokenizer that has a tokenizer.json.")
    template = tokenizer.chat_template
    special = {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    default = template.get("default") if isinstance(template, dict) else template
    return TextFiles(tokenizer.backend_tokenizer.to_str(), default, special)


def _origin(found: Any) -> tuple[str, str | None]:
    """A name and a commit. transformers does not keep the commit that a model in memory was loaded at."""
    return (found.name, found.commit) if isinstance(found, Checkpoint) else (folder_or_hub_id(found.name_or_path), None)


def _load_weights(checkpoint: Checkpoint) -> Any:
    name, trust = checkpoint.name, checkpoint.trust_remote_code
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            name, revision=checkpoint.commit, dtype="auto", trust_remote_code=trust, output_loading_info=True
        )
    except Exception as error:  # Each checkpoint format has errors of its own.
        raise UsageError(f"Cannot load the weights of {name}: {first_line(error)}") from error
    if missing := sorted(report["missing_keys"]):
        raise UsageError(f"The checkpoint {name} lacks {len(missing)} weights of its model, such as {missing[0]}.")
    return model


def _weights_digest(model: Any) -> str:
    """A hash of the parameters' values in float32, so that it is the same for a model that was loaded wider."""
    pieces = (piece for weight in model.parameters() for piece in weight.detach().flatten().split(_HASHED_TOGETHER))
    return content_key(raw_bytes(piece.cpu().float()) for piece in pieces)


def _own_tokenizer(name: str) -> str | None:
    """Where to load it from. Given a folder with no tokenizer files, transformers would make up an empty one."""
    is_bare = not name or (Path(name).is_dir() and not any((Path(name) / file).is_file() for file in _TOKENIZER_FILES))
    return None if is_bare else name


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide transformers' bar for reading weights, which takes a moment. The Hub's download bars stay."""
    previous = transformers.logging.set_tqdm_hook(
        lambda make, args, options: make(*args, **options | {"disable": True})
    )
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(previous)
