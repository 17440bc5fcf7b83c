"""Speech and an encoder-decoder in one server, through the `openai` client."""

import openai
import pytest

import infopt
from infopt.serve.api.transcriptions import MAX_UPLOAD_BYTES
from tests.serve.api.servers import served_by_command
from tests.tiny_encoder_decoders import babble, write_audio


@pytest.fixture(scope="module")
def api(whisper, t5):
    with served_by_command(whisper, t5, "--threads", 1) as (_, address):
        yield address


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return write_audio(tmp_path_factory.mktemp("audio") / "a.flac", babble(1.5), "flac")


def test_each_format_has_what_transcribe_gives(api, whisper, recording):
    model, create = infopt.load(whisper), api.client.audio.transcriptions.create
    expected, given = model.transcribe(recording, language="fr"), {"model": "whisper", "file": recording}
    assert create(**given, language="fr").text == expected.text
    assert create(**given, language="fr", response_format="vtt") == expected.formatted("vtt")
    found = create(**given, language="fr", response_format="verbose_json", timestamp_granularities=["segment"])
    assert (found.language, found.duration, found.segments[-1].end) == ("fr", 1.5, expected.segments[-1].end)
    assert api.client.audio.translations.create(**given).text == model.transcribe(recording, task="translate").text


def test_the_client_hears_of_a_file_that_is_cut_off(api, recording):
    file = ("a.flac", recording.read_bytes()[:-9000])
    assert "cut off" in api.client.audio.transcriptions.create(model="whisper", file=file).warning


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"file": ("a.wav", b"")}, "empty or damaged"),
        ({"file": ("a.m3u8", b"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\na.flac\n")}, "is not audio"),
        ({"language": "french"}, "codes"),
        ({"temperature": 9}, "temperature"),
        ({"timestamp_granularities": ["word", "segment"]}, "not supported"),
        ({"stream": True}, "not streamed"),
        ({"model": "t5"}, "does not transcribe"),
    ],
)
def test_a_bad_request_gets_a_400(api, recording, changes, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        api.client.audio.transcriptions.create(**{"model": "whisper", "file": recording} | changes)


def test_an_upload_must_be_a_form_within_the_limit(api):
    path, form = "/v1/audio/transcriptions", {"Content-Type": "multipart/form-data; boundary=b"}
    assert api.ask(path, {"file": "a.flac"})[0] == api.ask(path, {"file": "a.flac"}, **form)[0] == 400
    assert api.ask(path, {}, **form, **{"Content-Length": str(MAX_UPLOAD_BYTES + 1)})[0] == 413


def test_an_encoder_decoder_completes_its_source(api, t5):
    reply = api.client.completions.create(model="t5", prompt="abc", max_tokens=5)
    assert (reply.choices[0].text, reply.usage.prompt_tokens) == (infopt.load(t5).generate("abc", 5).text, 4)
    assert "cut" in api.client.completions.create(model="t5", prompt="a" * 999, max_tokens=1).choices[0].warning
    with pytest.raises(openai.BadRequestError, match="no echo"):
        api.client.completions.create(model="t5", prompt="abc", echo=True)
