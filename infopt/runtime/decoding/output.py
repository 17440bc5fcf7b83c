"""Turns a request's new tokens into the pieces of its reply."""

from collections.abc import Sequence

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

    @property
    def stop_string(self) -> str | None:
        """The one that was found. None is looked for within a call."""
        return self._text.stopped

    @property
    def is_reasoning(self) -> bool:
        return self._reader is not None and self._reader.is_reasoning

    @property
    def has_calls(self) -> bool:
        return self._reader is not None and self._reader.calls > 0

    def push(self, token: int) -> None:
        was_reasoning = self.is_reasoning
        self._add(self._text.push(token, may_stop=not (self._reader and self._reader.is_calling)))
        self.reasoning_tokens += was_reasoning and self.is_reasoning

    def finish(self) -> None:
        self._add(self._text.finish(), is_last=True)

    def _add(self, text: str, is_last: bool = False) -> None:
        if self._reader:
            self.pieces += self._reader.push(text, is_last)
        elif text:
            self.pieces.append(Piece("text", text))
