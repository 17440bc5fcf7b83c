import json

import pytest

import infopt
from infopt.errors import UsageError
from tests.tiny_encoder_decoders import babble, write_audio


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "audio").mkdir()
    write_audio(folder / "a.wav", babble(1))
    (folder / "b.wav").touch()
    write_audio(folder / "c.flac", babble(1, 1), "flac")
    (folder / "notes.txt").touch()
    return folder


def test_a_job_names_a_damaged_file_goes_on_and_resumes(cli, whisper, folder, tmp_path):
    words = ("transcribe", whisper, folder, "--format", "srt", "-o", out := tmp_path / "out")
    assert "b.wav is empty" in cli(*words).err
    assert sorted(path.name for path in out.iterdir()) == ["a.srt", "c.srt"]
    assert (out / "c.srt").read_text("utf-8") == infopt.load(whisper).transcribe(folder / "c.flac").formatted("srt")
    (out / "a.srt").write_text("edited")
    assert "a.srt exists" in cli(*words).err and (out / "a.srt").read_text() == "edited"


def test_the_output_is_printed_or_takes_its_files_format(cli, whisper, folder, tmp_path):
    expected = infopt.load(whisper).transcribe(folder / "a.wav", language="fr")
    assert cli("transcribe", whisper, folder / "a.wav", "--language", "fr").out == expected.text + "\n"
    cli("transcribe", whisper, folder / "a.wav", "--language", "fr", "-o", tmp_path / "a.vtt")
    assert (tmp_path / "a.vtt").read_text("utf-8") == expected.formatted("vtt")
    lines = cli("transcribe", whisper, folder, "--format", "json").out.splitlines()
    assert [json.loads(line)["file"] for line in lines] == [str(folder / name) for name in ("a.wav", "c.flac")]
    with pytest.raises(UsageError, match="must be a folder"):
        cli("transcribe", whisper, folder, "-o", tmp_path / "all.srt")


def test_eval_and_bench_take_speech(cli, whisper, folder):
    found = json.loads(cli("eval", whisper, "--audio", folder / "a.wav", "--json").out)
    assert found["tokens"] > 5 and found["kl_mean"] < 1e-6
    assert json.loads(cli("bench", whisper, "--rounds", 1, "--json").out)["prompt_tokens"] == 50
