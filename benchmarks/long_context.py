"""Compares an artifact with the same one after `sparse-attention`, at a long context.

    python benchmarks/long_context.py DENSE SPARSE --text wikitext2-valid.txt

docs/passes.md has the method.
"""

import argparse
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import infopt
from infopt.runtime.executor import MAX_STEP_TOKENS, Executor, Span

SCORED = 256
FACTS = {
    "The pass key is": ("48213", "90577", "31864"),
    "The name of the baker's parrot is": ("Zelda", "Pickwick", "Oberon"),
    "The treasure is buried under the": ("lighthouse", "windmill", "greenhouse"),
    "Dr. Okafor's favourite fruit is the": ("lychee", "quince", "persimmon"),
    "The spy was born in the city of": ("Tbilisi", "Valparaiso", "Timbuktu"),
    "The dragon's scales are coloured": ("turquoise", "magenta", "ochre"),
    "The robot has learned to play the": ("bassoon", "ukulele", "marimba"),
    "The wizards hold their meeting every": ("Tuesday", "Thursday", "Wednesday"),
    "Aunt Mabel's bicycle is made of": ("bamboo", "titanium", "cardboard"),
    "The secret ingredient of the soup is": ("saffron", "tamarind", "liquorice"),
}
"""Model-written. Each is of its own kind, since a small model mixes up ten pass keys even with dense attention."""
Encode = Callable[[str], list[int]]


def planted(ids: list[int], encode: Encode, rng: random.Random) -> tuple[list[int], dict[str, str]]:
    """A text as long as `ids`, with a fact at a random place in each tenth, before the part that is scored."""
    facts, text = {start: rng.choice(FACTS[start]) for start in rng.sample([*FACTS], len(FACTS))}, list(ids)
    part = (len(ids) - SCORED) // len(facts)
    for number, (start, end) in enumerate(facts.items()):
        fact = encode(f"\n{start} {end}.\n")
        place = number * part + rng.randrange(1, part - len(fact))
        text[place : place + len(fact)] = fact
    return text, facts


def recalls(executor: Executor, encode: Encode, start: str, end: str) -> bool:
    """Whether greedy decoding would go on from the fact's start with its end. The slot is left as it was."""
    length, whole = executor.length(0), encode(f"\n{start} {end}")
    answer = whole[len(encode(f"\n{start}")) :]
    found = executor.step([Span(0, whole[:-1], range(-len(answer), 0))]).logits.argmax(-1).tolist()
    executor.truncate(0, length)
    return found == answer


def timed(executor: Executor, tokens: Sequence[int], size: int) -> float:
    """The seconds for these tokens in steps of `size`. The slot is left as it was."""
    length, start = executor.length(0), time.perf_counter()
    for first in range(0, len(tokens), size):
        executor.step([Span(0, tokens[first : first + size], range(size))], top_k=1)
    seconds = time.perf_counter() - start
    executor.truncate(0, length)
    return seconds


def read(executors: list[Executor], text: list[int], seconds: list[float]) -> list[Tensor]:
    """Each one's log-probabilities after the last tokens. They take turns, and add their times to `seconds`."""
    prompt = text[:-SCORED]
    for executor in executors:
        executor.clear()
    for first in range(0, len(prompt), MAX_STEP_TOKENS):
        for number, executor in enumerate(executors):
            start = time.perf_counter()
            executor.step([Span(0, prompt[first : first + MAX_STEP_TOKENS])])
            seconds[number] += time.perf_counter() - start
    last = Span(0, text[-SCORED:], range(SCORED))
    return [torch.from_numpy(executor.step([last]).logits).log_softmax(-1) for executor in executors]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("artifacts", nargs="+", help="the dense one first")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--context", type=int, default=8000)
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    models = [infopt.load(folder, threads=arguments.threads) for folder in arguments.artifacts]
    executors, context = [model.engine.executor for model in models], arguments.context
    encode = partial(models[0].engine.inputs.require_tokenizer("This").encode, special_tokens=False)
    ids, rng = encode(arguments.text.read_text("utf-8")[: 8 * context * arguments.windows]), random.Random(0)

    prompt_seconds, divergences, recalled = [0.0] * len(models), defaultdict(list), defaultdict(list)
    seconds = defaultdict(list)
    for first in range(0, context * arguments.windows, context):
        text, facts = planted(ids[first : first + context], encode, rng)
        dense, *_ = predictions = read(executors, text, prompt_seconds)
        for number, (executor, own) in enumerate(zip(executors, predictions, strict=True)):
            divergences[number].append(float((dense.exp() * (dense - own)).sum(-1).mean()))
            recalled[number] += [recalls(executor, encode, *fact) for fact in facts.items()]
        for start in range(0, 64, 8):
            for size in (1, 4):
                for number, executor in enumerate(executors):
                    seconds[number, size].append(timed(executor, text[start : start + 8], size))

    for number, folder in enumerate(arguments.artifacts):
        both = sum(x and y for x, y in zip(recalled[0], recalled[number], strict=True))
        print(folder, f"adds a KL of {statistics.fmean(divergences[number]):.4f}")
        print(f"  {sum(recalled[number])} of {len(recalled[number])} facts, {both} of them found by the first too")
        print(f"  prompts: {arguments.windows * (context - SCORED) / prompt_seconds[number]:.0f} tokens/s")
        for size in (1, 4):
            ratios = [x / y for x, y in zip(seconds[0, size], seconds[number, size], strict=True)]
            (low, median, high), rate = statistics.quantiles(ratios), 8 / statistics.median(seconds[number, size])
            print(f"  steps of {size}: {rate:.1f} tokens/s, {median:.2f}x (quartiles {low:.2f} and {high:.2f})")


if __name__ == "__main__":
    main()
