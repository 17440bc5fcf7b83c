"""Times infopt, llama.cpp and ONNX Runtime GenAI on one model, with each one's quality beside it.

    python benchmarks/peers.py HuggingFaceTB/SmolLM2-360M-Instruct --text wikitext2-valid.txt --work DIR

docs/performance.md has the set-up and the method. Engines take turns within each round, so compare within one run.
"""

import argparse
import json
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
from engines import EngineAdapter, Infopt, Setup, make_engine
from transformers import AutoModelForCausalLM, AutoTokenizer

from infopt import Model
from infopt.measure.speed import BandwidthProbe, step_seconds

WINDOWS, WINDOW, SCORED = 6, 512, 256
PROMPT, SHORT, LONG, NEW = 256, 64, 2048, 16
SETTLE_SECONDS = 0.5
"""Every engine's idle threads spin for a while, and would slow the next engine."""

ENGINES = ["tvm/quantize:bits=4", "ort/quantize:bits=4", "llama.cpp/Q4_0", "llama.cpp/Q4_0:flash", "genai/int4"]

Engines = dict[str, EngineAdapter]
Samples = dict[str, list[float]]


@torch.no_grad()
def reference_predictions(setup: Setup, windows: list[list[int]]) -> list[torch.Tensor]:
    model = AutoModelForCausalLM.from_pretrained(setup.model_id, dtype=torch.float32)
    return [model(torch.tensor([window]), logits_to_keep=SCORED).logits[0].log_softmax(-1) for window in windows]


def divergence(engine: EngineAdapter | Model, windows: list[list[int]], reference: list[torch.Tensor]) -> float:
    """Mean KL divergence of the engine's predictions from the reference's, in nats."""
    found = [torch.from_numpy(engine.logits(window, SCORED)).log_softmax(-1) for window in windows]
    return statistics.fmean(float((p.exp() * (p - q)).sum(-1).mean()) for p, q in zip(reference, found, strict=True))


def rate(count: int, work: Callable[..., None], argument: object) -> float:
    start = time.perf_counter()
    work(argument)
    return count / (time.perf_counter() - start)


def time_prompt_and_steps(engine: EngineAdapter, ids: list[int], samples: Samples) -> None:
    samples["prompt"].append(rate(PROMPT, engine.start, ids[:PROMPT]))
    if isinstance(engine, Infopt):
        seconds = step_seconds(engine.model, (1, 2, 4))
        for size in (2, 4):
            samples[f"step{size}"].append(seconds[size] / seconds[1])


def time_decoding(engines: Engines, key: str, samples: dict[str, Samples]) -> None:
    """Turns are short, since a shared machine's speed changes from one second to the next."""
    for name, engine in engines.items():
        time.sleep(SETTLE_SECONDS)
        engine.decode(1)  # Wakes its threads.
        samples[name][key].append(rate(NEW, engine.decode, NEW))


def share_read(engines: Engines) -> float:
    """Of its weights, by one token. Only infopt says how many are routed experts, so that stands for every engine."""
    routings = (x.model.engine.executor.signature.routing for x in engines.values() if isinstance(x, Infopt))
    return next(((x.dense + x.chosen) / (x.dense + x.experts) for x in routings if x), 1)


def time_all(engines: Engines, ids: list[int], rounds: int, long: bool, threads: int) -> dict[str, Samples]:
    samples: dict[str, Samples] = {name: defaultdict(list) for name in engines}
    for number in range(rounds):
        print(f"Round {number + 1}", file=sys.stderr)
        for name, engine in engines.items():
            time.sleep(SETTLE_SECONDS)
            time_prompt_and_steps(engine, ids, samples[name])
    print("Decoding", file=sys.stderr)
    probe, read = BandwidthProbe(threads), share_read(engines)
    for engine in engines.values():
        engine.start(ids[:SHORT])
    for _ in range(3 * rounds):
        bandwidth = probe.gigabytes_per_second() * 1e9
        time_decoding(engines, "decode", samples)
        for name, engine in engines.items():
            samples[name]["bandwidth"].append(100 * samples[name]["decode"][-1] * engine.size * read / bandwidth)
    if long:
        for engine in engines.values():
            engine.start(ids[:LONG])
        for _ in range(rounds):
            time_decoding(engines, "long", samples)
    return samples


def spread(values: list[float], digits: int = 0) -> str:
    if not values:
        return ""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def print_table(engines: Engines, quality: dict[str, float], samples: dict[str, Samples]) -> None:
    titles = {"decode": "Decode tok/s", "prompt": "Prompt tok/s", "long": f"Decode at {LONG:,}"}
    titles |= {"bandwidth": "Percent of bandwidth", "step2": "Step of 2", "step4": "Step of 4"}
    titles = {key: title for key, title in titles.items() if any(each[key] for each in samples.values())}
    print(f"| {' | '.join(['Engine', 'MiB', 'KL', *titles.values()])} |\n{'|---' * (3 + len(titles))}|")
    for name, engine in engines.items():
        figures = [spread(samples[name][key], 2 if key.startswith("step") else 0) for key in titles]
        print(f"| {' | '.join([name, f'{engine.size / 2**20:.0f}', f'{quality[name]:.4f}', *figures])} |")


def print_ratio(samples: Samples, others: Samples, label: str) -> None:
    """Turn by turn, which cancels the machine's slow drift."""
    for key in ("decode", "prompt", "long"):
        if ratios := [a / b for a, b in zip(samples[key], others[key], strict=True)]:
            print(f"{label}, {key}: {spread(ratios, 2)}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a Hub id. llama.cpp takes SmolLM2 and Granite 3 MoE only")
    parser.add_argument("--text", type=Path, required=True, help="text to score and to use as prompts")
    parser.add_argument("--work", type=Path, required=True, help="a folder in which converted models are kept")
    parser.add_argument("--engines", nargs="+", default=ENGINES, help=make_engine.__doc__)
    parser.add_argument("--calibration", type=Path, help="other text, on which infopt and llama.cpp both calibrate")
    parser.add_argument("--ratio", nargs=2, action="append", default=[], help="two engines whose speeds to divide")
    parser.add_argument("--long", action="store_true", help=f"also decode after {LONG:,} tokens")
    parser.add_argument("--json", type=Path, help="write every measurement here, for plot.py")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if strays := {name for pair in arguments.ratio for name in pair} - set(arguments.engines):
        parser.error(f"--ratio names {', '.join(strays)}, which --engines does not")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    text = arguments.text.read_text("utf-8")[:100_000]
    ids = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids
    if len(ids) < WINDOWS * WINDOW:
        sys.exit(f"The text has {len(ids)} tokens, and {WINDOWS * WINDOW} are needed.")
    work = arguments.work / Path(arguments.model).name
    work.mkdir(parents=True, exist_ok=True)
    setup = Setup(arguments.model, work, arguments.threads, arguments.calibration)
    engines = {name: make_engine(name, setup) for name in arguments.engines}

    print("Scoring", file=sys.stderr)
    windows = [ids[start : start + WINDOW] for start in range(0, WINDOWS * WINDOW, WINDOW)]
    reference = reference_predictions(setup, windows)
    quality = {name: divergence(engine, windows, reference) for name, engine in engines.items()}
    samples = time_all(engines, ids, arguments.rounds, arguments.long, arguments.threads)

    print_table(engines, quality, samples)
    for ours, theirs in arguments.ratio:
        print_ratio(samples[ours], samples[theirs], f"{ours} over {theirs}")
    if arguments.json:
        rows = {name: {"bytes": each.size, "kl": quality[name], **samples[name]} for name, each in engines.items()}
        arguments.json.write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
