"""However a table was saved, it gives the samples of the clean one. The standard library writes the files."""

import csv
import io

import pytest

from infopt.calibration.samples import as_samples, read_prompts, read_rows

ENGLISH = ["Hello, how are you?", 'She said "no"; he went.', "One line,\nand another | more."]
CHINESE = ["你好。", "今天下雨", "长城在北京的北边吗"]
TABLES = {
    "text": (["id", "text"], [[n, text] for n, text in enumerate(ENGLISH)], ENGLISH),
    "unknown names": (["Row no", "Review"], [[n, text] for n, text in enumerate(ENGLISH)], ENGLISH),
    "labels": (["sentence", "kind"], [[text, "question"] for text in ENGLISH], ENGLISH),
    "one column": (["text"], [[text] for text in ENGLISH], ENGLISH),
    "chinese": (["编号", "内容"], [[f"row-{n:08}", text] for n, text in enumerate(CHINESE)], CHINESE),
    "chinese pairs": (
        ["问题", "答案"],
        [["你好吗。", "很好"], ["首都是哪里", "北京"]],
        ["你好吗。\n很好", "首都是哪里\n北京"],
    ),
}


def written(rows, delimiter):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("table", TABLES)
def test_a_table_reads_as_the_clean_one_does(table, delimiter, tmp_path):
    header, rows, expected = TABLES[table]
    padding = [""] * (len(header) - 1)
    variants = {
        "clean": written([header, *rows], delimiter),
        "sep": f"sep={delimiter}\r\n" + written([header, *rows], delimiter),
        "title": written([["Export of 3 May, 2024"], [], header, *rows], delimiter),
        "padded title": written([["Samples", *padding], ["", *padding], header, *rows], delimiter),
        "no header": written(rows, delimiter),
        "sep and no header": f"sep={delimiter}\r\n" + written(rows, delimiter),
        "joined": written([header, rows[0], header, *rows[1:]], delimiter),
    }
    for name, content in variants.items():
        (tmp_path / "a.csv").write_bytes(content.encode())
        assert as_samples(read_rows(tmp_path / "a.csv")) == expected, name


def test_one_column_needs_no_quotes(tmp_path):
    for header in ("", "prompt\n"):
        (tmp_path / "a.csv").write_text(f"{header}Why so?\nWell, then, how?\nAnd when, pray?\n")
        assert read_prompts(tmp_path / "a.csv") == ["Why so?", "Well, then, how?", "And when, pray?"]


def test_what_is_skipped_on_a_guess_is_named(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("Reviews\n\nn,review\n1,It was good.\n2,It was bad.\n")
    read_rows(tmp_path / "a.csv")
    assert "title, up to line 1" in caplog.text and "Line 3 of" in caplog.text
