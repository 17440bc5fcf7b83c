"""What a build tells its executor, and the names that the two agree on."""

from dataclasses import dataclass

from pydantic import BaseModel


@dataclass(frozen=True)
class Layer:
    kv_heads: int
    head_size: int
    """As cached, which may be padded."""


class Plan(BaseModel, frozen=True):
    layers: dict[int, Layer]
    graph_layers: dict[str, list[int]]
    """The layers whose cache each graph reads and writes. Graph `n` of these is the file `n.onnx`."""
    windows: list[int]
    """Window 0 is none."""


def cache_name(tense: str, layer: int, part: str) -> str:
    """`tense` is "past" for the input and "present" for the output, which share their memory."""
    return f"{tense}.{layer}.{part}"


def bias_name(window: int) -> str:
    return f"attention_bias.{window}"
