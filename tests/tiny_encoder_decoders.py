"""Encoder-decoders with random weights, small enough to compile in a test."""

import av
import numpy as np
import torch
import transformers

from infopt.artifact.speech_tokens import SpeechTokens
from tests.tiny import tiny_tokenizer

VOCABULARY, CONTEXT, WINDOW = 384, 160, 50
_BART = {"d_model": 64, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 96, "decoder_ffn_dim": 128}
_BART |= {"encoder_attention_heads": 2, "decoder_attention_heads": 4, "vocab_size": VOCABULARY, "init_std": 0.15}
_T5 = {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 6, "vocab_size": VOCABULARY}
_T5 |= {"decoder_start_token_id": 0, "relative_attention_num_buckets": 8, "relative_attention_max_distance": 16}
END, START = 300, 301
SPEECH = SpeechTokens(
    languages={"en": 302, "fr": 303},
    tasks={"translate": 304, "transcribe": 305},
    no_timestamps=309,
    previous=307,
    latest_start=10,
)
_CONFIGS = {
    "t5": lambda: transformers.T5Config(**_T5),
    "flan-t5": lambda: transformers.T5Config(**_T5, feed_forward_proj="gated-gelu", tie_word_embeddings=False),
    "bart": lambda: transformers.BartConfig(**_BART, max_position_embeddings=CONTEXT),
    "mbart": lambda: transformers.MBartConfig(
        **_BART, max_position_embeddings=CONTEXT, scale_embedding=True, decoder_start_token_id=2
    ),
    "marian": lambda: transformers.MarianConfig(
        **_BART, max_position_embeddings=CONTEXT, pad_token_id=1, decoder_start_token_id=1
    ),
    "whisper": lambda: transformers.WhisperConfig(
        **_BART,
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], END),
        max_source_positions=WINDOW,
        max_target_positions=CONTEXT,
        decoder_start_token_id=START,
        begin_suppress_tokens=[END],
    ),
}


def tiny_encoder_decoder(family, seed=0):
    torch.manual_seed(seed)
    auto = transformers.AutoModelForSpeechSeq2Seq if family == "whisper" else transformers.AutoModelForSeq2SeqLM
    model = auto.from_config(_CONFIGS[family]()).eval()
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if "bias" in name:  # They start as zeros, or nearly, which would hide one that is lost.
                tensor.normal_(0, 1 if "relative" in name else 0.1)
    if family == "whisper":
        config = model.generation_config
        config.lang_to_id = {f"<|{code}|>": token for code, token in SPEECH.languages.items()}
        config.task_to_id, config.no_timestamps_token_id = SPEECH.tasks, SPEECH.no_timestamps
        config.prev_sot_token_id, config.max_initial_timestamp_index = SPEECH.previous, SPEECH.latest_start
        config.suppress_tokens, config.is_multilingual, config._from_model_config = [*range(START, 309)], True, False
    return model


def saved(family, folder):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = None
    for each in (tiny_encoder_decoder(family), tokenizer):
        each.save_pretrained(folder)
    return folder


def babble(seconds, seed=0):
    """Noise that is too loud and unsteady to be taken for a pause."""
    generator, times = np.random.default_rng(seed), np.arange(round(16_000 * seconds)) / 16_000
    tones = np.sin(2 * np.pi * times[:, None] * generator.uniform(100, 3000, 5)).mean(1)
    return ((0.5 + 0.3 * np.sin(20 * times)) * (tones + generator.normal(0, 0.05, len(times)))).astype(np.float32)


def write_audio(path, samples, codec="pcm_s16le", rate=16_000, layout="mono"):
    frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
    frame.sample_rate, frame.pts = 16_000, 0
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path
