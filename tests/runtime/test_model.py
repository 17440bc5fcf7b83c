"""Generation through the public interface."""

import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import infopt
from infopt.errors import UsageError
from infopt.runtime.request import Request
from tests.tiny import random_ids, source_greedy, tiny_model, tiny_tokenizer

PROMPT = random_ids(7, seed=1)


@pytest.fixture(scope="module")
def greedy(llama):
    return source_greedy(llama, PROMPT, 12)


@pytest.mark.parametrize("count", range(9))
def test_greedy_output_is_the_sources_and_as_long_as_asked(model, greedy, count):
    out = model.generate(PROMPT, max_new_tokens=count)
    assert (out.token_ids, out.finish_reason, out.stats.decode_tokens) == (greedy[:count], "length", max(count - 1, 0))


def test_a_repetition_penalty_is_that_of_transformers(model, llama):
    expected = llama.generate(torch.tensor([PROMPT]), max_new_tokens=30, repetition_penalty=3.0, eos_token_id=None)
    assert model.generate(PROMPT, 30, repetition_penalty=3, ignore_eos=True).token_ids == expected[0, 7:].tolist()


@pytest.mark.parametrize(
    "choose",
    [
        lambda greedy: {"suppress_tokens": greedy[1:4], "begin_suppress_tokens": greedy[:1]},
        lambda greedy: {"min_new_tokens": 6, "min_length": 30, "eos_token_id": greedy[2:9]},
        lambda greedy: {"min_length": 11, "eos_token_id": greedy[2:9]},
        lambda greedy: {"bad_words_ids": [greedy[2:5], [greedy[8]]], "no_repeat_ngram_size": 1},
    ],
)
def test_banned_tokens_give_what_transformers_gives_with_drafts_and_in_a_batch(
    model, llama, greedy, choose, cheap_steps
):
    options = {"eos_token_id": [2]} | choose(greedy)
    expected = llama.generate(torch.tensor([PROMPT]), max_new_tokens=30, **options)[0, 7:].tolist()
    expected = [token for token in expected if token not in options["eos_token_id"]]
    model.generate(PROMPT, 30)  # Teaches the drafters the tokens that are then banned.
    out = model.generate(PROMPT, 30, **options)
    assert out.token_ids == expected and out.stats.drafting.proposed
    assert model.generate_batch([[5, 6], PROMPT], 30, **options)[1].token_ids == expected


def test_any_of_several_eos_ids_stops_after_save_and_load(greedy, tmp_path):
    source = tiny_model()
    source.generation_config.eos_token_id = [2, greedy[3]]
    infopt.optimize(source, "none", backend="ort").save(tmp_path)
    model = infopt.load(tmp_path)
    out = model.generate(PROMPT)
    assert (out.token_ids, out.finish_reason, out.text) == (greedy[:3], "stop", "")
    assert model.generate(PROMPT, 12, ignore_eos=True).token_ids == greedy


def test_sampling_defaults_come_from_the_generation_config(greedy):
    source = tiny_model()
    source.generation_config.update(do_sample=True, temperature=5.0, top_k=20)
    model = infopt.optimize(source, "none", backend="ort")
    assert model.generate(PROMPT, 12, temperature=0).token_ids == greedy
    sampled = model.generate(PROMPT, 12, seed=1).token_ids
    assert sampled == model.generate(PROMPT, 12, seed=1, temperature=5, top_k=20).token_ids != greedy
    assert sampled != model.generate(PROMPT, 12, seed=2).token_ids


def test_streamed_pieces_join_to_the_decoded_tokens(model):
    out = model.generate("Hello 🙂", 40)
    assert "".join(model.stream("Hello 🙂", 40)) == out.text == tiny_tokenizer().decode(out.token_ids, True)


def test_a_stop_string_that_spans_tokens_is_cut_off(model):
    text = model.generate("Hello", 60).text
    start = next(index for index in range(3, len(text)) if text[index : index + 4].isascii())
    out = model.generate("Hello", 60, stop=text[start : start + 4])
    assert (out.text, out.finish_reason) == (text[: text.index(text[start : start + 4])], "stop")


def test_the_end_of_the_context_ends_generation(llama):
    model = infopt.optimize(llama, "none", backend="ort", max_context=64)
    for length in (62, 63, 64):
        out = model.generate(random_ids(length), ignore_eos=True)
        assert (len(out.token_ids), out.finish_reason) == (64 - length, "length")
    with pytest.raises(UsageError, match=r"65 tokens.*64"):
        model.generate(random_ids(65))


def test_a_later_turn_reuses_the_cache_and_gives_the_same_tokens(model):
    first = model.generate(PROMPT, 5)
    longer = PROMPT + first.token_ids + [9, 10]
    warm = model.generate(longer, 5)
    model.reset()
    cold = model.generate(longer, 5)
    assert (warm.stats.cached_tokens, cold.stats.cached_tokens) == (11, 0)
    assert warm.token_ids == cold.token_ids


def test_a_request_copies_the_prefix_that_it_shares_with_a_running_one(model, llama):
    prompt = random_ids(20)
    running = model.stream(prompt, 100, ignore_eos=True)
    next(running)
    out = model.generate(other := [*prompt[:15], 7, 8], 6, ignore_eos=True)
    assert (out.stats.cached_tokens, out.token_ids) == (15, source_greedy(llama, other, 6))


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "top_k": 5, "seed": 3}, {"temperature": 1, "seed": 3}])
def test_a_batch_gives_what_each_prompt_gives_alone(model, options):
    prompts = [random_ids(length, length) for length in (3, 17, 200, 150, *range(1, 18))]
    batched = [out.token_ids for out in model.generate_batch(prompts, 6, **options)]
    assert batched == [model.generate(prompt, 6, **options).token_ids for prompt in prompts]


def test_streams_threads_and_logits_can_interleave(model):
    prompts = ["one", "two", "three", "four"]
    expected = [model.generate(prompt, 20).text for prompt in prompts]
    stream, abandoned = model.stream("one", 20), model.stream("two", 20)
    first, _ = next(stream), next(abandoned)
    model.logits(PROMPT)
    with ThreadPoolExecutor(4) as pool:
        assert [out.text for out in pool.map(lambda prompt: model.generate(prompt, 20), prompts)] == expected
    abandoned.close()
    assert first + "".join(stream) == expected[0]


def test_ids_may_be_arrays_or_tensors(model, greedy):
    for prompt in (np.array(PROMPT), torch.tensor(PROMPT), tuple(PROMPT)):
        assert model.generate(prompt, 3).token_ids == greedy[:3]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([5, 300], {}, "300 is out of range.*299"),
        ([-1], {}, "-1 is out of range"),
        ([1.5], {}, "flat list of token ids"),
        (b"Hi", {}, "bytes"),
        (None, {}, "A prompt is"),
        ("x" * 10**6, {}, "cannot fit 256"),
        ([{"role": "user", "content": " " * 10**6}], {}, "cannot fit 256"),
        (range(10**15), {}, "1000000000000000 tokens"),
        (itertools.repeat(5), {}, "over 256 tokens"),
        ("Hi", {"continue_final_message": True}, "needs chat messages"),
        ("Hi", {"repetition_penalty": 1e-45}, "repetition_penalty=1e-45"),
        ("Hi", {"bad_words_ids": [[5, 300]]}, "300 in bad_words_ids is out of range"),
        ("Hi", {"bad_words_ids": [[]]}, "bad_words_ids"),
        ("Hi", {"suppress_tokens": [None] * 10**5}, r"^.{,200}$"),
        ("Hi", {"temprature": 1}, "Did you mean 'temperature'"),
        ("Hi", {"temperature": -1}, "temperature=-1"),
        ("Hi", {"top_p": float("nan")}, "top_p"),
        ("Hi", {"stop": ""}, "stop"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_requests_are_refused_before_streaming_starts(model, prompt, options, message):
    with pytest.raises(UsageError, match=message):
        model.stream(prompt, **options)


def test_text_without_a_tokenizer_is_explained(llama):
    with pytest.raises(UsageError, match="tokenizer="):
        infopt.optimize(llama, backend="ort").generate("Hi")


def test_an_interrupt_in_one_request_leaves_the_others_whole(model, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    expected, stream = model.generate("one", 20).text, model.stream("one", 20)
    first = next(stream)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Request, "advance", interrupt)
        model.generate("two", 20)
    assert first + "".join(stream) == expected


def test_a_loaded_model_needs_neither_its_folder_nor_a_sound_generation_config(caplog):
    source = tiny_model()
    source.name_or_path, source.generation_config.top_k = "/no/such/folder", -1
    assert infopt.optimize(source, "none", backend="ort").generate(PROMPT, 2).token_ids
    assert "token ids only" in caplog.text and "top_k=-1" in caplog.text


def test_the_last_logits_are_those_of_all(model):
    ids = random_ids(40)
    np.testing.assert_array_equal(model.logits(ids, last=7), model.logits(ids)[-7:])
    with pytest.raises(UsageError, match="1 to 40"):
        model.logits(ids, last=41)


def test_loading_imports_no_compiler_and_compiling_still_works_afterwards(artifact, source_folder):
    script = f"""
import sys, infopt
before = (model := infopt.load({str(artifact)!r})).generate("Hello", 4).token_ids
assert not {{"torch", "transformers", "tvm", "tvm_ffi"}} & sys.modules.keys()
assert sys.platform != "linux" or "libtvm_compiler" not in open("/proc/self/maps").read()
compiled = infopt.optimize({str(source_folder)!r}, "none")
assert compiled.generate("Hello", 4).token_ids == model.generate("Hello", 4).token_ids == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)
