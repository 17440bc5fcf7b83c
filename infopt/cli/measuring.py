"""The commands that measure an artifact's speed and quality."""

from pathlib import Path
from typing import Annotated

from typer import Option

import infopt
from infopt.calibration.samples import Conversation, read_chats, read_prompts
from infopt.cli.display import (
    Backend,
    Bars,
    Device,
    Draft,
    Encoding,
    Folder,
    JsonFlag,
    Rebuild,
    Threads,
    acceptance,
    print_fields,
    print_json,
)
from infopt.errors import UsageError
from infopt.measure import speed as benchmark
from infopt.measure.speculation import SpeedUp, compare
from infopt.runtime.loading import load
from infopt.support.files import read_text

MAX_TEXT_BYTES = 64 * 2**20


def bench(
    folder: Folder,
    prompt_tokens: Annotated[int, Option(help="The length of the timed prompt.")] = 256,
    new_tokens: Annotated[int, Option(help="Tokens to decode in each round, or at most for each prompt.")] = 64,
    rounds: Annotated[int, Option(help="Rounds to take the median of.")] = 5,
    prompts: Annotated[
        Path | None, Option(metavar="FILE", help="Instead, answer these prompts with and without speculation.")
    ] = None,
    temperature: Annotated[float, Option(help="For --prompts. 0 is greedy.")] = 0,
    encoding: Encoding = None,
    draft: Draft = None,
    threads: Threads = None,
    backend: Backend = "auto",
    device: Device = "cpu",
    rebuild: Rebuild = False,
    as_json: JsonFlag = False,
) -> None:
    """Time prompts, decoding and steps of a few tokens, beside this machine's memory bandwidth."""
    if not prompts and (draft or temperature):
        raise UsageError("--draft and --temperature need --prompts, since speculation depends on the text.")
    questions = read_prompts(prompts, encoding) if prompts else None
    model = load(folder, threads=threads, backend=backend, device=device, rebuild=rebuild, draft=draft)
    if questions:
        speed_up = SpeedUp.of(compare(model, questions, new_tokens, temperature, Bars()))
        (print_json if as_json else _print_speed_up)(speed_up)
    else:
        (print_json if as_json else _print_speed)(benchmark.bench(model, prompt_tokens, new_tokens, rounds, Bars()))


def _print_speed_up(found: SpeedUp) -> None:
    print_fields(
        [
            ("Prompts", f"{found.prompts}, of which {found.identical} gave the same tokens both ways"),
            ("Plain", f"{found.plain_tokens_per_second:,.1f} tokens/s"),
            ("Speculative", f"{found.speculative_tokens_per_second:,.1f} tokens/s, {found.ratio:.2f}x"),
            ("Tokens per step", f"{found.tokens_per_step:.2f}"),
            ("Drafts accepted", acceptance(found.proposed, found.accepted) or "none were proposed"),
        ]
    )


def _print_speed(speed: benchmark.Speed) -> None:
    used, most, steps = speed.decode_gigabytes_per_second, speed.memory_gigabytes_per_second, speed.step_milliseconds
    share = f", {used / most:.0%} of the {most:.1f} GB/s that memory reads at" if most else ""
    print_fields(
        [
            ("Backend", f"{speed.backend}, {speed.threads} threads" if most else f"{speed.backend} on {speed.device}"),
            ("Kernels", speed.kernels),
            ("Prompt", f"{speed.prompt_tokens_per_second:,.0f} tokens/s over {speed.prompt_tokens} tokens"),
            ("Decode", f"{speed.decode_tokens_per_second:,.1f} tokens/s"),
            ("Bandwidth", f"{used:.1f} GB/s of weights{share}"),
            *((f"Step of {size}", f"{time:.2f} ms, {time / steps[1]:.2f}x") for size, time in steps.items()),
        ]
    )


def evaluate(
    folder: Folder,
    text: Annotated[Path | None, Option(help="Text that the model was not calibrated on.")] = None,
    chats: Annotated[
        Path | None, Option(help="Instead, score the replies in these chats, which may have tools.")
    ] = None,
    reference: Annotated[str | None, Option(help="The model to compare with. [default: the artifact's source]")] = None,
    windows: Annotated[int, Option(help="The most windows of 512 tokens, or chats, to score.")] = 16,
    trust_remote_code: Annotated[bool, Option("--trust-remote-code", help="Run the reference's own code.")] = False,
    encoding: Encoding = None,
    threads: Threads = None,
    backend: Backend = "auto",
    device: Device = "cpu",
    rebuild: Rebuild = False,
    as_json: JsonFlag = False,
) -> None:
    """Measure how far an artifact's predictions are from its source model's."""
    if text and not chats:
        content: str | list[Conversation] = read_text(text, "text", MAX_TEXT_BYTES, encoding)
    elif chats and not text:
        content = read_chats(chats, encoding)
    else:
        raise UsageError("Give either --text or --chats.")
    model = load(folder, threads=threads, backend=backend, device=device, rebuild=rebuild)
    quality = infopt.evaluate(
        model, content, reference=reference, windows=windows, trust_remote_code=trust_remote_code, progress=Bars()
    )
    if as_json:
        print_json(quality)
        return
    error = "" if quality.kl_standard_error is None else f" (standard error {quality.kl_standard_error:.4f})"
    print_fields(
        [
            ("Reference", quality.reference),
            (
                "Scored",
                f"{quality.tokens:,} tokens in {quality.windows} {'chats' if chats else 'windows'}, on {model.backend}",
            ),
            ("KL divergence", f"{quality.kl_mean:.4f} nats{error}, 99th percentile {quality.kl_p99:.3f}"),
            ("Same best token", f"{quality.top1_agreement:.1%}"),
            ("Perplexity", f"{quality.perplexity:.2f}, against the reference's {quality.reference_perplexity:.2f}"),
        ]
    )
