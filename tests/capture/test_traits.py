import json

import pytest
from transformers import AutoConfig, BartForCausalLM

from infopt.capture.sources.loading import find_source, load_model
from infopt.capture.traits import refuse_by_trait
from tests.tiny import assert_close, random_ids, source_logits


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("falcon", {"alibi": True}),
        ("llama", {"attention_chunk_size": 8}),
        ("llama", {"num_experts": 8}),
        ("gemma4_text", {"use_bidirectional_attention": "vision"}),
    ],
)
def test_other_fields_are_left_for_the_trace_to_judge(family, settings):
    refuse_by_trait(AutoConfig.for_model(family, num_hidden_layers=2, **settings))


@pytest.mark.parametrize("fields", [{}, {"is_encoder_decoder": True, "is_decoder": False}])
def test_a_decoder_that_was_saved_alone_loads(fields, tmp_path):
    sizes = {"vocab_size": 300, "d_model": 16, "decoder_layers": 1, "decoder_ffn_dim": 16, "decoder_attention_heads": 2}
    source, ids = BartForCausalLM(AutoConfig.for_model("bart", **sizes)).eval().requires_grad_(False), random_ids(9)
    source.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | fields
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = load_model(find_source(tmp_path))[0].requires_grad_(False)
    refuse_by_trait(model.config)
    assert_close(source_logits(model, ids), source_logits(source, ids))
    whole = {"architectures": ["BartForConditionalGeneration"], "is_encoder_decoder": True}
    (tmp_path / "config.json").write_text(json.dumps(config | whole))
    assert find_source(tmp_path).has_encoder
