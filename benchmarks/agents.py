"""Scores tool calls and constrained JSON, and times them, through the server and the `openai` client.

    python benchmarks/agents.py source ibm-granite/granite-4.0-350m --calls tool-calls.jsonl
    python benchmarks/agents.py calls ARTIFACT --calls tool-calls.jsonl
    python benchmarks/agents.py speed ARTIFACT --calls tool-calls.jsonl
    python benchmarks/agents.py schemas ARTIFACT --schemas schemas.jsonl

A row of calls has `messages`, `tools` and the right `calls`, each with a `name` and the `accepted` values of each
argument, as in the Berkeley Function Calling Leaderboard. A row of schemas has a `schema`. docs/performance.md has
the method. To check formats such as date-time too, install `jsonschema[format-nongpl]`.
"""

import argparse
import itertools
import json
import re
import statistics
import subprocess
import sys
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import jsonschema
import openai

warnings.filterwarnings("ignore", "deprecated$")  # All that the openai client says of /v1/completions.

MAX_TOKENS = 512
Call = tuple[str, Any]


def read(path: str) -> list[dict]:
    return [json.loads(line) for line in Path(path).read_text("utf-8").splitlines()]


def is_same(found: Any, accepted: Any) -> bool:
    """Case, spaces and punctuation do not count. An accepted object lists the accepted values of each of its keys."""
    if isinstance(found, str) and isinstance(accepted, str):
        return re.sub(r"[\W_]", "", found).lower() == re.sub(r"[\W_]", "", accepted).lower()
    if isinstance(found, list) and isinstance(accepted, list):
        return len(found) == len(accepted) and all(map(is_same, found, accepted))
    if isinstance(found, dict) and isinstance(accepted, dict):
        choices = {key: values if isinstance(values, list) else [values] for key, values in accepted.items()}
        return found.keys() <= choices.keys() and all(
            any(is_same(found[key], each) for each in values) if key in found else "" in values
            for key, values in choices.items()
        )
    return found == accepted


def is_right(calls: list[Call], row: dict) -> bool:
    return len(calls) == len(row["calls"]) and any(
        all(name == right["name"] and is_same(given, right["accepted"]) for (name, given), right in pairs)
        for pairs in (zip(calls, order, strict=True) for order in itertools.permutations(row["calls"]))
    )


def fits(value: Any, schema: dict) -> bool:
    return jsonschema.Draft7Validator(schema, format_checker=jsonschema.Draft7Validator.FORMAT_CHECKER).is_valid(value)


def score(rows: list[dict], replies: Iterator[list[Call]]) -> None:
    counts = Counter[str]()
    for row, calls in zip(rows, replies, strict=True):
        schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in row["tools"]}
        fitting = sum(name in schemas and fits(arguments, schemas[name]) for name, arguments in calls)
        counts.update(right=is_right(calls, row), calls=len(calls), fitting=fitting)
        print(row["id"], "right" if is_right(calls, row) else "wrong", json.dumps(calls), file=sys.stderr, flush=True)
    print(f"{counts['right']} of {len(rows)} replies are right. {counts['fitting']} of {counts['calls']} calls fit.")


def source_replies(name: str, rows: list[dict]) -> Iterator[list[Call]]:
    """From the float model in transformers, for a template that puts JSON between <tool_call> tags."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    for row in rows:
        prompt = tokenizer.apply_chat_template(
            row["messages"], row["tools"], add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**prompt, do_sample=False, max_new_tokens=MAX_TOKENS)[0, prompt["input_ids"].shape[1] :]
        calls = []
        for text in re.findall("<tool_call>(.*?)</tool_call>", tokenizer.decode(ids), re.DOTALL):
            try:
                given = (call := json.loads(text))["arguments"]
                calls.append((call["name"], json.loads(given) if isinstance(given, str) else given))
            except (ValueError, KeyError):
                calls.append(("", text))
        yield calls


@contextmanager
def served(artifact: str, threads: int) -> Iterator[openai.OpenAI]:
    command = [sys.executable, "-m", "infopt", "serve", artifact, "--port", "0", "--threads", str(threads)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            url = next(line for line in server.stdout if line.startswith("Serving")).split()[-1]
            yield openai.OpenAI(base_url=url, api_key="none", max_retries=0)
        finally:
            server.terminate()


def ask(client: openai.OpenAI, messages: list[dict], **options: Any) -> Any:
    return client.chat.completions.create(model="", messages=messages, temperature=0, max_tokens=MAX_TOKENS, **options)


def served_replies(client: openai.OpenAI, rows: list[dict]) -> Iterator[list[Call]]:
    for row in rows:
        calls = ask(client, row["messages"], tools=row["tools"]).choices[0].message.tool_calls or []
        yield [(call.function.name, json.loads(call.function.arguments)) for call in calls]


def decode(client: openai.OpenAI, row: dict, way: str) -> tuple[float, int, list]:
    """The seconds and the tokens after the first, and the reply. Plain decoding is given the same token ids."""
    body, drafts = {"messages": row["messages"], "tools": row["tools"]}, {"speculate": way == "grammar and drafts"}
    if way == "plain":
        prompt = client.post(str(client.base_url.join("/tokenize")), body=body, cast_to=object)["tokens"]
        create = partial(client.completions.create, prompt=prompt)
    else:
        create = partial(client.chat.completions.create, **body)
    seconds = []
    for limit in (1, 1, MAX_TOKENS):  # The first reads the prompt. The second takes what the third does to start.
        start = time.perf_counter()
        reply = create(model="", temperature=0, max_tokens=limit, extra_body=drafts)
        seconds.append(time.perf_counter() - start)
    message = getattr(reply.choices[0], "message", None)
    said = [message.content, *(call.function for call in message.tool_calls or [])] if message else []
    return seconds[2] - seconds[1], reply.usage.completion_tokens, said


def speed(client: openai.OpenAI, rows: list[dict]) -> None:
    """The drafters learn from row to row, as in use, and see each row once."""
    ways = ["plain", "grammar", "grammar and drafts"]
    seconds: dict[str, list[float]] = {way: [] for way in ways}
    tokens: dict[str, list[int]] = {way: [] for way in ways}
    identical = 0
    for number, row in enumerate(rows):
        found = {way: decode(client, row, way) for way in ways[number % 3 :] + ways[: number % 3]}
        for way in ways:
            seconds[way].append(found[way][0])
            tokens[way].append(found[way][1])
        identical += found["grammar"][1:] == found["grammar and drafts"][1:]
    rates = {way: [count / time for count, time in zip(tokens[way], seconds[way], strict=True)] for way in ways}
    for way in ways:
        ratios = [own / plain for own, plain in zip(rates[way], rates["plain"], strict=True)]
        low, median, high = statistics.quantiles(ratios, n=4)
        total = sum(tokens[way]) / sum(seconds[way])
        print(f"{way}: {total:.1f} tokens/s in all, median {median:.3f}x plain (quartiles {low:.2f} and {high:.2f})")
    print(f"{identical} of {len(rows)} replies are the same with drafts and without.")


def schemas(client: openai.OpenAI, rows: list[dict]) -> None:
    counts = Counter[str]()
    for row in rows:
        question = f"Write an example, in JSON, that fits this schema:\n{json.dumps(row['schema'])}"
        form = {"type": "json_schema", "json_schema": {"name": "example", "schema": row["schema"]}}
        try:
            (choice,) = ask(client, [{"role": "user", "content": question}], response_format=form).choices
        except openai.BadRequestError as error:
            outcome, shown = "refused", error.message
        else:
            outcome, shown = "cut off", choice.message.content
            if choice.finish_reason == "stop":
                outcome = "valid" if fits(json.loads(shown), row["schema"]) else "invalid"
        counts[outcome] += 1
        print(row["id"], outcome, shown, file=sys.stderr, flush=True)
    print(", ".join(f"{counts[outcome]} {outcome}" for outcome in ("valid", "invalid", "cut off", "refused")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["source", "calls", "speed", "schemas"])
    parser.add_argument("model", help="an artifact, or for `source` a Hub id")
    parser.add_argument("--calls", "--schemas", dest="rows", type=read, required=True, metavar="FILE")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    rows = arguments.rows
    if arguments.measure == "source":
        score(rows, source_replies(arguments.model, rows))
        return
    with served(arguments.model, arguments.threads) as client:
        if arguments.measure == "calls":
            score(rows, served_replies(client, rows))
        else:
            {"speed": speed, "schemas": schemas}[arguments.measure](client, rows)


if __name__ == "__main__":
    main()
