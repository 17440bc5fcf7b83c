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
