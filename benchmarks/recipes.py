"""Measures what each recipe costs in quality and gains in speed, beside the same model without it.

    python benchmarks/recipes.py HuggingFaceTB/SmolLM2-360M-Instruct skip-layers:ratio=0.1 sparsify:ratio=0.5 \\
        --text wikitext2-valid.txt --work DIR --formats none quantize:bits=8

Each recipe is compiled once, and then each format is added to it. Artifacts and their KL are kept in DIR, so a run can
be stopped and taken up again. docs/performance.md has the method.
"""

import argparse
import functools
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from engines import Setup
from peers import SHORT, WINDOW, WINDOWS, divergence, reference_predictions
from transformers import AutoTokenizer

import infopt
from infopt.artifact.folder import Artifact
from infopt.runtime.executor import Span

TURN, ANSWER = 4, 128


def compiled(source: str | Path, passes: str, folder: Path, calibration: Path | None = None) -> Path:
    if not folder.exists():
        print(f"Compiling {folder.name}", file=sys.stderr)
        infopt.optimize(source, passes, calibration=calibration).save(folder)
    return folder


def kept_divergence(folder: Path, windows: list[list[int]], reference: Callable[[], list[torch.Tensor]]) -> float:
    file = folder.with_name(f"{folder.name}.kl")
    if not file.exists():
        file.write_text(str(divergence(infopt.load(folder), windows, reference())))
    return float(file.read_text())


def step_times(models: list[infopt.Model], ids: list[int], turns: int, size: int = 1) -> list[list[float]]:
    """The median step of each turn. All models are given the same tokens, since a sparse one's speed follows them."""
    times: list[list[float]] = [[] for _ in models]
    for model in models:
        model.reset()
        model.engine.executor.keep(0, ())
        model.engine.executor.step([Span(0, ids[:SHORT], prompt=SHORT)])
        if states := model.engine.executor.recurrent:
            states.snapshot(0)
    for turn in range(turns):
        first = SHORT + turn * TURN % ANSWER
        for model, own in zip(models, times, strict=True):
            model.engine.executor.truncate(0, first)
            clock = [time.perf_counter()]
            for start in range(first, first + TURN, size):
                model.engine.executor.step([Span(0, ids[start : start + size], range(size))], top_k=1)
                clock.append(time.perf_counter())
            own.append(float(torch.tensor(clock, dtype=torch.float64).diff().median()))
    return times


def print_rows(form: str, folders: dict[str, Path], quality: dict[Path, float], times: list[list[float]]) -> None:
    manifests = [Artifact.open(folder).manifest for folder in folders.values()]
    for (recipe, folder), manifest, own in zip(folders.items(), manifests, times, strict=True):
        gain = statistics.median(plain / seconds for plain, seconds in zip(times[0], own, strict=True))
        predicted = manifests[0].report.bytes_per_step / manifest.report.bytes_per_step
        share = f"{predicted:.3f} | {(gain - 1) / (predicted - 1):.0%}" if predicted > 1.005 else " | "
        print(
            f"| {recipe} | {form} | {quality[folder]:.3f} | {1 / statistics.median(own):.1f} | {gain:.3f} | {share} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("recipes", nargs="+")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True, help="a folder in which artifacts are kept")
    parser.add_argument("--formats", nargs="+", default=["quantize:bits=8"])
    parser.add_argument("--calibration", type=Path)
    parser.add_argument("--backend", default="tvm", help="the one to time; KL is measured on TVM")
    parser.add_argument("--turns", type=int, default=96, help="0 measures quality alone")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()

    (work := arguments.work / Path(arguments.model).name).mkdir(parents=True, exist_ok=True)
    text = arguments.text.read_text(encoding="utf-8-sig")[: 32 * WINDOW * WINDOWS]
    ids = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids
    windows = [ids[start : start + WINDOW] for start in range(0, WINDOWS * WINDOW, WINDOW)]
    setup = Setup(arguments.model, work, arguments.threads, None)
    reference = functools.cache(lambda: reference_predictions(setup, windows))

    folders: dict[str, dict[str, Path]] = {form: {} for form in arguments.formats}
    quality = {}
    for recipe in ["none", *arguments.recipes]:
        name = recipe.replace(":", "-")
        plain = compiled(arguments.model, recipe, work / name, arguments.calibration if recipe != "none" else None)
        for form, own in folders.items():
            own[recipe] = plain if form == "none" else compiled(plain, form, work / f"{name},{form.replace(':', '-')}")
            quality[own[recipe]] = kept_divergence(own[recipe], windows, reference)
            print(f"{own[recipe].name}: KL {quality[own[recipe]]:.4f}", file=sys.stderr)
    reference.cache_clear()
    if arguments.turns:
        print(f"| Recipe | Format | KL | Decode tok/s | Speed | Bytes predict | Share gained |\n{'|---' * 7}|")
        for form, own in folders.items():
            models = [infopt.load(x, threads=arguments.threads, backend=arguments.backend) for x in own.values()]
            print_rows(form, own, quality, step_times(models, ids, arguments.turns))


if __name__ == "__main__":
    main()
