"""Merges a LoRA adapter, or any other that PEFT can merge, into a model's weights, one layer at a time."""

import copy
import logging
import re
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import huggingface_hub
import torch
from torch import nn

from infopt.artifact.checksums import Checksum
from infopt.capture.encoded import Encoded
from infopt.capture.sources.checkpoint import folder_or_hub_id
from infopt.errors import UnsupportedModelError, UsageError, first_line
from infopt.ir.weights.spilling import spilled_half, spilled_tensor
from infopt.support.hashing import content_key

_log = logging.getLogger("infopt")

CONFIG = "adapter_config.json"
_FILES = [CONFIG, "adapter_model.*", "tokenizer*", "vocab.json", "merges.txt", "*tokens*.json", "chat_template.*"]
_MODEL_FILES = ("model.safetensors", "pytorch_model.bin")
_QUANTIZED_SUFFIXES = re.compile(r"([._-](i?q\d.*|b?f16|f32|fp8.*|awq|gptq.*|(unsloth-)?bnb-\dbit|gguf))+$")
_WRAPPINGS = ("", ".base_layer", ".token_adapter.base_layer")
"""What PEFT puts between a table's name and its weight's."""
_SPARE_COPIES = (".modules_to_save.weight", ".original_module.weight", ".trainable_tokens_delta")


@dataclass(frozen=True)
class Adapter:
    name: str
    """A Hub id, or a folder's absolute path."""
    commit: str | None
    folder: Path
    config: Any

    @classmethod
    def find(cls, source: str | Path, revision: str | None = None) -> Self:
        from peft import PeftConfig

        name, commit = folder_or_hub_id(source), None
        if not (folder := Path(name)).exists():
            try:
                huggingface_hub.hf_hub_download(name, CONFIG, revision=revision)
                fetched = huggingface_hub.snapshot_download(
                    name, revision=revision, allow_patterns=_FILES, ignore_patterns="*/*"
                )
            except Exception as error:  # The Hub client has errors for names, HTTP and its cache.
                raise UsageError(
                    f"The adapter '{name}' is not a folder, and could not be fetched from the Hub. "
                    "Check the name, your login and the network."
                ) from error
            folder, commit = Path(fetched), Path(fetched).name
        if not ((folder / CONFIG).is_file() and any(folder.glob("adapter_model.*"))):
            raise UsageError(f"{name} is not a PEFT adapter: it needs {CONFIG} and adapter_model.safetensors.")
        try:
            config = PeftConfig.from_pretrained(str(folder))
        except Exception as error:  # The config classes raise many kinds.
            raise UsageError(f"Cannot read the {CONFIG} of {name}: {first_line(error)}") from error
        _require_mergeable(config)
        return cls(name, commit, folder, config)

    @property
    def base(self) -> str:
        if not self.config.base_model_name_or_path:
            raise UsageError(f"The adapter {self.name} does not name its base model. Give that, with --adapter.")
        return self.config.base_model_name_or_path

    @property
    def digest(self) -> str:
        files = [self.folder / CONFIG, *sorted(self.folder.glob("adapter_model.*"))]
        return content_key(Checksum.of(path).sha256 for path in files)

    def tensors(self) -> dict[str, torch.Tensor]:
        from peft import load_peft_weights

        try:
            return load_peft_weights(str(self.folder), device="cpu")
        except Exception as error:  # Each file format has errors of its own.
            raise UsageError(f"Cannot load the weights of the adapter {self.name}: {first_line(error)}") from error

    def warn_if_another_base(self, base: str) -> None:
        """Models of one shape can be told apart by their names alone."""
        trained_on = self.config.base_model_name_or_path
        names = {_QUANTIZED_SUFFIXES.sub("", Path(each).name.lower()) for each in (trained_on, base) if each}
        if len(names) > 1:
            _log.warning(
                "The adapter %s was trained on %s. Make sure that %s is the same model.", self.name, trained_on, base
            )

    def attach(self, base: Any) -> Any:
        """A `PeftModel` that shares the weights of `base`, which may be weightless, and leaves it unchanged."""
        from peft import PeftModel

        model = _sharing(base)
        _make_room(model, self.tensors())
        try:
            with warnings.catch_warnings(action="ignore"):  # What matters among them is checked here.
                adapted = PeftModel(model, copy.deepcopy(self.config))
                report = adapted.load_adapter(str(self.folder), adapted.active_adapter, torch_device="cpu")
        except (ValueError, RuntimeError, LookupError, TypeError, AttributeError) as error:
            raise self.misfit(
                next((x for x in str(error).split("\n") if "mismatch" in x), first_line(error))
            ) from error
        # PEFT may save several copies of a table that it has wrapped, and reads only one.
        if unplaced := [key for key in report.unexpected_keys if not key.endswith(_SPARE_COPIES)]:
            raise self.misfit(f"the model has no place for {unplaced[0]}")
        if report.missing_keys:
            raise self.misfit(f"it lacks {report.missing_keys[0]}")
        return adapted

    def misfit(self, cause: str) -> UsageError:
        trained_on = self.config.base_model_name_or_path or "another model"
        return UsageError(
            f"The adapter {self.name} does not fit this model: {cause.strip().rstrip('.')}. It is for {trained_on}."
        )


def is_adapter(source: str | Path, revision: str | None = None) -> bool:
    """Whether a folder or a Hub id has an adapter, and no model's weights."""

    def has(file: str) -> bool:
        if Path(name).exists():
            return (Path(name) / file).is_file()
        try:
            cached = huggingface_hub.try_to_load_from_cache(name, file, revision=revision)
            return isinstance(cached, str) or (
                cached is None and huggingface_hub.file_exists(name, file, revision=revision)
            )
        except Exception:  # Any real fault is reported when the model is looked for.
            return False

    name = folder_or_hub_id(source)
    return has(CONFIG) and not any(has(f"{file}{index}") for file in _MODEL_FILES for index in ("", ".index.json"))


def is_peft_model(source: Any) -> bool:
    return "peft" in sys.modules and isinstance(source, sys.modules["peft"].PeftModel)


@torch.no_grad()
def merged(adapted: Any) -> Any:
    """The base of a `PeftModel`, which is left unchanged, with its active adapters. New weights are on disk."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    for name in adapted.active_adapters:
        _require_mergeable(adapted.peft_config[name])
    adapted = _sharing(adapted)
    layers = [each for each in adapted.modules() if isinstance(each, BaseTunerLayer)]
    for layer in (each for each in layers if not each.merged):
        base = layer.get_base_layer()
        before = dict(base.named_parameters(recurse=False))
        if any(not weight.is_floating_point() for weight in before.values()):
            raise UnsupportedModelError(
                "Cannot merge an adapter into a base that was loaded quantized. Load it in floats."
            )
        for name, weight in before.items():  # A copy, which also parts it from any weight that it is tied to.
            setattr(base, name, nn.Parameter(weight.to(torch.float32, copy=True), requires_grad=False))
        try:
            layer.float().merge(safe_merge=True)
        except (NotImplementedError, ValueError, RuntimeError) as error:
            raise UnsupportedModelError(f"Cannot merge this adapter: {first_line(error)}") from error
        for name, weight in before.items():
            spill = spilled_half if weight.element_size() < 4 else spilled_tensor
            setattr(base, name, nn.Parameter(spill(getattr(base, name).data.cpu()), requires_grad=False))
    with warnings.catch_warnings(action="ignore"):  # That its layers are merged already.
        return adapted.merge_and_unload()


def _require_mergeable(config: Any) -> None:
    if config.is_prompt_learning or config.is_adaption_prompt:
        raise UnsupportedModelError(f"A {config.peft_type.value} adapter changes no weights, so it cannot be merged.")


def _sharing(model: Any) -> Any:
    """A copy whose parameters can be replaced. Integers are widened, since merging needs floats."""

    def shared(weight: nn.Parameter) -> nn.Parameter:
        if encoded := Encoded.of(weight):
            return nn.Parameter(spilled_half(encoded.decode()), requires_grad=False)
        is_vector = weight.ndim == 1  # PEFT loads an adapter's biases over the model's own.
        return nn.Parameter(weight.data.clone() if is_vector else weight.data, requires_grad=False)

    return copy.deepcopy(model, {id(weight): shared(weight) for weight in model.parameters()})


def _make_room(model: Any, tensors: dict[str, torch.Tensor]) -> None:
    """For the whole embedding or head that an adapter may have, with added tokens. PEFT copies it over the model's."""
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    names = [name for name, module in model.named_modules() if any(module is each for each in tables)]
    endings = tuple(f".{name}{inner}.weight" for name in names for inner in _WRAPPINGS)
    if rows := {len(tensor) for key, tensor in tensors.items() if key.endswith(endings)}:
        for weight in {each.weight for each in tables}:
            weight.data = weight.data.clone(memory_format=torch.contiguous_format)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # For the new rows of a table that it does not have.
            model.resize_token_embeddings(max(rows), mean_resizing=False)
