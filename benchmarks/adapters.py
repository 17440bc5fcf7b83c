"""What LoRA adapters cost: requests that each have their own, against the same requests on the artifact alone.

    python benchmarks/adapters.py ARTIFACT --work DIR

The adapters have random factors. Decoding is greedy and without drafts, and the two models take turns.
"""

import argparse
import time
from collections import defaultdict
from pathlib import Path

import peft
import torch
from peers import PROMPT, SETTLE_SECONDS, SHORT, spread
from transformers import AutoModelForCausalLM

import infopt
from infopt.artifact.manifest import Manifest

NEW = 24
TARGETS = {"every linear": "all-linear", "q_proj and v_proj": ["q_proj", "v_proj"]}


def write_adapter(source: str, folder: Path, rank: int, targets: str | list[str]) -> Path:
    config = peft.LoraConfig(r=rank, lora_alpha=1, target_modules=targets, init_lora_weights=False)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(source), config).save_pretrained(folder)
    return folder


def seconds(model: infopt.Model, names: list[str | None], length: int, new: int) -> tuple[float, float]:
    """To read a prompt of its own for each name, and then to decode them together."""
    engine, options = model.engine, {"temperature": 0, "ignore_eos": True, "speculate": False}
    prompts, times = [list(range(first, first + length)) for first in range(len(names))], []
    model.reset()
    time.sleep(SETTLE_SECONDS)
    for count in (1, new):
        pairs = zip(prompts, names, strict=True)
        requests = [engine.request(ids, adapter=name, max_new_tokens=count, **options) for ids, name in pairs]
        start = time.perf_counter()
        engine.run(requests)
        times.append(time.perf_counter() - start)
    return times[0], times[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("artifact", type=Path)
    parser.add_argument("--work", type=Path, required=True, help="a folder for the adapters")
    parser.add_argument("--adapters", type=int, default=4)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    source, names = Manifest.read(arguments.artifact).source.name, [str(x) for x in range(arguments.adapters)]
    cases = {
        "decode, an adapter for each request": (names, SHORT, NEW, 1),
        "decode, one request": (names[:1], SHORT, NEW, 1),
        "decode, requests without adapters": ([None] * len(names), SHORT, NEW, 1),
        "prompt": (names[:1], PROMPT, 1, 0),
    }
    options = {"backend": arguments.backend, "threads": arguments.threads}
    base = infopt.load(arguments.artifact, **options)
    for kind, targets in TARGETS.items():
        folders = {x: write_adapter(source, arguments.work / kind / x, arguments.rank, targets) for x in names}
        adapted, ratios = infopt.load(arguments.artifact, adapters=folders, **options), defaultdict(list)
        for _ in range(arguments.rounds):
            for case, (own, length, new, part) in cases.items():
                plain = seconds(base, [None] * len(own), length, new)[part]
                ratios[case].append(plain / seconds(adapted, own, length, new)[part])
        for case, found in ratios.items():
            print(f"On {kind}; {case}: {spread(found, 2)} of the base's speed")


if __name__ == "__main__":
    main()
