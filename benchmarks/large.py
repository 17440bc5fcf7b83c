"""Compiles a model of Llama 3 8B's shape, and times its decoding against llama.cpp's Q4_0.

    python benchmarks/large.py --calibration short.txt --work DIR

The weights are random, so this says nothing of quality. It takes 42 GB of disk, and 10 GB of memory to time both.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import torch
from compiling import measure_compile
from engines import Setup, make_engine
from peers import SHORT, spread, time_decoding
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIG = LlamaConfig(
    vocab_size=128_256, hidden_size=4096, intermediate_size=14_336, num_hidden_layers=32, num_attention_heads=32,
    num_key_value_heads=8, max_position_embeddings=8192, dtype="bfloat16", architectures=["LlamaForCausalLM"],
)  # fmt: skip
PASSES = "quantize:bits=4"
OURS, THEIRS = f"tvm/{PASSES}", "llama.cpp/Q4_0"


def write_random_model(folder: Path) -> None:
    """A shard for each weight, so that memory holds only one."""
    with torch.device("meta"):
        shapes = {name: x.shape for name, x in AutoModelForCausalLM.from_config(CONFIG).named_parameters()}
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
    torch.manual_seed(0)
    for name, shape in shapes.items():
        weight = torch.ones(shape) if len(shape) == 1 else torch.empty(shape).normal_(0, CONFIG.initializer_range)
        save_file({name: weight.bfloat16()}, folder / f"{name}.safetensors")
    index = {"metadata": {}, "weight_map": {name: f"{name}.safetensors" for name in shapes}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    CONFIG.save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--calibration", type=Path, required=True, help="a few thousand tokens of text")
    parser.add_argument("--work", type=Path, required=True, help="a folder in which the models are kept")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()

    source, artifact = arguments.work / "source", arguments.work / f"infopt-{PASSES.replace(':', '-')}"
    if not (source / "config.json").exists():
        write_random_model(source)
    if not artifact.exists():
        options = ["--passes", PASSES, "--calibration", arguments.calibration, "--threads", arguments.threads]
        measure_compile(source, "-o", artifact, *options)

    setup = Setup(str(source), arguments.work, arguments.threads)
    engines = {name: make_engine(name, setup) for name in (OURS, THEIRS)}
    samples: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in engines}
    for engine in engines.values():
        engine.start(list(range(SHORT)))
    for _ in range(arguments.rounds):
        time_decoding(engines, "decode", samples)
    for name, engine in engines.items():
        print(f"{name}: {engine.size / 2**20:,.0f} MiB, {spread(samples[name]['decode'], 1)} tokens/s")
    print("Ratio:", spread([a / b for a, b in zip(*(each["decode"] for each in samples.values()), strict=True)], 2))


if __name__ == "__main__":
    main()
