"""Reads CSV as spreadsheets and people write it: with any usual delimiter, under a title, or without a header."""

import csv
import io
import itertools
import logging
import re
import statistics
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from infopt.errors import UsageError

_log = logging.getLogger("infopt")

_DELIMITERS = "\t;|,"
"""Where several fit, the one that is rarest in prose is taken."""
_ONE_COLUMN = "\x1f"
"""A delimiter that splits nothing."""
_EXCEL_DELIMITER = re.compile(r'\s*"?sep=(.)"?[,;\t ]*$', re.IGNORECASE | re.MULTILINE)
_SAMPLE_RECORDS, _MOST_TITLE_RECORDS = 100, 10
_KNOWN_NAMES = {
    *("text", "prompt", "question", "answer", "instruction", "response", "input", "output", "content", "body"),
    *("sentence", "id", "文本", "内容", "问题", "答案", "回答", "编号"),
}


@dataclass(frozen=True)
class _Record:
    line: int
    """The one on which it ends."""
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return [cell.lower() for cell in self.cells]


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    titles: int
    """How many records lie above the table."""
    width: int
    header: list[str] | None


def read_table(text: str, path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line number, and its cells by their columns' names in lower case. Nameless columns get numbers."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    delimiters = _DELIMITERS
    if declared := _EXCEL_DELIMITER.match(text):
        delimiters, text = declared[1], "\n" * declared[0].count("\n") + text[declared.end() :]
    layout = _find_layout(text, delimiters, path)
    header = layout.header or [""] * layout.width
    names = [name if name and name not in header[:index] else str(index) for index, name in enumerate(header)]
    records = _records(text, layout.delimiter, path)
    if titles := list(itertools.islice(records, layout.titles)):
        _log.warning("%s was taken to have a title, up to line %d, which is skipped.", path, titles[-1].line)
    for record in records:
        if any(record.cells[layout.width :]):
            raise UsageError(
                f"Line {record.line} of {path} has more cells than the {'header' if layout.header else 'other rows'}. "
                f"Put quotes around text with '{layout.delimiter}' in it."
            )
        if record.names != layout.header:  # Files that were joined repeat it.
            yield record.line, dict(itertools.zip_longest(names, record.cells[: layout.width], fillvalue=""))


def _records(text: str, delimiter: str, path: Path) -> Iterator[_Record]:
    """Those that are not blank."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield _Record(reader.line_num, stripped)
    except csv.Error as error:
        raise UsageError(f"Line {reader.line_num} of {path} is not CSV: {error}.") from None


def _find_layout(text: str, delimiters: str, path: Path) -> _Layout:
    """By a header with a well-known name if there is one, and otherwise by the shape of the rows."""
    samples = {delimiter: _sample(text, delimiter, path) for delimiter in (*delimiters, _ONE_COLUMN)}
    for titles, (delimiter, records) in itertools.product(range(_MOST_TITLE_RECORDS + 1), samples.items()):
        if titles < len(records) and _is_known_header(records[titles], records[titles + 1 :], titles == 0):
            names = records[titles].names
            if len(names) > 1 or delimiter == _ONE_COLUMN:
                return _Layout(delimiter, titles, len(names), names)
    for delimiter in delimiters:
        records = samples[delimiter]
        titles = len(list(itertools.takewhile(lambda record: sum(map(bool, record.cells)) == 1, records)))
        widths = [len(record.cells) for record in records[titles:]]
        is_punctuation = not re.search(rf"{re.escape(delimiter)}[^ \n]", text)
        if titles <= min(len(widths), _MOST_TITLE_RECORDS) and min(widths, default=1) > 1 and not is_punctuation:
            header = _unknown_header(records[titles:], path)
            return _Layout(delimiter, titles, len(header) if header else statistics.mode(widths), header)
    return _Layout(_ONE_COLUMN, 0, 1, _unknown_header(samples[_ONE_COLUMN], path))


def _sample(text: str, delimiter: str, path: Path) -> list[_Record]:
    """The first records, as far as they can be read with this delimiter."""
    records = list[_Record]()
    with suppress(UsageError):
        records.extend(itertools.islice(_records(text, delimiter, path), _SAMPLE_RECORDS))
    return records


def _is_known_header(record: _Record, below: list[_Record], is_first: bool) -> bool:
    """A well-known name that comes again in its column is a label, as in rows of a sentence and 'question'."""
    names = record.names
    values = {cell for other in below if other.names != names for cell in enumerate(other.names)}
    has_name = any(name in _KNOWN_NAMES and (column, name) not in values for column, name in enumerate(names))
    return "text" in names[:1] or (has_name and (is_first or "text" in names or all(map(_could_be_name, names))))


def _unknown_header(records: list[_Record], path: Path) -> list[str] | None:
    """The first record, if it could be names and some column below it mostly could not."""
    if not records or not all(map(_could_be_name, records[0].cells)):
        return None
    first, *rows = records
    columns = itertools.zip_longest(*(row.cells for row in rows), fillvalue="")
    if all(2 * sum(map(_could_be_name, column)) > len(column) for column in columns):
        raise UsageError(
            f"Cannot tell whether line {first.line} of {path} names the columns, since it looks like the other rows. "
            "Give the file a header in which the column to read is called 'text'."
        )
    _log.warning("Line %d of %s was taken for a header. To choose a column, call it 'text'.", first.line, path)
    return first.names


def _could_be_name(cell: str) -> bool:
    """Empty, or a few words that are neither a number nor a sentence. A Chinese character counts as half a word."""
    wide = sum(unicodedata.east_asian_width(character) in "WF" for character in cell[:100])
    is_short = len(cell) <= 40 and len(cell.split()) <= 3 and wide <= 6
    return not cell or (is_short and any(map(str.isalpha, cell)) and not re.search(r"[.?!。\uff1f\uff01\uff0c]$", cell))
