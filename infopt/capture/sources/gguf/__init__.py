"""A GGUF file as a source: its `header` gives a `config` and a `tokenizer`, and its `blocks` give the weights."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import gguf
import numpy as np
from transformers import GenerationConfig

from infopt.capture.sources.assembly import assemble
from infopt.capture.sources.causal import weightless_model
from infopt.capture.sources.checkpoint import Checkpoint
from infopt.errors import UnsupportedModelError, UsageError
from infopt.ir import FloatWeight, Weight
from infopt.ir.weights.spilling import spilled, spilled_half

from .blocks import FLOATS, INTEGERS, read_rows, require_readable
from .config import architecture_of, read_config
from .header import Header, StoredTensor, parts_of
from .tokenizer import read_tokenizer, stop_tokens

_log = logging.getLogger("infopt")

_ROPE_FACTORS = "rope_freqs.weight"
"""Divides the rotary frequencies. That is how a file has Llama 3's scaling."""
_EXPERTS = {
    "experts.gate_up_proj": ["ffn_gate_exps", "ffn_up_exps"],
    "experts.down_proj": ["ffn_down_exps"],
    "router.weight": ["ffn_gate_inp"],
}
"""By the ends of transformers' names, where the `gguf` package has none."""


@dataclass(frozen=True)
class GgufCheckpoint(Checkpoint):
    header: Header = field(kw_only=True, repr=False)

    @classmethod
    def open(cls, path: Path) -> Self:
        header, name = Header.read(path), str(parts_of(path)[0])
        config = read_config(header, name)
        for item in header.tensors.items():
            require_readable(*item)
        return cls(name, None, config, False, header=header)

    @property
    def is_quantized(self) -> bool:
        return any(tensor.kind.name not in FLOATS for tensor in self.header.tensors.values())

    def tokenizer(self) -> Any:
        return read_tokenizer(self.header.metadata, self.name)

    def load(self) -> Any:
        model = weightless_model(self.config, False).eval()
        names = self._stored_names(model)
        if widened := {x.kind.name for x in self.header.tensors.values()} - {*FLOATS, *INTEGERS}:
            _log.warning(
                "There are no kernels for %s, so those weights are widened to floats.", ", ".join(sorted(widened))
            )
        assemble(model, self._weights(names), self.name)
        if factors := self.header.tensors.get(_ROPE_FACTORS):
            for name, frequencies in model.named_buffers():
                if name.endswith("inv_freq"):
                    frequencies /= read_rows(factors.kind, factors.rows).dense()[0]
        model.generation_config = GenerationConfig(eos_token_id=stop_tokens(self.header.metadata) or None)
        return model

    def _stored_names(self, model: Any) -> dict[str, list[str]]:
        """The file's tensors for each parameter."""
        name = architecture_of(self.header, self.name)[0]
        known = next(number for number, own in gguf.MODEL_ARCH_NAMES.items() if own == name)
        table, names = gguf.get_tensor_name_map(known, self.config.num_hidden_layers), {}
        for name, _ in model.named_parameters():
            parts = name.split(".")
            if stems := _EXPERTS.get(".".join(parts[-2:])):
                names[name] = [f"blk.{parts[2]}.{stem}.weight" for stem in stems]
            else:
                names[name] = [table.get_name(name, (".weight", ".bias")) or name]
        wanted = {each for own in names.values() for each in own}
        if extra := self.header.tensors.keys() - wanted - {_ROPE_FACTORS}:
            raise UnsupportedModelError(
                f"Cannot compile {self.name}: its tensor {min(extra)!r} is not supported. "
                "Compile the checkpoint that it was made from."
            )
        if missing := wanted - self.header.tensors.keys():
            raise UsageError(f"{self.name} lacks {len(missing)} tensors of its model, such as {min(missing)}.")
        return names

    def _weights(self, names: dict[str, list[str]]) -> Iterator[tuple[str, Weight]]:
        architecture = architecture_of(self.header, self.name)[1]
        for name, own in names.items():
            tensor = self._joined(own)
            is_turned = architecture.pairs_neighbours and own[0].split(".")[-2] in ("attn_q", "attn_k")
            if len(tensor.shape) == 1:
                vector = read_rows(tensor.kind, tensor.rows).dense()[0]
                vector = vector - architecture.norm_shift if "norm" in own[0] else vector
                yield name, FloatWeight(vector[self._halves(len(vector))] if is_turned else vector)
                continue
            rows = tensor.rows[self._halves(len(tensor.rows))] if is_turned else tensor.rows
            weight = read_rows(tensor.kind, rows)
            if isinstance(weight, FloatWeight) and tensor.kind.name not in FLOATS:
                weight = FloatWeight(spilled_half(weight.tensor))
            elif isinstance(weight, FloatWeight) and (is_turned or len(own) > 1):
                weight = spilled(weight)
            yield name, weight

    def _joined(self, names: list[str]) -> StoredTensor:
        """Stacks of experts are joined expert by expert."""
        first, *others = parts = [self.header.tensors[name] for name in names]
        if not others:
            return first
        if any((each.kind, each.shape) != (first.kind, first.shape) for each in others):
            raise UnsupportedModelError(f"Cannot compile {self.name}: {' and '.join(names)} differ in type or shape.")
        rows = np.concatenate([each.rows.reshape(*each.shape[:-1], -1) for each in parts], -2)
        return StoredTensor(first.kind, (*rows.shape[:-1], first.shape[-1]), rows.reshape(-1, rows.shape[-1]))

    def _halves(self, count: int) -> Any:
        """The order that takes each head from pairs of neighbours to two halves."""
        if count % self.config.head_dim or self.config.head_dim % 2:
            raise UsageError(f"{self.name} is damaged: its queries and keys are not whole heads.")
        return np.arange(count).reshape(-1, self.config.head_dim // 2, 2).swapaxes(1, 2).flatten()
