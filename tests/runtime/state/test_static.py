"""Encoder-decoders on the engine, against transformers."""

import re
from types import SimpleNamespace

import pytest
import torch

import infopt
from infopt.errors import UsageError
from infopt.harness import HarnessModel
from tests.conftest import BACKENDS
from tests.tiny import assert_close, marking_tokenizer, random_ids
from tests.tiny_encoder_decoders import CONTEXT, tiny_encoder_decoder

SOURCES = [random_ids(count, count) for count in (1, 33, 7, 140, 33)]


def expected_tokens(source_model, source, count, **options):
    ids = torch.tensor([source])
    output = source_model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options)[0, 1:]
    return output.tolist()[: -1 if output[-1] == source_model.generation_config.eos_token_id else None]


@pytest.fixture(scope="module", params=BACKENDS)
def model(request, t5):
    return infopt.load(t5, backend=request.param)


@pytest.mark.parametrize(
    ("family", "backend"),
    [("t5", "tvm"), ("t5", "ort"), ("bart", "tvm"), ("bart", "ort"), ("mbart", "ort"), ("marian", "ort")],
)
def test_logits_and_beams_are_those_of_transformers(family, backend):
    source_model, ids = tiny_encoder_decoder(family), random_ids(70)
    model = infopt.optimize(source_model, "none", backend=backend, max_context=CONTEXT)
    expected = source_model(torch.tensor([SOURCES[3]]), decoder_input_ids=torch.tensor([ids])).logits[0]
    assert_close(model.logits(ids, source=SOURCES[3]), expected.detach())
    options = {"num_beams": 3, "no_repeat_ngram_size": 2, "min_length": 5, "forced_bos_token_id": 9}
    found = model.generate(SOURCES[1], 12, **options)
    assert found.token_ids == expected_tokens(source_model, SOURCES[1], 12, **options)
    assert found.finish_reason == "length"


def test_a_batch_with_drafts_gives_each_source_its_own_output(model, cheap_steps):
    source_model = tiny_encoder_decoder("flan-t5")
    for sources in (SOURCES, SOURCES[3:4]):
        results = model.generate_batch(sources, 40)
        assert [x.token_ids for x in results] == [expected_tokens(source_model, source, 40) for source in sources]
        assert [x.stats.prompt_tokens for x in results] == [*map(len, sources)]
    assert results[0].stats.drafting.proposed


def test_a_source_is_encoded_once_and_freed_with_its_last_slot(model, monkeypatch):
    static, encoded = model.engine.executor.static, []
    encode = static.encode
    monkeypatch.setattr(static, "encode", lambda sources: encoded.extend(sources) or encode(sources))
    model.reset()
    model.generate(SOURCES[1], 6, num_beams=4)
    model.generate(SOURCES[1], 6, n=3, temperature=1)
    assert [source.ids for source in encoded] == [SOURCES[1]]
    model.reset()
    assert model.engine.statistics().cache_bytes == 0


def test_sources_count_toward_the_cache_memory(t5):
    executor = infopt.load(t5).engine.executor
    memory = 2 * executor.fixed_bytes + 128 * executor.entry_bytes
    engine, sources = infopt.load(t5, cache_memory=memory).engine, [random_ids(150, seed) for seed in range(6)]
    engine.submit(*(requests := [engine.request(source, max_new_tokens=4) for source in sources]))
    while not all(request.is_done for request in requests):
        engine.step()
        assert engine.statistics().cache_bytes <= memory
    assert requests[-1].result().token_ids == expected_tokens(tiny_encoder_decoder("flan-t5"), sources[-1], 4)


def test_a_draft_model_reads_the_same_source(t5, artifact, cheap_steps):
    model = infopt.load(t5, draft=t5)
    for source in SOURCES[:2]:
        found = model.generate(source, 30, no_repeat_ngram_size=0)
        assert found.token_ids == expected_tokens(tiny_encoder_decoder("flan-t5"), source, 30)
        assert found.stats.drafting.accepted["model"] > 10
    with pytest.raises(UsageError, match="both must be"):
        infopt.load(t5, draft=artifact)


def test_a_grammar_holds_the_output_even_after_a_forced_token(model):
    for options in ({}, {"forced_bos_token_id": 1, "forced_eos_token_id": 2}):
        assert re.fullmatch("[a-c]{3}!", model.generate("some text", 9, regex="[a-c]{3}!", **options).text)


def test_a_grammar_lets_an_output_start_as_the_tokenizer_starts_a_text():
    tokenizer = marking_tokenizer()
    model = infopt.optimize(tiny_encoder_decoder("bart"), "none", backend="ort", tokenizer=tokenizer)
    found = model.generate("a time", 9, regex="once upon", forced_eos_token_id=2)
    assert (found.text, found.token_ids) == ("once upon", tokenizer.encode("once upon", add_special_tokens=False))


def test_the_harness_scores_an_ending_as_the_output_for_its_context(model):
    harness = HarnessModel(model)
    ((found, _),) = harness.loglikelihood([SimpleNamespace(args=("abc", " de"))])
    source, ending = (torch.tensor([ids]) for ids in (harness.tok_encode("abc"), harness.tok_encode(" de", False)))
    assert found == pytest.approx(-3 * tiny_encoder_decoder("flan-t5")(source, labels=ending).loss.item(), rel=1e-4)


def test_a_long_source_is_cut_with_a_notice(model, caplog):
    assert model.generate("x" * 1000, 1).stats.prompt_tokens == CONTEXT and "cut" in caplog.text


def test_logits_need_a_source_only_with_an_encoder(model, artifact):
    with pytest.raises(UsageError, match="source="):
        model.logits([0])
    with pytest.raises(UsageError, match="Only an encoder-decoder"):
        infopt.load(artifact).logits([0], source="a")
    with pytest.raises(UsageError, match="empty"):
        model.generate("")
