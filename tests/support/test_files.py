"""The oracle is Python's own codecs."""

import pytest

from infopt.errors import UsageError
from infopt.support.files import decode, read_text

LIMIT = 2**20
SENTENCES = [
    ("cp1252", "São Paulo"),
    ("cp1252", "text\nZürich\n"),
    ("cp1252", "São Paulo é a maior cidade do Brasil."),
    ("cp1252", "The weather in São Paulo is warm.\nWe met at a café in Zürich.\n"),
    ("cp1251", "Привет, как дела?"),
    ("gb18030", "长城是中国古代修建的军事防御工程"),
    ("cp932", "東京は日本の首都です。"),
    ("cp949", "서울은 한국의 수도입니다."),
]


@pytest.mark.parametrize(("encoding", "text"), SENTENCES)
def test_a_code_page_is_detected_and_named(encoding, text, tmp_path, caplog):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "a.txt", "text", LIMIT) == text
    assert encoding in caplog.text and "--encoding" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_is_never_taken_for_a_code_page(encoding, caplog):
    odd = ["", "?!", "€5", "°C", "¿Qué?", "½ ± ¾", "Ä Ö Ü", "→ ←", "───┐\n│ok│", "🙂", "# coding: cp1252\nné"]
    for text in odd + [text for _, text in SENTENCES]:
        assert decode(text.encode(encoding), "text", LIMIT) == text
    assert not caplog.text


@pytest.mark.parametrize(("encoding", "text"), [("cp1250", "Łódź"), ("latin1", "São"), ("utf-16-le", "Hi")])
def test_a_given_encoding_is_used_without_a_notice(encoding, text, caplog):
    assert decode(f"{text}\r\n".encode(encoding), "text", LIMIT, encoding) == f"{text}\n"
    assert not caplog.text


@pytest.mark.parametrize(
    ("encoding", "message"), [("utf-9", "Unknown encoding"), ("hex", "Unknown encoding"), ("utf-8", "position 1")]
)
def test_a_wrong_encoding_is_refused(encoding, message):
    with pytest.raises(UsageError, match=message):
        decode("São".encode("cp1252"), "text", LIMIT, encoding)
