"""What the server needs of a route's way of replying, and a base for those whose reply is a list of blocks."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from infopt.runtime.decoding.replies.pieces import Block, blocks
from infopt.serve.api.protocol import ApiError, Json
from infopt.serve.api.request_group import Delta, Update, Usage


class Reply(ABC):
    @abstractmethod
    def whole(self, updates: Sequence[Update]) -> Json: ...

    @abstractmethod
    def events(self, update: Update) -> Iterator[bytes]:
        """For a stream."""

    @abstractmethod
    def error_event(self, error: ApiError) -> bytes:
        """Ends a stream that has begun."""


def event(content: Json, name: str | None = None) -> bytes:
    """A server-sent one."""
    return ((f"event: {name}\n" if name else "") + f"data: {json.dumps(content)}\n\n").encode()


class BlockReply(Reply):
    """It has one choice. In a stream, each block is opened, added to and closed in turn."""

    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._has_begun = False

    def whole(self, updates: Sequence[Update]) -> Json:
        found = blocks(piece for update in updates for delta in update.deltas for piece in delta.pieces)
        self._blocks = [block for block in found if not block.is_cut_off]
        return self._finished(updates[-1].deltas[-1], updates[-1].usage)

    def events(self, update: Update) -> Iterator[bytes]:
        return map(self._event, self._changes(update))

    def _event(self, content: Json) -> bytes:
        return event(content, content["type"])

    def _changes(self, update: Update) -> Iterator[Json]:
        (delta,), known = update.deltas, self._blocks
        if not self._has_begun:
            self._has_begun = True
            yield from self._begin(update.usage)
        for piece in delta.pieces:
            if opened := Block.opened_by(piece, known[-1] if known else None):
                yield from self._close(len(known) - 1, known[-1]) if known else ()
                known.append(opened)
                yield from self._open(len(known) - 1, opened)
            if piece.kind != "tool_name":
                known[-1].text += piece.text
                yield from self._addition(len(known) - 1, known[-1], piece.text)
        if update.is_last:
            yield from self._close(len(known) - 1, known[-1]) if known else ()
            yield from self._end(delta, update.usage)

    @abstractmethod
    def _finished(self, last: Delta, usage: Usage) -> Json: ...

    @abstractmethod
    def _begin(self, usage: Usage) -> Iterator[Json]: ...

    @abstractmethod
    def _open(self, index: int, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _addition(self, index: int, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _close(self, index: int, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _end(self, last: Delta, usage: Usage) -> Iterator[Json]: ...
