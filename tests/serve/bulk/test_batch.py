"""`infopt batch`. The oracle is `generate`."""

import json
import random
import shutil
from pathlib import Path

import pytest

from infopt.artifact.staging import lock_for
from infopt.cli.app import make_app
from infopt.errors import UsageError
from infopt.serve.bulk import rows as rows_module
from infopt.serve.bulk.answers import answer
from tests.scripted import WEATHER, hermes_call
from tests.serve.api.servers import command, wait_until

CHAT = [{"role": "user", "content": "Hello"}]
FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture
def job(artifact, tmp_path, capsys):
    """Runs the command on rows or on a file's bytes, and returns the output's rows."""

    def run(rows, *flags, output=tmp_path / "out.jsonl", folder=artifact, limit=("--max-new-tokens", 8)):
        data = rows if isinstance(rows, bytes) else "".join(json.dumps(row) + "\n" for row in rows).encode()
        (tmp_path / "in.jsonl").write_bytes(data)
        words = ["batch", folder, tmp_path / "in.jsonl", "-o", output, *limit, "--json", *flags]
        make_app()(list(map(str, words)), standalone_mode=False)
        run.summary = json.loads(capsys.readouterr().out)
        return [json.loads(line) for line in output.read_text("utf-8").splitlines()]

    run.output = tmp_path / "out.jsonl"
    return run


def test_rows_of_every_kind_come_out_in_order(job, model, caplog):
    found = job(
        [
            {"id": 7, "prompt": "zebra", "label": "a\u2028\ud800"},
            {"messages": CHAT, "max_tokens": 3, "logprobs": 2},
            "apple",
            {"prompt": "Hi", "n": 2, "temperature": 1, "seed": 5, "max_new_tokens": 12},
            {
                "custom_id": "x",
                "method": "POST",
                "url": "/v1/chat/completions",
                "body": {"model": "m", "messages": CHAT},
            },
        ]
    )
    assert [row["line"] for row in found] == [1, 2, 3, 4, 5]
    assert (found[0]["id"], found[0]["extra"], found[0]["text"]) == (
        7,
        {"label": "a\u2028\ud800"},
        model.generate("zebra", 8).text,
    )
    assert "label" in caplog.text
    assert [x["logprob"] for x in found[1]["logprobs"]] == [
        x.logprob for x in model.generate(CHAT, 3, logprobs=0).logprobs
    ]
    assert found[2]["text"] == model.generate("apple", 8).text
    assert [x["text"] for x in found[3]["choices"]] == [
        x.text for x in model.generate("Hi", 12, n=2, temperature=1, seed=5)
    ]
    assert found[4]["response"]["body"]["choices"][0]["message"]["content"] == model.generate(CHAT, 8).text


def test_a_batch_api_row_has_the_servers_limit_unless_the_flag_gives_one(job, model):
    chat, text = {"messages": CHAT, "ignore_eos": True}, {"prompt": "Hi", "ignore_eos": True}
    rows = [{"url": "/v1/chat/completions", "body": chat}, {"url": "/v1/completions", "body": text}, chat]
    first, second, plain = job(rows, limit=())
    assert first["response"]["body"]["usage"]["total_tokens"] == model.max_context
    assert second["response"]["body"]["usage"]["completion_tokens"] == 16
    assert plain["usage"]["completion_tokens"] == 128
    with pytest.raises(UsageError, match="holds 2 answers"):
        job(rows, limit=("--max-new-tokens", 128))


@pytest.mark.parametrize(
    ("name", "flags"),
    [("no-flags", []), ("flags", ["--chat", "--max-new-tokens", 3, "--stop", "é", "--seed", 1, "--temperature", 0.5])],
)
def test_an_output_of_the_first_release_resumes(job, tmp_path, name, flags):
    folder = shutil.copytree(FIXTURES / "format-1/artifact", tmp_path / "model")
    before = shutil.copyfile(FIXTURES / f"bulk-job/{name}.jsonl", job.output).read_bytes()
    job(
        (FIXTURES / "bulk-job/input.jsonl").read_bytes() + b'"New"', "--backend", "ort", *flags, folder=folder, limit=()
    )
    assert job.summary == {"rows": 5, "resumed": 4, "failed": 0} and job.output.read_bytes().startswith(before)


def test_a_huge_or_deep_row_gets_an_error_row(job, monkeypatch):
    monkeypatch.setattr(rows_module, "MAX_ROW_CHARACTERS", 2**21)
    rows = [{"messages": [0] * 500_000}, {"prompt": [{}] * 400_000}, {"prompt": "Hi", "note": "x" * 2**21}, "Hi"]
    deep = [f'{{"prompt": "Hi", "note": {"[" * depth}{"]" * depth}}}' for depth in (64, 900, 10**5)]
    found = job("\n".join([*map(json.dumps, rows), *deep]).encode())
    assert ["error" in row for row in found] == [True, True, True, False, True, True, True]
    assert job.output.stat().st_size < 2000


def test_rows_and_flags_can_ban_tokens_and_continue_a_message(job, model):
    chat, ban = [*CHAT, {"role": "assistant", "content": "Well"}], model.generate("Hi", 1).token_ids
    rows = [{"messages": chat, "continue_final_message": True}, {"prompt": "Hi", "suppress_tokens": ban}]
    assert [row["text"] for row in job(rows, "--no-repeat-ngram-size", 1)] == [
        model.generate(chat, 8, continue_final_message=True, no_repeat_ngram_size=1).text,
        model.generate("Hi", 8, suppress_tokens=ban, no_repeat_ngram_size=1).text,
    ]


def test_the_encoding_can_be_given(job):
    assert job('{"id": "Łódź", "prompt": "Hi"}'.encode("cp1250"), "--encoding", "cp1250")[0]["id"] == "Łódź"


def test_a_data_frames_gaps_and_floats_read_as_the_plain_row_does(job):
    plain = {"messages": CHAT, "max_tokens": 3, "n": 2, "seed": 4, "temperature": 1, "logprobs": 1}
    framed = {name: float(value) if type(value) is int else value for name, value in plain.items()} | {"prompt": None}
    first, second, third = job([plain, framed, plain | {"n": 2.5}])
    assert second["choices"] == first["choices"]
    assert third["error"]["param"] == "n"


def test_the_first_error_is_shown(job, caplog):
    job(["Hi", {"question": "Why?"}, {"prompt": "Hi", "n": 0}])
    assert "line 2: A row needs either 'prompt' or 'messages'" in caplog.text


def test_chat_makes_a_prompt_a_message(job, model):
    assert job(["Hello"], "--chat")[0]["text"] == model.generate(CHAT, 8).text


def test_a_row_with_a_url_and_a_body_may_still_be_a_plain_one(job):
    assert job([{"prompt": "Hi", "url": "a", "body": "b"}])[0]["extra"] == {"url": "a", "body": "b"}


def test_a_bad_row_gets_an_error_row_and_can_be_mended(job):
    bad = [b"{", b"5", b"{}", b'{"prompt": ""}', b'{"prompt": "a", "top_p": 2}', b'"\xff"', b'"%s"' % (b"x " * 999)]
    found = job(b"\n".join([*bad, '"naïve"'.encode()]))
    assert ["error" in row for row in found] == [True] * 7 + [False]
    assert job.summary == {"rows": 8, "resumed": 0, "failed": 7}
    assert [row["line"] for row in job(["mended", "naïve"])] == [1, 2]
    assert job.summary == {"rows": 2, "resumed": 1, "failed": 0}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252", "array"])
def test_a_file_as_people_save_it_reads_like_a_clean_one(job, model, encoding):
    prompts = ["Où est le café, s'il vous plaît ?", "Voilà une très belle journée d'été."]
    rows = [{"prompt": prompt} for prompt in prompts]
    text = "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    found = job(json.dumps(rows, indent=2).encode() if encoding == "array" else text.encode(encoding))
    assert [row["text"] for row in found] == [model.generate(prompt, 8).text for prompt in prompts]


def test_an_output_cut_anywhere_is_completed(job):
    rows = ["same", "other", "same", {"prompt": "🙂", "id": "🙂"}]
    expected, whole = [(row["line"], row["text"]) for row in job(rows)], job.output.read_bytes()
    for cut in [0, 3, len(whole) - 1, *random.Random(0).sample(range(len(whole)), 8)]:
        job.output.write_bytes(whole[:cut])
        assert [(row["line"], row["text"]) for row in job(rows)] == expected
        assert job.summary["resumed"] == whole[: cut + 1].count(b"\n")


def test_a_killed_job_resumes_with_no_row_lost_or_doubled(job, artifact, model, tmp_path):
    rows = [{"id": number, "prompt": f"{number % 7} {number}", "max_tokens": 40} for number in range(600)]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with command("batch", artifact, tmp_path / "in.jsonl", "-o", job.output, "--max-new-tokens", 8) as process:
        wait_until(lambda: job.output.exists() and job.output.read_bytes().count(b"\n") > 3)
        process.kill()
    found = job(rows)
    assert 3 < job.summary["resumed"] < 600 and [row["id"] for row in found] == list(range(600))
    assert [row["text"] for row in found] == [out.text for out in model.generate_batch([x["prompt"] for x in rows], 40)]


def test_an_output_that_is_not_this_jobs_is_left_alone(job, tmp_path):
    job(["one"])
    answers = job.output.read_bytes()
    cases = [
        (answers, ["two"], []),
        (answers, ["one"], ["--seed", 1]),
        (b"notes", ["one"], []),
        (b'{"line": 1}', ["one"], []),
    ]
    for content, rows, flags in cases:
        job.output.write_bytes(content)
        with pytest.raises(UsageError, match="hoose another output"):
            job(rows, *flags)
        assert job.output.read_bytes() == content
    with pytest.raises(UsageError, match="cannot be the input"):
        job(["one"], output=tmp_path / "in.jsonl")
    with lock_for(job.output.resolve()), pytest.raises(UsageError, match="Another"):
        job(["one"])


def test_an_empty_or_oversized_input_is_refused(job, monkeypatch):
    monkeypatch.setattr(rows_module, "MAX_FILE_BYTES", 20)
    for data, message in ((b"\n \n", "no rows"), (b"x" * 21, "limit"), (b'[\n"a"\n"b"]', "line 3")):
        with pytest.raises(UsageError, match=message):
            job(data)
    assert not job.output.exists()


def test_rows_take_constraints_over_the_flags(job):
    found = job(
        [
            {"prompt": "a", "schema": "CREATE TABLE t"},
            {"prompt": "b", "regex": "no"},
            {"url": "/v1/responses", "body": {"input": "Hi"}},
        ],
        *("--schema", '{"const": 7}'),
    )
    assert [(row["text"], row.get("extra")) for row in found[:2]] == [("7", {"schema": "CREATE TABLE t"}), ("no", None)]
    assert found[2]["response"]["body"]["output"][0]["content"][0]["text"] == "7"


def test_a_row_gets_its_reasoning_and_calls(scripted):
    model = scripted("hermes", "<think>Hm.</think>" + hermes_call("weather", '{"city": "Oslo"}'))
    row = rows_module.Row(1, "key", json.dumps({"messages": CHAT, "tools": [WEATHER]}))
    (found,) = map(json.loads, answer(model.engine, [row], rows_module.JobSettings("", "", {}, False)))
    assert (found["reasoning_content"], found["finish_reason"]) == ("Hm.", "tool_calls")
    assert found["tool_calls"][0]["function"] == {"name": "weather", "arguments": '{"city": "Oslo"}'}


def test_a_strategy_from_the_flags_leaves_a_rows_own_answer_alone(job, model):
    given = {"regex": "[a-d]{1,5}[1-3]", "seed": 2}
    rows = [{"prompt": "a", "answer": "(gold"}, {"prompt": "b", "strategy": "first", "n": 2, "answer": "[a-d]"}]
    voted, first = job([row | given for row in rows], "--strategy", "vote", "-n", 3, "--answer", r"\d")
    for found, expected in (
        (voted, model.search("a", "vote", n=3, answer=r"\d", **given)),
        (first, model.search("b", "first", n=2, answer="[a-d]", **given)),
    ):
        assert (found["text"], found["answer"]) == (expected.text, expected.answer)
    assert voted["extra"] == {"answer": "(gold"} and "extra" not in first


@pytest.mark.parametrize("flags", [("--num-beams", 4), ("--strategy", "mbr", "-n", 2)])
def test_a_rows_own_search_replaces_that_of_the_flags(job, flags):
    rows = [{"strategy": "first", "n": 2}, {"strategy": "beam", "n": 2}, {"num_beams": 3}, {"num_beams": 1}]
    found = job([{"prompt": "a"} | row for row in rows], *flags)
    assert [len(row.get("candidates", ())) for row in found] == [1, 2, 0, 0] and all("text" in row for row in found)
