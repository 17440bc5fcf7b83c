import json
import re
import shutil
import signal
import subprocess
import sys

import pytest

import infopt
from infopt.errors import UsageError
from infopt.measure import speed as bench
from infopt.support.cache import ResultCache
from tests.backends.cuda.rehearsal import rehearsal
from tests.scripted import WEATHER, hermes_call
from tests.tiny import source_greedy

CHAT = [{"role": "user", "content": "Hello"}]


def python_without(modules, code):
    blocked = f"import sys; sys.modules.update(dict.fromkeys({modules!r}))\n"
    return subprocess.run([sys.executable, "-c", blocked + code], capture_output=True, text=True, timeout=120)


def test_compile_names_its_output_and_inspect_describes_it(cli, source_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recipe.yaml").write_text("passes:\n  - quantize: {bits: 4, method: rtn}\n")
    printed = cli("compile", source_folder, "--recipe", "recipe.yaml", "--backend", "ort", "--max-context", 100)
    assert "Rounding" in printed.err and "quantize:bits=4:method=rtn" in printed.out
    described = json.loads(cli("inspect", "tiny-infopt", "--json").out)
    assert (described["backend"], described["signature"]["max_context"]) == ("ort", 100)
    assert described["recipe"][0]["quantize"]["bits"] == 4
    assert "100 tokens" in cli("inspect", "tiny-infopt").out


def test_run_uses_the_chat_template_unless_raw(cli, artifact, model):
    printed = cli("run", artifact, "Hello", "--max-new-tokens", 9)
    assert printed.out == model.generate(CHAT, 9).text + "\n" and "tokens/s" in printed.err
    raw = json.loads(cli("run", artifact, "Hello", "--raw", "--temperature", 2, "--seed", 4, "--json").out)
    assert raw["token_ids"] == model.generate("Hello", temperature=2, seed=4).token_ids


@pytest.mark.parametrize("stdin", [b"Hello\n", b"\xef\xbb\xbfHello\r\n", "Hello\r\n".encode("utf-16")])
def test_run_reads_standard_input(cli, artifact, model, stdin):
    assert cli("run", artifact, "--max-new-tokens", 5, stdin=stdin).out == model.generate(CHAT, 5).text + "\n"


def test_run_bans_tokens(cli, artifact, model):
    first = model.generate("Hi", 1).token_ids[0]
    flags = ["--suppress-tokens", first, "--no-repeat-ngram-size", 1, "--min-new-tokens", 128]
    expected = model.generate("Hi", suppress_tokens=[first], no_repeat_ngram_size=1, min_new_tokens=128).token_ids
    assert json.loads(cli("run", artifact, "Hi", "--raw", "--json", *flags).out)["token_ids"] == expected
    assert len({first, *expected}) == 129


def test_run_takes_the_encoding_of_standard_input(cli, artifact, model):
    printed = cli("run", artifact, "--raw", "--json", "--encoding", "cp1250", stdin="Łódź".encode("cp1250"))
    assert json.loads(printed.out)["token_ids"] == model.generate("Łódź").token_ids


def test_chat_reuses_its_cache_and_survives_a_long_line(cli, artifact):
    printed = cli(
        "chat", artifact, "--max-new-tokens", 4, stdin=b"Hello\n\n" + b"x" * 300 + b"\nAgain\n/exit\nUnread\n"
    )
    first, refusal, second = printed.err.splitlines()
    assert re.fullmatch(r"\[Read \d+ tokens in [\d.]+ s\. Wrote 4 tokens at .* Cut off by .*\]", first)
    assert "context holds 256" in refusal
    assert int(re.search(r"(\d+) remembered", second)[1]) >= int(first.split()[1])


def test_run_on_an_artifact_imports_nothing_to_draw_or_compile_with(artifact, model):
    words = ["infopt", "run", str(artifact), "Hello", "--max-new-tokens", "3", "--json"]
    heavy = ["rich", "prompt_toolkit", "charset_normalizer", "huggingface_hub", "torch", "transformers"]
    heavy += ["infopt.serve"]
    result = python_without(heavy, f"sys.argv = {words}\nfrom infopt.cli import main\nmain()")
    assert json.loads(result.stdout or "{}").get("text") == model.generate(CHAT, 3).text, result.stderr


def test_bench_reports_every_measure(cli, artifact, monkeypatch):
    monkeypatch.setattr(bench, "_BANDWIDTH_BYTES", 2**20)
    speed = json.loads(cli("bench", artifact, "--rounds", 1, "--json").out)
    assert speed["prompt_tokens"] == 255 and list(speed["step_milliseconds"])[:4] == ["1", "2", "3", "4"]
    assert "of the" in cli("bench", artifact, "--rounds", 1).out


def test_bench_compares_speculation_with_plain_decoding(cli, artifact, tmp_path):
    (tmp_path / "prompts.txt").write_text("Hello\nHello\nHello\n")
    words = ("bench", artifact, "--prompts", tmp_path / "prompts.txt", "--draft", artifact)
    found = json.loads(cli(*words, "--json").out)
    assert (found["prompts"], found["identical"]) == (3, 3)
    assert all(count <= found["proposed"][name] for name, count in found["accepted"].items())
    assert "Tokens per step" in cli(*words).out
    (tmp_path / "prompts.txt").write_text("Hello\n" + "x" * 300)
    with pytest.raises(UsageError, match=r"Prompt 2: .*context holds 256"):
        cli(*words)


def test_bench_on_a_gpu_does_not_quote_the_hosts_bandwidth(cli, artifact, tmp_path):
    flags = ["--backend", "ort", "--device", "cuda", "--rounds", 1, "--prompt-tokens", 20, "--new-tokens", 4]
    with rehearsal():
        printed = cli("bench", shutil.copytree(artifact, tmp_path / "copy"), *flags).out
    assert "ort on cuda" in printed and "memory reads" not in printed


def test_a_dry_run_marks_its_figures_as_predicted_and_writes_nothing(cli, source_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = cli("compile", source_folder, "--passes", "auto", "--backend", "ort", "--dry-run").out
    assert printed.startswith("Predicted") and printed.count("quantize") == 5 and not any(tmp_path.iterdir())


def test_export_lists_what_it_wrote(cli, artifact, tmp_path):
    assert "genai_config.json" in cli("export", artifact, "-o", tmp_path / "out").out
    described = json.loads(cli("export", artifact, "-o", tmp_path / "out", "--format", "web", "--json").out)
    assert described["bytes"]["onnx/model.onnx"] == (tmp_path / "out/onnx/model.onnx").stat().st_size
    assert not (tmp_path / "out/genai_config.json").exists()


def test_passes_lists_options_with_defaults(cli):
    assert "bits=8" in cli("passes").out
    names = [each["name"] for each in json.loads(cli("passes", "--json").out)]
    assert names[:7] == ["skip-layers", "prune-heads", "prune-mlp", "prune-experts", "distill", "sparsify", "quantize"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--backend", "tmv"], "Did you mean 'tvm'"), (["--device", "gpu"], "cpu, cuda"), (["--threads", 0], "threads")],
)
def test_bad_flags_are_refused_before_the_model_is_looked_for(cli, flags, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        cli("compile", "no such model", "-o", tmp_path / "out", *flags)


def test_a_mistyped_folder_gets_the_nearest(source_folder):
    with pytest.raises(UsageError, match=f"Did you mean '{source_folder}'"):
        infopt.optimize(str(source_folder) + "x")


def test_a_missing_extra_exits_2_with_the_remedy(artifact):
    words = ["infopt", "run", str(artifact), "Hi", "--backend", "ort"]
    result = python_without(["onnxruntime", "torch"], f"sys.argv = {words}\nfrom infopt.cli import main\nmain()")
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.count("\n") == 1 and ".[cpu]" in result.stderr


def test_both_backends_generate_without_torch_or_transformers(artifact, llama, tmp_path):
    infopt.load(artifact).save(tmp_path)
    infopt.load(tmp_path, backend="ort")
    code = (
        f"import infopt\nfor backend in ('tvm', 'ort'):\n    model = infopt.load({str(tmp_path)!r}, backend=backend)\n"
    )
    code += f"    model.generate({CHAT}, 2)\n    print(model.generate([5, 6], 4).token_ids)"
    result = python_without(["torch", "transformers"], code)
    assert result.stdout == f"{source_greedy(llama, [5, 6], 4)}\n" * 2, result.stderr


def test_ctrl_c_leaves_nothing_behind(source_folder, tmp_path):
    command = [sys.executable, "-m", "infopt", "compile", source_folder, "-o", tmp_path / "out"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("Loading the model"))
        process.send_signal(signal.SIGINT)
        rest = process.stderr.read()
    assert process.returncode == 130 and rest.strip().endswith("Interrupted.") and "Traceback" not in rest
    assert not list(tmp_path.iterdir())


def test_eval_reads_a_file_and_reports(cli, artifact, tmp_path):
    (tmp_path / "text.txt").write_text("Some words to score.\n" * 20, encoding="utf-16")
    assert "100.0%" in cli("eval", artifact, "--text", tmp_path / "text.txt").out


def test_cache_reports_and_clears_only_its_own_folders(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("INFOPT_CACHE", str(tmp_path))
    ResultCache().remember("key", lambda: b"12345")  # It is stored with a checksum of 32 bytes.
    (tmp_path / "mine.txt").touch()
    assert json.loads(cli("cache", "--json").out)["bytes"] == {"results": 5 + 32, "builds": 0, "models": 0}
    assert json.loads(cli("cache", "--clear", "--json").out)["bytes"]["results"] == 0
    assert (tmp_path / "mine.txt").exists()


def test_run_takes_constraints_from_files_as_people_save_them(cli, artifact, tmp_path):
    (tmp_path / "schema.json").write_text('{\r\n"const": {"café": 1}\r\n}', "utf-16")
    (tmp_path / "answer.gbnf").write_text('root ::= "ye" rest\r\nrest ::= "s"\r\n', "utf-8-sig")
    assert cli("run", artifact, "Hi", "--schema", tmp_path / "schema.json").out == '{"café": 1}\n'
    assert cli("run", artifact, "Hi", "--grammar", tmp_path / "answer.gbnf").out == "yes\n"
    assert cli("run", artifact, "Hi", "--regex", "[xy]", "--logit-bias", '{"91": 100}').out == "y\n"
    with pytest.raises(UsageError, match="'uniqueItems'"):
        cli("run", "no-such-model", "Hi", "--schema", '{"uniqueItems": true}')
    with pytest.raises(UsageError, match="--cors-origin takes"):
        cli("serve", artifact, "--cors-origin", "*")


def test_run_prints_calls_as_json_and_reasoning_apart(cli, scripted, monkeypatch):
    model = scripted("hermes", "<think>Hm.</think>" + hermes_call("weather", '{"city": "Oslo"}'))
    monkeypatch.setattr("infopt.cli.running.load_model", lambda _: model)
    printed = cli("run", "any", "Hi", "--tools", json.dumps([WEATHER]))
    assert json.loads(printed.out) == {"name": "weather", "arguments": {"city": "Oslo"}}
    assert printed.err.startswith("[Reasoning: Hm.]\n")


def test_run_searches(cli, artifact, model):
    flags = ["run", artifact, "Hello", "--regex", "[a-d]{1,5}[1-3]", "--seed", 0]
    expected = model.search(CHAT, n=3, answer=r"\d", regex="[a-d]{1,5}[1-3]", seed=0)
    printed = cli(*flags, "--strategy", "vote", "-n", 3, "--answer", r"\d")
    assert printed.out == expected.text + "\n" and f"The answer is '{expected.answer}'" in printed.err
    assert "None has an answer" in cli(*flags, "--strategy", "first", "--answer", "z").err
    beams = json.loads(cli(*flags, "--num-beams", 3, "--json").out)
    assert beams["text"] == model.generate(CHAT, regex="[a-d]{1,5}[1-3]", num_beams=3).text
    for bad, message in (
        (["--answer", "a"], "needs --strategy"),
        (["--strategy", "mbr", "--weighted"], "does not take"),
    ):
        with pytest.raises(UsageError, match=message):
            cli("run", "absent", "Hello", *bad)
