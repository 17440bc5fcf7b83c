"""A job's output file, which is also the only record of what has been done.

Lines are appended as rows finish, so a kill can only truncate the last. Other changes replace the file atomically.
"""

import json
import os
import re
import shutil
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import Timeout

from infopt.artifact.staging import lock_for
from infopt.errors import UsageError
from infopt.serve.bulk.rows import Row

_START = b'{"line": '
_NUMBER = re.compile(re.escape(_START) + rb"(\d+)")


class OutputFile:
    """Rows are recognized by their keys, so the input may have gained lines since. Failed ones are tried again."""

    def __init__(self, path: Path, rows: list[Row]) -> None:
        self._path, self.unanswered = path, list[Row]()
        earlier, kept = self._earlier_answers(), []
        for row in rows:
            if answers := earlier[row.key] or earlier[row.former_key or row.key]:
                kept.append(_NUMBER.sub(b"%s%d" % (_START, row.line), answers.popleft(), 1))
            else:
                self.unanswered.append(row)
        if unmatched := sum(map(len, earlier.values())):
            raise UsageError(
                f"{path} holds {unmatched:,} answers to other rows, or with another model or other options. "
                "Remove it to start again, or choose another output."
            )
        self._replace(kept)

    def append(self, line: str) -> None:
        with self._path.open("ab") as file:
            file.write(f"{line}\n".encode())

    def finish(self) -> list[tuple[int, str]]:
        """Put the lines in the input's order, and return each error's line number and message."""
        records = sorted((record["line"], line, record.get("error")) for line, record in self._records())
        self._replace([line for _, line, _ in records])
        return [(number, error["message"]) for number, _, error in records if error]

    def _earlier_answers(self) -> defaultdict[str, deque[bytes]]:
        found = defaultdict[str, deque[bytes]](deque)
        for line, record in self._records() if self._path.exists() else ():
            if not record.get("error"):
                found[record["key"]].append(line)
        return found

    def _records(self) -> Iterator[tuple[bytes, dict]]:
        with self._path.open("rb") as file:
            for number, raw in enumerate(file, 1):
                if not (line := raw.removeprefix(b"\xef\xbb\xbf").strip(b" \t\r\n\0")):
                    continue
                try:
                    record = json.loads(line) if _NUMBER.match(line) else None
                except ValueError:
                    record = None
                if record and isinstance(record.get("key"), str):
                    yield line, record
                elif record or raw.endswith(b"\n") or not _START.startswith(line[: len(_START)]):
                    raise UsageError(
                        f"Line {number} of {self._path} was not written by `infopt batch`, so the file is left alone. "
                        "Choose another output."
                    )

    def _replace(self, lines: list[bytes]) -> None:
        partial = self._path.with_name(f".{self._path.name}.partial")
        try:
            with partial.open("wb") as file:
                if self._path.exists():
                    shutil.copymode(self._path, partial)
                file.writelines(line + b"\n" for line in lines)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self._path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def open_output(path: Path, rows: list[Row]) -> Iterator[OutputFile]:
    with sole_writer(path, "infopt batch"):
        yield OutputFile(path, rows)


@contextmanager
def sole_writer(path: Path, command: str) -> Iterator[None]:
    if path.exists() and not path.is_file():
        raise UsageError(f"The output must be a plain file, and {path} is not.")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = lock_for(path).acquire(timeout=0)
    except Timeout:
        raise UsageError(f"Another `{command}` is writing {path}.") from None
    with held:
        yield
