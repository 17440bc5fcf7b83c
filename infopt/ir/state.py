"""What a program keeps of a sequence from one step to the next. An op's spec declares it, and a backend holds it."""

from dataclasses import dataclass

CACHE_BITS = {"float32": 32, "float16": 16, "int8": 8}


@dataclass(frozen=True)
class KVCache:
    """It grows by a key and a value for each token. So it is rewound by truncation, and a prefix of it can be shared.

    A latent cache is one with a single wide head.
    """

    layer: int
    """Its name."""
    kv_heads: int
    head_size: int
    dtype: str
    """The least precision that a backend may keep it in."""

    @property
    def values_per_token(self) -> int:
        return 2 * self.kv_heads * self.head_size


@dataclass(frozen=True)
class RecurrentState:
    """It has a fixed size and belongs to one node. Each token overwrites it, so it cannot be truncated.

    A token that may be taken back leaves it as it is, and logs its inputs, which are replayed if the token stays.
    """

    size: int
    """In floats, which start as zeros. A backend lays them out as it likes."""
    inputs: int
    """The floats that a token logs."""

    def __add__(self, other: "RecurrentState") -> "RecurrentState":
        """Both, one after the other. A running sum gives the offsets of the next."""
        return RecurrentState(self.size + other.size, self.inputs + other.inputs)


@dataclass(frozen=True)
class StaticState:
    """An encoder makes it of a sequence's source, before the first step. No token changes it, so all may share it.

    It has a row for each token of the source: the keys of every layer's heads, and then their values.
    """

    heads: int
    """Of all layers together."""
    head_size: int
    dtype: str
    """The least precision that a backend may keep it in."""

    @property
    def values_per_token(self) -> int:
        return 2 * self.heads * self.head_size


State = KVCache | RecurrentState | StaticState

NO_STATE = RecurrentState(0, 0)
