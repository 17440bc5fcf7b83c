"""Tells whether a source is an embedder or a cross-encoder, and reads what sentence-transformers saved with it."""

import json
import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import tokenizers
import transformers
from safetensors import SafetensorError
from tokenizers import normalizers
from torch import nn
from transformers.modeling_utils import load_state_dict

from infopt.artifact.encoder_text import EncoderText
from infopt.artifact.text_files import TextFiles
from infopt.capture.float_encoder import Ending, Normalize
from infopt.capture.sources.tokenizer import optional_file
from infopt.capture.traits import is_encoder_family
from infopt.errors import UnsupportedModelError, UsageError, first_line
from infopt.ir.ops.whole_texts import POOLINGS

_log = logging.getLogger("infopt")

_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
"""As older versions saved them, in the order in which their results are joined."""


@dataclass(frozen=True)
class EncoderSetup:
    ending: Ending | None
    """None for a cross-encoder, whose own class has its head."""
    text: EncoderText = field(default_factory=EncoderText)
    max_length: int | None = None
    lowercases: bool = False
    separator: int | None = None
    """As in a `Program`. Without one, the model is given no token types."""

    def model_class(self, config: Any) -> Any:
        if self.ending is None:
            return transformers.AutoModelForSequenceClassification
        return transformers.AutoModelForTextEncoding if config.is_encoder_decoder else transformers.AutoModel


def encoder_setup(name: str, commit: str | None, config: Any, saved_as: str) -> EncoderSetup | None:
    """None unless the model, whose class is `saved_as`, is an encoder. No weights of the model's own are read."""
    files = _Files(name, commit)
    try:
        return _setup(files, config, saved_as)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RuntimeError, SafetensorError) as error:
        raise UsageError(f"Cannot read the {files.last} of {name}: {first_line(error)}") from error


@dataclass
class _Files:
    name: str
    commit: str | None
    last: str = ""
    """That was asked for."""

    def path(self, *parts: str) -> str | None:
        self.last = "/".join(filter(None, parts))
        return optional_file(self.name, self.last, self.commit) if self.name else None

    def read(self, *parts: str, default: Any = None) -> Any:
        if not (path := self.path(*parts)) and default is None:
            raise FileNotFoundError("it is missing.")
        return json.loads(Path(path).read_bytes()) if path else default


def _setup(files: _Files, config: Any, saved_as: str) -> EncoderSetup | None:
    modules = [(each["type"].rpartition(".")[2], each["path"]) for each in files.read("modules.json", default=[])]
    kinds, is_encoder = [kind for kind, _ in modules], is_encoder_family(config)
    scores_pairs = saved_as.endswith("ForSequenceClassification") and (is_encoder or config.num_labels == 1)
    if not (is_encoder or scores_pairs or "Pooling" in kinds):
        return None
    ending, pools_prompt = None, True
    if kinds[:2] == ["Transformer", "Pooling"] and {"Dense", "Normalize"}.issuperset(kinds[2:]):
        poolings, pools_prompt = _poolings(files.read(modules[1][1], "config.json"))
        layers = [_dense(files, path) if kind == "Dense" else Normalize() for kind, path in modules[2:]]
        ending = Ending(poolings, pools_prompt, layers)
    elif kinds not in ([], ["Transformer"]):
        raise UnsupportedModelError(
            f"Cannot compile {files.name}: its modules are {', '.join(kinds)}. infopt takes a Transformer and a "
            "Pooling, and then any Dense and Normalize."
        )
    elif not scores_pairs:
        _log.warning("This encoder does not say how to pool, so a text's embedding is the mean over its tokens.")
        ending = Ending(["mean"], True, [])
    named = files.read("config_sentence_transformers.json", default={})
    prompts = {name: prompt or "" for name, prompt in (named.get("prompts") or {}).items()}
    text = EncoderText(prompts=prompts, default_prompt=named.get("default_prompt_name"), pools_prompt=pools_prompt)
    if text.default_prompt not in (None, *prompts):
        raise ValueError(f"its default prompt {text.default_prompt!r} is not among its prompts.")
    own = files.read("sentence_bert_config.json", default={})
    if "message" in own.get("modality_config", {}):
        raise UnsupportedModelError(f"Cannot compile {files.name}: it puts its texts through a chat template.")
    return EncoderSetup(ending, text, int(own.get("max_seq_length") or 0) or None, bool(own.get("do_lower_case")))


def _poolings(config: dict[str, Any]) -> tuple[list[Any], bool]:
    given = config.get("pooling_mode") or [kind for flag, kind in _POOLING_FLAGS.items() if config.get(flag)] or "mean"
    kinds = [given] if isinstance(given, str) else given
    if unknown := [kind for kind in kinds if kind not in POOLINGS]:
        raise ValueError(f"there is no pooling {unknown[0]!r}.")
    return kinds, config.get("include_prompt", True)


def _dense(files: _Files, folder: str) -> nn.Module:
    """An activation is only ever looked up in torch.nn, since importing what a file names would run code."""
    config = files.read(folder, "config.json")
    if config.get("use_residual") or config.get("module_input_name", "sentence_embedding") != "sentence_embedding":
        raise ValueError("only a plain layer on the pooled embedding is supported.")
    module, _, name = config.get("activation_function", "torch.nn.Tanh").rpartition(".")
    if not (module.startswith("torch.nn") and name in (*nn.modules.activation.__all__, "Identity")):
        raise ValueError(f"its activation {name} is not one of torch.nn's.")
    linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
    if not (path := files.path(folder, "model.safetensors") or files.path(folder, "pytorch_model.bin")):
        raise FileNotFoundError("it is missing, and so is model.safetensors.")
    tensors = load_state_dict(path)
    linear.load_state_dict({key.removeprefix("linear."): tensor for key, tensor in tensors.items()})
    return nn.Sequential(linear.requires_grad_(False), getattr(nn, name)())


def with_tokenizer(setup: EncoderSetup, files: TextFiles, tokenizer: Any) -> tuple[EncoderSetup, TextFiles]:
    """Both, completed by what the transformers tokenizer that `files` were made of does to a text."""
    assert files.tokenizer
    own = tokenizers.Tokenizer.from_str(files.tokenizer)
    if setup.lowercases:
        own.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [own.normalizer])])
    own.no_padding()
    pair = own.encode("a", "a")
    has_types = setup.ending is None and "token_type_ids" in tokenizer.model_input_names and 1 in pair.type_ids
    separator = pair.ids[pair.type_ids.index(1) - 1] if has_types else None
    text = setup.text.model_copy(update={"cuts_start": tokenizer.truncation_side == "left"})
    setup = replace(setup, text=text, max_length=setup.max_length or tokenizer.model_max_length, separator=separator)
    return setup, TextFiles(own.to_str(), None, files.special_tokens, None, text)
