"""Search at decode time: attempts at a reply share one batch and one prefix, and a strategy picks among them."""

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from infopt.errors import UsageError
from infopt.runtime.engine import Engine
from infopt.runtime.inputs import Prompt
from infopt.runtime.scheduler import MAX_RUNNING
from infopt.runtime.search.branches import Branches
from infopt.runtime.search.strategy import Ranked, SearchResult, Strategy
from infopt.support import plugins


class Search:
    """One prompt's. Its owner calls `advance` after each step of the engine, so a strategy runs outside the lock."""

    def __init__(
        self, engine: Engine, strategy: Strategy, prompt: Prompt, options: Mapping[str, Any], group: Hashable
    ) -> None:
        self.strategy, self._branches = (
            strategy,
            Branches(engine, strategy.roots(engine.inputs, prompt, options, group)),
        )
        self._steps = strategy.run(self._branches)
        self.ranked: list[Ranked] = []
        """The best first, once it has finished."""

    def advance(self) -> bool:
        """Says whether it has finished. Whenever it ends, by an exception too, its slots are freed."""
        if self.ranked:
            return True
        try:
            self._branches.raise_any_error()
            next(self._steps)
            return False
        except StopIteration as end:
            self.cancel()
            if not end.value:
                raise UsageError("The search found no reply. Relax the grammar, or ban fewer tokens.") from None
            self.ranked = end.value
            return True
        except BaseException:
            self.cancel()
            raise

    def cancel(self) -> None:
        self._branches.drop_all()

    def best(self, count: int) -> list[Ranked]:
        """A grammar may leave fewer. Then they are repeated, so that every prompt has as many."""
        return list(itertools.islice(itertools.cycle(self.ranked), count))

    def result(self) -> SearchResult:
        candidates = [each.candidate() for each in self.ranked]
        return SearchResult(**vars(candidates[0]), candidates=candidates)


def split_strategy(options: Mapping[str, Any]) -> tuple[Strategy, dict[str, Any]]:
    """The one that `options` name and configure, and the rest of them, which are those of `generate`."""
    rest = dict(options)
    if not isinstance(name := rest.pop("strategy"), str):
        raise UsageError(f"strategy must be a name, such as 'vote', not {type(name).__name__}.")
    kind: type[Strategy] = plugins.load("strategy", name)
    own = {name: rest.pop(name) for name in kind.fields_by_name() if name in rest}
    return kind(**{name: value for name, value in own.items() if value is not None}), rest


def searches(
    engine: Engine, prompts: Iterable[Prompt], samples: int, options: Mapping[str, Any], group: Hashable = None
) -> list[Search] | None:
    """One for each prompt, or None if the options ask for neither a strategy nor beams.

    Beams that come only from the model's generation config give way to a call for more `samples` than there are beams.
    """
    if options.get("strategy") is None:
        given = options.get("num_beams")
        if given is None and engine.inputs.defaults.get("num_beams", 1) == 1:
            return None  # Most calls end here, and have their options checked once, as requests.
        beams = engine.inputs.options(options).num_beams
        if beams == 1 or (given is None and isinstance(samples, int) and samples > beams):
            return None
        if not isinstance(samples, int) or not 1 <= samples <= beams:
            raise UsageError(f"With num_beams={beams}, n must be a whole number from 1 to {beams}, not {samples!r}.")
        options = {**options, "strategy": "beam", "n": beams}
    (strategy, rest), group = split_strategy(options), object() if group is None else group
    return [Search(engine, strategy, prompt, rest, group) for prompt in prompts]


def run_searches(engine: Engine, waiting: Sequence[Search]) -> None:
    """Step until all have finished, with only so many under way as fill the engine. An exception cancels the rest."""
    rest, running = iter(waiting), list[Search]()
    try:
        while True:
            running = [each for each in running if not each.advance()]
            if sum(each.strategy.n for each in running) < MAX_RUNNING and (search := next(rest, None)):
                running.append(search)
            elif running:
                engine.step()
            else:
                return
    finally:
        for search in running:
            search.cancel()
