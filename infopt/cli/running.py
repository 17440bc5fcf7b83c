"""The commands that run an artifact."""

import sys
from typing import Annotated, Any

from typer import Argument, Context, Option

from infopt.cli.display import (
    Backend,
    Device,
    Draft,
    Encoding,
    Folder,
    JsonFlag,
    Rebuild,
    Threads,
    acceptance,
    print_json,
)
from infopt.errors import UsageError
from infopt.files import decode
from infopt.loading import load
from infopt.model import Model, Prompt
from infopt.runtime.request import Generation
from infopt.runtime.sampling import GenerationOptions

MAX_STDIN_BYTES = 16 * 2**20

Speculate = Annotated[bool, Option(help="Verify drafted tokens with each step. It changes only the speed.")]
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
    encoding: Encoding = None,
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
    speculate: Speculate = True,
    draft: Draft = None,
    threads: Threads = None,
    backend: Backend = "auto",
    device: Device = "cpu",
    rebuild: Rebuild = False,
    as_json: JsonFlag = False,
) -> None:
    """Answer one prompt, through the model's chat template if it has one."""
    options = generation_options(context)
    text = _read_stdin(encoding) if prompt is None else prompt
    if not (text if raw else text.strip()):
        raise UsageError("The prompt is empty. Give it as an argument or on standard input.")
    model = load(folder, threads=threads, backend=backend, device=device, rebuild=rebuild, draft=draft)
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
    speculate: Speculate = True,
    draft: Draft = None,
    threads: Threads = None,
    backend: Backend = "auto",
    device: Device = "cpu",
    rebuild: Rebuild = False,
) -> None:
    """Talk with a model, a line at a time. /reset starts again, and /exit or Ctrl-D leaves."""
    options = generation_options(context)
    model = load(folder, threads=threads, backend=backend, device=device, rebuild=rebuild, draft=draft)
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


def generation_options(context: Context) -> dict[str, Any]:
    """The flags that are options of `generate`, checked before the model is loaded."""
    known = GenerationOptions.model_fields
    options = {name: value for name, value in context.params.items() if name in known and value not in (None, ())}
    GenerationOptions(**options)
    return options


def _opening(system: str | None) -> list[dict[str, str]]:
    return [{"role": "system", "content": system}] if system else []


def _read_stdin(encoding: str | None) -> str:
    if sys.stdin is None:
        return ""
    if sys.stdin.isatty():
        print("Type a prompt, then Ctrl-D.", file=sys.stderr)
    return decode(sys.stdin.buffer.read(MAX_STDIN_BYTES + 1), "standard input", MAX_STDIN_BYTES, encoding)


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
        parts.append(f"{len(answer.token_ids)} new at {stats.decode_tokens / stats.decode_seconds:.1f} tokens/s")
    if stats.drafting.proposed:
        ratio = stats.drafting.plain_seconds / stats.decode_seconds
        parts.append(f"{stats.decode_tokens / stats.steps:.2f} a step, about {ratio:.1f}x plain decoding")
        parts.append(f"drafts accepted: {acceptance(stats.drafting.proposed, stats.drafting.accepted)}")
    if answer.finish_reason == "length":
        parts.append("cut off by --max-new-tokens or the context")
    print(f"[{'; '.join(parts)}]", file=sys.stderr)
