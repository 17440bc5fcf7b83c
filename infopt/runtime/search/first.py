"""First Finish Search (Agarwal et al., 2025): of a reasoning model's attempts, the shortest is often right."""

from infopt.runtime.search.branches import Branches, Waiting
from infopt.runtime.search.strategy import Ranked, Strategy


class First(Strategy):
    """With `answer`, it is the first that has one."""

    name = "first"

    def run(self, branches: Branches) -> Waiting[list[Ranked]]:
        read, passed_over = self.reader(), list[Ranked]()
        branches.start(running := list(branches.roots))
        while running:
            branch = yield from branches.next_finished(running)
            if (answer := read(branch)) is not None or self.answer is None:
                return [Ranked(branch, answer), *passed_over]
            passed_over.append(Ranked(branch))
        return passed_over
