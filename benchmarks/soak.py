"""Sends a server mixed requests from many clients, a tenth of which hang up, and checks every answer and its memory.

    python benchmarks/soak.py ARTIFACT --prompts question.jsonl

Each answer must be what `generate` gives for the same request alone, on an empty cache and without drafts.
"""

import argparse
import asyncio
import random
import sys
import time
import urllib.request
from dataclasses import dataclass, field
from pathlib import Path

import openai
from prometheus_client.parser import text_string_to_metric_families
from serving import served

import infopt
from infopt.calibration.samples import read_prompts

SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 1},
    {"temperature": 0, "stop": ["."]},
]


@dataclass
class Case:
    prompt: str | list[dict[str, str]]
    options: dict
    stream: bool
    patience: float | None
    """The seconds after which its client hangs up."""
    texts: dict[int, str] = field(default_factory=dict)
    is_complete: bool = False


def make_cases(texts: list[str], count: int) -> list[Case]:
    rng, cases = random.Random(0), []
    systems = [{"role": "system", "content": text[:1200]} for text in sorted(texts, key=len)[-3:]]
    for seed in range(count):
        text = rng.choice(texts)[: rng.choice([60, 200, 600])]
        user = {"role": "user", "content": text}
        options = {
            "max_tokens": rng.randint(1, 48),
            "n": rng.choice([1] * 7 + [3]),
            "seed": seed,
            **rng.choice(SAMPLINGS),
        }
        patience = rng.uniform(0, 2) if seed % 10 == 0 else None
        options |= {"max_tokens": 1000, "extra_body": {"ignore_eos": True}, "stop": None} if patience else {}
        cases.append(
            Case(rng.choice([text, [user], [rng.choice(systems), user]]), options, rng.random() < 0.5, patience)
        )
    return cases


async def send(client: openai.AsyncOpenAI, case: Case) -> None:
    is_chat, given = isinstance(case.prompt, list), {"model": "any", "stream": case.stream, **case.options}
    if is_chat:
        reply = await client.chat.completions.create(messages=case.prompt, **given)
    else:
        reply = await client.completions.create(prompt=case.prompt, **given)

    def note(choices: list) -> None:
        for choice in choices:
            text = (choice.delta if case.stream else choice.message).content if is_chat else choice.text
            case.texts[choice.index] = case.texts.get(choice.index, "") + text

    if case.stream:
        async with reply:
            async for chunk in reply:
                note(chunk.choices)
    else:
        note(reply.choices)
    case.is_complete = True


def metrics(url: str) -> dict[str, float]:
    with urllib.request.urlopen(url.removesuffix("v1") + "metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    return {" ".join([each.name, *each.labels.values()]): each.value for family in families for each in family.samples}


async def drive(url: str, cases: list[Case], clients: int) -> None:
    coming = iter(enumerate(cases, 1))

    async def one_client() -> None:
        async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
            for number, case in coming:
                await asyncio.wait([task := asyncio.create_task(send(client, case))], timeout=case.patience)
                task.result() if task.done() else task.cancel()
                if number % (len(cases) // 10) == 0:
                    found = metrics(url)
                    resident, cache = (
                        found[x] / 2**20 for x in ("process_resident_memory_bytes", "infopt_cache_bytes")
                    )
                    print(f"After {number}: {resident:.0f} MiB resident, {cache:.0f} of them cache", flush=True)

    await asyncio.gather(*(one_client() for _ in range(clients)))


def is_right(model: infopt.Model, case: Case) -> bool:
    """One that hung up is right if what it got is a start of the answer."""
    options = {name: value for name, value in case.options.items() if name not in ("max_tokens", "extra_body")}
    options |= case.options.get("extra_body", {})
    most = case.options["max_tokens"] if case.is_complete else 8 + max(map(len, case.texts.values()), default=-8)
    model.reset()
    expected = [each.text for each in model.generate(case.prompt, most, speculate=False, **options)]
    if case.is_complete:
        return case.texts == dict(enumerate(expected))
    return case.patience is not None and all(expected[index].startswith(text) for index, text in case.texts.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("artifact", type=Path)
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=32)
    arguments = parser.parse_args()
    cases = make_cases(read_prompts(arguments.prompts), arguments.requests)
    with served(arguments.artifact) as (_, url):
        start = time.perf_counter()
        asyncio.run(drive(url, cases, arguments.clients))
        print(f"{sum(case.is_complete for case in cases)} complete in {time.perf_counter() - start:.0f} s")
        time.sleep(1)
        print({name: value for name, value in metrics(url).items() if "_total" in name or "ing" in name})
    model = infopt.load(arguments.artifact)
    wrong = [case for case in cases if not is_right(model, case)]
    print(f"{len(wrong)} lost or wrong", *wrong[:3], sep="\n")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
