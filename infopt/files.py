"""Reads the text files that users hand over, however their editor saved them."""

import os
import re
from pathlib import Path

import charset_normalizer

from infopt.errors import UsageError

PathLike = str | os.PathLike[str]


def user_path(path: PathLike) -> Path:
    """With `~` expanded where that is possible."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib raises for an unknown user)


def read_text(path: PathLike, what: str, limit: int) -> str:
    """The text of a file of at most `limit` bytes. `what` names the file's purpose in errors."""
    return decode(read_bytes(path, what, limit), f"{what} {path}", limit)


def read_bytes(path: PathLike, what: str, limit: int) -> bytes:
    try:
        with user_path(path).open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise UsageError(f"Cannot read the {what} {path}: {error.strerror}.") from None
    _require_at_most(limit, data, f"{what} {path}")
    return data


def _require_at_most(limit: int, data: bytes, what: str) -> None:
    if len(data) > limit:
        raise UsageError(f"The {what} is larger than the limit of {limit / 2**20:g} MiB.")


def decode(data: bytes, what: str, limit: int) -> str:
    """Bytes in any common encoding as text, without a byte order mark and with plain line ends."""
    _require_at_most(limit, data, what)
    try:
        text = data.decode("utf-8")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        guess = charset_normalizer.from_bytes(data).best()
        if guess is None or "\0" in (text := str(guess)):
            raise UsageError(f"The {what} is not text in a known encoding. Save it as UTF-8.")
    return plain(text)


def plain(text: str) -> str:
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
