import json

import pytest

from infopt.capture.sources.tokenizer import text_files
from infopt.errors import UsageError
from tests.tiny import tiny_tokenizer

PROCESSOR = {"preprocessor_config.json": {}}
LEGACY = {"chat_template.json": {"chat_template": "processor's"}}


@pytest.mark.parametrize(
    ("own", "files", "expected"),
    [
        (None, LEGACY, "processor's"),
        ("tokenizer's", LEGACY | PROCESSOR, "processor's"),
        ("tokenizer's", {"processor_config.json": {"chat_template": "processor's"}}, "processor's"),
        ("tokenizer's", PROCESSOR, "tokenizer's"),
        ("tokenizer's", LEGACY, "tokenizer's"),
    ],
)
def test_a_model_with_a_processor_uses_its_chat_template(own, files, expected, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = own
    tokenizer.save_pretrained(tmp_path)
    for name, contents in files.items():
        (tmp_path / name).write_text(json.dumps(contents))
    assert text_files(tmp_path, False).chat_template == expected


def test_a_damaged_template_file_is_named(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "processor_config.json").write_text("{}")
    (tmp_path / "chat_template.json").write_text("{")
    with pytest.raises(UsageError, match=r"Cannot read the chat_template\.json"):
        text_files(tmp_path, False)
