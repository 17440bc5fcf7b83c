import av
import numpy as np
import pytest
import scipy.signal

from infopt.errors import AudioError
from infopt.runtime.speech.audio import audio_blocks
from tests.tiny_encoder_decoders import babble, write_audio

SAMPLES = babble(3)


def read(audio, *limit):
    return np.concatenate([*audio_blocks(audio, *limit)])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("a.wav", ("pcm_mulaw", 8_000)),
        ("a.wav", ("pcm_f32le", 96_000, "stereo")),
        ("a.flac", ("flac", 44_100, "stereo")),
        ("a.mp3", ("libmp3lame", 44_100)),
        ("a.m4a", ("aac", 48_000)),
        ("a.ogg", ("libopus", 48_000)),
        ("a.webm", ("libopus", 48_000, "stereo")),
    ],
)
def test_any_format_and_rate_gives_the_same_sound(name, settings, tmp_path):
    found = read(write_audio(tmp_path / name, SAMPLES, *settings).rename(tmp_path / "no suffix"))
    likeness = scipy.signal.correlate(found, SAMPLES).max() / np.linalg.norm(found) / np.linalg.norm(SAMPLES)
    assert likeness > 0.95 and len(found) == pytest.approx(len(SAMPLES), rel=0.02)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("empty.wav", ""),
        ("notes.mp3", "Not audio.\n" * 99),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{}\n#EXT-X-ENDLIST\n"),
        ("list.wav", "ffconcat version 1.0\nfile real.mp3\n"),
    ],
)
def test_what_is_not_audio_is_named_and_no_playlist_is_followed(name, content, tmp_path):
    (tmp_path / name).write_text(content.format(write_audio(tmp_path / "real.mp3", SAMPLES, "libmp3lame")))
    with pytest.raises(AudioError, match=f"{name} is empty or damaged"):
        read(tmp_path / name)


def test_a_file_that_is_cut_off_gives_what_it_has_with_a_notice(tmp_path, caplog):
    whole = write_audio(path := tmp_path / "a.flac", SAMPLES, "flac").read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    assert 0 < len(read(path)) < len(SAMPLES) and "a.flac is damaged" in caplog.text
    path.with_suffix(".wav").write_bytes(write_audio(tmp_path / "b.wav", SAMPLES).read_bytes()[:78])
    with pytest.raises(AudioError, match="has no samples"):
        read(path.with_suffix(".wav"))


def test_a_gap_in_a_sound_track_is_silence(tmp_path, caplog):
    with av.open(str(path := tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("pcm_f32le", rate=16_000, layout="mono")
        for second in (0, 25):
            frame = av.AudioFrame.from_ndarray(SAMPLES[None], format="flt", layout="mono")
            frame.sample_rate, frame.pts = 16_000, 16_000 * second
            container.mux(stream.encode(frame))
    assert read(path) == pytest.approx(np.concatenate([SAMPLES, np.zeros(22 * 16_000), SAMPLES]), abs=1e-4)
    assert not caplog.text


def test_a_recording_past_the_limit_is_refused(tmp_path):
    with write_audio(tmp_path / "a.wav", SAMPLES).open("rb") as file, pytest.raises(AudioError, match="limit"):
        read(file, 2)
