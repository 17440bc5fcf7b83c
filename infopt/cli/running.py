"""The commands that run an artifact."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

import infopt
from infopt import bench as benchmark
from infopt.cli.display import Bars, Device, JsonFlag, Threads, print_fields, print_json
from infopt.errors import UsageError
from infopt.files import decode, read_text
from infopt.model import Model, Prompt, load
from infopt.runtime.request import Generation
from infopt.runtime.sampling import GenerationOptions

MAX_STDIN_BYTES = 16 * 2**20
MAX_TEXT_BYTES = 64 * 2**20

Folder = Annotated[Path, Argument(metavar="DIR", help="An artifact.")]
Backend = Annotated[str, Option(help="tvm or ort; auto is the one that the artifact was compiled for.")]
Rebuild = Annotated[bool, Option("--rebuild", help="Ignore the artifact's native code, and build it again.")]
System = Annotated[str | None, Option(help="A system message for the chat template.")]
MaxNewTokens = Annotated[int, Option(help="The most tokens to generate.")]
Temperature = Annotated[float | None, Option(help="0 is greedy. Sampling defaults come from the model.")]
TopK = Annotated[int | None, Option(help="Sample among this many likeliest tokens.")]
TopP = Annotated[float | None, Option(help="Sample among the likeliest tokens that reach this probability.")]
MinP = Annotated[float | None, Option(help="Drop tokens less than this share as likely as the best.")]
TopNSigma = Annotated[float | None, Option(help="Drop logits this many standard deviations below the best.")]
Penalty = Annotated[float | None, Option(help="Above 1, discourages tokens already seen.")]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.")]
Stop = Annotated[list[str] | None, Option(help="End before this string. May be repeated.")]


def run(
    context: Context,
    folder: Folder,
    prompt: Annotated[str | None, Argument(help="[default: standard input]")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text as it is, without the chat template.")] = False,
    system: System = None,
    max_new_tokens: MaxNewTokens = 128,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    top_n_sigma: TopNSigma = None,
    repetition_penalty: Penalty = None,
    seed: Seed = None,
    stop: Stop = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the end-of-text token.")] = False,
    threads: Threads = None,
    backend: Backend = "auto",
    device: Device = "cpu",
    rebuild: Rebuild = False,
    as_json: JsonFlag = False,
) -> None:
    """Answer one prompt, through the model's chat template if it has one."""
    options = _generation_options(context)
    text = _read_stdin() if prompt is None else prompt
    if not (text if raw else text.strip()):
        raise UsageError("The prompt is empty. Give it as an argument or on standard input.")
    model = load(folder, threads=threads, backend=backend, device=device, rebuild=rebuild)
    is_chat = not raw and model._require_tokenizer("A text prompt").has_chat_template
    if system and not is_chat:
        raise UsageError("--system needs the model's chat template, and that is missing or turned off by --raw.")
    request: Prompt = [*_opening(system), {"role": "user", "content": text.strip()}] if is_chat else text
    if as_json:
        print_json(model.generate(request, **options))
    else:
        _print_speed(_print_answer(model, request, options))


def chat(
    context: Context,
    folder: Folder,
    system: System = None,
    max_new_tokens: MaxNewTokens = 512,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    top_n_sigma: TopNSigma = None,
    repetition_penalty: Penalty = None,
    seed: Seed = None,
    stop: Stop = None,
    threads: Threads = None,
    backend: Backend = "auto",
    device: Device = "cpu",
    rebuild: Rebuild = False,
) -> None:
    """Talk with a model, a line at a time. /reset starts again, and /exit or Ctrl-D leaves."""
    options = _generation_options(context)
    model = load(folder, threads=threads, backend=backend, device=device, rebuild=rebuild)
    if not model._require_tokenizer("A chat").has_chat_template:
        raise UsageError("This model has no chat template. Use `infopt run` to continue a text.")
    messages = _opening(system)
    while (line := _read_line()) not in (None, "/exit"):
        if line == "/reset":
            messages = _opening(system)
        elif line:
            question = {"role": "user", "content": line}
            try:
                answer = _print_answer(model, [*messages, question], options)
            except UsageError as error:
                print(f"error: {error} Type /reset to start again.", file=sys.stderr)
                continue
            _print_speed(answer)
            messages += [question, {"role": "assistant", "content": answer.text}]


def bench(
    folder: Folder,
    prompt_tokens: Annotated[int, Option(help="The length of the timed prompt.")] = 256,
    new_tokens: Annotated[int, Option(help="Tokens to decode in each round.")] = 64,
    rounds: Annotated[int, Option(help="Rounds to take the median of.")] = 5,
    threads: Threads = None,
    backend: Backend = "auto",
    device: Device = "cpu",
    rebuild: Rebuild = False,
    as_json: JsonFlag = False,
) -> None:
    """Time prompts, decoding and steps of a few tokens, beside this machine's memory bandwidth."""
    model = load(folder, threads=threads, backend=backend, device=device, rebuild=rebuild)
    speed = benchmark.bench(model, prompt_tokens, new_tokens, rounds, Bars())
    if as_json:
        print_json(speed)
        return
    used, most, steps = speed.decode_gigabytes_per_second, speed.memory_gigabytes_per_second, speed.step_milliseconds
    print_fields(
        [
            ("Backend", f"{speed.backend}, {speed.threads} threads"),
            ("Prompt", f"{speed.prompt_tokens_per_second:,.0f} tokens/s over {speed.prompt_tokens} tokens"),
            ("Decode", f"{speed.decode_tokens_per_second:,.1f} tokens/s"),
            ("Bandwidth", f"{used:.1f} GB/s of weights, {used / most:.0%} of the {most:.1f} GB/s that memory reads at"),
            *((f"Step of {size}", f"{time:.2f} ms, {time / steps[1]:.2f}x") for size, time in steps.items()),
        ]
    )


def evaluate(
    folder: Folder,
    text: Annotated[Path, Option(help="Text that the model was not calibrated on.")],
    reference: Annotated[str | None, Option(help="The model to compare with. [default: the artifact's source]")] = None,
    windows: Annotated[int, Option(help="The most windows of 512 tokens to score.")] = 16,
    trust_remote_code: Annotated[bool, Option("--trust-remote-code", help="Run the reference's own code.")] = False,
    threads: Threads = None,
    backend: Backend = "auto",
    device: Device = "cpu",
    rebuild: Rebuild = False,
    as_json: JsonFlag = False,
) -> None:
    """Measure how far an artifact's predictions are from its source model's."""
    content = read_text(text, "text", MAX_TEXT_BYTES)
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
            ("Scored", f"{quality.tokens:,} tokens in {quality.windows} windows, on {model.backend}"),
            ("KL divergence", f"{quality.kl_mean:.4f} nats{error}, 99th percentile {quality.kl_p99:.3f}"),
            ("Same best token", f"{quality.top1_agreement:.1%}"),
            ("Perplexity", f"{quality.perplexity:.2f}, against the reference's {quality.reference_perplexity:.2f}"),
        ]
    )


def _generation_options(context: Context) -> dict[str, Any]:
    """The flags that are options of `generate`, checked before the model is loaded."""
    known = GenerationOptions.model_fields
    options = {name: value for name, value in context.params.items() if name in known and value not in (None, ())}
    GenerationOptions(**options)
    return options


def _opening(system: str | None) -> list[dict[str, str]]:
    return [{"role": "system", "content": system}] if system else []


def _read_stdin() -> str:
    if sys.stdin is None:
        return ""
    if sys.stdin.isatty():
        print("Type a prompt, then Ctrl-D.", file=sys.stderr)
    return decode(sys.stdin.buffer.read(MAX_STDIN_BYTES + 1), "standard input", MAX_STDIN_BYTES)


def _read_line() -> str | None:
    try:
        return input("> " if sys.stdin.isatty() else "").removeprefix("\ufeff").strip()
    except EOFError:
        return None


def _print_answer(model: Model, prompt: Prompt, options: dict[str, Any]) -> Generation:
    request = model._request(prompt, **options)
    for piece in model._pieces(request):
        print(piece, end="", flush=True)
    print()
    return request.result()


def _print_speed(answer: Generation) -> None:
    stats = answer.stats
    parts = [f"{stats.prompt_tokens} prompt tokens ({stats.cached_tokens} cached) in {stats.prefill_seconds:.2f} s"]
    if stats.steps:
        parts.append(f"{len(answer.token_ids)} new at {stats.steps / stats.decode_seconds:.1f} tokens/s")
    if answer.finish_reason == "length":
        parts.append("cut off by --max-new-tokens or the context")
    print(f"[{'; '.join(parts)}]", file=sys.stderr)
