import pytest
from infopt.passes import Pass, Stage

import infopt
from infopt.errors import InvalidProgramError, UsageError
from infopt.ir import ops
from tests.tiny import assert_close, random_ids, source_logits, tiny_tokenizer


def make_pass(body, at=Stage.STRUCTURE):
    class Custom(Pass):
        name = "custom"
        stage = at

        def run(self, program, context):
            body(program, context)
            return {"ran": True}

    return Custom()


def test_a_pass_that_breaks_the_program_is_named(llama):
    broken = make_pass(lambda program, _: next(program.nodes(ops.attention)).update_kwarg("heads", 5))
    with pytest.raises(InvalidProgramError, match="pass 'custom' left an invalid program: node 'attention'"):
        infopt.optimize(llama, [broken])


def test_every_pass_is_checked_before_any_runs(llama):
    ran = []
    with pytest.raises(UsageError, match="Did you mean 'down_proj'"):
        infopt.optimize(llama, [make_pass(lambda *_: ran.append(1)), "quantize:exclude=dwn_proj"])
    assert not ran


def test_the_context_has_the_original_and_can_compile_it(llama):
    seen, ids = {}, random_ids(6)

    def look(program, context):
        seen.update(seed=context.seed, logits=context.compile(context.original).logits(ids))

    infopt.optimize(llama, [make_pass(look, Stage.DRAFTING), "quantize"], seed=7, backend="ort")
    assert seen["seed"] == 7
    assert_close(seen["logits"], source_logits(llama, ids))


def test_calibration_is_the_users_text_with_one_bos(llama, caplog):
    seen, tokenizer = [], tiny_tokenizer()
    chat = [{"role": "user", "content": "Hi"}]
    look = make_pass(lambda _, context: seen.extend(context.calibration))
    infopt.optimize(llama, [look], backend="ort", tokenizer=tokenizer, calibration=["Some text", chat, [7, 8]])
    expected = [tokenizer("Some text").input_ids, tokenizer.apply_chat_template(chat)["input_ids"], [7, 8]]
    assert sorted(seen) == sorted(expected)
    assert "only" in caplog.text


def test_calibration_that_no_pass_uses_is_mentioned(llama, caplog):
    infopt.optimize(llama, "none", backend="ort", calibration=[[7, 8]])
    assert "was not used" in caplog.text


def test_the_program_is_dumped_after_each_phase(llama, tmp_path):
    infopt.optimize(llama, backend="ort", dump_ir=tmp_path / "ir")
    dumps = {path.stem: path.read_text() for path in sorted((tmp_path / "ir").iterdir())}
    assert list(dumps) == ["00-capture", "01-quantize", "02-select-rows", "03-fuse-linears", "04-fuse-norms"]
    assert "int8/32" in dumps["01-quantize"] and "int8/32" not in dumps["00-capture"]


def test_an_artifact_takes_passes_of_later_stages_only(artifact, source_folder, tmp_path):
    infopt.optimize(artifact, "quantize", backend="ort").save(tmp_path / "added")
    infopt.optimize(source_folder, "quantize", backend="ort").save(tmp_path / "direct")
    assert (tmp_path / "added/weights.safetensors").read_bytes() == (
        tmp_path / "direct/weights.safetensors"
    ).read_bytes()
    with pytest.raises(UsageError, match="not of a later stage"):
        infopt.optimize(tmp_path / "added", "quantize:bits=4")
