"""Times beams and votes beside plain decoding, and many samples of a long prompt beside an older version.

    python benchmarks/search.py ARTIFACT --questions FILE
    python benchmarks/search.py ARTIFACT --text FILE --older PACKAGE=ARTIFACT

`infopt bench --questions` measures accuracy. docs/performance.md has the method.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import releases

BEAM_TOKENS, LONG_PROMPT, SAMPLES, SAMPLE_TOKENS = 64, 2000, 16, 24


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def beams_and_votes(artifact: str, questions: list[str], threads: int) -> None:
    """Each runs from an empty cache, so each reads its prompt once."""
    import infopt
    from infopt.measure.accuracy import last_number

    model, totals = infopt.load(artifact, threads=threads), dict[str, list[float]]()
    fixed = {"temperature": 0, "ignore_eos": True, "speculate": False}
    for question in questions:
        chat, sampled = [{"role": "user", "content": question}], {"temperature": 0.7, "max_new_tokens": 320}

        def one_by_one(chat: list = chat, sampled: dict = sampled) -> None:
            for request in model.engine.inputs.requests([chat], 8, sampled | {"seed": 0}):
                model.engine.run([request])

        ways = {
            "greedy": partial(model.generate, chat, BEAM_TOKENS, **fixed),
            "4 beams": partial(model.generate, chat, BEAM_TOKENS, num_beams=4, **fixed),
            "8 samples in turn": one_by_one,
            "a vote among the same 8": partial(model.search, chat, "vote", n=8, answer=last_number, seed=0, **sampled),
        }
        for name, way in ways.items():
            model.engine.drop_prefixes()
            totals.setdefault(name, []).append(seconds(way))
    names = list(totals)
    for plain, searched in (names[:2], names[2:]):
        ratios = [x / y for x, y in zip(totals[searched], totals[plain], strict=True)]
        whole = sum(totals[searched]) / sum(totals[plain])
        print(f"{searched}: median {statistics.median(ratios):.2f}x the time of {plain}, {whole:.2f}x in all")


def sample_rate(ids: list[int]) -> float:
    """In the version's own process. The prompt is in the cache from the second round on."""
    model, options = releases._model, {"temperature": 1, "top_k": 40, "seed": 0, "ignore_eos": True}  # noqa: SLF001
    short, long = (
        seconds(partial(model.generate, ids, count, n=SAMPLES, **options)) for count in (2, 2 + SAMPLE_TOKENS)
    )
    return SAMPLES * SAMPLE_TOKENS / (long - short)


def many_samples(artifacts: list[str], text: str, threads: int, rounds: int) -> None:
    from tokenizers import Tokenizer

    ids = Tokenizer.from_file(f"{artifacts[-1]}/tokenizer.json").encode(text).ids[:LONG_PROMPT]
    versions, rates = [releases.Version(name, threads) for name in artifacts], []
    for _ in range(1 + rounds):
        rates.append([])
        for version in versions:
            time.sleep(releases.SETTLE_SECONDS)
            rates[-1].append(version.process.submit(sample_rate, ids).result())
    for number, name in enumerate(artifacts):
        rate, ratio = (
            statistics.median(x[number] / (x[0] if is_ratio else 1) for x in rates[1:]) for is_ratio in (0, 1)
        )
        print(f"{name}, {SAMPLES} samples after {LONG_PROMPT:,} tokens: {rate:.0f} tokens/s, {ratio:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("artifact")
    parser.add_argument("--questions", type=Path, help="JSON Lines, each with a 'question'")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--older", nargs="*", default=[], metavar="PACKAGE=ARTIFACT", help="as for releases.py")
    parser.add_argument("--rounds", type=int, default=10, help="or questions")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    if arguments.questions:
        lines = arguments.questions.read_text("utf-8").splitlines()[: arguments.rounds]
        beams_and_votes(arguments.artifact, [json.loads(line)["question"] for line in lines], arguments.threads)
    if arguments.text:
        text = arguments.text.read_text("utf-8")[:50_000]
        many_samples([*arguments.older, arguments.artifact], text, arguments.threads, arguments.rounds)


if __name__ == "__main__":
    main()
