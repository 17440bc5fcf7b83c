"""A tokenizer as llguidance needs it."""

from llguidance import LLTokenizer, TokenizerWrapper

from infopt.errors import UsageError
from infopt.runtime.decoding.replies.markers import MARKER
from infopt.runtime.decoding.text import Tokenizer

_NOT_TEXT = b"\xff"
"""llguidance matches a token that starts with this only where a grammar names it."""
_SAMPLE = "a tokenizer, once"


class Vocabulary:
    """Special tokens and markers are kept apart from text. Its EOS is no model's, since each request has its own."""

    def __init__(self, tokenizer: Tokenizer, logits: int) -> None:
        """The model gives so many `logits`, which may be more than the tokenizer has tokens."""
        self._bare = tokenizer.without_added_tokens()
        self.logits = logits
        self.eos_token_id, self.bos_token_id = max(logits, tokenizer.size), None
        self.tokens = [*map(tokenizer.token_bytes, range(self.eos_token_id)), _NOT_TEXT + b"<end of grammar>"]
        for token_id, token in tokenizer.added_tokens.items():
            if token.special or MARKER.fullmatch(token.content):
                self.tokens[token_id] = _NOT_TEXT + token.content.encode()
        self._by_byte = {data[0]: token_id for token_id, data in enumerate(self.tokens) if len(data) == 1}
        if self._spelled(sample := self._bare.encode(_SAMPLE).ids).strip() != tokenizer.decode(sample).strip().encode():
            raise UsageError("Grammars do not work with this model's tokenizer, whose tokens are not runs of bytes.")
        self.tokenizer = LLTokenizer(TokenizerWrapper(self))

    def __call__(self, data: bytes) -> list[int]:
        """Tokens that spell exactly this. The tokenizer's own may not, if it normalizes text or puts a space first."""
        text = data.decode(errors="replace")
        if self._spelled(ids := self._bare.encode(text).ids) == data:
            return ids
        ids = [token.id for token in self._bare.model.tokenize(text.replace(" ", "\N{LOWER ONE EIGHTH BLOCK}"))]
        return ids if self._spelled(ids) == data else [self._by_byte[x] for x in data if x in self._by_byte]

    def _spelled(self, ids: list[int]) -> bytes:
        return b"".join(self.tokens[token] for token in ids)
