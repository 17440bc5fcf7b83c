"""Times speculative against plain decoding on each of Spec-Bench's six tasks (Xia et al., 2024).

    python benchmarks/speculation.py ARTIFACT --prompts question.jsonl

The file has the tasks one after another, in equal numbers. docs/performance.md has the method.
"""

import argparse
import statistics
import sys
from pathlib import Path

import infopt
from infopt.calibration.samples import Sample, read_prompts
from infopt.cli.display import Bars, acceptance
from infopt.measure.speculation import Pair, SpeedUp, compare

TASKS = ["conversation", "translation", "summarization", "QA", "maths", "RAG"]


def choose_prompts(path: Path, each: int) -> list[Sample]:
    """Evenly spaced within each task. Tasks take turns, so that none has drafters that are warmer than another's."""
    prompts = read_prompts(path)
    size = len(prompts) // len(TASKS)
    if len(prompts) % len(TASKS) or not 0 < each <= size:
        sys.exit(f"{len(prompts)} prompts are not {len(TASKS)} equal tasks of at least {each}.")
    return [prompts[task * size + turn * size // each] for turn in range(each) for task in range(len(TASKS))]


def parting_gap(model: infopt.Model, pair: Pair) -> float | None:
    """Where the two answers first differ, how far apart their tokens' logits are. An answer that ends has none."""
    answers = pair.plain.token_ids, pair.speculative.token_ids
    for place, (one, other) in enumerate(zip(*answers, strict=False)):
        if one != other:
            (logits,) = model.logits(pair.prompt + answers[0][:place], last=1)
            return abs(float(logits[one] - logits[other]))
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("artifact", type=Path)
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--each", type=int, default=8, help="prompts to take, evenly spaced, from each task")
    parser.add_argument("--draft", type=Path)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()

    chosen = choose_prompts(arguments.prompts, arguments.each)
    model = infopt.load(arguments.artifact, threads=arguments.threads, backend=arguments.backend, draft=arguments.draft)
    pairs = compare(model, chosen, 128, arguments.temperature, Bars())

    print("| Task | Plain tok/s | Speed-up | Tokens a step | Same tokens | Drafts accepted |\n" + "|---" * 6 + "|")
    for task, own in [*((task, pairs[number :: len(TASKS)]) for number, task in enumerate(TASKS)), ("all", pairs)]:
        found = SpeedUp.of(own)
        figures = f"{found.plain_tokens_per_second:.0f} | {found.ratio:.2f} | {found.tokens_per_step:.2f}"
        counts = f"{found.identical} of {found.prompts} | {acceptance(found.proposed, found.accepted)}"
        print(f"| {task} | {figures} | {counts} |")
    if not arguments.temperature and (gaps := [gap for pair in pairs if (gap := parting_gap(model, pair)) is not None]):
        print(f"Logit gap where {len(gaps)} answers part: median {statistics.median(gaps):.3f}, most {max(gaps):.3f}")


if __name__ == "__main__":
    main()
