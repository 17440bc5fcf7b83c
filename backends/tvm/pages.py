"""The layout of the paged key-value cache, on the CPU and on CUDA."""

from dataclasses import dataclass

PAGE = 32
"""Cache entries in a page."""


@dataclass(frozen=True)
class Pool:
    """The cache for all heads of one size and type, whichever layer they are in."""

    heads: int
    head_size: int
    dtype: str

    @property
    def page_arrays(self) -> list[tuple[tuple[int, ...], str]]:
        """The shape and type of a page's keys, of its values and, for int8, of the scales of both."""
        arrays = [((self.heads, self.head_size, PAGE), self.dtype), ((self.heads, PAGE, self.head_size), self.dtype)]
        return [*arrays, ((self.heads, 2, PAGE), "float32")] if self.dtype == "int8" else [*arrays]
