"""The pieces that a reply arrives in, and the blocks that they add up to."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from infopt.runtime.decoding.replies.tools import ToolCall

Kind = Literal["reasoning", "text", "tool_name", "tool_arguments"]


@dataclass(frozen=True)
class Piece:
    """A part of a reply. A call is its name and then pieces of JSON, which are whole only once the call has ended."""

    kind: Kind
    text: str
    call_id: str = ""


def joined(pieces: Iterable[Piece], kind: Kind) -> str:
    return "".join(piece.text for piece in pieces if piece.kind == kind)


@dataclass
class Block:
    """The reasoning, the text, or one call, whose `text` is its arguments."""

    kind: Literal["reasoning", "text", "call"]
    text: str = ""
    name: str = ""
    call_id: str = ""

    @classmethod
    def opened_by(cls, piece: Piece, last: "Block | None") -> "Block | None":
        """An empty one, unless the piece belongs to the `last`."""
        if piece.kind == "tool_name":
            return cls("call", name=piece.text, call_id=piece.call_id)
        return None if piece.kind == "tool_arguments" or (last and last.kind == piece.kind) else cls(piece.kind)

    @property
    def call(self) -> ToolCall | None:
        """None unless it is a call that was finished."""
        try:
            return ToolCall(self.name, json.loads(self.text), self.call_id) if self.kind == "call" else None
        except json.JSONDecodeError:
            return None

    @property
    def is_cut_off(self) -> bool:
        return self.kind == "call" and self.call is None


def blocks(pieces: Iterable[Piece]) -> list[Block]:
    found: list[Block] = []
    for piece in pieces:
        if opened := Block.opened_by(piece, found[-1] if found else None):
            found.append(opened)
        found[-1].text += "" if piece.kind == "tool_name" else piece.text
    return found
