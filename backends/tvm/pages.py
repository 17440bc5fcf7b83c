"""The pages of the key-value cache, and their layout on the CPU."""

from dataclasses import dataclass

from infopt.runtime.executor import MAX_STEP_TOKENS

PAGE = 32
"""Cache entries in a page."""


def most_pages(max_context: int) -> int:
    """Of one slot."""
    return -(-(max_context + MAX_STEP_TOKENS) // PAGE)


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
