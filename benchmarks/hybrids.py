"""Times hybrids of published shapes with random weights, at 4 bits, and counts what a second chat turn reads again.

    python benchmarks/hybrids.py --work DIR

docs/performance.md has the method.
"""

import argparse
import statistics
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import infopt
from infopt.measure.speed import BandwidthProbe, bytes_read, step_seconds

EOS = 2
SHAPES = {
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
    },
    "LFM2-350M": {
        "model_type": "lfm2",
        "vocab_size": 65_536,
        "hidden_size": 1024,
        "intermediate_size": 6656,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    },
}
PLAIN = {"temperature": 0, "ignore_eos": True, "speculate": False}


def compiled(name: str, work: Path) -> Path:
    if not (folder := work / name).exists():
        config = AutoConfig.for_model(**SHAPES[name], tie_word_embeddings=True, eos_token_id=EOS)
        source = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        infopt.optimize(source, "quantize:bits=4:method=rtn").save(folder)
    return folder


def message(length: int) -> list[int]:
    return [*np.random.default_rng(length).integers(EOS + 1, 60_000, length - 1).tolist(), EOS]


def read_again(model: infopt.Model, is_rewritten: bool) -> float:
    """Of a first turn of 1,000 tokens. A template may rewrite the reply, as Qwen's drops the reasoning."""
    model.reset()
    prompt = [*message(50), *message(882), 5, 6, 7, 8]
    reply = model.generate(prompt, 64, temperature=0, ignore_eos=True).token_ids
    chat = [*prompt[:-2], 9, 9, *reply] if is_rewritten else prompt + reply
    return 1 - model.generate([*chat, EOS, *message(30)], 1).stats.cached_tokens / len(chat)


def measure(model: infopt.Model, probe: BandwidthProbe) -> list[float]:
    model.reset()
    prompt = model.generate(message(256), 1, **PLAIN).stats
    bandwidth = probe.gigabytes_per_second() * 1e9
    decode = model.generate(message(64), 33, **PLAIN).stats
    rate, steps = decode.steps / decode.decode_seconds, step_seconds(model, (1, 4))
    return [rate, 256 / prompt.prefill_seconds, 100 * rate * bytes_read(model) / bandwidth, steps[4] / steps[1]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, required=True, help="a folder in which the artifacts are kept")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()

    titles = [
        "Decode tok/s",
        "Prompt tok/s",
        "Percent of bandwidth",
        "Step of 4",
        "Read again",
        "If the reply is rewritten",
    ]
    print(f"| Shape | Weights MiB | State MiB | {' | '.join(titles)} |\n{'|---' * (3 + len(titles))}|")
    probe = BandwidthProbe(arguments.threads)
    for name in SHAPES:
        model = infopt.load(compiled(name, arguments.work), threads=arguments.threads)
        rounds = [measure(model, probe) for _ in range(arguments.rounds + 1)][1:]
        cells = [f"{bytes_read(model) / 2**20:.0f}", f"{model.engine.executor.state_bytes / 2**20:.1f}"]
        for values, digits in zip(zip(*rounds, strict=True), (0, 0, 0, 2), strict=True):
            cells.append(
                f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"
            )
        cells += [f"{read_again(model, is_rewritten):.1%}" for is_rewritten in (False, True)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
