"""Lists a step's updates of recurrent state, for the kernels to follow.

Settled tokens update the state in place. Drafts are visited depth first, each from its parent's scratch copy. The child
with the most descendants goes last and overwrites that copy, so a tree of `n` tokens needs about `log2(n)` of them.
"""

from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any

from infopt.runtime.executor import MAX_STEP_TOKENS
from infopt.runtime.state.recurrent import Recurrence

COPIES = (2 * MAX_STEP_TOKENS).bit_length()
MAX_UPDATES = MAX_STEP_TOKENS * (MAX_STEP_TOKENS + 1)
"""Each token may belong to another sequence, with a whole step's drafts to replay."""
_STATE = -1


class Spans(IntEnum):
    """The columns of the table with a row for each span."""

    STATE = 0
    """Its address."""
    FIRST = 1
    STOP = 2
    """The bounds of its updates."""


class Updates(IntEnum):
    """The columns of the table with a row for each update."""

    TOKEN = 0
    """Its row in the step, or -1 for one that is replayed from the log."""
    LOG = 1
    """The address of its row in the log, or 0 if it has none."""
    OLD = 2
    NEW = 3
    """The scratch copies that it reads and writes, or -1 for the state itself."""


def updates(
    recurrence: Recurrence, first_token: int, address: Callable[[Any], int]
) -> Iterator[tuple[int, int, int, int]]:
    parents, replayed, settled = recurrence.parents, len(recurrence.replayed), recurrence.settled
    logs = [address(row) for row in recurrence.replayed]
    logs += [0] * (len(parents) - replayed - len(recurrence.log)) + [address(row) for row in recurrence.log]

    def update(item: int, old: int, new: int) -> tuple[int, int, int, int]:
        return first_token + item - replayed if item >= replayed else -1, logs[item], old, new

    yield from (update(item, _STATE, _STATE) for item in range(settled))
    sizes, children = [1] * len(parents), {item: list[int]() for item in range(settled - 1, len(parents))}
    for item in reversed(range(settled, len(parents))):
        children[parents[item]].append(item)
        sizes[item] += sum(sizes[child] for child in children[item])
    pending = [(child, _STATE, 0) for child in children[settled - 1]]
    while pending:
        item, old, new = pending.pop()
        yield update(item, old, new)
        ordered = sorted(children[item], key=sizes.__getitem__, reverse=True)
        pending += [(child, new, new + (rank > 0)) for rank, child in enumerate(ordered)]
