import infopt
from infopt.calibration.data import Calibration
from infopt.capture.sources.generation import generation_defaults
from tests.tiny import tiny_model


def test_settings_are_applied_or_named(caplog):
    source = tiny_model(num_hidden_layers=1)
    applied = {"suppress_tokens": [7], "min_new_tokens": 4, "bad_words_ids": [[8, 9]], "num_beams": 3}
    source.generation_config.update(**applied, cache_implementation="static")
    assert generation_defaults(source) == applied | {"eos_token_id": 2}
    assert not caplog.text
    source.generation_config.update(do_sample=True, typical_p=0.5, max_new_tokens=9, stop_strings=["x"])
    assert "top_k" not in generation_defaults(source)
    assert all(name in caplog.text for name in ("typical_p=0.5", "max_new_tokens=9", "stop_strings"))


def test_the_models_config_gives_an_eos_that_the_generation_config_lacks():
    source = tiny_model(num_hidden_layers=1, eos_token_id=7)
    source.generation_config.eos_token_id = None
    assert generation_defaults(source)["eos_token_id"] == 7


def test_calibration_text_is_written_without_the_bans_that_generate_applies(monkeypatch):
    source, written, sequences = tiny_model(num_hidden_layers=1), [], Calibration.sequences
    source.generation_config.update(suppress_tokens=list(range(3, 290)), no_repeat_ngram_size=2, min_new_tokens=5)
    monkeypatch.setattr(Calibration, "sequences", lambda *given: written.extend(sequences(*given)) or written)
    model = infopt.optimize(source, "prune-mlp:ratio=0.4", backend="ort", max_context=32)
    assert {len(ids) for ids in written} == {32} and len({token for ids in written for token in ids[1:]}) > 100
    out = model.generate([5], 5)
    assert len(out.token_ids) == 5 and not {*out.token_ids} & {*range(3, 290)}
