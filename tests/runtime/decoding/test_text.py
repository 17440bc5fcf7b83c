import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from infopt.capture.sources.tokenizer import text_files
from infopt.errors import ContextError
from infopt.runtime.decoding.text import TextStream, Tokenizer
from tests.tiny import marking_tokenizer, tiny_tokenizer

SOURCES = [tiny_tokenizer(), marking_tokenizer(), marking_tokenizer(legacy=True)]
BYTES, MARKING, _ = TOKENIZERS = [Tokenizer(text_files(source, False)) for source in SOURCES]


def streamed(tokenizer, ids, stop=(), after=()):
    stream, pieces = TextStream(tokenizer, stop, after), []
    for token in ids:
        pieces.append(stream.push(token))
        if stream.stopped:
            break
    return "".join(pieces) + stream.finish(), bool(stream.stopped)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.sampled_from(TOKENIZERS), st.text("ao 한🙂\n", min_size=1), st.lists(st.text("ao 🙂", min_size=1), max_size=2)
)
def test_pieces_are_whole_characters_that_end_before_the_first_stop(tokenizer, text, stop):
    joined, stopped = streamed(tokenizer, tokenizer.encode(text := "x" + text), stop)
    ends = [text.index(each) for each in stop if each in text]
    assert stopped == bool(ends)
    assert joined in [text[:end] for end in ends or [len(text)]]
    assert not any(each in joined for each in stop)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.integers(0, 2), st.lists(st.sampled_from(["once", " upon", " a", " ", "\n", "🙂", "\ufffd", "</s>"])))
def test_a_prompt_and_its_continuation_read_as_the_whole(kind, words):
    source, ids = SOURCES[kind], SOURCES[kind].encode("".join(words))
    whole = source.decode(ids, skip_special_tokens=True)
    for cut in range(1, len(ids)):
        if not (prompt := source.decode(ids[:cut], skip_special_tokens=True)).endswith("\ufffd"):
            assert prompt + streamed(TOKENIZERS[kind], ids[cut:], after=ids[:cut])[0] == whole


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.sampled_from(["🙂".encode(), "é".encode(), b"\xf0", b"\xf0\x9f", b"\x80", b"\xff", b"Z"])))
def test_bytes_that_are_no_character_are_replaced_and_spoil_nothing_else(parts):
    data = b"".join(parts)
    for tokenizer in (BYTES, MARKING):
        spelling = {tokenizer.token_bytes(token): token for token in range(260)}
        assert streamed(tokenizer, [spelling[bytes([byte])] for byte in data])[0] == data.decode(errors="replace")


@pytest.mark.parametrize("tokenizer", [BYTES, MARKING])
@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("</s>", ("once", True)),
        ("ce</s>", ("on", True)),
        ("</s> time", ("once upon a", True)),
        ("</s>x", ("once upon a time", False)),
        ("s>", ("once upon a time", False)),
    ],
)
def test_a_stop_string_may_name_a_special_token(tokenizer, stop, expected):
    assert streamed(tokenizer, tokenizer.encode("once</s> upon a</s> time"), [stop]) == expected


@pytest.mark.parametrize("unit", [" ", "once upon a time ", "🙂"])
def test_the_work_of_refusing_a_text_does_not_grow_with_it(unit, monkeypatch):
    read, encode, totals = [], MARKING.encode, set()
    monkeypatch.setattr(MARKING, "encode", lambda text, **options: read.append(len(text)) or encode(text, **options))
    for length in (200_000, 2_000_000):
        with pytest.raises(ContextError, match="cannot fit 8192"):
            MARKING.refuse_overlong(unit * (length // len(unit)), 8192)
        totals.add(sum(read))
        read.clear()
    assert len(totals) == 1 and max(totals) < 50_000


def test_a_long_text_that_just_fits_is_not_refused():
    source = tiny_tokenizer()
    source.add_tokens(["supercalifragilistic"])
    Tokenizer(text_files(source, False)).refuse_overlong("supercalifragilistic" * 5000, 5000)
