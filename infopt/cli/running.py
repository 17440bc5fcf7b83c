"""The command that answers one prompt."""

import json
import sys
import time
from collections.abc import Iterable
from typing import Annotated

from typer import Argument, Context, Option

from infopt.cli import options
from infopt.cli.display import Backend, Bars, Device, Draft, Encoding, JsonFlag, Rebuild, Threads, print_json
from infopt.errors import UsageError
from infopt.runtime.decoding.replies.pieces import Piece
from infopt.runtime.generation import Generation
from infopt.runtime.inputs import Prompt
from infopt.runtime.loading import load
from infopt.runtime.model import Model
from infopt.runtime.request import Request
from infopt.runtime.search import Search, run_searches, searches
from infopt.support.files import decode

MAX_STDIN_BYTES = 16 * 2**20
_NOTICEABLE_GAIN = 1.1


def run(
    context: Context,
    model: options.ModelName,
    prompt: Annotated[str | None, Argument(help="[default: standard input]")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text as it is, without the chat template.")] = False,
    system: options.System = None,
    encoding: Encoding = None,
    max_new_tokens: options.MaxNewTokens = 128,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    top_n_sigma: options.TopNSigma = None,
    repetition_penalty: options.Penalty = None,
    presence_penalty: options.Presence = None,
    frequency_penalty: options.Frequency = None,
    logit_bias: options.LogitBias = None,
    min_new_tokens: options.MinNewTokens = None,
    no_repeat_ngram_size: options.NoRepeat = None,
    suppress_tokens: options.Suppress = None,
    num_beams: options.NumBeams = None,
    length_penalty: options.LengthPenalty = None,
    num_beam_groups: options.BeamGroups = None,
    diversity_penalty: options.Diversity = None,
    strategy: options.Strategy = None,
    n: options.Attempts = None,
    answer: options.Answer = None,
    weighted: options.Weighted = None,
    seed: options.Seed = None,
    stop: options.Stop = None,
    schema: options.Schema = None,
    regex: options.Regex = None,
    grammar: options.Grammar = None,
    tools: options.Tools = None,
    tool_choice: options.ToolChoice = None,
    reasoning_budget: options.ReasoningBudget = None,
    chat_template_kwargs: options.TemplateKwargs = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the end-of-text token.")] = False,
    speculate: options.Speculate = True,
    passes: options.Passes = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    draft: Draft = None,
    threads: Threads = None,
    backend: Backend = "auto",
    device: Device = "cpu",
    rebuild: Rebuild = False,
    as_json: JsonFlag = False,
) -> None:
    """Answer one prompt, through the model's chat template if it has one."""
    sampling = options.generation_options(context)
    text = _read_stdin(encoding) if prompt is None else prompt
    if not (text if raw else text.strip()):
        raise UsageError("The prompt is empty. Give it as an argument or on standard input.")
    loaded = load_model(context)
    is_chat = not raw and loaded.engine.inputs.require_tokenizer("A text prompt").has_chat_template
    if system and not is_chat:
        raise UsageError("--system needs the model's chat template, and that is missing or turned off by --raw.")
    asked: Prompt = [*opening(system), {"role": "user", "content": text.strip()}] if is_chat else text
    if found := searches(loaded.engine, [asked], 1, sampling):
        start = time.perf_counter()
        run_searches(loaded.engine, found)
        print_json(found[0].result()) if as_json else _print_search(found[0], time.perf_counter() - start)
    elif as_json:
        print_json(loaded.generate(asked, **sampling))
    else:
        print_answer(loaded, loaded.engine.request(asked, **sampling))


def load_model(context: Context) -> Model:
    return load(options.model_spec(context).artifact(Bars()), **options.load_options(context))


def opening(system: str | None) -> list[dict[str, str]]:
    return [{"role": "system", "content": system}] if system else []


def print_answer(model: Model, request: Request) -> None:
    _print_reply(model.engine.stream_reply(request), request)
    print(f"[{_describe_speed(request.result())}]", file=sys.stderr)


def _print_search(search: Search, seconds: float) -> None:
    best, count = search.ranked[0], len(search.ranked)
    _print_reply(best.branch.output, best.branch)
    outcome = f"Chose among {count} finished {'attempts' if count > 1 else 'attempt'} in {seconds:.2f} s."
    if best.answer is not None:
        outcome += (
            f" The answer is {best.answer!r:.200}, as in {sum(x.answer == best.answer for x in search.ranked)} of them."
        )
    elif search.strategy.answer is not None:
        outcome += " None has an answer that --answer matches."
    print(f"[{outcome}{_cut_off(best.branch.result())}]", file=sys.stderr)


def _print_reply(pieces: Iterable[Piece], request: Request) -> None:
    """The text on stdout as it is made, and then a line of JSON for each call. Reasoning goes to stderr."""
    was_reasoning = False
    for piece in pieces:
        if was_reasoning != (was_reasoning := piece.kind == "reasoning"):
            print("[Reasoning: " if was_reasoning else "]\n", end="", file=sys.stderr, flush=True)
        if piece.kind in ("reasoning", "text"):
            print(piece.text, end="", file=sys.stderr if was_reasoning else sys.stdout, flush=True)
    if was_reasoning:
        print("]", file=sys.stderr)
    answer = request.result()
    if answer.text or not answer.tool_calls:
        print(flush=True)
    for call in answer.tool_calls:
        print(json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False), flush=True)


def _describe_speed(answer: Generation) -> str:
    stats = answer.stats
    reused = f" ({stats.cached_tokens:,} remembered from before)" if stats.cached_tokens else ""
    read = f"Read {_tokens(stats.prompt_tokens)}{reused} in {stats.prefill_seconds:.2f} s."
    wrote = f"Wrote {_tokens(len(answer.token_ids))}"
    if stats.steps:
        wrote += f" at {stats.decode_tokens / stats.decode_seconds:.1f} tokens/s"
        if (gain := stats.drafting.plain_seconds / stats.decode_seconds) >= _NOTICEABLE_GAIN:
            wrote += f", about {gain:.1f}x as fast by guessing ahead"
    return f"{read} {wrote}.{_cut_off(answer)}"


def _cut_off(answer: Generation) -> str:
    return " Cut off by --max-new-tokens, or by a full context." if answer.finish_reason == "length" else ""


def _tokens(count: int) -> str:
    return "1 token" if count == 1 else f"{count:,} tokens"


def _read_stdin(encoding: str | None) -> str:
    if sys.stdin is None:
        return ""
    if sys.stdin.isatty():
        print("Type a prompt, then Ctrl-D.", file=sys.stderr)
    return decode(sys.stdin.buffer.read(MAX_STDIN_BYTES + 1), "standard input", MAX_STDIN_BYTES, encoding)
