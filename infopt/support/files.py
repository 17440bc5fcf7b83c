"""Reads the text files that users hand over, however their editor saved them."""

import logging
import math
import os
import re
from contextlib import suppress
from pathlib import Path

from infopt.errors import UsageError

_log = logging.getLogger("infopt")

PathLike = str | os.PathLike[str]

_UNICODE = ["utf_8", "utf_16", "utf_32"]
_CODE_PAGES = ["cp1252", "cp1251", "gb18030", "cp932", "cp949"]
"""The commonest. Among all that exist, a short text fits too many."""


def user_path(path: PathLike) -> Path:
    """With `~` expanded where that is possible."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib raises for an unknown user)


def is_gguf(path: PathLike) -> bool:
    """Whether a model's name is that of a GGUF file. Ollama's have no suffix, so their first bytes tell."""
    if (own := user_path(path)).suffix.lower() == ".gguf":
        return not own.is_dir()
    with suppress(OSError, ValueError), own.open("rb") as file:
        return file.read(4) == b"GGUF"
    return False


def read_text(path: PathLike, what: str, limit: int, encoding: str | None = None) -> str:
    """The text of a file of at most `limit` bytes. `what` names the file's purpose in errors."""
    return decode(read_bytes(path, what, limit), f"{what} {path}", limit, encoding)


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


def decode(data: bytes, what: str, limit: int, encoding: str | None = None) -> str:
    """Bytes as text, without a byte order mark and with plain line ends. The encoding is detected unless given."""
    _require_at_most(limit, data, what)
    try:
        return plain(data.decode(encoding) if encoding else _detect(data, what))
    except LookupError:
        raise UsageError(f"Unknown encoding '{encoding}'. Give a name such as utf-8, cp1252 or gb18030.") from None
    except UnicodeError as error:
        raise UsageError(f"The {what} is not in the encoding {encoding}: {error}.") from None


def _detect(data: bytes, what: str) -> str:
    from charset_normalizer import from_bytes

    # Valid Unicode wins however odd it looks: by looks alone, "€5" in UTF-8 would be taken for Japanese. A few accents
    # look equally good in most code pages, and then the commonest wins.
    matches = from_bytes(data, cp_isolation=_UNICODE + _CODE_PAGES, threshold=math.inf, preemptive_behaviour=False)
    match = min(
        matches, key=lambda x: (x.encoding not in _UNICODE, round(x.chaos, 2), x.encoding != "cp1252"), default=None
    )
    if match is None or "\0" in str(match):
        cause = "is not text in a known encoding" if match is None else "has NUL bytes, so it is not text"
        raise UsageError(f"The {what} {cause}. Save it as UTF-8, or name its encoding with --encoding.")
    if match.encoding not in _UNICODE:
        _log.warning("The %s is not Unicode, and was read as %s. --encoding overrides that.", what, match.encoding)
    return str(match)


def plain(text: str) -> str:
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
