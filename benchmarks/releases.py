"""Compares versions of infopt, each in a process of its own and with an artifact that it compiled.

    pip install --no-deps --target OLD path/to/an/older/checkout
    python benchmarks/releases.py HuggingFaceTB/SmolLM2-360M-Instruct OLD=old-artifact new-artifact --text FILE

An artifact runs on this version unless a folder with another is named before it. Ratios are to the first.
docs/performance.md has the method.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

PROMPT, SHORT, NEW, STEP = 256, 64, 16, 8
SETTLE_SECONDS = 0.4
"""The last one's idle threads spin for a while."""

_model: Any = None


def load(package: str, artifact: str, threads: int) -> None:
    """Like the functions below, it runs in the version's own process, and uses only what every version has."""
    global _model
    if package:
        sys.path.insert(0, package)
    import infopt

    _model = infopt.load(artifact, threads=threads)


def logits(ids: list[int], last: int) -> Any:
    return _model.logits(ids, last)


def rates(ids: list[int], with_prompt: bool) -> dict[str, float]:
    """In tokens a second."""
    from infopt.runtime.executor import Span

    options = {"temperature": 0, "repetition_penalty": 1, "ignore_eos": True, "speculate": False}
    found = {"decode": NEW / _model.generate(ids[:SHORT], NEW + 1, **options).stats.decode_seconds}
    executor, slot, seconds = _model._executor, 5, []  # noqa: SLF001
    if not executor.length(slot):
        executor.step([Span(slot, ids[:SHORT])])
    for _ in range(3):
        start = time.perf_counter()
        executor.step([Span(slot, ids[SHORT : SHORT + STEP], range(STEP))], 1)
        seconds.append(time.perf_counter() - start)
        executor.truncate(slot, SHORT)
    if with_prompt:
        start = time.perf_counter()
        executor.step([Span(slot + 1, ids[:PROMPT], prompt=PROMPT)], 1)
        found["prompt"] = PROMPT / (time.perf_counter() - start)
        executor.keep(slot + 1, ())
    return found | {f"steps of {STEP}": STEP / statistics.median(seconds)}


class Version:
    def __init__(self, named: str, threads: int) -> None:
        package, _, artifact = named.rpartition("=")
        context, given = multiprocessing.get_context("spawn"), (package, artifact, threads)
        self.process = ProcessPoolExecutor(1, context, load, given)

    def logits(self, ids: list[int], last: int) -> Any:
        return self.process.submit(logits, ids, last).result()


def main() -> None:
    import engines
    import peers
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="the source, to measure the KL divergence from")
    parser.add_argument("artifacts", nargs="+", metavar="[PACKAGE=]ARTIFACT")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=30, help="every third times a prompt too")
    parser.add_argument("--no-kl", action="store_true")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    ids = AutoTokenizer.from_pretrained(arguments.model)(
        arguments.text.read_text("utf-8")[:100_000], verbose=False
    ).input_ids
    versions = {name: Version(name, arguments.threads) for name in arguments.artifacts}

    if not arguments.no_kl:
        windows = [ids[start : start + peers.WINDOW] for start in range(0, peers.WINDOWS * peers.WINDOW, peers.WINDOW)]
        reference = peers.reference_predictions(engines.Setup(arguments.model, Path(), arguments.threads), windows)
        for name, version in versions.items():
            print(f"{name}, KL: {peers.divergence(version, windows, reference):.4f}")
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for number in range(-1, arguments.rounds):  # The first warms up.
        for name, version in versions.items():
            time.sleep(SETTLE_SECONDS)
            for measure, rate in version.process.submit(rates, ids[:PROMPT], number % 3 == 0).result().items():
                samples[measure][name] += [rate] if number >= 0 else []
    for version in versions.values():
        version.process.shutdown()
    for measure, own in samples.items():
        for name, found in own.items():
            ratios = [x / y for x, y in zip(found, own[arguments.artifacts[0]], strict=True)]
            low, median, high = statistics.quantiles(ratios)
            rate = f"{statistics.median(found):.0f} tokens/s"
            print(f"{name}, {measure}: {rate}, {median:.3f}x (quartiles {low:.2f} and {high:.2f})")


if __name__ == "__main__":
    main()
