"""The commands for many requests: a server, and a bulk job.

They import their packages when they run, so that the other commands do not wait for those.
"""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from infopt.artifact.manifest import Manifest
from infopt.cli import jobs, options
from infopt.cli.display import (
    Backend,
    Bars,
    CacheMemory,
    Device,
    Draft,
    Encoding,
    JsonFlag,
    Rebuild,
    Threads,
    print_json,
)
from infopt.errors import UsageError
from infopt.runtime.encoding.encoder import Encoder, wrong_task
from infopt.runtime.loading import load
from infopt.runtime.model import Model
from infopt.runtime.speech.audio import require_decoder
from infopt.support.files import user_path
from infopt.support.hashing import content_key

if TYPE_CHECKING:
    from infopt.serve.api.catalog import Client


def serve(
    context: Context,
    model: options.ModelName,
    others: Annotated[
        list[str] | None, Argument(metavar="[MODEL]...", help="More models, which a request chooses by name.")
    ] = None,
    host: Annotated[str, Option(help="The address to listen on. 0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    api_key: Annotated[str | None, Option(envvar="INFOPT_API_KEY", show_envvar=True, help="Require this key.")] = None,
    name: Annotated[str | None, Option(help="The model's name in replies. [default: its id or folder]")] = None,
    adapter: Annotated[
        list[str] | None,
        Option(metavar="NAME=LORA", help="A PEFT folder or Hub id, for requests whose model is NAME. May be repeated."),
    ] = None,
    max_requests: Annotated[int, Option(min=1, help="Sequences running or waiting, past which comes 429.")] = 256,
    cors_origin: Annotated[
        list[str] | None, Option(metavar="ORIGIN", help="Let pages from here call the server. May be repeated.")
    ] = None,
    cache_memory: CacheMemory = None,
    ray: jobs.Ray = None,
    replicas: jobs.Replicas = None,
    passes: options.Passes = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    draft: Draft = None,
    threads: Threads = None,
    backend: Backend = "auto",
    device: Device = "cpu",
    rebuild: Rebuild = False,
) -> None:
    """Serve models over OpenAI's and Anthropic's APIs. SIGTERM or Ctrl-C lets running requests finish."""
    if not all(map(find_spec, ("fastapi", "prometheus_client", "uvicorn"))):
        raise UsageError("Serving needs more packages. Run `pip install '.[serve]'` in infopt's folder.")
    from infopt.serve.api import app, server

    if api_key is not None and not api_key.strip():
        raise UsageError("The API key is empty. Give one, or leave --api-key out.")
    jobs.check_flags(context)
    name, origins = name or options.model_spec(context).name, list(map(_origin, cors_origin or ()))
    adapters = _adapters(adapter or [], name)
    specs = [replace(options.model_spec(context), model=other, revision=None) for other in others or ()]
    names = [name, *adapters, *(spec.name for spec in specs)]
    if taken := [each for each in names if names.count(each) > 1]:
        raise UsageError(f"Two models would have the name {taken[0]!r}. Rename a folder, or give the first a --name.")
    if specs and ray:
        raise UsageError("--ray serves one model. Start a server for each.")
    if adapters and ray:
        raise UsageError("--adapter does not work with --ray. Merge one with `infopt compile MODEL --adapter`.")
    settings = app.ServerSettings(name, api_key and api_key.strip(), max_requests, origins, list(adapters))
    with ExitStack() as stack:
        listener = stack.enter_context(server.bind(host, port))
        folder = jobs.artifact(context)
        if ray:
            if Manifest.read(folder).signature.task != "generate":
                raise UsageError("--ray serves only models that generate. Leave it out, or use `infopt embed --ray`.")
            remote, allocation = jobs.send_to_cluster(folder, context, stack)
            from infopt.serve.ray.serving import deploy

            first: Client = stack.enter_context(deploy(remote, allocation, max_requests))
        else:
            with Bars().working("Adding the adapters") if adapters else nullcontext():
                loaded = load(folder, adapters=adapters, **options.load_options(context))
            first = _client(loaded, stack)
        shared: dict[str, Any] = options.load_options(context) | {"draft": None}
        more = {spec.name: _client(load(jobs.with_tokenizer(spec), **shared), stack) for spec in specs}
        if not api_key and not server.is_loopback(listener):
            print("note: Anyone who can reach this port can use the model. Consider --api-key.", file=sys.stderr)
        _log_requests()
        server.Server(first, settings, more).run([listener])


def batch(
    context: Context,
    model: options.ModelName,
    source: Annotated[Path, Argument(metavar="IN.jsonl", help="Rows with 'prompt' or 'messages', and any options.")],
    output: Annotated[Path, Option("--output", "-o", metavar="OUT.jsonl", help="If it exists, the job resumes.")],
    chat: Annotated[bool, Option("--chat", help="Take each 'prompt' as a user's message, not as raw text.")] = False,
    encoding: Encoding = None,
    max_new_tokens: Annotated[
        int | None, Option(help="The most tokens to generate. [default: 128; for Batch API rows, the server's]")
    ] = None,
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
    cache_memory: CacheMemory = None,
    ray: jobs.Ray = None,
    replicas: jobs.Replicas = None,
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
    """Answer a file of prompts. The sampling flags are for rows that do not give their own."""
    from infopt.serve import bulk
    from infopt.serve.bulk import answers as answering
    from infopt.serve.bulk.rows import JobSettings, Row, read_lines

    flags = options.generation_options(context)
    jobs.check_flags(context)
    lines = read_lines(source, encoding)
    if user_path(output).exists() and user_path(output).samefile(user_path(source)):
        raise UsageError("The output cannot be the input file.")
    manifest = Manifest.read(folder := jobs.artifact(context))
    if manifest.signature.task != "generate":
        raise wrong_task(manifest.signature.task, "generate")
    digest = content_key([manifest.model_dump_json(include={"files", "generation", "special_tokens"})])
    settings = JobSettings(options.model_spec(context).name, digest, flags, chat)

    with ExitStack() as stack:

        def answers(rows: list[Row]) -> Iterator[str]:
            if not ray:
                return answering.answer(load(folder, **options.load_options(context)).engine, rows, settings)
            remote, allocation = jobs.send_to_cluster(folder, context, stack)
            from infopt.serve.ray.batching import answer_on_ray

            return stack.enter_context(closing(answer_on_ray(remote, allocation, rows, settings)))

        summary = bulk.run_job(lines, output, settings, answers, Bars())
    if as_json:
        print_json(summary)
    else:
        print(f"{summary.rows:,} rows are in {output}, {summary.failed:,} of them errors.")


def _adapters(given: list[str], base: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for each in given:
        name, _, source = each.partition("=")
        if not (name and source):
            raise UsageError(f"--adapter takes a name and a folder or Hub id, like sql=my-lora, not {each!r}.")
        if name == base or name in found:
            raise UsageError(f"The name {name!r} is taken by {'the model' if name == base else 'another adapter'}.")
        found[name] = source
    return found


def _origin(given: str) -> str:
    """As a browser sends it."""
    if not re.fullmatch(r"[a-z][\w+.-]*://[\w.:\[\]-]+", origin := given.lower().removesuffix("/"), re.ASCII):
        raise UsageError(
            f"--cors-origin takes a scheme, a host and any port, like http://localhost:3000, not {given!r}."
        )
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def _client(model: Model, stack: ExitStack) -> "Client":
    from infopt.serve.api.engine_client import LocalClient
    from infopt.serve.api.turn_clients import EncoderClient, SpeechClient

    if model.task == "transcribe":
        require_decoder()
        if find_spec("python_multipart") is None:
            raise UsageError("Uploads need one more package. Run `pip install '.[serve]'` in infopt's folder.")
        return stack.enter_context(closing(SpeechClient(model.engine)))
    if isinstance(model.runner, Encoder):
        return stack.enter_context(closing(EncoderClient(model.runner)))
    return stack.enter_context(closing(LocalClient(model.engine)))


def _log_requests() -> None:
    handler, log = logging.StreamHandler(), logging.getLogger("infopt.requests")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
