"""Times an artifact with its drafters against the peers, each with and without its prompt lookup, on Spec-Bench.

    python benchmarks/speculation_peers.py ARTIFACT --prompts question.jsonl --work DIR

The peers are made from the artifact's source model, as by peers.py, which measures their quality.
"""

import argparse
import time
from collections import defaultdict
from pathlib import Path

from engines import EngineAdapter, GenAi, LlamaCpp, PromptLookup, Setup, make_engine
from speculation import choose_prompts
from transformers import AutoTokenizer

import infopt
from infopt.artifact.folder import Artifact
from infopt.calibration.samples import Sample

NEW_TOKENS = 128
LOOKUPS = [None, PromptLookup(2, 1), PromptLookup(3, 3)]
SETTLE_SECONDS = 0.3


def answer_rates(
    source: str, models: dict[str, infopt.Model], peers: dict[str, EngineAdapter], prompts: list[Sample]
) -> dict[str, float]:
    """Decoded tokens a second: of each model, and of each peer under each of `LOOKUPS`."""
    answers, tokenizer = defaultdict(list), AutoTokenizer.from_pretrained(source)
    for prompt in prompts:
        ids = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True).input_ids
        for name, model in models.items():
            time.sleep(SETTLE_SECONDS)
            stats = model.generate(ids, NEW_TOKENS, temperature=0).stats
            answers[name].append((stats.decode_tokens, stats.decode_seconds))
        for name, peer in peers.items():
            assert isinstance(peer, LlamaCpp | GenAi)
            time.sleep(SETTLE_SECONDS)
            for lookup, answer in zip(LOOKUPS, peer.answer(ids, NEW_TOKENS, LOOKUPS), strict=True):
                answers[f"{name}, {lookup or 'plain'}"].append(answer)
    return {name: sum(count for count, _ in own) / sum(seconds for _, seconds in own) for name, own in answers.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("artifact", type=Path)
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True, help="a folder in which converted models are kept")
    parser.add_argument("--engines", nargs="+", default=["llama.cpp/Q4_K_M", "genai/int8:lookup"])
    parser.add_argument("--calibration", type=Path, help="text for llama.cpp's importance matrix")
    parser.add_argument("--each", type=int, default=2, help="prompts to take from each task")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()

    source = Artifact.open(arguments.artifact).manifest.source.name
    (work := arguments.work / Path(source).name).mkdir(parents=True, exist_ok=True)
    setup = Setup(source, work, arguments.threads, arguments.calibration)
    peers = {name: make_engine(name, setup) for name in arguments.engines}
    model = infopt.load(arguments.artifact, threads=arguments.threads)
    rates = answer_rates(source, {"infopt": model}, peers, choose_prompts(arguments.prompts, arguments.each))
    print("| Engine | Decode tok/s | infopt over it |\n|---|---|---|")
    for name, rate in rates.items():
        print(f"| {name} | {rate:.0f} | {rates['infopt'] / rate:.2f} |")


if __name__ == "__main__":
    main()
