"""Turns a request's new tokens into the pieces of its reply."""

from collections.abc import Sequence
from dataclasses import replace

from infopt.runtime.decoding.replies.pieces import Piece
from infopt.runtime.decoding.replies.plan import ReplyPlan
from infopt.runtime.decoding.replies.reader import ReplyReader
from infopt.runtime.decoding.text import TextStream, Tokenizer


class Output:
    def __init__(
        self, tokenizer: Tokenizer, stop: Sequence[str], after: Sequence[int], plan: ReplyPlan | None, seed: str
    ) -> None:
        """The text goes on from that of the tokens `after`. Without a plan, all of it is the answer."""
        self._reader = ReplyReader(plan, seed) if plan and not plan.is_plain else None
        self._text = TextStream(tokenizer, stop, after, plan.stand_ins if plan else None)
        self.pieces: list[Piece] = []
        self.reasoning_tokens = 0
        self._stop_after_reasoning = next((each for each in stop if plan and plan.closes_reasoning(each)), None)
        self._stopped_after_reasoning: str | None = None

    @property
    def stop_string(self) -> str | None:
        """The one that was found. They are looked for in the answer, or may name the end of the reasoning."""
        return self._text.stopped or self._stopped_after_reasoning

    @property
    def is_reasoning(self) -> bool:
        return self._reader is not None and self._reader.is_reasoning

    @property
    def has_calls(self) -> bool:
        return self._reader is not None and self._reader.calls > 0

    def push(self, token: int) -> None:
        was_reasoning = self.is_reasoning
        self._read(self._text.decode(token))
        self.reasoning_tokens += was_reasoning and self.is_reasoning
        if was_reasoning and not self.is_reasoning:
            self._stopped_after_reasoning = self._stop_after_reasoning

    def finish(self) -> None:
        self._read(self._text.decode_rest(), is_last=True)
        self._add(Piece("text", self._text.release_held()))

    def _read(self, text: str, is_last: bool = False) -> None:
        for piece in self._reader.push(text, is_last) if self._reader else [Piece("text", text)]:
            if self._text.stopped:
                return
            if piece.kind == "text":
                self._add(replace(piece, text=self._text.release(piece.text)))
            else:
                self._add(Piece("text", self._text.release_held()))
                self._add(replace(piece, text=self._text.visible(piece.text)))

    def _add(self, piece: Piece) -> None:
        if piece.text:
            self.pieces.append(piece)
