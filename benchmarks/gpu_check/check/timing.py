"""Times executors' steps, in turns, with the best token found after each as in greedy decoding."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence

from infopt.runtime.executor import MAX_STEP_TOKENS, Executor, Span

Step = tuple[int, int]
"""The tokens in a step, and those in the cache before it."""
Timer = Callable[[], float]

_WARM_UPS = 2
"""On CUDA, the second step of a shape is the one that is captured."""


def step_timer(executor: Executor, size: int, cached: int) -> Timer:
    """A step of up to 16 tokens gives the results of all, as for drafts. A longer one is a prompt's."""

    def tokens(count: int) -> list[int]:
        return [7 * number % executor.signature.vocabulary for number in range(count)]

    span = Span(0, tokens(size), range(size) if size <= 16 else (-1,), prompt=size * (size > 16))

    def timed() -> float:
        executor.truncate(0, cached)
        while missing := min(cached - executor.length(0), MAX_STEP_TOKENS):
            executor.step([Span(0, tokens(missing), ())])
        start = time.perf_counter()
        executor.step([span], top_k=1)
        return time.perf_counter() - start

    return timed


def medians(timers: Mapping[object, Timer], rounds: int) -> dict[object, float]:
    seconds = [[timer() for timer in timers.values()] for _ in range(_WARM_UPS + rounds)][_WARM_UPS:]
    return dict(zip(timers, map(statistics.median, zip(*seconds, strict=True)), strict=True))


def time_steps(executors: Mapping[str, Executor], steps: Sequence[Step], rounds: int) -> dict[str, dict[Step, float]]:
    seconds = {name: {} for name in executors}
    for step in sorted(steps, key=lambda step: step[1]):
        timers = {name: step_timer(executor, *step) for name, executor in executors.items()}
        for name, median in medians(timers, rounds * (1 if step[0] > 16 else 4)).items():
            seconds[name][step] = median
    return seconds


def print_table(seconds: Mapping[str, Mapping[Step, float]]) -> None:
    steps = list(next(iter(seconds.values())))
    print("| Milliseconds |", " | ".join(f"{size} after {cached:,}" for size, cached in steps), "|")
    print("|---" * (len(steps) + 1) + "|")
    for name, own in seconds.items():
        print(f"| {name} |", " | ".join(f"{1000 * own[step]:,.3f}" for step in steps), "|")
