"""Times infopt, llama.cpp, ONNX Runtime GenAI and Hugging Face on one model, with each one's quality beside it.

    python benchmarks/peers.py HuggingFaceTB/SmolLM2-360M-Instruct --text wikitext2-valid.txt --work DIR

docs/performance.md has the set-up and the method. Engines take turns within each round, so compare within one run.
"""

import argparse
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
from engines import Engine, GenAi, HuggingFace, Infopt, LlamaCpp
from transformers import AutoTokenizer

from infopt.bench import BandwidthProbe, step_seconds

WINDOWS, WINDOW, SCORED = 6, 512, 256
PROMPT, SHORT, LONG, NEW = 256, 64, 2048, 16
SETTLE_SECONDS = 0.5
"""Every engine's idle threads spin for a while, and would slow the next engine."""

Samples = dict[str, list[float]]


def make_engines(model: str, work: Path, threads: int, widths: list[int]) -> list[Engine]:
    engines: list[Engine] = []
    for bits in widths:
        passes = f"quantize:bits={bits}:method=rtn"
        engines += [Infopt(model, work, threads, bits, passes, backend) for backend in ("tvm", "ort")]
        engines += [LlamaCpp(model, work, threads, bits, f"Q{bits}_0", flash) for flash in (False, True)]
        engines.append(GenAi(model, work, threads, bits))
    return engines


def divergence(engine: Engine, windows: list[list[int]], reference: list[torch.Tensor]) -> float:
    """Mean KL divergence of the engine's predictions from the reference's, in nats."""
    found = [torch.from_numpy(engine.logits(window, SCORED)).log_softmax(-1) for window in windows]
    return statistics.fmean(float((p.exp() * (p - q)).sum(-1).mean()) for p, q in zip(reference, found, strict=True))


def rate(count: int, work: Callable[..., None], argument: object) -> float:
    start = time.perf_counter()
    work(argument)
    return count / (time.perf_counter() - start)


def time_prompt_and_steps(engine: Engine, ids: list[int], samples: Samples) -> None:
    samples["prompt"].append(rate(PROMPT, engine.start, ids[:PROMPT]))
    if isinstance(engine, Infopt):
        seconds = step_seconds(engine.model, (1, 2, 4))
        for size in (2, 4):
            samples[f"step{size}"].append(seconds[size] / seconds[1])


def time_decoding(engines: list[Engine], key: str, samples: dict[Engine, Samples]) -> None:
    """Turns are short, since a shared machine's speed changes from one second to the next."""
    for engine in engines:
        time.sleep(SETTLE_SECONDS)
        engine.decode(1)  # Wakes its threads.
        samples[engine][key].append(rate(NEW, engine.decode, NEW))


def spread(values: list[float], digits: int = 0) -> str:
    if not values:
        return ""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def print_table(engines: list[Engine], quality: dict[Engine, float], samples: dict[Engine, Samples]) -> None:
    print(f"| Engine | MiB | KL | Decode tok/s | Prompt tok/s | Decode at {LONG:,} | Step of 2 | Step of 4 |")
    print("|---" * 8 + "|")
    for engine in engines:
        rates = [spread(samples[engine][key]) for key in ("decode", "prompt", "long")]
        steps = [spread(samples[engine][key], 2) for key in ("step2", "step4")]
        cells = [engine.name, f"{engine.size / 2**20:.0f}", f"{quality[engine]:.4f}", *rates, *steps]
        print(f"| {' | '.join(cells)} |")


def print_ratios(engines: list[Engine], samples: dict[Engine, Samples], bandwidth: list[float]) -> None:
    """TVM against the fastest peer of its width, and ORT against GenAI, round by round."""
    print(f"\nMemory reads at {spread(bandwidth, 1)} GB/s.\n")
    for ours in (engine for engine in engines if isinstance(engine, Infopt)):
        rivals = GenAi if ours.model.backend == "ort" else (GenAi, LlamaCpp)
        peers = [engine for engine in engines if isinstance(engine, rivals) and engine.bits == ours.bits]
        for key in ("decode", "prompt", "long"):
            best = max(peers, key=lambda peer: statistics.median(samples[peer][key]))
            ratios = [a / b for a, b in zip(samples[ours][key], samples[best][key], strict=True)]
            print(f"{ours.name}, {key}: {spread(ratios, 2)} times {best.name}")
        shares = [100 * a * ours.size / 1e9 / b for a, b in zip(samples[ours]["decode"], bandwidth, strict=True)]
        print(f"{ours.name}, decode: {spread(shares)} percent of bandwidth")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="the Hub id of a Llama-architecture model")
    parser.add_argument("--text", type=Path, required=True, help="text to score and to use as prompts")
    parser.add_argument("--work", type=Path, required=True, help="a folder in which converted models are kept")
    parser.add_argument("--bits", type=int, nargs="+", default=[4, 8], choices=[4, 8])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()

    ids = AutoTokenizer.from_pretrained(arguments.model)(
        arguments.text.read_text("utf-8")[:100_000], verbose=False
    ).input_ids
    if len(ids) < WINDOWS * WINDOW:
        parser.error(f"the text has {len(ids)} tokens, and {WINDOWS * WINDOW} are needed")
    work = arguments.work / Path(arguments.model).name
    work.mkdir(parents=True, exist_ok=True)
    quantized = make_engines(arguments.model, work, arguments.threads, arguments.bits)
    original = HuggingFace(arguments.model, arguments.threads)
    engines = [*quantized, original]

    print("Scoring", file=sys.stderr)
    windows = [ids[start : start + WINDOW] for start in range(0, WINDOWS * WINDOW, WINDOW)]
    reference = [torch.from_numpy(original.logits(window, SCORED)).log_softmax(-1) for window in windows]
    quality = {engine: divergence(engine, windows, reference) for engine in quantized} | {original: 0.0}

    samples: dict[Engine, Samples] = {engine: defaultdict(list) for engine in engines}
    probe, bandwidth = BandwidthProbe(arguments.threads), []
    for number in range(arguments.rounds):
        print(f"Round {number + 1}", file=sys.stderr)
        for engine in engines:
            time.sleep(SETTLE_SECONDS)
            time_prompt_and_steps(engine, ids, samples[engine])
    print("Decoding", file=sys.stderr)
    for engine in engines:
        engine.start(ids[:SHORT])
    for _ in range(2 * arguments.rounds):
        bandwidth.append(probe.gigabytes_per_second())
        time_decoding(engines, "decode", samples)
    for engine in quantized:
        engine.start(ids[:LONG])
    for _ in range(arguments.rounds):
        time_decoding(quantized, "long", samples)

    print_table(engines, quality, samples)
    print_ratios(engines, samples, bandwidth)


if __name__ == "__main__":
    main()
