"""The requests that wait for a slot, in a queue for each group."""

import heapq
import itertools
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator

from infopt.runtime.request import Request


class Waiting:
    def __init__(self) -> None:
        self._queues: OrderedDict[Hashable, OrderedDict[Request, None]] = OrderedDict()

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def add(self, request: Request, first: bool = False) -> None:
        queue = self._queues.setdefault(request.group, OrderedDict())
        queue[request] = None
        if first:
            queue.move_to_end(request, last=False)
            self._queues.move_to_end(request.group, last=False)

    def discard(self, request: Request) -> None:
        if queue := self._queues.get(request.group):
            queue.pop(request, None)
            if not queue:
                del self._queues[request.group]

    def next(self, count: int, running: Counter[Hashable]) -> list[Request]:
        """Each is from the group that would have the fewest running by then, and of those from the earliest."""

        def ranked(group: Hashable) -> Iterator[tuple[int, Request]]:
            return enumerate(self._queues[group], running[group])

        groups = heapq.nsmallest(count, self._queues, key=running.__getitem__)
        merged = heapq.merge(*map(ranked, groups), key=lambda pair: pair[0])
        return [request for _, request in itertools.islice(merged, count)]
