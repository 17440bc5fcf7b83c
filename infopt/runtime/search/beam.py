"""Beam search, by transformers' rules, and diverse beam search (Vijayakumar et al., 2018).

In the latter, groups of beams choose in turn, and each pays for a token that an earlier group took at the same step.
"""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic import Field

from infopt.errors import UsageError
from infopt.runtime.decoding.options import MAX_BEAMS, GenerationOptions
from infopt.runtime.inputs import InputProcessor, Prompt
from infopt.runtime.request import Request
from infopt.runtime.search.branches import Branches, Waiting
from infopt.runtime.search.strategy import Ranked, Strategy

_DEFAULT_BEAMS = 4


class _Beam(NamedTuple):
    branch: Request
    score: float
    """The sum of its tokens' log probabilities. Once it has finished, that over its length to the `length_penalty`."""


class Beam(Strategy):
    """Its other options are among those of `generate`."""

    name = "beam"

    n: int = Field(_DEFAULT_BEAMS, ge=1, le=MAX_BEAMS)
    """The same as `num_beams`."""

    def roots(
        self, inputs: InputProcessor, prompt: Prompt, options: Mapping[str, Any], group: Hashable
    ) -> list[Request]:
        beams = options.get("num_beams")
        if beams is not None and "n" in self.model_fields_set and beams != self.n:
            raise UsageError(f"n={self.n} and num_beams={beams} both give the number of beams. Give one.")
        return inputs.requests([prompt], 1, {**options, "num_beams": beams or self.n}, group, for_beams=True)

    def run(self, branches: Branches) -> Waiting[list[Ranked]]:
        (root,), read = branches.roots, self.reader()
        if not root.room:
            yield from branches.extend([root], 0)
            return [Ranked(root)]
        options, expanded = root.options, list[Request]()
        groups = [_Group(options, [_Beam(root, 0.0)]) for _ in range(options.num_beam_groups)]
        # An earlier group's choices can push as many tokens down a beam's list.
        width = groups[0].considered + options.num_beams - groups[0].size
        while running := list(dict.fromkeys(beam.branch for group in groups for beam in group.running)):
            yield from branches.expand(running, width)
            branches.drop(expanded)  # Their forks have taken over their slots by now.
            taken = Counter[int]()
            parents = {parent for group in groups for parent in group.advance(branches, taken)}
            branches.drop([branch for branch in running if branch not in parents])
            expanded = [branch for branch in running if branch in parents]
        finished = sorted((beam for group in groups for beam in group.finished), key=lambda beam: -beam.score)
        return [Ranked(branch, read(branch), score) for branch, score in finished]


@dataclass
class _Group:
    options: GenerationOptions
    running: list[_Beam]
    finished: list[_Beam] = field(default_factory=list)
    length: int = 0
    """The tokens that each running beam has chosen."""

    @property
    def size(self) -> int:
        return self.options.num_beams // self.options.num_beam_groups

    @property
    def considered(self) -> int:
        """Enough continuations that `size` of them go on, even if every beam's best ones are all an EOS."""
        return max(2, 1 + len(self.options.ending_tokens)) * self.size

    def advance(self, branches: Branches, taken: Counter[int]) -> list[Request]:
        """By one token, which is added to those `taken`. Returns the beams whose forks are still running."""
        choices = []
        for branch, score in self.running:
            for token, logprob, noise in branch.continuations:
                total = score + logprob - self.options.diversity_penalty * taken[token]
                choices.append((total + noise, total, token, branch))
        choices.sort(key=lambda choice: -choice[0])
        best = sorted(choices[: self.considered], key=lambda choice: -choice[1])  # Without noise, they are in order.
        self.running, self.length, parents = [], self.length + 1, []
        for rank, (_, total, token, parent) in enumerate(best):
            if len(self.running) == self.size:
                break
            if not (child := branches.fork(parent, token)).is_done:
                self.running.append(_Beam(child, total))
                parents.append(parent)
                taken[token] += 1
                continue
            branches.drop([child])
            if rank < self.size:
                self.finished.append(_Beam(child, total / self.length**self.options.length_penalty))
        self.finished = sorted(self.finished, key=lambda beam: -beam.score)[: self.size]
        if self._is_settled():
            branches.drop([beam.branch for beam in self.running])
            self.running, parents = [], []
        return parents

    def _is_settled(self) -> bool:
        """Whether no running beam is expected to beat the worst finished one."""
        options = self.options
        if len(self.finished) < self.size or not self.running:
            return False
        may_grow = options.early_stopping == "never" and options.length_penalty > 0
        length = self.length + may_grow * self.running[0].branch.room
        hope = self.running[0].score / length**options.length_penalty
        return options.early_stopping is True or hope <= self.finished[-1].score
