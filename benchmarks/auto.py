"""Checks what `auto` finds for each budget: its KL on unseen text, and its speed beside baselines in that budget.

    python benchmarks/auto.py HuggingFaceTB/SmolLM2-360M-Instruct --prompts question.jsonl --work DIR

Artifacts are kept in DIR, so a run can be stopped and taken up again. docs/auto.md has the method.
"""

import argparse
import json
import statistics
import sys
from dataclasses import replace
from pathlib import Path

import torch
from engines import EngineAdapter, Infopt, Setup, compiled, make_engine
from peers import time_all
from recipes import step_times
from speculation import choose_prompts
from speculation_peers import answer_rates
from transformers import AutoModelForCausalLM, AutoTokenizer

import infopt
from infopt.calibration.data import bundled_starts
from infopt.compile.report.contents import CompileReport

WIDTHS = [4, 5, 6]
PEERS = ["llama.cpp/Q4_0", "llama.cpp/IQ4_NL", "llama.cpp/Q4_K_M", "llama.cpp/Q8_0", "genai/int8:lookup"]
WRITTEN, SCORED, UNSEEN_SEED, PEERS_SEED = 192, 128, 1000, 2000
TURNS = 100


def written_text(setup: Setup, seed: int) -> list[list[int]]:
    """As the default calibration text is, with another seed."""
    if not (file := setup.work / f"written-{seed}.json").exists():
        model = infopt.load(compiled(setup, "quantize"))
        starts = bundled_starts(model.engine.inputs.tokenizer, model.engine.executor.signature, seed)
        answers = model.generate_batch(starts, WRITTEN, temperature=1, top_k=0, top_p=1, ignore_eos=True, seed=seed)
        file.write_text(json.dumps([start + answer.token_ids for start, answer in zip(starts, answers, strict=True)]))
    return json.loads(file.read_text())


def calibrated_alike(setup: Setup) -> Setup:
    """Gives llama.cpp an importance matrix from the kind of text that it will be scored on."""
    texts = AutoTokenizer.from_pretrained(setup.model_id).batch_decode(written_text(setup, PEERS_SEED), True)
    (file := setup.work / "written.txt").write_text("\n\n".join(texts), "utf-8")
    return replace(setup, calibration=file)


@torch.no_grad()
def divergences(setup: Setup, engines: dict[str, EngineAdapter], text: list[list[int]]) -> dict[str, float]:
    file = setup.work / "unseen-kl.json"
    known = json.loads(file.read_text()) if file.exists() else {}
    if found := {name: [] for name in engines.keys() - known.keys()}:
        source = AutoModelForCausalLM.from_pretrained(setup.model_id, dtype=torch.float32)
        for ids in text:
            p = source(torch.tensor([ids]), logits_to_keep=SCORED).logits[0].log_softmax(-1)
            for name, own in found.items():
                q = torch.from_numpy(engines[name].logits(ids, SCORED)).log_softmax(-1)
                own.append(float((p.exp() * (p - q)).sum(-1).mean()))
        known |= {name: statistics.fmean(own) for name, own in found.items()}
        file.write_text(json.dumps(known))
    return known


def ratio(ours: list[float], theirs: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--prompts", type=Path, required=True, help="Spec-Bench's, to be answered with drafters on")
    parser.add_argument("--work", type=Path, required=True, help="a folder in which models are kept")
    parser.add_argument("--budgets", type=float, nargs="+", default=[0.05, 0.01, 0.15])
    parser.add_argument("--widths", type=int, nargs="+", default=WIDTHS, help="the uniform ones to compare with")
    parser.add_argument("--peers", nargs="+", default=PEERS, help=make_engine.__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3, help="0 measures quality alone")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    (work := arguments.work / Path(arguments.model).name).mkdir(parents=True, exist_ok=True)
    setup = Setup(arguments.model, work, arguments.threads)
    searches = {budget: f"tvm/auto:max-kl={budget}:exclude=draft-heads" for budget in arguments.budgets}
    uniform = [f"tvm/quantize:bits={bits}" for bits in sorted(arguments.widths)]
    ours = {name: Infopt(setup, *name.split("/")) for name in [*searches.values(), *uniform]}
    peers = {name: make_engine(name, calibrated_alike(setup)) for name in arguments.peers}
    quality = divergences(setup, {**ours, **peers}, text := written_text(setup, UNSEEN_SEED))
    print(*(f"{name}: KL {quality[name]:.4f}" for name in [*ours, *peers]), sep="\n", file=sys.stderr)
    if not arguments.rounds:
        return

    ids, winners = [token for each in text for token in each], {name: ours[name] for name in searches.values()}
    times = time_all({**winners, **peers}, ids, arguments.rounds, False, setup.threads)
    speed = {name: statistics.median(own["decode"]) for name, own in times.items()}
    widths = {budget: next(name for name in uniform if quality[name] <= budget) for budget in searches}
    baselines = {budget: max((x for x in peers if quality[x] <= budget), key=speed.__getitem__) for budget in searches}
    models = {name: ours[name].model for name in [*winners, *widths.values()]}
    fastest = {name: peers[name] for name in baselines.values()}
    rates = answer_rates(setup.model_id, models, fastest, choose_prompts(arguments.prompts, 1))

    for budget, name in searches.items():
        report = CompileReport.model_validate_json(
            (ours[name].model.engine.artifact.folder / "report.json").read_bytes()
        )
        winner = next(each for each in report.search.finalists if each.kl == report.rows[-1].kl)
        width, peer = widths[budget], baselines[budget]
        print(f"\n{budget}: {report.passes}, in {report.search.seconds / 60:.1f} minutes")
        print(f"KL {quality[name]:.4f}, {quality[name] / budget:.2f} of the budget; {ours[name].size / 2**20:.0f} MiB")
        print(f"{speed[name]:.0f} tokens/s, predicted at {winner.predicted_tokens_per_second or 0:.0f}")
        one, four = (ratio(*step_times([models[width], models[name]], ids, TURNS, size)) for size in (1, 4))
        print(f"Over {width}: {one:.2f} in steps of one, {four:.2f} of four, {rates[name] / rates[width]:.2f} drafting")
        best = max(rate for way, rate in rates.items() if way.startswith(f"{peer},"))
        plain = ratio(times[name]["decode"], times[peer]["decode"])
        print(f"Over {peer} at {speed[peer]:.0f} tokens/s: {plain:.2f} plainly, {rates[name] / best:.2f} drafting")


if __name__ == "__main__":
    main()
