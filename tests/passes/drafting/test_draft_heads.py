import json
from collections import defaultdict

import numpy as np
import pytest
import torch
from infopt.passes.drafting.draft_heads import corpus, phrases, training
from infopt.passes.drafting.draft_heads.shared_ends import finishing_ops, output_layer

import infopt
from infopt.artifact.folder import DRAFT_TABLES, Artifact
from infopt.artifact.programs import read_program
from infopt.calibration.recorder import Recorder, Transcript
from infopt.errors import ArtifactError, UsageError
from infopt.runtime.speculation.costs import StepCosts
from infopt.runtime.speculation.head import HEAD, Head
from infopt.runtime.speculation.phrases import Phrases
from tests.conftest import BACKENDS, counted_clock
from tests.scripted import TEMPLATES, tokenizer_for
from tests.tiny import (
    assert_close,
    random_ids,
    relative_error,
    source_greedy,
    source_logits,
    tiny_model,
    tiny_tokenizer,
)


@pytest.fixture(scope="module", autouse=True)
def counted_time():
    with counted_clock(corpus, training, infopt.passes.drafting.draft_heads):
        yield


def predictable_model(family="llama", **overrides):
    """Its attention is weak, so the next state follows mostly from the last token, and a head can learn it."""
    source = tiny_model(family, num_hidden_layers=2, tie_word_embeddings=False, **overrides)
    for name, weight in source.named_parameters():
        weight *= 0.01 if "o_proj" in name else 3 if "lm_head" in name else 1
    return source


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    passes = "draft-heads:minutes=0.3:vocabulary=250,quantize:bits=4:method=rtn"
    infopt.optimize(predictable_model(), passes).save(folder := tmp_path_factory.mktemp("heads"))
    return folder


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_head_and_the_phrases_save_steps_on_new_prompts(backend, folder, monkeypatch):
    measure = StepCosts.measure
    monkeypatch.setattr(StepCosts, "measure", lambda self, size, *_: measure(self, size, 1000 + 20 * size))
    model = infopt.load(folder, backend=backend)
    plain, fast = (model.generate(random_ids(9), 24, ignore_eos=True, speculate=each) for each in (False, True))
    assert fast.stats.steps < 12
    assert min(fast.stats.drafting.accepted[name] for name in ("head", "phrases")) > 8
    assert fast.token_ids == plain.token_ids or backend == "ort"


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_compiled_head_is_its_graph_applied_repeatedly(backend, folder):
    program, executor, ids = read_program(folder), infopt.load(folder, backend=backend)._executor, random_ids(6)
    state = program.run(torch.tensor(ids[:3]))[0][-1:]
    drafter = Head(executor, program.draft_tables)
    drafter.begin(ids[:4], state[0].numpy(), 0)
    guesses = drafter.propose(tuple(ids[4:]))  # Its ancestors were never asked for.
    for token in ids[3:]:
        state, logits = program.run(torch.tensor([token]), graph=HEAD, states=state)
    assert logits.shape == (1, 250)
    assert relative_error(drafter._states[tuple(ids[4:])], state) < 0.05
    assert program.draft_tables.vocabulary[logits.argmax()] in [token for token, _ in guesses[:2]]


def test_the_model_itself_is_unchanged_and_the_record_is_true(folder):
    without, model = infopt.optimize(predictable_model(), "quantize:bits=4:method=rtn"), infopt.load(folder)
    np.testing.assert_array_equal(model.logits(random_ids(20)), without.logits(random_ids(20)))
    program, record = read_program(folder), Artifact.open(folder).manifest.report.passes[-1].record
    ids = torch.tensor([5, *model.generate([5], 250, temperature=1, seed=0, ignore_eos=True).token_ids])
    hidden, logits = program.run(ids)
    guesses = program.draft_tables.vocabulary[program.run(ids[1:], graph=HEAD, states=hidden[:-1])[1].argmax(1)]
    assert 0.5 < record["accuracy"] == pytest.approx((guesses == logits[1:].argmax(1).numpy()).mean(), abs=0.15)


def test_the_tables_are_checked_copied_and_replaced_with_the_artifact(folder, tmp_path):
    for _ in range(2):
        infopt.optimize(folder, "none", backend="ort").save(tmp_path, force=True)
    assert (tmp_path / DRAFT_TABLES).read_bytes() == (folder / DRAFT_TABLES).read_bytes()
    (tmp_path / DRAFT_TABLES).unlink()
    with pytest.raises(ArtifactError, match=r"drafting\.safetensors is missing"):
        infopt.load(tmp_path)


@pytest.mark.parametrize(
    ("family", "passes"),
    [("phi", "none"), ("opt", "none"), ("gemma2", "none"), ("gpt2", "quantize:bits=8:method=gptq")],
)
def test_the_output_layer_is_found_through_biases_and_changes_of_basis(family, passes, tmp_path):
    data = [random_ids(64, seed) for seed in range(4)]
    infopt.optimize(tiny_model(family, num_hidden_layers=2), passes, backend="ort", calibration=data).save(tmp_path)
    program, tokens = read_program(tmp_path), torch.tensor([250, 7, 31])
    hidden, logits = program.run(torch.tensor(random_ids(9)))
    weight, bias = output_layer(program, tokens, hidden.shape[1])
    found = hidden @ weight.T + bias
    for op, given in finishing_ops(program):
        found = op(found, **given)
    assert_close(found, logits[:, tokens])


@pytest.mark.parametrize("family", ["gemma2", "opt"])
def test_a_head_is_added_to_a_model_of_odd_widths_and_a_tiny_context(family):
    source = tiny_model(family, num_hidden_layers=2, hidden_size=72, vocab_size=14)
    model = infopt.optimize(source, "draft-heads:minutes=0.03", backend="ort", max_context=12)
    assert model.generate([5, 6, 7], ignore_eos=True).token_ids == source_greedy(source, [5, 6, 7], 9)
    assert model._executor.signature.graphs[HEAD].logits == 14


def test_a_transcript_has_what_the_source_predicts(model, llama):
    recorder = Recorder(model)
    recording = recorder.submit(prompt := random_ids(5), 12, temperature=1, top_k=32, seed=0)
    while recorder.running:
        recorder.step()
    (text,) = recording.take()
    expected = torch.tensor(source_logits(llama, prompt + text.tokens.tolist())[4:-1])
    assert text.top_ids.tolist() == expected.topk(16).indices.tolist()
    assert_close(llama.lm_head(torch.tensor(text.hidden).float()), expected, 2e-3)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("most", [25, 10_000])
def test_phrases_are_the_mean_predictions_after_the_longest_known_context(seed, most, monkeypatch):
    monkeypatch.setattr(phrases, "MAX_CONTEXTS", most)
    rng = np.random.default_rng(seed)
    places = np.concatenate([np.arange(length) for length in rng.integers(1, 12, 30)])
    tokens = rng.choice([0, 1, 2, 262_143], len(places))
    top_ids = np.stack([rng.permutation(5)[:2] for _ in places])
    logits = np.stack([np.zeros(len(places)), -3 * rng.random(len(places))], 1)
    text = Transcript(places, tokens, None, top_ids, logits)
    seen = defaultdict(list)
    for row, shares in enumerate(torch.tensor(logits).softmax(1).numpy()):
        for length in range(1, min(places[row], 3) + 1):
            seen[tuple(tokens[row - length : row].tolist())].append(np.bincount(top_ids[row], shares, 5))
    known = sorted(seen, key=lambda context: (-len(seen[context]), len(context), context))[:most]

    drafter = Phrases(phrases.count_phrases(text, None, 1))
    for _ in range(50):
        context = rng.choice([0, 1, 2, 9, 262_143], 4).tolist()
        drafter.begin(context[:3], None, 0)
        guesses = [token for token, _ in drafter.propose((context[3],))]
        match = next((end for length in (3, 2, 1) if (end := tuple(context[-length:])) in known), None)
        means = np.mean(seen[match], 0) if match else np.zeros(5)
        assert means[guesses] == pytest.approx(np.sort(means[means >= 0.075])[::-1][:3], abs=0.011)


@pytest.fixture
def submitted(monkeypatch, tmp_path):
    monkeypatch.setenv("INFOPT_CACHE", str(tmp_path / "cache"))
    prompts, submit = [], Recorder.submit
    monkeypatch.setattr(
        Recorder, "submit", lambda self, ids, *a, **k: (prompts.append(ids), submit(self, ids, *a, **k))[1]
    )
    return prompts


CHAT = [{"role": "user", "content": "Two?"}, {"role": "assistant", "content": "No."}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffOne?\r\n\r\nTwo?\r\n"),
        ("a.jsonl", f'{{"prompt": "One?", "response": "It is not."}}\n{json.dumps({"messages": CHAT})}'),
    ],
)
def test_the_users_prompts_are_answered_first_and_then_the_models_own(name, content, artifact, submitted, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    infopt.optimize(artifact, "draft-heads:minutes=0.06", backend="ort", calibration=tmp_path / name)
    texts = [tiny_tokenizer().decode(ids) for ids in submitted]
    assert sorted(texts[:8]) == [f"<s>user: {word}?</s>assistant: " for word in ["One"] * 4 + ["Two"] * 4]
    opening = texts[8]
    assert opening.startswith("<s>user: ") and "assistant" not in opening
    assert any(text.startswith(opening) and text.endswith("</s>assistant: ") for text in texts[9:])


def test_an_interrupted_compile_resumes_its_writing_and_its_training(artifact, monkeypatch, tmp_path):
    monkeypatch.setenv("INFOPT_CACHE", str(tmp_path))
    monkeypatch.setattr(corpus, "_PART_SECONDS", 1)
    monkeypatch.setattr(training, "_STAGE_SECONDS", 1)
    calls = []

    def spy(owner, name):
        def method(*arguments):
            calls.append(name)
            if calls.count(name) == 2 and calls[-2] == name:
                raise KeyboardInterrupt
            return original(*arguments)

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, method)

    spy(corpus._Author, "write")
    spy(training._Trainer, "run")
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            infopt.optimize(artifact, "draft-heads:minutes=0.1", backend="ort")
    for _ in range(2):
        infopt.optimize(artifact, "draft-heads:minutes=0.1", backend="ort")
    assert calls == ["write"] * (3 + 1) + ["run"] * (2 + 1)


@pytest.mark.parametrize(
    ("passes", "context", "message"),
    [
        ("draft-heads:minutes=0", None, "minutes='0'.*greater than 0"),
        ("draft-heads:vocabulary=3", None, "vocabulary='3'"),
        ("draft-heads", 4, "context of 8"),
    ],
)
def test_options_that_cannot_be_met_are_refused(passes, context, message, artifact):
    with pytest.raises(UsageError, match=message):
        infopt.optimize(artifact, passes, max_context=context)


def test_some_topics_have_tools_where_the_template_takes_them():
    tokenizer = tokenizer_for(TEMPLATES["hermes"])
    source = tiny_model(num_hidden_layers=1, vocab_size=len(tokenizer), max_position_embeddings=2048)
    author = corpus._Author(Recorder(infopt.optimize(source, "none", backend="ort", tokenizer=tokenizer)), [], 0)
    prompts = [tokenizer.decode(next(author._topic(number)).tokens) for number in range(100)]
    assert 5 < sum(prompt.startswith("<|turn|>tools: [") for prompt in prompts) < 25
