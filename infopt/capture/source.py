"""Loads a source model with its tokenizer and generation settings, from the Hub, a folder or memory."""

import difflib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers
from huggingface_hub.errors import CacheNotFound, GatedRepoError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from infopt.artifact.manifest import Source
from infopt.capture.generation import generation_defaults
from infopt.capture.twin import refuse_by_trait
from infopt.errors import UnsupportedModelError, UsageError, first_line
from infopt.files import user_path
from infopt.runtime.text import TextFiles

_log = logging.getLogger("infopt")

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json")


@dataclass(frozen=True)
class Loaded:
    model: Any
    source: Source
    text: TextFiles
    generation: dict[str, Any]


def load_source(source: Any, tokenizer: Any = None, trust_remote_code: bool = False) -> Loaded:
    """A model in memory brings no tokenizer of its own, unless it remembers where it was loaded from."""
    with _quiet():
        if isinstance(source, transformers.PreTrainedModel):
            model, name = source, source.name_or_path
        elif isinstance(source, str | Path):
            name = str(user_path(source))
            model = _load_model(name, trust_remote_code)
        else:
            raise UsageError(
                f"The source must be a Hub id, a folder or a transformers model, not {type(source).__name__}."
            )
        try:
            text = text_files(_own_tokenizer(name) if tokenizer is None else tokenizer, trust_remote_code)
        except UsageError as error:
            if tokenizer is not None or model is not source:
                raise
            _log.warning("The compiled model will take token ids only. %s", error)
            text = TextFiles()
    place = str(Path(name).resolve()) if name and Path(name).is_dir() else name
    revision = getattr(model.config, "_commit_hash", None)
    origin = Source(name=place, model_type=model.config.model_type, revision=revision)
    return Loaded(model, origin, text, generation_defaults(model))


def text_files(tokenizer: Any, trust_remote_code: bool) -> TextFiles:
    if tokenizer is None:
        return TextFiles()
    if isinstance(tokenizer, str | Path):
        try:
            tokenizer = AutoTokenizer.from_pretrained(tokenizer, trust_remote_code=trust_remote_code)
        except Exception as error:  # Tokenizer files fail to parse in many ways.
            raise UsageError(f"Cannot load the tokenizer of {tokenizer}: {first_line(error)}") from error
    if getattr(tokenizer, "backend_tokenizer", None) is None:
        raise UsageError(f"{type(tokenizer).__name__} is not a transformers tokenizer that has a tokenizer.json.")
    template = tokenizer.chat_template
    special = {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    default = template.get("default") if isinstance(template, dict) else template
    return TextFiles(tokenizer.backend_tokenizer.to_str(), default, special)


def _load_model(name: str, trust_remote_code: bool) -> Any:
    load_config(name, trust_remote_code)
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            name, dtype="auto", trust_remote_code=trust_remote_code, output_loading_info=True
        )
    except Exception as error:  # Each checkpoint format has errors of its own.
        raise UsageError(f"Cannot load the weights of {name}: {first_line(error)}") from error
    if missing := sorted(report["missing_keys"]):
        raise UsageError(f"The checkpoint {name} lacks {len(missing)} weights of its model, such as {missing[0]}.")
    return model


def load_config(name: str, trust_remote_code: bool) -> Any:
    """Refuses what the config shows to be unsupported."""
    config = _read_config(name, trust_remote_code)
    refuse_by_trait(config)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not trust_remote_code:
        raise UnsupportedModelError(
            f"Cannot compile {name}: a {config.model_type} model is not a causal language model."
        )
    return config


def _read_config(name: str, trust_remote_code: bool) -> Any:
    if Path(name).exists() and not (Path(name) / "config.json").is_file():
        raise UsageError(f"{name} is not a model's folder: it has no config.json.")
    try:
        return AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:  # The Hub client and the config classes each have many.
        if "trust_remote_code" in str(error):
            raise UsageError(f"{name} comes with code of its own. To run it, pass --trust-remote-code.") from error
        if isinstance(error.__cause__, GatedRepoError):
            raise UsageError(f"{name} is gated. Accept its terms on the Hub, then run `hf auth login`.") from error
        if Path(name).is_dir() or not isinstance(error, OSError):
            raise UsageError(f"Cannot read the config of {name}: {first_line(error)}") from error
        nearest = difflib.get_close_matches(name, _models_at_hand(name), n=1)
        hint = f"Did you mean '{nearest[0]}'?" if nearest else "Check the name, your login and the network."
        raise UsageError(f"'{name}' is not a folder, and could not be fetched from the Hub. {hint}") from error


def _models_at_hand(name: str) -> list[str]:
    folders = [str(config.parent) for config in Path(name).parent.glob("*/config.json")]
    try:
        return folders + [repo.repo_id for repo in huggingface_hub.scan_cache_dir().repos if repo.repo_id != name]
    except CacheNotFound:
        return folders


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
