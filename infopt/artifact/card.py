"""The model card's file. Its last line is a hash of the rest, so that an edited one is never replaced."""

from pathlib import Path

from infopt.support.hashing import content_key

CARD = "README.md"


def write_card(text: str, folder: Path) -> None:
    (folder / CARD).write_bytes(_sealed(text.encode()))


def has_unedited_card(folder: Path) -> bool:
    content = (folder / CARD).read_bytes() if (folder / CARD).is_file() else b""
    return content == _sealed(content.rpartition(b"\n<!--")[0])


def _sealed(content: bytes) -> bytes:
    return content + f"\n<!-- Written by infopt: {content_key([content])[:16]} -->\n".encode()
