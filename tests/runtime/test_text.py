import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer as RawTokenizer
from tokenizers import decoders, models, normalizers

from infopt.capture.source import text_files
from infopt.errors import UsageError
from infopt.runtime.text import TextFiles, TextStream, Tokenizer
from tests.tiny import tiny_tokenizer


def sentencepiece_like():
    """Marks spaces, drops the first one when decoding, and falls back to bytes, as Llama 2's tokenizer does."""
    pieces = ["▁", "a", "b", "▁a", "ab", *(f"<0x{byte:02X}>" for byte in range(256))]
    raw = RawTokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "a"), ("a", "b")], byte_fallback=True))
    raw.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    raw.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return Tokenizer(TextFiles(raw.to_str()))


BYTES = Tokenizer(text_files(tiny_tokenizer(), False))
TOKENIZERS = [BYTES, sentencepiece_like()]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.sampled_from(TOKENIZERS), st.text("ab 한🙂\n", min_size=1), st.lists(st.text("ab 🙂", min_size=1), max_size=2)
)
def test_pieces_are_whole_characters_that_end_before_the_first_stop(tokenizer, text, stop):
    stream, pieces = TextStream(tokenizer, stop), []
    for token in tokenizer.encode(text):
        pieces.append(stream.push(token))
        if stream.stopped:
            break
    joined = "".join(pieces) + stream.finish()
    ends = [text.index(each) for each in stop if each in text]
    assert stream.stopped == bool(ends)
    assert joined in [text[:end] for end in ends or [len(text)]]
    assert not any(each in joined for each in stop)


def test_a_chat_is_encoded_as_transformers_does_with_one_bos():
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "안녕?"}]
    ids = BYTES.encode_chat(chat)
    assert ids == tiny_tokenizer().apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert ids.count(1) == 1


@pytest.mark.parametrize(
    ("message", "cause"), [({"role": "robot", "content": ""}, "no robots"), ({"role": "user"}, "content")]
)
def test_bad_messages_are_explained(message, cause):
    with pytest.raises(UsageError, match=cause):
        BYTES.encode_chat([message])
