"""How long work says where it is. This base class is silent; the command line draws bars."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


class Progress:
    def track(self, items: Collection[T], description: str) -> Iterator[T]:
        """Yield `items`, counting each as done when the next is asked for."""
        yield from items

    @contextmanager
    def working(self, description: str) -> Iterator[None]:
        """Mark work that has no natural steps to count."""
        yield

    def say(self, news: str) -> None:
        """Tell of something that took no time."""
