"""Times both backends on CUDA beside Hugging Face, on a Llama of random weights, so that nothing is downloaded.

At its default size, that of Llama 2 7B, it needs about 32 GB of GPU memory, 40 GB of main memory and 50 GB of disk.
It fails if a build's predictions are not those of the same program computed by PyTorch on the CPU.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import infopt
from infopt.artifact.programs import read_program
from infopt.runtime.backend import choose_backend
from infopt.runtime.executor import Span

RECIPES = ["none", "quantize:bits=8", "quantize:bits=4:method=rtn"]
PROMPT, SHORT, NEW = 256, 16, 64
STEPS = (20, 8, 1, 1, 1, 1)
SCORED = sum(STEPS)
MOST_KL = 0.01
"""From the program's own definition. Float16 arithmetic should stay far below it."""

Generate = Callable[[list[int], int], object]


def random_llama(layers: int, width: int) -> torch.nn.Module:
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": width * 43 // 16, "num_attention_heads": width // 128}
    config = LlamaConfig(num_hidden_layers=layers, max_position_embeddings=4096, **sizes)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()


def rates(generate: Generate, ids: list[int]) -> tuple[float, float]:
    """Tokens a second, of a prompt and of decoding."""

    def seconds(prompt: list[int], count: int) -> float:
        start = time.perf_counter()
        generate(prompt, count)
        return time.perf_counter() - start

    return PROMPT / seconds(ids, 1), NEW / (seconds(ids[:SHORT], 1 + NEW) - seconds(ids[:SHORT], 1))


def time_beside(model: infopt.Model, reference: torch.nn.Module, ids: list[int], rounds: int) -> list[float]:
    """The median rates of each, after a round in which kernels are loaded and graphs captured."""

    def ours(prompt: list[int], count: int) -> object:
        model.reset()
        return model.generate(prompt, count, ignore_eos=True, speculate=False)

    def theirs(prompt: list[int], count: int) -> object:
        tokens = torch.tensor([prompt], device=reference.device)
        return reference.generate(tokens, max_new_tokens=count, do_sample=False, eos_token_id=None).tolist()

    samples = [(*rates(ours, ids), *rates(theirs, ids)) for _ in range(1 + rounds)]
    return [statistics.median(column) for column in zip(*samples[1:], strict=True)]


def stepped_logits(model: infopt.Model, ids: list[int]) -> torch.Tensor:
    """By steps of every kind, since each has kernels of its own, and twice, since the second is a replay."""
    executor, ends = model.engine.executor, [*itertools.accumulate(STEPS)]
    spans = [Span(0, ids[end - size : end], range(size)) for size, end in zip(STEPS, ends, strict=True)]
    best = [executor.step([span], top_k=1).logits for span in spans]
    for _ in range(2):
        executor.keep(0, ())
        logits = np.concatenate([executor.step([span]).logits for span in spans])
    executor.keep(0, ())
    np.testing.assert_allclose(np.concatenate(best)[:, 0], logits.max(1), atol=0.02)
    return torch.from_numpy(logits)


def divergences(expected: torch.Tensor, found: torch.Tensor) -> torch.Tensor:
    p, q = (x.float().cpu().log_softmax(-1) for x in (expected, found))
    return (p.exp() * (p - q)).sum(-1)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--width", type=int, default=4096, help="a multiple of 128")
    parser.add_argument("--backends", nargs="+", default=["tvm", "ort"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for backend in arguments.backends:
        choose_backend(backend, "cuda").require_build_tools()

    reference = random_llama(arguments.layers, arguments.width).cuda()
    ids = torch.randint(reference.config.vocab_size, (PROMPT,)).tolist()
    source = reference(torch.tensor([ids[:SCORED]], device=reference.device)).logits[0]
    print("| Backend | Passes | Worst KL from its program | KL from HF | Prompt tok/s | Decode tok/s | HF's | HF's |")
    print(f"{'|---' * 8}|")
    wrong = []
    for passes in RECIPES:
        for backend in arguments.backends:
            with tempfile.TemporaryDirectory(dir=".") as folder:
                (model := infopt.optimize(reference, passes, backend=backend, device="cuda")).save(folder)
                defined = read_program(Path(folder)).run(torch.tensor(ids[:SCORED]))[1]
            found = stepped_logits(model, ids)
            own, whole = float(divergences(defined, found).max()), float(divergences(source, found).mean())
            speeds = " | ".join(f"{rate:.0f}" for rate in time_beside(model, reference, ids, arguments.rounds))
            print(f"| {backend} | {passes} | {own:.5f} | {whole:.5f} | {speeds} |", flush=True)
            wrong += [] if own < MOST_KL else [f"{backend} with {passes}"]
            del model
    if wrong:
        sys.exit(f"These builds do not compute their programs: {', '.join(wrong)}.")


if __name__ == "__main__":
    main()
