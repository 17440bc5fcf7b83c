"""Loads a source model with its tokenizer and generation settings, from the Hub, a folder or memory."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor
from transformers import AutoModelForCausalLM

from infopt.artifact.manifest import Source
from infopt.artifact.text_files import TextFiles
from infopt.capture.encoded import Encoded
from infopt.capture.sources.adapters import Adapter, is_adapter, is_peft_model, merged
from infopt.capture.sources.causal import weightless_model
from infopt.capture.sources.checkpoint import Checkpoint, folder_or_hub_id, require_whole
from infopt.capture.sources.encoders import EncoderSetup, encoder_setup, with_tokenizer
from infopt.capture.sources.generation import generation_defaults, speech_tokens
from infopt.capture.sources.gguf import GgufCheckpoint
from infopt.capture.sources.quantized import QuantizedCheckpoint
from infopt.capture.sources.tokenizer import load_tokenizer, own_tokenizer, text_files
from infopt.capture.sources.towers import copy_without_towers, without_towers
from infopt.capture.sources.wrappers import text_config, text_model, text_weights, wrapper_class
from infopt.capture.traits import (
    encoder_decoder_class,
    hears_speech,
    is_encoder_family,
    refuse_by_trait,
    refuse_other_heads,
    require_causal_class,
    saved_as,
)
from infopt.errors import UnsupportedModelError, UsageError, first_line
from infopt.ir import FloatWeight, Program
from infopt.ir.weights import raw_bytes
from infopt.support.files import is_gguf, user_path
from infopt.support.hashing import content_key

_log = logging.getLogger("infopt")

_HASHED_TOGETHER = 2**18
_TEXT_ONLY = "This %s model is multimodal. Only its text model (%s) is compiled, so it takes no images or audio."


@dataclass(frozen=True)
class Loaded:
    model: Any
    source: Source
    text: TextFiles
    generation: dict[str, Any]
    encoder: EncoderSetup | None = None
    text_limit: int | None = None
    """For an encoder-decoder, the most tokens in a source by its tokenizer."""

    @property
    def has_two_halves(self) -> bool:
        return not self.encoder and self.model.can_generate() and bool(encoder_decoder_class(self.model.config))


@dataclass(frozen=True)
class Adapted:
    base: Any
    """A checkpoint, or a model in memory."""
    adapter: Adapter

    @property
    def config(self) -> Any:
        return self.base.config


def find_source(
    source: Any, revision: str | None = None, trust_remote_code: bool = False, adapter: Adapter | None = None
) -> Any:
    """A `Checkpoint` or a model in memory, either of which may be `Adapted`. Of a wrapper, it gives the text model."""
    if isinstance(source, str | Path) and not is_gguf(source) and is_adapter(source, revision):
        if adapter:
            raise UsageError(f"{source} is an adapter too. Give one adapter, and its base model.")
        adapter = Adapter.find(source, revision)
        source = adapter.base
        revision = None if Path(source).exists() else adapter.config.revision
    elif is_peft_model(source):
        source = merged(source)
    found = _find_model(source, revision, trust_remote_code)
    if adapter is None:
        return found
    if isinstance(found, Checkpoint) and (found.wrapper is not None or found.has_encoder):
        kind = "a model with an encoder" if found.has_encoder else "a multimodal model"
        raise UnsupportedModelError(
            f"An adapter for {kind} is merged only in Python. Pass its PeftModel to infopt.optimize."
        )
    if isinstance(found, Checkpoint) and not hasattr(found.config, "auto_map"):
        adapter.attach(weightless_model(found.config, False))  # Refuses a misfit before any weights are fetched.
    adapter.warn_if_another_base(_origin(found)[0])
    return Adapted(found, adapter)


def _find_model(source: Any, revision: str | None, trust_remote_code: bool) -> Any:
    if isinstance(source, str | Path) and is_gguf(source):
        if revision is not None:
            raise UsageError(f"A revision is a branch, tag or commit on the Hub, and {source} is a file.")
        if not user_path(source).is_file():
            raise UsageError(f"There is no file {source}. To fetch one from the Hub, use `hf download REPO FILE`.")
        return GgufCheckpoint.open(user_path(source).absolute())  # In the Hub's cache, a link has the file's name.
    if isinstance(source, str | Path):
        checkpoint = Checkpoint.find(source, revision, trust_remote_code)
        is_quantized = getattr(checkpoint.config, "quantization_config", None)
        if is_quantized:
            return _text_checkpoint(QuantizedCheckpoint.of(checkpoint))
        encoder = encoder_setup(checkpoint.name, checkpoint.commit, checkpoint.config, saved_as(checkpoint.config))
        checkpoint = replace(checkpoint, encoder=encoder)
        return checkpoint if checkpoint.has_encoder else _text_checkpoint(checkpoint)
    if not isinstance(source, transformers.PreTrainedModel):
        raise UsageError(f"The source must be a Hub id, a folder or a transformers model, not {type(source).__name__}.")
    if wrapper_class(source.config) is None:
        return source
    refuse_by_trait(source.config)
    model = text_model(copy_without_towers(source))
    _log.warning(_TEXT_ONLY, source.config.model_type, model.config.model_type)
    return model


def load_source(found: Any, tokenizer: Any = None, trust_remote_code: bool = False) -> Loaded:
    """`found` is from `find_source`."""
    with _quiet():
        text, encoder = _text(found, tokenizer, trust_remote_code), _encoder(found)
        if encoder and text.tokenizer:
            encoder, text = with_tokenizer(encoder, text, _tokenizer(found, tokenizer, trust_remote_code))
    model, origin = load_model(found)
    loaded = Loaded(model, origin, text, {} if encoder else generation_defaults(model), encoder)
    if loaded.has_two_halves and hears_speech(model.config):
        return replace(loaded, text=replace(text, speech=speech_tokens(model)))
    if loaded.has_two_halves and text.tokenizer and not isinstance(found, Adapted):
        return replace(loaded, text_limit=_tokenizer(found, tokenizer, trust_remote_code).model_max_length)
    return loaded


def load_reference(found: Any, trust_remote_code: bool) -> Loaded:
    """As `load_source`, without the tokenizer unless it says what an encoder is given."""
    if _encoder(found):
        return load_source(found, None, trust_remote_code)
    return Loaded(*load_model(found), TextFiles(), {})


def _encoder(found: Any) -> EncoderSetup | None:
    if isinstance(found, Checkpoint | Adapted):
        return getattr(found, "encoder", None)
    if found.can_generate() and not is_encoder_family(found.config):
        return None
    return encoder_setup(*_origin(found), found.config, type(found).__name__)


def _tokenizer(found: Any, given: Any, trust_remote_code: bool) -> Any:
    """transformers' own object."""
    name, commit = _origin(found)
    if given is None or given == name:
        return load_tokenizer(name, trust_remote_code, commit)
    return load_tokenizer(folder_or_hub_id(given), trust_remote_code, None) if isinstance(given, str | Path) else given


def _text(found: Any, tokenizer: Any, trust_remote_code: bool) -> TextFiles:
    """A model in memory has a tokenizer only if it remembers where it came from. An adapter's own comes first."""
    if isinstance(found, Adapted):
        return _text(found.base, tokenizer or own_tokenizer(str(found.adapter.folder)), trust_remote_code)
    name, commit = _origin(found)
    if tokenizer is not None:
        return text_files(tokenizer, trust_remote_code, commit if tokenizer == name else None)
    if isinstance(found, GgufCheckpoint):
        return text_files(found.tokenizer(), False)
    try:
        return text_files(own_tokenizer(name), trust_remote_code, commit)
    except UsageError as error:
        if isinstance(found, Checkpoint):
            raise
        _log.warning("The compiled model will take token ids only. %s", error)
        return TextFiles()


def load_model(found: Any) -> tuple[Any, Source]:
    """`found` is from `find_source`."""
    found, adapter = (found.base, found.adapter) if isinstance(found, Adapted) else (found, None)
    with _quiet():
        model = _load_weights(found) if isinstance(found, Checkpoint) else found
    if adapter:
        model = merged(adapter.attach(model))
    name, commit = _origin(found)
    return model, Source(
        name=name,
        model_type=model.config.model_type,
        revision=commit,
        weights_digest=_weights_digest(model),
        adapter=adapter.name if adapter else None,
        adapter_revision=adapter.commit if adapter else None,
    )


def _origin(found: Any) -> tuple[str, str | None]:
    """A name and a commit. transformers does not keep the commit that a model in memory was loaded at."""
    return (found.name, found.commit) if isinstance(found, Checkpoint) else (folder_or_hub_id(found.name_or_path), None)


def _text_checkpoint(checkpoint: Checkpoint) -> Checkpoint:
    name, config = checkpoint.name, checkpoint.config
    refuse_by_trait(config)
    refuse_other_heads(name, config)
    has_own_code = checkpoint.trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if has_own_code or wrapper_class(config) is None:
        require_causal_class(name, config, checkpoint.trust_remote_code)
        return checkpoint
    text = text_config(config)
    _log.warning(_TEXT_ONLY, config.model_type, text.model_type)
    return replace(checkpoint, config=text, wrapper=config)


def _load_weights(checkpoint: Checkpoint) -> Any:
    if isinstance(checkpoint, GgufCheckpoint | QuantizedCheckpoint):
        return checkpoint.load()
    if checkpoint.encoder:
        model, missing = _from_pretrained(checkpoint.encoder.model_class(checkpoint.config), checkpoint)
        unused = {name for name in missing if name.startswith("pooler.")}  # A classifier's has the body's prefix.
        require_whole(checkpoint.name, missing - unused)
        for name in unused:
            model.get_parameter(name).data.zero_()  # Or the weights' digest would be random.
        return model
    if checkpoint.wrapper is None:
        model, missing = _from_pretrained(encoder_decoder_class(checkpoint.config) or AutoModelForCausalLM, checkpoint)
        require_whole(checkpoint.name, missing)
        return model
    # The wrapper's own class loads it, since that knows each layout that its weights' names have had.
    with without_towers(checkpoint.wrapper) as config:
        wrapper, missing = _from_pretrained(wrapper_class(config), checkpoint, config=config)
    require_whole(checkpoint.name, missing & text_weights(wrapper))
    return text_model(wrapper)


def _from_pretrained(model_class: Any, checkpoint: Checkpoint, **options: Any) -> tuple[Any, set[str]]:
    """The model, and the names of the weights that the checkpoint lacks."""
    options |= {"revision": checkpoint.commit, "trust_remote_code": checkpoint.trust_remote_code}
    options["adapter_kwargs"] = {"subfolder": "none"}  # Or transformers would load an adapter that lies beside them.
    try:
        model, report = model_class.from_pretrained(checkpoint.name, dtype="auto", output_loading_info=True, **options)
    except Exception as error:  # Each checkpoint format has errors of its own.
        raise UsageError(f"Cannot load the weights of {checkpoint.name}: {first_line(error)}") from error
    if scales := [key for key in report["unexpected_keys"] if ".weight_scale" in key]:
        raise UnsupportedModelError(
            f"Cannot compile {checkpoint.name}: it has {min(scales)}, so it is quantized, but its config has no "
            "quantization_config to say how. Start from its float checkpoint."
        )
    return model, set(report["missing_keys"])


def _weights_digest(model: Any) -> str:
    """A hash of the parameters' values in float32, so that it is the same for a model that was loaded wider."""

    def pieces(weight: Tensor) -> Iterable[memoryview | str]:
        if encoded := Encoded.of(weight):
            return [encoded.weight.digest]
        return (raw_bytes(piece.cpu().float()) for piece in weight.detach().flatten().split(_HASHED_TOGETHER))

    return content_key(piece for weight in model.parameters() for piece in pieces(weight))


def share_digest(program: Program, loaded: Loaded) -> None:
    """A weight that is a view of a whole parameter is identified by the source's digest, and is not hashed again."""
    places = {(x.data_ptr(), x.numel(), x.dtype): name for name, x in loaded.model.named_parameters()}
    for half in program.halves:
        for name, weight in half.weights.items():
            x = weight.tensor if isinstance(weight, FloatWeight) else None
            if x is not None and (place := places.get((x.data_ptr(), x.numel(), x.dtype))):
                digest = content_key([f"{loaded.source.weights_digest} {place} {x.stride()}"])
                half.weights[name] = FloatWeight(x, known_digest=digest)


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
