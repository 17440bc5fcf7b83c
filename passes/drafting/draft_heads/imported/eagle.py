"""EAGLE-3 (Li et al., 2025): one Llama layer, which attends to the next token's embedding beside the model's features.

The features are a projection of the residual stream at three depths. For a draft, the layer's own output stands in.
"""

from typing import Any

import torch
from torch import Tensor, fx
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from infopt.errors import UsageError, first_line
from infopt.ir import Program, ops, sublayers
from infopt.ir.ports import set_features
from infopt.runtime.speculation.eagle import EAGLE

from .builder import Builder, ImportedHead, model_sizes, require_whole_cache
from .files import HeadFiles

_TAPS = "eagle_aux_hidden_state_layer_ids"
_NORMS = ("input_layernorm", "hidden_norm", "post_attention_layernorm", "norm")
_LINEARS = (
    *(f"self_attn.{x}_proj" for x in "qkvo"),
    *(f"mlp.{x}_proj" for x in ("gate", "up", "down")),
    "fc",
    "lm_head",
)
_OTHERS = ("d2t", "t2d", "embed_tokens")
"""The embedding is a copy of the model's."""


class Eagle3(ImportedHead):
    """As the authors' code, SpecForge and Speculators save it."""

    kind = "EAGLE-3"

    def __init__(self, files: HeadFiles) -> None:
        tensors = {name.removeprefix("midlayer.").removeprefix("layers.0."): x for name, x in files.tensors.items()}
        self._files = HeadFiles(files.name, files.config, tensors)
        if "hidden_norm.weight" not in tensors:
            raise UsageError(
                f"The draft head {files.name} has no hidden_norm, so it is EAGLE-1 or 2. Only EAGLE-3 is read."
            )
        stems = {name.removesuffix(".weight").removesuffix(".bias") for name in tensors}
        if unknown := stems - {*_NORMS, *_LINEARS, *_OTHERS}:
            raise UsageError(
                f"The draft head {files.name} has parts that EAGLE-3's one layer lacks, such as {min(unknown)}."
            )
        for name in (*_NORMS, *_LINEARS):
            self._files.tensor(f"{name}.weight")
        try:
            self._config = LlamaConfig.from_dict(files.config.get("transformer_layer_config", files.config))
            self._rotary = LlamaRotaryEmbedding(self._config)
        except Exception as error:  # The config class raises many kinds.
            raise UsageError(f"Cannot read the config of the draft head {files.name}: {first_line(error)}") from error

    def check(self, program: Program) -> None:
        files, (vocabulary, hidden) = self._files, model_sizes(program)
        files.require_match("hidden size", files.tensor("fc.weight").shape[1] // len(self._taps(program)), hidden)
        files.require_match("width", len(files.tensor("fc.weight")), hidden)
        files.require_match("vocabulary", self._config.vocab_size, vocabulary)
        if not 0 <= int((tokens := self.tokens(program)).min()) <= int(tokens.max()) < vocabulary:
            raise UsageError(f"The draft head {files.name} guesses tokens outside this model's {vocabulary:,}.")
        require_whole_cache(program)

    def tokens(self, program: Program) -> Tensor:
        """`d2t` holds offsets, not ids."""
        return torch.arange(len(self._files.tensor("lm_head.weight"))) + self._files.tensors.get("d2t", 0)

    def add_features(self, program: Program) -> None:
        build, taps, hidden = Builder(program, program.main), self._taps(program), model_sizes(program)[1]
        with program.main.inserting_before(program.main.output_node()):
            features = self._linear(build, _joined(build, taps, [hidden] * len(taps)), "fc")
        set_features(program.main, features)

    def graphs(self, program: Program, rows: Tensor) -> dict[str, fx.Graph]:
        build, tensors = Builder(program), self._files.tensors
        x = build.input("states")
        parts = [self._norm(build, build.embedding(), "input_layernorm"), self._norm(build, x, "hidden_norm")]
        if self._files.config.get("norm_before_residual"):
            x = parts[1]
        both = _joined(build, parts, [len(tensors[f"{name}.weight"]) for name in _NORMS[:2]])
        x = build.op(ops.add, x, self._linear(build, self._attention(build, both), "self_attn.o_proj"))
        normal = self._norm(build, x, "post_attention_layernorm")
        gate, up = (self._linear(build, normal, f"mlp.{name}_proj") for name in ("gate", "up"))
        inner = build.op(ops.mul, build.op(ops.activation, gate, kind="silu"), up)
        x = build.op(ops.add, x, self._linear(build, inner, "mlp.down_proj"))
        build.graph.output((x, build.linear(self._norm(build, x, "norm"), "lm_head", tensors["lm_head.weight"][rows])))
        return {EAGLE: build.graph}

    def _taps(self, program: Program) -> list[fx.Node]:
        """The stream as it enters three layers. SpecForge's config names the layers that it leaves."""
        config, entering = self._files.config, {each.layer: each.source for each in reversed(sublayers(program.main))}
        left = (config.get("eagle_config") or {}).get(_TAPS) or ()
        layers = config.get(_TAPS) or [layer + 1 for layer in left] or [2, len(entering) // 2, len(entering) - 3]
        if missing := [layer for layer in layers if layer not in entering]:
            raise UsageError(
                f"The draft head {self._files.name} is for another model: it reads layer {missing[0]}, and this model "
                f"has {len(entering)}."
            )
        return [entering[layer] for layer in layers]

    def _attention(self, build: Builder, x: fx.Node) -> fx.Node:
        heads, positions = self._config.num_attention_heads, build.input("positions")
        size = len(self._files.tensor("self_attn.q_proj.weight")) // heads
        query, key, value = (self._linear(build, x, f"self_attn.{name}_proj") for name in "qkv")
        frequencies, amplitude = build.store("frequencies", self._rotary.inv_freq), self._rotary.attention_scaling
        turn: dict[str, Any] = {"head_size": size, "frequencies": frequencies, "amplitude": float(amplitude)}
        query, key = (build.op(ops.rotary, each, positions, **turn) for each in (query, key))
        given = {"heads": heads, "kv_heads": self._config.num_key_value_heads, "scale": size**-0.5, **build.own_cache()}
        return build.op(ops.attention, query, key, value, positions, **given, window=None, softcap=None)

    def _linear(self, build: Builder, x: fx.Node, name: str) -> fx.Node:
        return build.linear(x, name, self._files.tensor(f"{name}.weight"), self._files.tensors.get(f"{name}.bias"))

    def _norm(self, build: Builder, x: fx.Node, name: str) -> fx.Node:
        gain = self._files.tensor(f"{name}.weight")
        given = {"kind": "rms", "size": len(gain), "eps": self._config.rms_norm_eps, "bias": None}
        return build.op(ops.norm, x, **given, weight=build.store(f"{name}.weight", gain))


def _joined(build: Builder, parts: list[fx.Node], widths: list[int]) -> fx.Node:
    pieces = tuple(ops.Piece(number, 0, width) for number, width in enumerate(widths))
    return build.op(ops.rearrange, *parts, runs=1, pieces=pieces)
