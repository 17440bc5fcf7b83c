"""Cuts a step into the runs that `recurrent.py` describes, and takes the new states and log from its results."""

import itertools
from collections.abc import Sequence

import numpy as np

from infopt.runtime.state.recurrent import Recurrence

from .session import Session


class Runs:
    """An item is a row of the step's tokens or, after all of those, of the replayed ones."""

    def __init__(self, session: Session, recurrences: Sequence[Recurrence], tokens: int) -> None:
        self._session, self._recurrences = session, recurrences
        runs: list[list[int]] = []
        owners, settling, logged, first_token, first_replayed = [], [], [], 0, tokens
        for owner, each in enumerate(recurrences):
            count = len(each.parents) - len(each.replayed)
            items = list(range(first_replayed, first_replayed + len(each.replayed)))
            items += range(first_token, first_token + count)
            first_token, first_replayed = first_token + count, first_replayed + len(each.replayed)
            settling.append(len(runs))
            logged += items[len(items) - len(each.log) :]
            leaves = sorted({*range(each.settled, len(items))} - {*each.parents})
            for last in [each.settled - 1] * (each.settled > 0) + leaves:
                runs.append([items[item] for item in _path(each.parents, last)])
                owners.append(owner)
        flat = list(itertools.chain(*runs))
        places = {item: place for place, item in enumerate(flat)}
        inputs = {"run_items": flat, "run_owners": owners, "settling_runs": settling, "logged": logged or [0]}
        for name, values in (inputs | {"token_items": [places[token] for token in range(tokens)]}).items():
            session.array(name, (len(values),))[:] = values
        session.array("run_starts", (len(runs) + 1,), np.int32)[:] = [0, *itertools.accumulate(map(len, runs))]
        replayed, width = [row for each in recurrences for row in each.replayed], recurrences[0].log.shape[1]
        session.array("replayed", (len(replayed) or 1, width), np.float32)[:] = replayed or 0
        self._log = session.array("log", (len(logged) or 1, width), np.float32)

        # A lone sequence's state is updated where it lies. Others are copied side by side, and back afterwards.
        self._is_in_place = len(recurrences) == 1 and recurrences[0].settled > 0
        self._parts = [np.split(each.state, np.cumsum(session.state_sizes)[:-1]) for each in recurrences]
        self._bound = [x[0][None] if self._is_in_place else np.stack(x) for x in zip(*self._parts, strict=True)]
        session.bind_states(self._bound)

    def finish(self) -> None:
        first = 0
        for number, each in enumerate(self._recurrences):
            each.log[:] = self._log[first : (first := first + len(each.log))]
            if each.settled and not self._is_in_place:
                for part, bound in zip(self._parts[number], self._bound, strict=True):
                    part[:] = bound[number]


def _path(parents: Sequence[int], last: int) -> list[int]:
    path = [last]
    while parents[path[-1]] >= 0:
        path.append(parents[path[-1]])
    return path[::-1]
