"""What a build tells its executor, and the names that the two agree on."""

from dataclasses import dataclass

from pydantic import BaseModel

from infopt.ir.signature import Window

PLAN, DATA, MOVER = "plan.json", "weights.data", "mover.onnx"
ENCODER = "encoder.onnx"
ENCODER_INPUTS = {"ids": "input_ids", "token_types": "token_type_ids", "pooled": "pooling_mask", "frames": "frames"}
ENCODER_OUTPUTS = {"embed": "sentence_embedding", "rerank": "logits", "encode": "static_state"}
PARTS = ("key", "value")
NATIVE_OPS = {"absolute": "Abs", "maximum": "Max", "minimum": "Min", "negate": "Neg", "softplus": "Softplus"}
"""The composite ops that ONNX has, with their names there."""


@dataclass(frozen=True)
class Layer:
    kv_heads: int
    head_size: int
    """As cached, which may be padded."""


@dataclass(frozen=True)
class Graph:
    file: str
    layers: dict[int, Layer]
    """Those whose cache it reads and writes."""
    writes: list[int]
    """The layer of each attention op. Ops that share a cache each write the same entries, through their own outputs."""
    state_sizes: tuple[int, ...] = ()
    """Of its recurrent layers."""
    static_heads: tuple[tuple[int, int], ...] = ()
    """For each cross-attention, where its heads start and stop among the static state's."""


@dataclass(frozen=True)
class Stored:
    """An initializer's place in the data file."""

    offset: int
    shape: tuple[int, ...]
    dtype: str


class Plan(BaseModel, frozen=True):
    graphs: dict[str, Graph]
    windows: list[Window]
    plain_graphs: dict[str, Graph] = {}
    """For CUDA, the same without an attention bias, which would rule out the fused kernels."""
    weights: dict[str, Stored] = {}
    """For CUDA, so that they can be uploaded once for all graphs."""
    static: Layer | None = None
    """The sizes of an encoder-decoder's static state."""

    @property
    def layers(self) -> dict[int, Layer]:
        return {number: layer for graph in self.graphs.values() for number, layer in graph.layers.items()}


def cache_name(tense: str, layer: int, part: str) -> str:
    """`tense` is "past" for an input, numbered by layer, and "present" for an output that shares its memory."""
    return f"{tense}.{layer}.{part}"


def static_name(first_head: int, part: str) -> str:
    return f"static.{first_head}.{part}"


def state_name(tense: str, number: int) -> str:
    return f"{tense}.state.{number}"


def bias_name(window: Window) -> str:
    return f"attention_bias.{'chunk' if window.is_chunk else 'window'}.{window.size}"
