"""The arguments that the commands which run a model have in common."""

import json
from dataclasses import fields
from typing import Annotated, Any

from typer import Argument, Context, Option

from infopt.compile.model_cache import ModelSpec
from infopt.errors import UsageError
from infopt.runtime.decoding.constraints.rules import Rules
from infopt.runtime.decoding.options import GenerationOptions
from infopt.runtime.search import split_strategy
from infopt.support.files import read_text

MAX_FILE_BYTES = 4 * 2**20
_SEARCH_FLAGS = ("strategy", "n", "answer", "weighted")

ModelName = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="An artifact's folder or Hub id. Or any source of `compile`, which is compiled once and cached.",
    ),
]
Passes = Annotated[str | None, Option(metavar="SPEC", help="Compile MODEL with these. [default: as for compile]")]
Revision = Annotated[str | None, Option(help="A Hub model's branch, tag or commit.")]
TrustRemoteCode = Annotated[bool, Option("--trust-remote-code", help="To compile MODEL, run its own Python code.")]

Speculate = Annotated[bool, Option(help="Verify drafted tokens with each step. It changes only the speed.")]
System = Annotated[str | None, Option(help="A system message for the chat template.")]
MaxNewTokens = Annotated[int, Option(help="The most tokens to generate.")]
Temperature = Annotated[float | None, Option(help="0 is greedy. Sampling defaults come from the model.")]
TopK = Annotated[int | None, Option(help="Sample among this many likeliest tokens.")]
TopP = Annotated[float | None, Option(help="Sample among the likeliest tokens that reach this probability.")]
MinP = Annotated[float | None, Option(help="Drop tokens less than this share as likely as the best.")]
TopNSigma = Annotated[float | None, Option(help="Drop logits this many standard deviations below the best.")]
Penalty = Annotated[float | None, Option(help="Above 1, discourages tokens already seen.")]
Presence = Annotated[float | None, Option(help="From -2 to 2. Above 0, discourages tokens that the output has.")]
Frequency = Annotated[float | None, Option(help="From -2 to 2. As --presence-penalty, for each time it has them.")]
LogitBias = Annotated[str | None, Option(metavar="JSON", help='Add to some tokens\' logits, like {"42": -100}.')]
MinNewTokens = Annotated[int | None, Option(help="Do not end before this many tokens.")]
NoRepeat = Annotated[int | None, Option(help="Never repeat a run of this many tokens.")]
Suppress = Annotated[list[int] | None, Option(metavar="ID", help="Never choose this token. May be repeated.")]
NumBeams = Annotated[int | None, Option(help="Search with this many beams.")]
LengthPenalty = Annotated[float | None, Option(help="Higher favours longer beams. [default: 1]")]
BeamGroups = Annotated[int | None, Option(help="Split the beams into groups that --diversity-penalty keeps apart.")]
Diversity = Annotated[float | None, Option(help="What a group of beams pays for another group's token.")]
Strategy = Annotated[str | None, Option(help="Make several attempts, and choose by vote, best, first or mbr.")]
Attempts = Annotated[int | None, Option("--n", "-n", help="The attempts of --strategy. [default: 8]")]
Answer = Annotated[str | None, Option(metavar="REGEX", help="For --strategy: its last match is a text's answer.")]
Weighted = Annotated[bool | None, Option("--weighted", help="Weigh each vote by its likelihood.")]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.")]
Stop = Annotated[list[str] | None, Option(help="End before this string. May be repeated.")]
Schema = Annotated[str | None, Option(metavar="FILE|JSON", help="Answer in JSON that fits this JSON Schema.")]
Regex = Annotated[str | None, Option(help="The whole answer must match this.")]
Grammar = Annotated[str | None, Option(metavar="FILE", help="The answer must follow this grammar, in Lark or GBNF.")]
Tools = Annotated[str | None, Option(metavar="FILE|JSON", help="A list of tools to offer, in OpenAI's shape.")]
ToolChoice = Annotated[str | None, Option(help="none, auto, required, or a tool's name. [default: auto]")]
ReasoningBudget = Annotated[int | None, Option(help="End the model's reasoning after this many tokens.")]
TemplateKwargs = Annotated[
    str | None, Option(metavar="JSON", help='Variables for the chat template, like {"enable_thinking": false}.')
]


def model_spec(context: Context) -> ModelSpec:
    return ModelSpec(**{field.name: context.params[field.name] for field in fields(ModelSpec)})


def load_options(context: Context) -> dict[str, Any]:
    """The flags that are options of `load`."""
    known = ("draft", "threads", "backend", "device", "rebuild", "cache_memory")
    return {name: value for name, value in context.params.items() if name in known}


def generation_options(context: Context) -> dict[str, Any]:
    """The flags that are options of `generate`, checked before the model is loaded."""
    known = GenerationOptions.fields_by_name()
    options = {name: value for name, value in context.params.items() if name in known and value not in (None, ())}
    encoding = context.params.get("encoding")
    for name in options.keys() & {"schema", "tools", "logit_bias", "chat_template_kwargs"}:
        options[name] = _json(options[name], f"--{name.replace('_', '-')}", encoding)
    if "grammar" in options:
        options["grammar"] = read_text(options["grammar"], "grammar", MAX_FILE_BYTES, encoding)
    Rules.of(GenerationOptions(**options), None)
    search = {name: given for name in _SEARCH_FLAGS if (given := context.params.get(name)) is not None}
    if search and "strategy" not in search:
        raise UsageError(f"--{min(search)} needs --strategy, such as vote.")
    if unused := search and split_strategy(search)[1]:
        raise UsageError(f"The strategy '{search['strategy']}' does not take --{min(unused)}.")
    return options | search


def _json(given: str, flag: str, encoding: str | None) -> Any:
    """The JSON itself, or a file that has it."""
    is_inline = given.lstrip().startswith(("{", "["))
    text = given if is_inline else read_text(given, f"{flag} file", MAX_FILE_BYTES, encoding)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{flag if is_inline else given} is not valid JSON: {error}.") from None
