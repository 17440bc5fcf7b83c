"""Times batches beside llama.cpp, a cached prefix, the server, and the compressed cache.

    python benchmarks/serving.py HuggingFaceTB/SmolLM2-360M-Instruct --text wikitext2-valid.txt \\
        --prompts question.jsonl --work DIR

docs/serving.md and docs/passes.md have the method.
"""

import argparse
import itertools
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import openai
import torch
from engines import BatchedLlamaCpp, Infopt, LlamaCpp, Setup, compiled
from peers import SCORED, SETTLE_SECONDS, WINDOW, WINDOWS, divergence, reference_predictions
from speculation import choose_prompts
from transformers import AutoTokenizer

import infopt

BASE = "quantize:bits=4"
PROMPT, NEW, PREFIX, LONG, TURN = 128, 128, 1024, 4096, 16
KEYS, HAYSTACK = 12, 2048
GREEDY = {"temperature": 0, "ignore_eos": True}


def in_turns(rounds: int, ways: dict[str, Callable[[], object]]) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for _, (name, work) in itertools.product(range(rounds), ways.items()):
        time.sleep(SETTLE_SECONDS)
        start = time.perf_counter()
        work()
        seconds[name].append(time.perf_counter() - start)
    return seconds


def speed_over(ours: list[float], theirs: list[float]) -> str:
    """From seconds, turn by turn."""
    ratios = [b / a for a, b in zip(ours, theirs, strict=True)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def batches(setup: Setup, ids: list[int], arguments: argparse.Namespace) -> None:
    ours, theirs = Infopt(setup, "tvm", BASE), LlamaCpp(setup, "Q4_0", flash=False)
    windows = [ids[start : start + WINDOW] for start in range(0, WINDOWS * WINDOW, WINDOW)]
    reference = reference_predictions(setup, windows)
    print(f"KL: infopt {divergence(ours, windows, reference):.4f}, Q4_0 {divergence(theirs, windows, reference):.4f}")

    def generate(prompts: list[list[int]], count: int, cached: bool) -> None:
        if not cached:
            ours.model.reset()
        ours.model.generate_batch(prompts, count, speculate=False, **GREEDY)

    for count in arguments.sequences:
        prompts = [ids[start : start + PROMPT] for start in range(0, count * PROMPT, PROMPT)]
        engines = {"infopt": generate} | {
            f"Q4_0{' flash' * flash}{' unified' * unified}": BatchedLlamaCpp(
                theirs, count, PROMPT + NEW, flash, unified
            ).generate
            for flash, unified in itertools.product((False, True), repeat=2)
        }
        kinds = {"with prompts": False, "decoding": True}
        ways = {
            f"{name}, {kind}": partial(run, prompts, NEW, kinds[kind])
            for name, run in engines.items()
            for kind in kinds
        }
        seconds = in_turns(arguments.rounds, ways)
        for kind in kinds:
            rates = {name: count * NEW / statistics.median(seconds[f"{name}, {kind}"]) for name in engines}
            best = max(engines.keys() - {"infopt"}, key=rates.__getitem__)
            ratio = speed_over(seconds[f"infopt, {kind}"], seconds[f"{best}, {kind}"])
            print(f"{count} sequences, {kind}: {ratio};", ", ".join(f"{x} {rate:.0f}" for x, rate in rates.items()))


def drafts(setup: Setup, _: list[int], arguments: argparse.Namespace) -> None:
    """No prompt is seen twice with drafts on, and the prompts are in the cache."""
    model = infopt.load(compiled(setup, BASE), threads=setup.threads)
    chats = [[{"role": "user", "content": text}] for text in choose_prompts(arguments.prompts, 2)]
    for count in (1, 2, 4, 8):
        model.reset()
        seconds = dict.fromkeys((False, True), 0.0)
        for start in range(0, len(chats) - count + 1, count):
            model.generate_batch(batch := chats[start : start + count], 1)
            for speculate in seconds:
                began = time.perf_counter()
                model.generate_batch(batch, NEW, temperature=0, speculate=speculate)
                seconds[speculate] += time.perf_counter() - began
        print(f"Drafts with {count} sequences: {seconds[False] / seconds[True]:.2f}x")


def prefix(setup: Setup, ids: list[int], arguments: argparse.Namespace) -> None:
    """The cached request shares 1,024 tokens with an earlier one, and has 16 of its own."""
    model = infopt.load(compiled(setup, BASE), threads=setup.threads)

    def first_token(own: int, cached: bool) -> None:
        if not cached:
            model.reset()
        assert model.generate(ids[:PREFIX] + ids[own : own + TURN], 1).stats.cached_tokens == PREFIX * cached

    seconds = in_turns(
        3 * arguments.rounds, {"cold": partial(first_token, 2000, False), "cached": partial(first_token, 3000, True)}
    )
    times = ", ".join(f"{name} {1000 * statistics.median(own):.0f} ms" for name, own in seconds.items())
    print(f"First token: {speed_over(seconds['cached'], seconds['cold'])}; {times}")


@contextmanager
def served(folder: Path, *flags: object) -> Iterator[tuple[subprocess.Popen, str]]:
    words = [sys.executable, "-m", "infopt", "serve", folder, "--port", 0, *flags]
    with subprocess.Popen(list(map(str, words)), stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stdout.readline().split()[-1]
        finally:
            process.terminate()


def server(setup: Setup, _: list[int], arguments: argparse.Namespace) -> None:
    """The client shares the machine with the server. Each prompt is new to whichever side answers it."""
    model = infopt.load(folder := compiled(setup, BASE), threads=setup.threads)
    texts = sorted(choose_prompts(arguments.prompts, 4), key=len)[: 8 * arguments.rounds]
    with served(folder, "--threads", setup.threads) as (_, url), openai.OpenAI(base_url=url, api_key="none") as client:

        def ask(chats: Iterator[list], stream: bool) -> None:
            given = {"max_tokens": NEW, "stream": stream, "extra_body": GREEDY}
            list(client.chat.completions.create(model="any", messages=next(chats), **given))

        def generate(chats: Iterator[list]) -> None:
            model.generate(next(chats), NEW, **GREEDY)

        for stream in (False, True):
            ours, theirs = itertools.tee([{"role": "user", "content": text}] for text in texts[stream::2])
            seconds = in_turns(
                len(texts) // 2, {"server": partial(ask, ours, stream), "generate": partial(generate, theirs)}
            )
            print(f"One client{', streamed' * stream}: {speed_over(seconds['server'], seconds['generate'])}")


def recalled(model: infopt.Model, encode: Callable[[str], list[int]], ids: list[int]) -> int:
    """Of pass keys that lie in the first half of a text, at even steps, how many the model can repeat at its end."""
    rng, count = random.Random(0), 0
    for number in range(KEYS):
        key, text = rng.randint(10_000, 99_999), ids[number * HAYSTACK : (number + 1) * HAYSTACK]
        place = (number + 1) * HAYSTACK // (2 * KEYS)
        text[place:place] = encode(f"\nThe pass key is {key}. Remember it. {key} is the pass key.\n")
        prompt = text + encode("\nWhat is the pass key? The pass key is")
        count += str(key) in model.generate(prompt, 8, temperature=0).text
    return count


def cache(setup: Setup, ids: list[int], arguments: argparse.Namespace) -> None:
    """KL is from the same model with its float16 cache."""
    after = replace(setup, model_id=str(compiled(setup, BASE)))
    engines = {"": Infopt(setup, "tvm", BASE)} | {spec: Infopt(after, "tvm", spec) for spec in arguments.caches}
    windows = [ids[start : start + LONG] for start in range(0, 4 * LONG, LONG)]
    whole = [torch.from_numpy(engines[""].logits(window, SCORED)).log_softmax(-1) for window in windows]
    for engine in engines.values():
        engine.start(ids[:LONG])
    seconds = in_turns(8 * arguments.rounds, {spec: partial(engine.decode, TURN) for spec, engine in engines.items()})
    encode = partial(AutoTokenizer.from_pretrained(setup.model_id).encode, add_special_tokens=False)
    for spec, engine in engines.items():
        speed = f"{TURN / statistics.median(seconds[spec]):.0f} tokens/s, {speed_over(seconds[spec], seconds[''])}"
        kl, keys = divergence(engine, windows, whole) if spec else 0, recalled(engine.model, encode, ids)
        print(f"{spec or 'float16'}: KL {kl:.4f}, {keys} of {KEYS} pass keys, {speed}")


PARTS = {part.__name__: part for part in (batches, drafts, prefix, server, cache)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--prompts", type=Path, required=True, help="Spec-Bench's")
    parser.add_argument("--work", type=Path, required=True, help="a folder in which models are kept")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--sequences", type=int, nargs="+", default=[16])
    parser.add_argument("--caches", nargs="+", default=["compress-kv", "compress-kv:tokens=1024"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    (work := arguments.work / Path(arguments.model).name).mkdir(parents=True, exist_ok=True)
    ids = AutoTokenizer.from_pretrained(arguments.model)(arguments.text.read_text("utf-8")[:200_000]).input_ids
    for name in arguments.parts:
        PARTS[name](Setup(arguments.model, work, arguments.threads), ids, arguments)


if __name__ == "__main__":
    main()
