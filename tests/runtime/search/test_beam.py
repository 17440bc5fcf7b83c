"""The oracle is transformers' beam search, or for what that lacks, a plain one over the source's logits."""

import random
from collections import Counter

import pytest
import torch

import infopt
from infopt.errors import UsageError
from tests.conftest import BACKENDS
from tests.tiny import DATA, HYBRIDS, random_ids, source_logits, tiny_model, tiny_of

IDS = random_ids(40)


def expected_beams(source, ids, count, eos, **options):
    """Each one's tokens, without its EOS, and its score."""
    given = {"eos_token_id": eos, "return_dict_in_generate": True, "output_scores": True, "pad_token_id": 0}
    tensor = torch.tensor([ids])
    out = source.generate(tensor, attention_mask=torch.ones_like(tensor), max_new_tokens=count, **given, **options)
    rows = [row[len(ids) :] for row in out.sequences.tolist()]
    ends = [min((row.index(token) for token in eos if token in row), default=len(row)) for row in rows]
    return [row[:end] for row, end in zip(rows, ends, strict=True)], out.sequences_scores.tolist()


@pytest.mark.parametrize("seed", range(16))
def test_random_options_give_transformers_beams(llama, model, seed):
    rng = random.Random(seed)
    ids, beams, eos = random_ids(rng.randint(1, 40), seed), rng.choice([2, 3, 4, 7]), random_ids(25, 100 + seed)
    options = {
        "num_beams": beams,
        "length_penalty": rng.choice([-0.5, 0.0, 1.0, 2.0]),
        "early_stopping": rng.choice([True, False, "never"]),
        **rng.choice([{}, {"repetition_penalty": 1.3}, {"no_repeat_ngram_size": 2}, {"min_new_tokens": 5}]),
    }
    tokens, scores = expected_beams(llama, ids, 14, eos, num_return_sequences=beams, **options)
    found = model.generate(ids, 14, n=beams, eos_token_id=eos, **options)
    assert [each.token_ids for each in found] == tokens
    assert [each.score for each in found] == pytest.approx(scores, rel=1e-3)
    assert [each.finish_reason for each in found] == ["length" if len(x) == 14 else "stop" for x in tokens]


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_step_reads_only_the_beams_new_tokens(llama, artifact, backend, monkeypatch):
    model, sizes = infopt.load(artifact, backend=backend), []
    step = model.engine.executor.step
    monkeypatch.setattr(
        model.engine.executor, "step", lambda spans, *k: sizes.append([len(x.tokens) for x in spans]) or step(spans, *k)
    )
    found = model.generate(IDS, 9, num_beams=6, eos_token_id=[299])
    assert found.token_ids == expected_beams(llama, IDS, 9, [299], num_beams=6)[0][0]
    assert sizes == [[40], *[[1] * 6] * 8]
    assert model.generate(IDS, 1).stats.cached_tokens == 39 and len(model.engine.executor._positions) <= 2


@pytest.mark.parametrize("kind", HYBRIDS)
def test_recurrent_state_follows_the_beams(kind):
    source = tiny_of(kind, initializer_range=0.1, tie_word_embeddings=False)
    found = infopt.optimize(source, "none", backend="ort").generate(IDS[:9], 6, num_beams=3, n=3, ignore_eos=True)
    assert [each.token_ids for each in found] == plain_beams(lambda ids: source_logits(source, ids)[-1], IDS[:9], 6, 3)


def plain_beams(logits_after, prompt, count, size, groups=1, penalty=0.0):
    """With no EOS."""
    beams = [[(0.0, [])] for _ in range(groups)]
    for _ in range(count):
        taken = Counter()
        for group in beams:
            rows = [torch.tensor(logits_after(prompt + tokens)).log_softmax(0).tolist() for _, tokens in group]
            choices = [
                (score + logprob - penalty * taken[token], [*tokens, token])
                for (score, tokens), row in zip(group, rows, strict=True)
                for token, logprob in enumerate(row)
            ]
            group[:] = sorted(choices, reverse=True)[:size]
            taken.update(tokens[-1] for _, tokens in group)
    return [tokens for _, tokens in sorted((beam for group in beams for beam in group), reverse=True)]


def test_diverse_beams(llama, model):
    found = model.generate(IDS, 7, num_beams=6, num_beam_groups=3, diversity_penalty=1.5, n=6, ignore_eos=True)
    expected = plain_beams(lambda ids: source_logits(llama, ids)[-1], IDS, 7, 2, groups=3, penalty=1.5)
    assert [each.token_ids for each in found] == expected
    assert expected != [each.token_ids for each in model.generate(IDS, 7, num_beams=6, n=6, ignore_eos=True)]


def test_a_sparse_model_keeps_what_its_beams_generated(llama):
    model = infopt.optimize(llama, "sparsify:ratio=0.2:allocate=false", calibration=DATA[:2])
    found = model.generate(IDS[:1], 6, num_beams=3, n=3, ignore_eos=True)
    assert [x.token_ids for x in found] == plain_beams(lambda ids: model.logits(ids)[-1], IDS[:1], 6, 3)


def test_beams_that_do_not_fit_in_memory_together_and_many_prompts(artifact, model):
    small = infopt.load(artifact, cache_memory=64 * model.engine.executor.entry_bytes)
    prompts = [random_ids(30, seed) for seed in range(10)]
    expected = [model.generate(prompt, 8, num_beams=5).token_ids for prompt in prompts]
    for each in (small, model):
        assert [found.token_ids for found in each.generate_batch(prompts, 8, num_beams=5)] == expected


def test_grammars_stop_strings_logprobs_and_streams(model):
    found = model.generate("Hi", regex="(yes|no) [a-c]{3}", num_beams=4, n=4, logprobs=0)
    assert len({each.text for each in found}) == 4 and all(each.text[:-4] in ("yes", "no") for each in found)
    for each in found:
        assert each.score == pytest.approx(sum(x.logprob for x in each.logprobs) / len(each.token_ids), rel=1e-4)
    assert "".join(model.stream("Hi", regex="(yes|no) [a-c]{3}", num_beams=4)) == found[0].text
    stopped = model.generate("Hi", regex="[a-c]{30}", stop="b", num_beams=4, n=4)
    assert all("b" not in each.text for each in stopped) and any(len(each.text) < 30 for each in stopped)
    assert model.generate("Hi", 0, num_beams=4).token_ids == []


def test_sampled_beams_follow_their_seed(model):
    first, again, other = (
        model.generate(IDS, 8, num_beams=3, temperature=1, seed=seed).token_ids for seed in (1, 1, 2)
    )
    cold = model.generate(IDS, 8, num_beams=3, temperature=1e-4, seed=1).token_ids
    assert first == again != other and cold == model.generate(IDS, 8, num_beams=3).token_ids


def test_a_generation_configs_beams_are_honoured():
    source = tiny_model(num_hidden_layers=1)
    source.generation_config.update(num_beams=3, length_penalty=0.5)
    model = infopt.optimize(source, "none", backend="ort")
    (expected,), _ = expected_beams(source, IDS, 10, [2])
    assert model.generate(IDS, 10).token_ids == expected != model.generate(IDS, 10, num_beams=1).token_ids
    assert len(model.generate(IDS, 2, n=5, temperature=1)) == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 65}, "num_beams=65"),
        ({"num_beams": 2, "n": 3}, "from 1 to 2"),
        ({"num_beams": 4, "num_beam_groups": 3, "diversity_penalty": 1}, "cannot form 3 equal groups"),
        ({"num_beams": 4, "num_beam_groups": 2}, "need both"),
        ({"num_beam_groups": 2}, "needs num_beams"),
        ({"strategy": "vote"}, "is for `search`"),
    ],
)
def test_bad_options(model, options, message):
    with pytest.raises(UsageError, match=message):
        model.generate(IDS, **options)


def test_bans_spare_forced_tokens_and_end_only_their_own_beam(model):
    assert model.generate("Hi", regex="ab, ab, [xy]", no_repeat_ngram_size=2, num_beams=3).text[:-1] == "ab, ab, "
    assert len(model.generate("Hi", regex="[abc]{8}", no_repeat_ngram_size=2, num_beams=2).text) == 8


def test_every_prompt_has_n_results_however_few_a_grammar_allows(model):
    assert len(model.generate_batch(["a", "b"], 8, n=3, num_beams=4, regex="x|y")) == 6
