"""The commands that measure an artifact's speed and quality."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

import infopt
from infopt.calibration.samples import Conversation, Question, read_chats, read_prompts, read_questions
from infopt.cli import accuracy_plot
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
from infopt.measure.accuracy import AccuracyReport, Trial, measure_accuracy
from infopt.measure.agreement import Agreement, encoder_speed
from infopt.measure.speculation import SpeedUp, compare
from infopt.runtime.encoding.encoder import Encoder
from infopt.runtime.loading import load
from infopt.runtime.model import Model
from infopt.support.files import read_text, user_path

MAX_TEXT_BYTES = 64 * 2**20
_ANSWER_TOKENS, _WIDTHS = 320, (4, 8)
_TEXT_RATES = "{texts_per_second:,.1f} a second, of {text_tokens:,} tokens each, or {tokens_per_second:,.0f} tokens/s"


def bench(
    folder: Folder,
    prompt_tokens: Annotated[int, Option(help="The length of the timed prompt.")] = 256,
    new_tokens: Annotated[
        int | None,
        Option(help="Tokens to decode in each round, or at most for each prompt. [default: 64; 320 for --questions]"),
    ] = None,
    rounds: Annotated[int, Option(help="Rounds to take the median of.")] = 5,
    prompts: Annotated[
        Path | None, Option(metavar="FILE", help="Instead, answer these prompts with and without speculation.")
    ] = None,
    questions: Annotated[
        Path | None, Option(metavar="FILE", help="Instead, measure accuracy on these, greedily and with --strategy.")
    ] = None,
    strategy: Annotated[str, Option(help="For --questions: vote, best, first, mbr or beam.")] = "vote",
    widths: Annotated[
        list[int] | None, Option("--n", "-n", help="For --questions: the attempts. May be repeated. [default: 4 and 8]")
    ] = None,
    answer: Annotated[
        str | None, Option(metavar="REGEX", help="For --questions: finds a reply's answer. [default: the last number]")
    ] = None,
    seeds: Annotated[int, Option(help="For --questions: try seeds from 0 to one less than this.")] = 1,
    plot: Annotated[Path | None, Option(metavar="SVG", help="For --questions: draw accuracy against seconds.")] = None,
    temperature: Annotated[
        float | None, Option(help="0 is greedy. [default: 0 for --prompts; as for a search for --questions]")
    ] = None,
    encoding: Encoding = None,
    draft: Draft = None,
    threads: Threads = None,
    backend: Backend = "auto",
    device: Device = "cpu",
    rebuild: Rebuild = False,
    as_json: JsonFlag = False,
) -> None:
    """Time prompts, decoding and steps of a few tokens, beside this machine's memory bandwidth."""
    if not (prompts or questions) and (draft or temperature):
        raise UsageError(
            "--draft and --temperature need --prompts or --questions, since speculation depends on the text."
        )
    if prompts and questions:
        raise UsageError("Give either --prompts or --questions.")
    opening = partial(load, folder, threads=threads, backend=backend, device=device, rebuild=rebuild, draft=draft)
    if questions:
        most = _ANSWER_TOKENS if new_tokens is None else new_tokens
        trial = Trial(strategy, widths or _WIDTHS, answer, seeds, most, temperature)
        (print_json if as_json else _print_accuracy)(
            _accuracy(opening, read_questions(questions, encoding), trial, plot)
        )
        return
    if widths or answer or plot or seeds != 1 or strategy != "vote":
        raise UsageError("--strategy, --n, --answer, --seeds and --plot need --questions.")
    asked, new_tokens = read_prompts(prompts, encoding) if prompts else None, 64 if new_tokens is None else new_tokens
    model = opening()
    if isinstance(model.runner, Encoder) and not asked:
        rates = encoder_speed(model.runner, min(prompt_tokens, model.max_context), rounds)
        print_json(rates) if as_json else print_fields([("Texts", _TEXT_RATES.format(**vars(rates)))])
    elif asked:
        speed_up = SpeedUp.of(compare(model, asked, new_tokens, temperature or 0, Bars()))
        (print_json if as_json else _print_speed_up)(speed_up)
    else:
        (print_json if as_json else _print_speed)(benchmark.bench(model, prompt_tokens, new_tokens, rounds, Bars()))


def _accuracy(
    opening: Callable[[], Model], questions: list[Question], trial: Trial, plot: Path | None
) -> AccuracyReport:
    """All that can be refused is, before the minutes of work."""
    for question in questions:
        trial.expected(question)
    path = plot and user_path(plot)
    if path and (path.suffix.lower() != ".svg" or path.is_dir() or not os.access(path.parent, os.W_OK)):
        raise UsageError(f"--plot takes the name of an .svg file, in a folder that can be written to, not {plot}.")
    report = measure_accuracy(opening(), questions, trial, Bars())
    if path:
        path.write_text(accuracy_plot.plot(report), encoding="utf-8")
    return report


def _print_accuracy(report: AccuracyReport) -> None:
    (greedy, *searches), fields = report.results, [("Questions", f"{report.questions:,}. Each ± is a standard error")]
    for each in (greedy, *searches):
        gain = f", {100 * (each.accuracy - greedy.accuracy):+.1f} ± {100 * each.gain_error:.1f} points"
        right = f"{each.accuracy:.1%} ± {100 * each.standard_error:.1f}{gain if each in searches else ''}"
        fields.append((each.method.capitalize(), f"{right}, in {each.seconds:.2f} s each"))
    print_fields(fields)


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
    audio: Annotated[Path | None, Option(help="For a model for speech: a recording, or a folder of them.")] = None,
    reference: Annotated[str | None, Option(help="The model to compare with. [default: the artifact's source]")] = None,
    windows: Annotated[int, Option(help="The most windows of 512 tokens, chats or tens of texts to score.")] = 16,
    trust_remote_code: Annotated[bool, Option("--trust-remote-code", help="Run the reference's own code.")] = False,
    encoding: Encoding = None,
    threads: Threads = None,
    backend: Backend = "auto",
    device: Device = "cpu",
    rebuild: Rebuild = False,
    as_json: JsonFlag = False,
) -> None:
    """Measure how far an artifact's predictions are from its source model's."""
    if sum(map(bool, (text, chats, audio))) != 1:
        raise UsageError("Give either --text or --chats, or for speech --audio.")
    content: str | list[Conversation] = str(audio)
    if text:
        content = read_text(text, "text", MAX_TEXT_BYTES, encoding)
    elif chats:
        content = read_chats(chats, encoding)
    model = load(folder, threads=threads, backend=backend, device=device, rebuild=rebuild)
    if (model.task == "transcribe") != bool(audio):
        raise UsageError("A model for speech is measured on --audio, and any other on --text or --chats.")
    quality = infopt.evaluate(
        model, content, reference=reference, windows=windows, trust_remote_code=trust_remote_code, progress=Bars()
    )
    if as_json:
        print_json(quality)
        return
    if isinstance(quality, Agreement):
        figures = f"{quality.mean:.5f} on average, and {quality.least:.5f} at least"
        scored = f"{quality.texts:,} texts, on {model.backend}"
        print_fields([("Reference", quality.reference), ("Scored", scored), (quality.measure.capitalize(), figures)])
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
