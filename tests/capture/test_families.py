"""Whole models against Hugging Face, on both backends."""

import os
import random

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import infopt
from infopt.artifact.programs import read_program
from infopt.runtime.executor import Span
from tests.conftest import BACKENDS
from tests.tiny import FAMILIES, assert_close, random_ids, relative_error, source_logits, tiny_model

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
YARN = {"factor": 16.0, "original_max_position_embeddings": 16}

CASES = {family: (family, {}) for family in FAMILIES} | {
    "tied": ("llama", {"tie_word_embeddings": True}),
    "llama3 rope": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}}),
    "llama3 rope, old spelling": ("llama", {"rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3}}),
    "yarn": ("qwen2", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0, **YARN}}),
    "yarn, old spelling": ("qwen2", {"rope_theta": 500.0, "rope_scaling": {"type": "yarn", **YARN}}),
    "odd sizes": ("llama", {"hidden_size": 200, "intermediate_size": 77, "num_key_value_heads": 1, "vocab_size": 301}),
    "seven heads a group": ("qwen2", {"hidden_size": 112, "num_attention_heads": 14}),
    "norms after the sums": ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 48}),
    "norms without gains": ("olmo", {}),
}


def assert_matches(model, ids, expected):
    assert_close(model.logits(ids), expected)
    with model._spare_slot() as slot:
        steps = [model._executor.step([Span(slot, ids[:5])])]
        steps += [model._executor.step([Span(slot, [token])]) for token in ids[5:]]
    assert_close(np.concatenate([step.logits for step in steps]), expected[4:])


@pytest.mark.parametrize("case", CASES)
def test_prompt_and_cached_decoding_match(case, tmp_path):
    family, overrides = CASES[case]
    source, ids = tiny_model(family, **overrides), random_ids(40)
    infopt.optimize(source, "none").save(tmp_path)
    for backend in BACKENDS:
        assert_matches(infopt.load(tmp_path, backend=backend), ids, source_logits(source, ids))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_checkpoints_compute_in_float32(dtype, tmp_path):
    tiny_model("gpt2").to(dtype).save_pretrained(tmp_path / "source")
    widened = AutoModelForCausalLM.from_pretrained(tmp_path / "source", dtype=torch.float32).requires_grad_(False)
    infopt.optimize(tmp_path / "source", "none").save(tmp_path / "out")
    for backend in BACKENDS:
        assert_matches(
            infopt.load(tmp_path / "out", backend=backend), ids := random_ids(20), source_logits(widened, ids)
        )


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_models_match(name, tmp_path):
    source = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    tokenizer, text = AutoTokenizer.from_pretrained(name), "The sky looks blue because air scatters short waves more"
    ids = tokenizer(text).input_ids
    continued = source.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)[0, len(ids) :]
    infopt.optimize(name, "none").save(tmp_path)
    for backend in BACKENDS:
        model = infopt.load(tmp_path, backend=backend)
        assert_matches(model, ids, source_logits(source, ids))
        assert model.generate(text, 12).text == tokenizer.decode(continued, skip_special_tokens=True)


@pytest.mark.parametrize("seed", range(int(os.environ.get("INFOPT_TEST_SHAPES", 6))))
def test_random_shapes_and_formats_match_the_program(seed, tmp_path):
    rng = random.Random(seed)
    kv_heads, group, head_size = rng.choice([1, 2, 3]), rng.choice([1, 2, 5]), rng.choice([4, 8, 16, 20, 32, 80, 128])
    sizes = {
        "num_hidden_layers": 1,
        "num_key_value_heads": kv_heads,
        "num_attention_heads": kv_heads * group,
        "head_dim": head_size,
        "hidden_size": kv_heads * group * rng.choice([8, 16, 24, 32]),
        "intermediate_size": rng.choice([16, 32, 33, 64, 130]),
        "vocab_size": rng.choice([300, 320, 321]),
        "tie_word_embeddings": rng.random() < 0.5,
        "initializer_range": 0.05,
    }
    source = tiny_model(rng.choice(["mistral", "qwen3", "gemma2"]), **sizes)
    passes, ids = rng.choice(["none", "quantize", "quantize:bits=4:method=rtn"]), random_ids(rng.randint(1, 70))
    infopt.optimize(source.to(rng.choice([torch.float32, torch.bfloat16])), passes).save(tmp_path)
    expected = read_program(tmp_path).run(torch.tensor(ids))[1]
    for backend in BACKENDS:
        error = relative_error(infopt.load(tmp_path, backend=backend).logits(ids), expected)
        assert error < (1e-5 if passes == "none" else 0.03)
