"""Times executors' steps, in turns, with the best token found after each as in greedy decoding."""

import statistics
import time
from collections.abc import Mapping, Sequence

from infopt.runtime.executor import MAX_STEP_TOKENS, Executor, Span


def print_rates(executors: Mapping[str, Executor], steps: Sequence[tuple[int, int]], rounds: int) -> None:
    """Tokens a second for each `(tokens in the step, tokens cached)`. The first round warms up."""
    first, *_ = executors.values()
    print("| |", " | ".join(f"{size} after {cached}" for size, cached in steps), "|")
    print("|---" * (len(steps) + 1) + "|")
    seconds = {name: {step: [] for step in steps} for name in executors}
    for size, cached in sorted(steps, key=lambda step: step[1]):
        for executor in executors.values():
            while missing := min(cached - executor.length(0), MAX_STEP_TOKENS):
                executor.step([Span(0, _tokens(first, missing), ())])
        for _ in range(1 + rounds * (1 if size > 16 else 4)):
            for name, executor in executors.items():
                span = Span(0, _tokens(first, size), range(size) if size <= 16 else (-1,), prompt=size * (size > 16))
                start = time.perf_counter()
                executor.step([span], top_k=1)
                seconds[name][size, cached].append(time.perf_counter() - start)
                executor.truncate(0, cached)
    for name, times in seconds.items():
        rates = (size / statistics.median(times[size, cached][1:]) for size, cached in steps)
        print(f"| {name} |", " | ".join(f"{rate:,.1f}" for rate in rates), "|")


def _tokens(executor: Executor, count: int) -> list[int]:
    return [7 * number % executor.signature.vocabulary for number in range(count)]
