"""The oracle is transformers, with the weights that the `gguf` package's dequantization gives."""

import json
import random
import struct

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Kind
from tokenizers import Tokenizer

import infopt
from infopt.capture import capture
from infopt.capture.sources.gguf.blocks import INTEGERS, read_rows
from infopt.capture.sources.gguf.header import Header
from infopt.capture.sources.loading import find_source, load_model, load_source
from infopt.compile.model_cache import ModelSpec
from infopt.errors import InfoptError, UnsupportedModelError, UsageError
from infopt.ir import FloatWeight, QuantizedWeight
from infopt.support.progress import Progress
from tests.capture.sources.gguf_files import blocks_of, wide_llama, write_gguf
from tests.tiny import (
    CHAT_TEMPLATE,
    assert_close,
    random_ids,
    relative_error,
    source_logits,
    tiny_model,
    tiny_tokenizer,
)

IDS = random_ids(20)
ONE = {"num_hidden_layers": 1}


def formats(model):
    return set(model.engine.artifact.manifest.report.bytes_by_format)


def vocabulary(**more):
    tokens = tiny_tokenizer().convert_ids_to_tokens(range(300))
    tokens[297:] = "<▁user▁>", "ab", "<|im_end|>"
    kinds = [3 if token.startswith("<") and len(token) > 1 else 1 for token in tokens[:-1]] + [1]
    fields = {"model": "gpt2", "pre": "llama-bpe", "tokens": tokens, "token_type": kinds, "merges": ["a b"]}
    fields |= {"bos_token_id": 1, "eos_token_id": 2} | more
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()} | {
        "tokenizer.chat_template": CHAT_TEMPLATE
    }


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A file with each kind of encoding, and the model that it holds."""
    kinds = {"token_embd": "Q2_K", "attn_q": "Q4_K", "attn_k": "Q4_K", "attn_v": "Q6_K", "output": "Q6_K"}
    path, model = tmp_path_factory.mktemp("gguf") / "tiny.gguf", wide_llama()
    return write_gguf(path, model, lambda x: Kind[kinds.get(x.split(".")[-2], "Q4_0")], extra=vocabulary()), model


@pytest.mark.parametrize("name", INTEGERS)
def test_a_type_keeps_its_integers(name):
    values = np.random.default_rng(0).standard_normal((1100, 512)).astype("f4")
    values[3] = 0
    weight = read_rows(Kind[name], blocks := blocks_of(values, Kind[name]))
    expected, bits = torch.from_numpy(gguf.dequantize(blocks, Kind[name])), int(name[1])
    assert isinstance(weight, QuantizedWeight) and weight.bits == max(bits, 3)
    if name.endswith("_0"):
        assert torch.equal(weight.dense(), expected)
    assert relative_error(weight.dense(), expected) < 1e-3


_EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4, "intermediate_size": 32}
_COUNTS = {"expert_count": 4, "expert_used_count": 2}
_GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0}
_SCALES = {"attention.scale": 0.1, "embedding_scale": 3.0, "residual_scale": 0.5, "logit_scale": 2.0}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
_GEMMA = {"num_hidden_layers": 6, "layer_types": None, "query_pre_attn_scalar": 32, "initializer_range": 0.05}


@pytest.mark.parametrize(
    ("architecture", "family", "settings", "metadata"),
    [
        ("llama", "llama", {"attention_bias": True, "tie_word_embeddings": True}, {"rope.dimension_count": 16}),
        ("llama", "mixtral", _EXPERTS, _COUNTS),
        ("granitemoe", "granitemoe", _EXPERTS | _GRANITE, _COUNTS | _SCALES),
        ("phi3", "phi3", {"partial_rotary_factor": 0.5}, {"rope.dimension_count": 8, "attention.sliding_window": 0}),
        (
            "qwen3",
            "qwen3",
            {"head_dim": 32, "rope_parameters": _YARN},
            {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 64},
        ),
        ("gemma3", "gemma3_text", _GEMMA, {"attention.sliding_window": 8}),
    ],
)
def test_an_architecture_gives_its_models_logits(tmp_path, architecture, family, settings, metadata):
    model, extra = tiny_model(family, **ONE | settings), {f"{architecture}.{key}": x for key, x in metadata.items()}
    path = write_gguf(tmp_path / "tiny.gguf", model, lambda _: Kind.Q8_0, architecture, extra)
    program = capture(load_model(find_source(path))[0])
    floats = [x for x in program.weights.values() if isinstance(x, FloatWeight) and len(x.shape) > 1]
    assert all(x.shape == (4, 64) for x in floats)  # Routers.
    assert relative_error(program.run(torch.tensor(IDS))[1], source_logits(model, IDS)) < 3e-3


def test_llama_3s_rotary_scaling_comes_from_its_tensor(tmp_path):
    scaled = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    model = tiny_model(**ONE, rope_parameters=_YARN | scaled | {"original_max_position_embeddings": 16})
    factors = tiny_model(**ONE).model.rotary_emb.inv_freq / model.model.rotary_emb.inv_freq
    path = write_gguf(tmp_path / "tiny.gguf", model, tensors={"rope_freqs.weight": factors.numpy()})
    assert_close(source_logits(load_model(find_source(path))[0], IDS), source_logits(model, IDS))


def test_a_file_runs_on_its_own_integers_by_default(mixed, tmp_path, caplog):
    path, source = mixed
    model = infopt.optimize(path)
    assert formats(model) == {"int3/16+offsets", "int4/32+offsets", "int6/16", "int4/32", "float32"}
    assert relative_error(model.logits(IDS), source_logits(source, IDS)) < 0.05 and "rounded" not in caplog.text
    quality = infopt.evaluate(model, "Some words to score. " * 3)
    assert quality.kl_mean < 0.01 and "the weights that were compiled" in quality.reference

    model.save(tmp_path / "saved")
    other = infopt.load(tmp_path / "saved", backend="ort")
    assert relative_error(other.logits(IDS), source_logits(source, IDS)) < 0.08
    assert "rounded again, to 8 bits" in caplog.text


def test_passes_that_need_floats_get_them(mixed, caplog):
    model = infopt.optimize(mixed[0], "quantize:bits=8", backend="ort")
    assert formats(model) == {"int8/32", "float32"} and "already quantized" in caplog.text
    assert relative_error(model.logits(IDS), source_logits(mixed[1], IDS)) < 0.08


def test_run_compiles_a_file_once(mixed):
    folder = ModelSpec(str(mixed[0])).artifact(Progress())
    written = folder.stat().st_mtime_ns
    assert ModelSpec(str(mixed[0])).artifact(Progress()).stat().st_mtime_ns == written
    assert infopt.load(folder).generate([{"role": "user", "content": "Hello"}], 3).token_ids


def test_the_tokenizer_template_and_stop_tokens_come_along(mixed):
    loaded = load_source(find_source(mixed[0]))
    assert loaded.generation == {"eos_token_id": [2, 299]} and loaded.text.chat_template == CHAT_TEMPLATE
    assert Tokenizer.from_str(loaded.text.tokenizer).encode("<▁user▁>ab<|im_end|>").ids == [1, 297, 298, 299]
    assert Tokenizer.from_str(loaded.text.tokenizer).get_vocab_size() == 300
    assert json.loads(loaded.text.tokenizer)["model"]["ignore_merges"]


def test_a_type_without_kernels_is_widened_with_a_notice(tmp_path, caplog):
    model = tiny_model(**ONE)
    loaded = load_model(find_source(write_gguf(tmp_path / "tiny.gguf", model, lambda _: Kind.IQ4_NL)))[0]
    assert "no kernels for IQ4_NL" in caplog.text and loaded.lm_head.weight.dtype == torch.float16
    assert relative_error(source_logits(loaded.float(), IDS), source_logits(model, IDS)) < 3e-3


def test_by_default_a_file_that_is_mostly_widened_is_rounded_to_8_bits(tmp_path):
    path = write_gguf(tmp_path / "x", tiny_model(**ONE), lambda x: Kind.Q4_0 if x == "output.weight" else Kind.IQ4_NL)
    assert formats(infopt.optimize(path, backend="ort")) == {"int4/32", "int8/32", "float32"}


def test_any_part_of_a_split_file_stands_for_all(tmp_path):
    write_gguf(tmp_path / "tiny.gguf", model := tiny_model(**ONE), split=5)
    first, second, third = sorted(tmp_path.iterdir())
    assert_close(source_logits(load_model(find_source(second))[0], IDS), source_logits(model, IDS))
    third.unlink()
    with pytest.raises(UsageError, match=f"one of 3 parts, and {third.name} is not beside it"):
        find_source(first)
    with pytest.raises(UsageError, match=r"one of 3 parts\. Their names must end like"):
        find_source(first.rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize(
    ("given", "fault"),
    [
        ({"architecture": "baichuan"}, "its architecture is 'baichuan'"),
        ({"extra": {"llama.attention.clamp_kqv": 8.0}}, "llama.attention.clamp_kqv is not supported"),
        ({"extra": {"llama.rope.dimension_count": 8}}, "llama.rope.dimension_count is not supported"),
        ({"extra": {"llama.block_count": None}}, "it has no 'block_count'"),
        ({"extra": {"llama.block_count": 2}}, "lacks 9 tensors"),
        ({"extra": {"llama.block_count": 2**30}}, "fewer tensors than layers"),
        ({"extra": {"llama.feed_forward_length": 128}}, r"is \[96, 64\], and its model needs \[128, 64\]"),
        ({"extra": {"general.type": "adapter"}}, "its type is 'adapter'"),
        ({"tensors": {"rope_factors_long.weight": np.ones(8, "f4")}}, "'rope_factors_long.weight' is not supported"),
    ],
)
def test_what_is_not_understood_is_refused(tmp_path, given, fault):
    with pytest.raises(InfoptError, match=fault):
        load_model(find_source(write_gguf(tmp_path / "tiny.gguf", tiny_model(**ONE), **given)))


def test_a_damaged_file_is_refused_by_cause(mixed, tmp_path):
    data, path = mixed[0].read_bytes(), tmp_path / "bad.gguf"
    kind = data.index(b"output_norm.weight") + len("output_norm.weight") + 12
    cases = {
        "is not a GGUF file": b"version https://git-lfs",
        "ends at byte": data[:-100],
        "header runs past": data[:8] + struct.pack("<Q", 2**60) + data[16:],
        "unknown type 99": data[:kind] + struct.pack("<I", 99) + data[kind + 4 :],
    }
    for fault, content in cases.items():
        path.write_bytes(content)
        with pytest.raises((UsageError, UnsupportedModelError), match=fault):
            infopt.optimize(path)
    with pytest.raises(UsageError, match="There is no file"):
        infopt.optimize(tmp_path / "absent.gguf")


def test_no_damage_to_a_header_gives_a_raw_error(tmp_path):
    data = write_gguf(path := tmp_path / "tiny.gguf", tiny_model(**ONE), lambda _: Kind.Q4_0).read_bytes()
    rng, refused = random.Random(0), 0
    for _ in range(300):
        place = rng.randrange(1100)
        path.write_bytes(data[:place] + rng.randbytes(1) + data[place + 1 :] if rng.random() < 0.8 else data[:place])
        try:
            Header.read(path)
        except InfoptError:
            refused += 1
    assert 100 < refused < 300
