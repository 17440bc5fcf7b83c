import itertools
import json

import datasets
import pytest

from infopt.calibration.samples import MAX_SAMPLES, as_samples, read_prompts, read_rows
from infopt.errors import UsageError

TEXTS = ["Café au lait, s'il vous plaît.", 'She said "no"; he went.']
CHAT = [{"role": "user", "content": "Hi there"}, {"role": "assistant", "content": "Hello"}]
QUOTED = ['"' + text.replace('"', '""') + '"' for text in TEXTS]


def read_samples(source):
    return as_samples(read_rows(source))


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


FILES = {
    "plain.txt": ("\n".join(TEXTS), ["\n".join(TEXTS)]),
    "text.jsonl": (lines({"id": 1, "text": text} for text in TEXTS), TEXTS),
    "other key.jsonl": (lines({"id": "a1", "body": text} for text in TEXTS), TEXTS),
    "null.jsonl": (lines({"id": 1, "text": text} for text in [None, *TEXTS]), TEXTS),
    "no-break spaces.csv": ("question,answer\nWhy\xa0so?,It is so.\n", ["Why\xa0so?\nIt is so."]),
    "messages.jsonl": (lines([{"messages": CHAT}]), [CHAT]),
    "sharegpt.jsonl": (lines([{"conversations": [{"from": "human", "value": "Hi there"}]}]), [CHAT[:1]]),
    "list.json": (json.dumps(TEXTS, indent=1), TEXTS),
    "wrapped.json": (json.dumps({"data": [{"text": text} for text in TEXTS]}), TEXTS),
    "lines.json": (lines({"text": text} for text in TEXTS), TEXTS),
    "one chat.json": (json.dumps(CHAT), [CHAT]),
    "comma.csv": (f"id,text\n1,{QUOTED[0]}\n2,{QUOTED[1]}\n", TEXTS),
    "excel.csv": (f"sep=;\nId;Text\n1;{QUOTED[0]}\n;\n2;{QUOTED[1]}\n", TEXTS),
    "other column.tsv": (f"n\tbody\n1\t{QUOTED[0]}\n2\t{QUOTED[1]}\n", TEXTS),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n"), ("utf-16", "\r\n")])
def test_files_read_the_same_however_they_were_saved(name, encoding, newline, tmp_path):
    content, expected = FILES[name]
    (tmp_path / name).write_bytes(content.replace("\n", newline).encode(encoding))
    assert read_samples(tmp_path / name) == expected


def test_iterables_may_mix_forms_and_need_not_end():
    assert read_samples(iter([TEXTS[0], {"text": TEXTS[1]}, CHAT, (4, 5), ""])) == [*TEXTS, CHAT, [4, 5]]
    assert len(read_samples(itertools.repeat("more text"))) == MAX_SAMPLES


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty.txt", " \n", "empty.txt is empty"),
        ("bad.jsonl", '{"text": "a"}\n\n{"text": \n', "Line 3 of .*bad.jsonl is not JSON"),
        ("numbers.jsonl", '{"text": "a"}\n{"n": 1}\n', "Line 2 of .* has no text"),
        ("bad.json", '[\n"a",\nb]', "Line 3 of"),
        ("ragged.csv", "\nid,text\n1,a b\n2,a, b\n", "Line 4 of .* more cells"),
        pytest.param("deep.jsonl", '{"text": ' + "[" * 10**4, "Line 1 of .* nested too deeply", id="deep"),
        ("words.csv", "red,apple\ngreen,pear\n", "Cannot tell whether line 1 .* names the columns"),
        ("binary.txt", "\0\1\2\3\0\0\0\7\0" * 9, "not text"),
    ],
)
def test_bad_files_are_named_with_the_line(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(UsageError, match=message):
        read_samples(tmp_path / name)


def test_a_dataset_is_read_by_name(tmp_path):
    for split, texts in (("test", ["Held out."]), ("train", ["One text.", "", "Another."])):
        datasets.Dataset.from_dict({"text": texts}).to_parquet(tmp_path / f"{split}.parquet")
    assert read_samples(f"hf:{tmp_path}") == ["One text.", "Another."]
    (tmp_path / "empty").mkdir()
    with pytest.raises(UsageError, match="Cannot read the dataset"):
        read_samples(f"hf:{tmp_path / 'empty'}")


def test_the_text_is_told_from_the_other_fields(tmp_path):
    chat, prose = [{"role": "user", "content": "Hi"}], "长城是中国古代修建的军事防御工程和世界文化遗产"
    rows = [{"id": "a1f3", "conversation": chat}, {"content": prose, "date": "2024-01-01 10:00", "id": "b7"}]
    assert read_samples(rows) == [chat, f"{prose}\n2024-01-01 10:00"]
    (tmp_path / "one.json").write_text('{"text": "One text.", "tags": ["x", "y"]}')
    assert read_samples(tmp_path / "one.json") == ["One text."]
    with pytest.raises(UsageError, match="item 1 is bytes"):
        read_samples([b"Hi"])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "Why so?\r\n\r\nAnd how?\r\n"),
        ("a.jsonl", '{"turns": ["Why so?", "Go on."]}\n\n{"prompt": "And how?", "answer": "Like this."}'),
        ("a.csv", "id,question\n1,Why so?\nq2,\n3,And how?"),
    ],
)
def test_prompts_are_read_one_to_a_row(name, content, tmp_path):
    (tmp_path / name).write_bytes(content.encode("utf-16"))
    assert read_prompts(tmp_path / name) == ["Why so?", "And how?"]


@pytest.mark.parametrize(
    "content", ['{"question": "Why so?", "choices": ["a", "b"]}', '{"turns": ["Why so?", "Go on."]}']
)
def test_one_object_is_one_prompt(content, tmp_path):
    (tmp_path / "a.json").write_text(content)
    assert read_prompts(tmp_path / "a.json") == ["Why so?"]
