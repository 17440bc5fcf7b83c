import json
import subprocess
import sys

import pytest
import torch
from lm_eval.api.instance import Instance

from infopt.harness import HarnessModel
from tests.tiny import source_greedy, source_logits, tiny_tokenizer

TOKENIZER = tiny_tokenizer()


def requests(*arguments):
    return [Instance("loglikelihood", {}, each, 0) for each in arguments]


def log_probability(source, ids, last):
    scores = torch.from_numpy(source_logits(source, ids[:-1])).log_softmax(-1)
    return float(scores[range(len(ids) - 1), ids[1:]][-last:].sum())


def test_likelihoods_are_the_sources(model, llama):
    found = HarnessModel(model).loglikelihood(requests(("The sky is", " blue"), ("", "Hi")))
    expected = [log_probability(llama, TOKENIZER(text).input_ids, n) for text, n in (("The sky is blue", 5), ("Hi", 2))]
    assert [score for score, _ in found] == pytest.approx(expected, rel=1e-4)
    assert not any(is_greedy for _, is_greedy in found)


def test_a_long_text_is_scored_in_windows(model, llama):
    ids = [1, *TOKENIZER("abcdefghijk").input_ids]
    expected = log_probability(llama, ids[:9], 8) + log_probability(llama, ids[-9:], 4)
    assert HarnessModel(model, 8).loglikelihood_rolling(requests(("abcdefghijk",))) == pytest.approx([expected], 1e-4)


def test_generation_is_greedy_and_a_chat_has_one_bos(model, llama):
    harness, chat = HarnessModel(model), [{"role": "user", "content": "Hi"}]
    ids = TOKENIZER.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    found = harness.generate_until(requests((harness.apply_chat_template(chat), {"until": [], "max_gen_toks": 6})))
    assert found == [TOKENIZER.decode(source_greedy(llama, ids, 6), skip_special_tokens=True)]


def test_the_command_line_runs_a_local_task(artifact, llama, tmp_path):
    choices = [" cat", " dog", " owl"]
    rows = []
    for number, question in enumerate(["One", "Two", "Three", "Four"]):
        scores = [log_probability(llama, TOKENIZER(question + choice).input_ids, 4) for choice in choices]
        rows.append({"question": question, "answer": scores.index(max(scores) if number else min(scores))})
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "pets",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": [choice.strip() for choice in choices],
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "pets.yaml").write_text(json.dumps(task))
    command = [sys.executable, "-m", "infopt.harness", "--model", "infopt", "--model_args", f"path={artifact}"]
    subprocess.run([*command, "--tasks", tmp_path / "pets.yaml", "--output_path", tmp_path / "out"], check=True)
    (results,) = (tmp_path / "out").rglob("results*.json")
    assert json.loads(results.read_text())["results"]["pets"]["acc,none"] == 0.75


def test_a_started_answer_is_left_open(model):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "The answer is"}]
    expected = TOKENIZER.apply_chat_template(chat, tokenize=False, continue_final_message=True)
    assert HarnessModel(model).apply_chat_template(chat, add_generation_prompt=False) == expected
