"""The arguments that the commands which run a model have in common."""

from dataclasses import fields
from typing import Annotated, Any

from typer import Argument, Context, Option

from infopt.compile.model_cache import ModelSpec
from infopt.runtime.decoding.sampling import GenerationOptions

ModelName = Annotated[
    str,
    Argument(metavar="MODEL", help="An artifact. Or a Hub id or a model's folder, which is compiled once and cached."),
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
MinNewTokens = Annotated[int | None, Option(help="Do not end before this many tokens.")]
NoRepeat = Annotated[int | None, Option(help="Never repeat a run of this many tokens.")]
Suppress = Annotated[list[int] | None, Option(metavar="ID", help="Never choose this token. May be repeated.")]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.")]
Stop = Annotated[list[str] | None, Option(help="End before this string. May be repeated.")]


def model_spec(context: Context) -> ModelSpec:
    return ModelSpec(**{field.name: context.params[field.name] for field in fields(ModelSpec)})


def load_options(context: Context) -> dict[str, Any]:
    """The flags that are options of `load`."""
    known = ("draft", "threads", "backend", "device", "rebuild", "cache_memory")
    return {name: value for name, value in context.params.items() if name in known}


def generation_options(context: Context) -> dict[str, Any]:
    """The flags that are options of `generate`, checked before the model is loaded."""
    known = GenerationOptions.model_fields
    options = {name: value for name, value in context.params.items() if name in known and value not in (None, ())}
    GenerationOptions(**options)
    return options
