"""Whisper's features, rules and windows, against transformers."""

import numpy as np
import pytest
import torch
from transformers import WhisperFeatureExtractor

import infopt
from infopt.errors import UsageError
from infopt.runtime.speech.features import framed, log_mel, unframed
from infopt.runtime.speech.rules import Stretch, stretches
from infopt.runtime.speech.silence import leading_pause
from infopt.runtime.speech.transcript import Segment, Transcript
from tests.conftest import BACKENDS
from tests.tiny_encoder_decoders import CONTEXT, END, SPEECH, START, WINDOW, babble, tiny_encoder_decoder

HISS = np.random.default_rng(0).normal(0, 0.005, 5 * 16_000).astype(np.float32)


def features(samples, bins=80):
    return WhisperFeatureExtractor(bins, chunk_length=1)(samples, sampling_rate=16_000).input_features[0]


@pytest.mark.parametrize(("seconds", "bins"), [(1, 80), (0.317, 80), (0.5, 128)])
def test_features_are_those_of_transformers(seconds, bins):
    found = log_mel(babble(seconds), bins, WINDOW)
    np.testing.assert_allclose(found, features(babble(seconds), bins), atol=1e-4)
    assert np.array_equal(unframed(framed(found)), found)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("options", [{}, {"language": "fr", "task": "translate"}])
def test_a_window_has_the_tokens_that_transformers_gives(whisper, backend, options, cheap_steps):
    model, source = infopt.load(whisper, backend=backend), tiny_encoder_decoder("whisper")
    for seed in range(2):
        found = next(model.transcription(temperature=0, **options).windows(samples := babble(0.9, seed))).sequence
        settings = {"task": "transcribe", "return_timestamps": True, "force_unique_generate_call": True} | options
        expected = source.generate(torch.tensor(features(samples))[None], max_length=CONTEXT, **settings)[0].tolist()
        assert found == [token for token in expected if token != END]


def test_a_long_recording_is_read_as_it_is_needed(whisper, monkeypatch):
    read = []
    blocks = (read.append(seed) or babble(0.5, seed) for seed in range(8))
    monkeypatch.setattr("infopt.runtime.speech.transcription.audio_blocks", lambda *_: blocks)
    windows = (transcription := infopt.load(whisper).transcription(temperature=0)).windows(None)
    next(windows)
    assert len(read) == 2
    count, found = len([*windows]), transcription.result()
    assert count >= 3 and found.duration == 4
    times = [time for each in found.segments for time in (each.start, each.end)]
    assert times == sorted(times) and 3 < times[-1] <= 4 and found.language in SPEECH.languages


@pytest.mark.parametrize(
    ("output", "expected", "stop"),
    [
        ([100, 1, 2, 110, 110, 3, 130], [(0, 10, [1, 2]), (10, 30, [3])], 50),
        ([100, 1, 110, 112, 3], [(0, 10, [1])], 10),
        ([100, 1, 110, 112], [(0, 10, [1])], 10),
        ([105, 1, 2], [(5, 50, [1, 2])], 50),
        ([100, 1, 170], [(0, 50, [1])], 50),
        ([100], [], 50),
        ([], [], 50),
    ],
)
def test_an_unfinished_segment_is_left_to_the_next_window(output, expected, stop):
    assert stretches(output, 100, 50) == ([Stretch(*each) for each in expected], stop)


@pytest.mark.parametrize("samples", [np.zeros(0), np.zeros(40_000, np.int16), HISS, HISS[:9]], ids=len)
def test_silence_gives_no_words(whisper, samples):
    assert infopt.load(whisper).transcribe(samples) == Transcript("", None, len(samples) / 16_000, [])


def test_a_pause_is_skipped_up_to_just_before_even_faint_speech():
    assert leading_pause(np.concatenate([np.zeros(8_888, np.float32), HISS, babble(2)])) == pytest.approx(
        86_000, abs=2000
    )
    assert leading_pause(np.concatenate([babble(3) / 100, babble(9)])) == 0


def test_a_window_that_loops_is_tried_again_warmer(whisper, monkeypatch):
    model, temperatures = infopt.load(whisper), []
    request = model.engine.request

    def looping_when_cold(prompt, **options):
        temperatures.append(options["temperature"])
        return request(prompt, **options, logit_bias={70: 100} if options["temperature"] < 0.4 else {END: 100})

    monkeypatch.setattr(model.engine, "request", looping_when_cold)
    next(model.transcription().windows(babble(1)))
    assert temperatures == [0, 0.2, 0.4]


def test_a_prompt_stays_text(whisper):
    sequence = next(infopt.load(whisper).transcription(prompt="a</s>").windows(babble(1))).sequence
    assert sequence[0] == SPEECH.previous and sequence.index(START) == 1 + len(" a</s>")


def test_subtitles_keep_their_shape_whatever_is_said():
    transcript = Transcript("", "en", 4000, [Segment(0.5, 3723.4567, "a\n\n<b> --> &")])
    assert transcript.formatted("srt") == "1\n00:00:00,500 --> 01:02:03,457\na <b> → &\n\n"
    assert transcript.formatted("vtt") == "WEBVTT\n\n00:00:00.500 --> 01:02:03.457\na &lt;b&gt; --&gt; &amp;\n\n"


def test_bad_requests_are_refused(whisper, t5):
    model = infopt.load(whisper)
    for call, cause in [
        (lambda: model.transcribe(babble(1), language="french"), "codes: en, fr"),
        (lambda: model.transcribe(np.zeros((2, 100))), "one row"),
        (lambda: model.transcribe(np.full(9, np.nan)), "reach nan"),
        (lambda: model.transcribe(babble(1) * 2**15), "between -1 and 1"),
        (lambda: model.generate("a"), "Use `transcribe`"),
        (lambda: infopt.load(t5).transcribe(babble(1)), "Use `generate`"),
    ]:
        with pytest.raises(UsageError, match=cause):
            call()
