import json
import math
from xml.etree import ElementTree

import pytest

from infopt.calibration.samples import Question, read_questions
from infopt.cli.app import make_app
from infopt.errors import UsageError
from infopt.measure.accuracy import Trial, last_number, measure_accuracy
from infopt.support.progress import Progress


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2 + 3 = $1,200.50.", "1200.5"),
        ("It is 100.00", "100"),
        ("a loss of -7", "-7"),
        ("10-3", "3"),
        ("1,2,3", "3"),
        ("-0.0", "0"),
        ("none", None),
    ],
)
def test_the_last_number(text, expected):
    assert last_number(text) == expected


def test_accuracy_and_its_error(scripted):
    model = scripted("hermes", "So 4.", "It is 4.0", "5", "6")
    questions = [Question("", "2 + 2?", "#### 4"), Question("", "3 + 3?", "6")]
    greedy, voted = measure_accuracy(model, questions, Trial("vote", [1], None, 1, 30, None), Progress()).results
    assert (greedy.accuracy, voted.accuracy, voted.standard_error) == (0.5, 1, 0)
    assert math.isclose(greedy.standard_error, 0.5) and math.isclose(voted.gain_error, 0.5)


def test_questions_from_a_spreadsheet(tmp_path):
    (path := tmp_path / "q.csv").write_bytes("\ufeffMy quiz\r\nQuestion;Answer\r\nWhat is 2, twice?;4\r\n".encode())
    assert [each[1:] for each in read_questions(path)] == [("What is 2, twice?", "4")]


def bench(artifact, folder, rows, *flags):
    (folder / "q.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    words = ["bench", artifact, "--questions", folder / "q.jsonl", "--new-tokens", 4, *flags]
    make_app()(list(map(str, words)), standalone_mode=False)


def test_bench_prints_and_plots(artifact, tmp_path, capsys):
    bench(artifact, tmp_path, [{"question": "a", "answer": 1}] * 2, "-n", 2, "-n", 3, "--plot", tmp_path / "a.svg")
    assert "Vote of 3" in capsys.readouterr().out
    assert len(ElementTree.parse(tmp_path / "a.svg").findall("{*}circle")) == 3


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ([{"question": "a"}], [], "Line 1 of .* needs a 'question' and an 'answer'"),
        ([{"question": "a", "answer": "2,5"}], [], "no number"),
        ([], [], "1 to 4,096 questions"),
        ([{"question": "a", "answer": 1}], ["--plot", "absent/a.svg"], "can be written to"),
        ([{"question": "a", "answer": 1}], ["-n", 500], "n=500"),
    ],
)
def test_bench_refuses_before_loading(tmp_path, rows, flags, message):
    with pytest.raises(UsageError, match=message):
        bench(tmp_path / "absent", tmp_path, rows, *flags)
