"""Reads calibration data and prompts in the forms that people have them in."""

import itertools
import json
import logging
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from infopt.calibration.tables import read_table
from infopt.errors import UsageError, first_line
from infopt.runtime.decoding.replies.tools import checked_tools
from infopt.support.files import read_text

_log = logging.getLogger("infopt")

MAX_FILE_BYTES = 64 * 2**20
MAX_TEXTS_BYTES = 2**30
"""Of a file to embed."""
MAX_SAMPLES = 4096
"""Later calibration samples are not read. This many hold far more tokens than a pass uses."""


class Conversation(list[dict[str, Any]]):
    """Messages, with the tools that they may call."""

    def __init__(self, messages: Iterable[dict[str, Any]], tools: Iterable[Any] = ()) -> None:
        super().__init__(messages)
        self.tools = list(tools)

    @property
    def variables(self) -> dict[str, Any]:
        """For the chat template."""
        return {"tools": self.tools} if self.tools else {}

    def as_prompt(self) -> "Conversation":
        """Without the assistant's last answer."""
        return Conversation(self[:-1], self.tools) if len(self) > 1 and self[-1]["role"] == "assistant" else self


class Question(NamedTuple):
    place: str
    text: str
    answer: str


Sample = str | Conversation | list[int]
"""A text, a conversation, or token ids."""

Row = tuple[str, Any]
"""Where to find an item of the data, and the item."""
_Rows = Iterator[Row]

_DATASET = "hf:"
_PROMPT_FIELDS = ("turns", "prompt", "question")
_ROLES = {"human": "user", "gpt": "assistant"}
_PROSE = re.compile(r"[\s\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
"""A space, or a letter of a script that has none: Thai, Lao, Burmese, Khmer, Japanese or Chinese."""


def read_rows(source: Any, encoding: str | None = None) -> list[Row]:
    """`source` is a file, `hf:NAME[:CONFIG]`, or an iterable such as a list, a generator or a loaded dataset."""
    if isinstance(source, str | Path) and str(source).startswith(_DATASET):
        rows = _dataset_rows(*str(source).removeprefix(_DATASET).split(":", 1))
    elif isinstance(source, str | Path):
        rows = _file_rows(Path(source), "calibration file", _as_one_text, encoding)
    elif isinstance(source, Iterable) and not isinstance(source, Mapping):
        rows = ((f"Calibration item {number}", row) for number, row in enumerate(source, 1))
    else:
        raise UsageError(f"Calibration must be a file or an iterable of samples, not {type(source).__name__}.")
    kept = [(place, row) for place, row in itertools.islice(rows, MAX_SAMPLES) if _sample(row, place)]
    if not kept:
        raise UsageError(f"The calibration data{f' in {source}' if isinstance(source, str | Path) else ''} is empty.")
    return kept


def as_samples(rows: Iterable[Row]) -> list[Sample]:
    return [_sample(row, place) for place, row in rows]


def as_prompts(rows: list[Row]) -> list[Sample]:
    """A lone text has a prompt on each line."""
    if len(rows) == 1 and isinstance(text := rows[0][1], str):
        rows = [(rows[0][0], line) for line in text.split("\n")]
    return list(itertools.islice(_prompts(rows), MAX_SAMPLES))


def read_chats(path: Path, encoding: str | None = None) -> list[Conversation]:
    """A plain text file has a user's message on each line."""
    return as_chats(itertools.islice(_file_rows(path, "chat file", _as_lines, encoding), MAX_SAMPLES))


def as_chats(rows: Iterable[Row]) -> list[Conversation]:
    """A text is a user's message."""
    found = [Conversation([{"role": "user", "content": x}]) if isinstance(x, str) else x for x in _prompts(rows)]
    if not (chats := [each for each in found if isinstance(each, Conversation)]):
        raise UsageError(
            "There are no chats. Each is a list of messages, or an object with 'messages' and any 'tools'."
        )
    return chats


def read_prompts(path: Path, encoding: str | None = None) -> list[Sample]:
    """A plain text file has a prompt on each line."""
    rows = _file_rows(path, "prompt file", _as_lines, encoding)
    prompts = list(itertools.islice(_prompts(rows), MAX_SAMPLES + 1))
    if len(prompts) > MAX_SAMPLES:
        raise UsageError(f"{path} has more than the limit of {MAX_SAMPLES:,} prompts.")
    if not prompts:
        raise UsageError(f"{path} has no prompts.")
    return prompts


def read_texts(path: Path, encoding: str | None = None) -> list[str]:
    """A plain file has one on each line that is not blank. In any other, each row is one, even if it is empty."""
    found = []
    for place, row in _file_rows(path, "file of texts", _as_filled_lines, encoding, MAX_TEXTS_BYTES):
        if isinstance(row, Mapping):
            fields = {str(name).strip().lower(): value for name, value in row.items()}
            row = (fields["text"] or "") if "text" in fields else _content(row, place)
        if not isinstance(row, str):
            raise UsageError(f"{place} is not a text. Give a string, or an object with one called 'text'.")
        found.append(row.replace("\r\n", "\n").strip())
    return found


def read_questions(path: Path, encoding: str | None = None) -> list[Question]:
    """From JSON, JSON Lines, CSV or TSV, with a 'question' or a 'prompt', and an 'answer'."""
    found = []
    for place, row in itertools.islice(_file_rows(path, "question file", _json_items, encoding), MAX_SAMPLES + 1):
        fields = {str(name).strip().lower(): value for name, value in row.items()} if isinstance(row, Mapping) else {}
        text, answer = fields.get("question", fields.get("prompt")), fields.get("answer")
        if not (
            isinstance(text, str) and text.strip() and isinstance(answer, str | int | float) and str(answer).strip()
        ):
            raise UsageError(f"{place} needs a 'question' and an 'answer'.")
        found.append(Question(place, text.replace("\r\n", "\n").strip(), str(answer).strip()))
    if not 0 < len(found) <= MAX_SAMPLES:
        raise UsageError(f"{path} must have 1 to {MAX_SAMPLES:,} questions.")
    return found


def _prompts(rows: Iterable[Row]) -> Iterator[Sample]:
    """Of a row with `turns`, as in MT-Bench, the first is the prompt."""
    for place, row in rows:
        if isinstance(row, Mapping) and (key := next(filter(row.__contains__, _PROMPT_FIELDS), None)):
            row = row[key] or ""
            if key == "turns" and isinstance(row, list) and not _is_conversation(row):
                row = row[0]
        if prompt := _sample(row, place):
            yield prompt


def _dataset_rows(name: str, config: str | None = None) -> _Rows:
    """The training split, or else the first, streamed so that only what is used is downloaded."""
    try:
        import datasets
    except ImportError:
        raise UsageError("Reading a dataset by name needs the datasets package: pip install datasets.") from None
    try:
        splits = datasets.load_dataset(name, config, streaming=True)
        for number, row in enumerate(splits["train" if "train" in splits else next(iter(splits))], 1):
            yield f"Row {number} of {name}", row
    except Exception as error:  # Its network, file and format errors share no base class.
        raise UsageError(f"Cannot read the dataset {name}: {first_line(error)}") from error


def _file_rows(
    path: Path, what: str, plain: Callable[[str, Path], _Rows], encoding: str | None, limit: int | None = None
) -> _Rows:
    text, kind = read_text(path, what, limit or MAX_FILE_BYTES, encoding), path.suffix.lower()
    if not text.strip():
        return iter(())
    if kind in (".jsonl", ".ndjson") and not text.lstrip().startswith("["):
        return _json_lines(text, path)
    if kind in (".json", ".jsonl", ".ndjson"):
        return _json_items(text, path)
    if kind in (".csv", ".tsv"):
        return ((f"Line {line} of {path}", row) for line, row in read_table(text, path))
    return plain(text, path)


def _as_one_text(text: str, path: Path) -> _Rows:
    yield str(path), "\n".join(line.rstrip() for line in text.split("\n") if line.strip())


def _as_lines(text: str, path: Path) -> _Rows:
    return ((f"Line {number} of {path}", line) for number, line in enumerate(text.split("\n"), 1))


def _as_filled_lines(text: str, path: Path) -> _Rows:
    if "" in map(str.strip, text.strip().split("\n")):
        _log.warning("%s has blank lines, which are skipped. So its texts' numbers are not those of their lines.", path)
    return ((place, line) for place, line in _as_lines(text, path) if line.strip())


def _json_lines(text: str, path: Path) -> _Rows:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                yield f"Line {number} of {path}", json.loads(line)
            except json.JSONDecodeError as error:
                raise UsageError(f"Line {number} of {path} is not JSON: {error.msg}.") from None
            except RecursionError:
                raise UsageError(f"Line {number} of {path} is nested too deeply.") from None


def _json_items(text: str, path: Path) -> _Rows:
    try:
        items = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            return _json_lines(text, path)
        raise UsageError(f"Line {error.lineno} of {path} is not JSON: {error.msg}.") from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply.") from None
    if isinstance(items, dict) and not _is_one_row(items):
        lists = [value for value in items.values() if isinstance(value, list)]
        items = lists[0] if len(lists) == 1 else items
    is_many = isinstance(items, list) and not _is_conversation(items)
    return ((f"Item {number} of {path}", item) for number, item in enumerate(items if is_many else [items], 1))


def _is_one_row(fields: dict[str, Any]) -> bool:
    has_text = any(isinstance(fields.get(key), str) for key in ("text", *_PROMPT_FIELDS))
    return has_text or "messages" in fields or "turns" in fields


def _is_conversation(row: Any) -> bool:
    return (
        bool(row)
        and isinstance(row, list)
        and all(isinstance(x, Mapping) and ("role" in x or "from" in x) for x in row)
    )


def _sample(row: Any, place: str) -> Sample:
    if isinstance(row, str):
        return row.replace("\r\n", "\n").strip()
    if isinstance(row, Conversation):
        return row
    if isinstance(row, bytes):
        raise UsageError(f"{place} is bytes. Decode it, or give the file's path.")
    if isinstance(row, Mapping):
        sample = _sample(_content(row, place), place)
        return Conversation(sample, _tools(row, place)) if isinstance(sample, Conversation) else sample
    if _is_conversation(row):
        return Conversation(_message(turn, place) for turn in row)
    try:
        return [operator.index(token) for token in row]
    except TypeError:
        raise UsageError(f"{place} is not a text, a conversation or a list of token ids.") from None


def _message(turn: Mapping[str, Any], place: str) -> dict[str, Any]:
    role, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
    others = {key: turn[key] for key in ("tool_calls", "tool_call_id", "reasoning_content") if turn.get(key)}
    content = "" if content is None and "tool_calls" in others else content
    if not (isinstance(role, str) and isinstance(content, str)):
        raise UsageError(f"{place} has a message whose role or content is not a string.")
    return {"role": _ROLES.get(role, role), "content": content} | others


def _tools(row: Mapping[str, Any], place: str) -> list[Any]:
    """Datasets often keep them as a string of JSON, and without OpenAI's wrapper around each function."""
    try:
        given = row.get("tools") or []
        listed = json.loads(given) if isinstance(given, str) else given
        return checked_tools([x if "function" in x else {"type": "function", "function": x} for x in listed])
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"{place} has 'tools' that cannot be read: {first_line(error)}") from None


def _content(row: Mapping[str, Any], place: str) -> Any:
    """The field with a well-known name, or a conversation, or else every field that reads like prose, joined."""
    for key in ("messages", "conversations", "text", "input_ids"):
        if row.get(key) is not None:
            return row[key]
    if conversation := next(filter(_is_conversation, row.values()), None):
        return conversation
    values = [item for value in row.values() for item in (value if isinstance(value, list) else [value])]
    texts = [value.strip() for value in values if isinstance(value, str)]
    if not texts and "text" in row:  # It is null, which is how a data frame writes an empty cell.
        return ""
    if not texts:
        raise UsageError(f"{place} has no text. Give it a field called 'text' or 'messages'.")
    # Ids and labels are single words. They are used only where there is nothing else, and a number last of all.
    return "\n".join(filter(_PROSE.search, texts)) or max(texts, key=lambda text: (not text.isdigit(), len(text)))
