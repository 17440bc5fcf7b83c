"""Tiny models of every family through random sets of passes. The oracle is the rewritten program, run by PyTorch."""

import os
import random
from typing import ClassVar

import numpy as np
import pytest
import torch
from infopt.passes import Pass, Stage
from infopt.passes.drafting import draft_heads
from infopt.passes.structure import distill

import infopt
from infopt.runtime.executor import Span
from tests.conftest import BACKENDS, counted_clock
from tests.tiny import DATA, FAMILIES, random_ids, tiny_model


def draw_passes(rng):
    def repair():
        return f"repair={rng.random() < 0.7}"

    choices = [
        f"skip-layers:{rng.choice(['ratio=0.2', 'layers=0', 'layers=1.mlp+3.attn'])}:{repair()}",
        f"prune-heads:ratio={rng.choice([0.25, 0.5])}:{repair()}",
        f"prune-mlp:ratio={rng.choice([0.2, 0.4])}:{repair()}",
        f"sparsify:ratio={rng.choice([0.2, 0.5])}:select={rng.choice(['magnitude', 'weighted'])}",
        f"quantize:{rng.choice(['bits=8', 'bits=4:method=rtn', 'bits=3', 'bits=5.5', 'bits=6:exclude=head'])}",
        "draft-layers",
        "draft-heads:minutes=0.05",
    ]
    passes = [each for each, chance in zip(choices, (0.6,) * 6 + (0.15,), strict=True) if rng.random() < chance]
    if set(passes) & set(choices[:3]) and rng.random() < 0.3:
        passes.append("distill:minutes=0.001")
    return rng.sample(passes, len(passes))


class Keep(Pass):
    """Takes the program as the other passes left it, before it is saved."""

    name, stage, rank = "keep", Stage.DRAFTING, 1
    programs: ClassVar[list] = []

    def run(self, program, context):
        self.programs.append(program.copy())
        return {}


def token_errors(found, expected):
    return np.sqrt(np.mean((found - expected.numpy()) ** 2, 1)) / float(expected.std())


def shortfalls(model, prompt, tokens):
    """How far each token's logit is below the best, in standard deviations, when each is a step of its own."""
    spans = [Span(0, prompt, prompt=len(prompt)), *(Span(0, [token]) for token in tokens[:-1])]
    model._executor.keep(0, ())
    logits = np.concatenate([model._executor.step([span]).logits for span in spans])
    return (logits.max(1) - logits[range(len(tokens)), tokens]) / logits.std()


@pytest.mark.usefixtures("cheap_steps")
@pytest.mark.parametrize("seed", range(int(os.environ.get("INFOPT_TEST_RECIPES", len(FAMILIES)))))
def test_both_backends_match_the_rewritten_program(seed, tmp_path):
    rng, family = random.Random(seed), list(FAMILIES)[seed % len(FAMILIES)]
    small = {"initializer_range": 0.05, "init_std": 0.05, "max_position_embeddings": 64}
    source = tiny_model(family, seed, tie_word_embeddings=rng.random() < 0.5, **small)
    passes, ids = draw_passes(rng), random_ids(30, seed)
    print(passes)
    with counted_clock(distill, draft_heads, draft_heads.corpus, draft_heads.training):
        source = source.to(rng.choice([torch.float32, torch.bfloat16]))
        infopt.optimize(source, [*passes, Keep()], backend="ort", calibration=DATA).save(tmp_path)

    program, names = Keep.programs.pop(), {each.split(":")[0] for each in passes}
    # The oracle does not round activations to int8. That moves a typical token by 0.01 to 0.02, and a rare one by 0.05.
    typical, worst = (0.03, 0.1) if "quantize" in names else (1e-4, 1e-4)
    for backend in BACKENDS:
        model = infopt.load(tmp_path, backend=backend)
        for graph in program.graphs.keys() - {"head"}:
            found = model._executor.step([Span(0, ids, range(30), prompt=30)], graph=graph).logits
            model._executor.keep(0, ())
            errors = token_errors(found, program.run(torch.tensor(ids), graph=graph, prompt=30)[1])
            assert np.median(errors) < typical
            assert errors.max() < worst
        if "sparsify" in names:  # Rounding takes an activation across its threshold now and then.
            assert np.median(token_errors(model.logits(ids), program.run(torch.tensor(ids))[1])) < 1.5 * worst
        # TVM gives a token the same logits in a step of any size. ONNX Runtime sums in another order, which moves them
        # by 1e-6, or by 0.02 once an activation rounds to another int8. Speculation may then take a near tie's loser.
        slack = {"tvm": 0, "ort": 0.04 if "quantize" in names else 2e-5}[backend]
        plain, fast = (model.generate(ids, 20, ignore_eos=True, speculate=each).token_ids for each in (False, True))
        assert shortfalls(model, ids, plain).max() == 0
        assert shortfalls(model, ids, fast).max() <= slack
