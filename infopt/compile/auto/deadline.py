"""Stops work that runs past the search's time."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import TypeVar

from infopt.support.progress import Progress

T = TypeVar("T")


class OutOfTime(BaseException):
    """Not an `Exception`, so that no pass mistakes it for a fault of its own."""


class Deadline(Progress):
    """Raises `OutOfTime` from progress reports, which all long-running work makes."""

    def __init__(self, shown: Progress, minutes: float) -> None:
        self._shown, self._start, self._allowed = shown, time.monotonic(), 60 * minutes

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    @property
    def share_used(self) -> float:
        return self.seconds / self._allowed

    @property
    def minutes_left(self) -> float:
        return (self._allowed - self.seconds) / 60

    def track(self, items: Collection[T], description: str) -> Iterator[T]:
        self._check()
        for item in self._shown.track(items, description):
            self._check()
            yield item

    @contextmanager
    def working(self, description: str) -> Iterator[None]:
        self._check()
        with self._shown.working(description):
            yield

    def say(self, news: str) -> None:
        self._shown.say(news)

    def _check(self) -> None:
        if self.share_used >= 1:
            raise OutOfTime
