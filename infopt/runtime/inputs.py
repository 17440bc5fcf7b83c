"""Turns prompts and options into requests: checks them, applies the chat template and tokenizes."""

import itertools
import operator
from collections.abc import Hashable, Iterable, Mapping, Sequence, Sized
from typing import Any

import numpy as np

from infopt.artifact.folder import Artifact
from infopt.errors import ContextError, UsageError
from infopt.runtime.decoding.messages import Messages
from infopt.runtime.decoding.sampling import GenerationOptions, default_options
from infopt.runtime.decoding.text import Tokenizer
from infopt.runtime.request import Request

Prompt = str | Messages | Sequence[int]
"""Text that is used as it is, chat messages for the model's template, or token ids."""

MAX_SAMPLES = 128


class InputProcessor:
    """Any thread may use it, even during a step."""

    def __init__(self, artifact: Artifact, max_context: int) -> None:
        text = artifact.text_files
        self.tokenizer = Tokenizer(text) if text.tokenizer else None
        self.defaults = default_options(artifact.manifest.generation, self.tokenizer)
        """The model's own generation options."""
        self.max_context, self._vocabulary = max_context, artifact.manifest.signature.vocabulary

    def requests(
        self, prompts: Iterable[Prompt], samples: int, options: Mapping[str, Any], group: Hashable = None
    ) -> list[Request]:
        """`samples` in a row for each prompt. They form a new group for fair scheduling, unless one is named."""
        if not isinstance(samples, int) or not 1 <= samples <= MAX_SAMPLES:
            raise UsageError(f"n must be a whole number from 1 to {MAX_SAMPLES}, not {samples!r}.")
        checked = self._options({name: value for name, value in options.items() if value is not None})
        requests = [request for prompt in prompts for request in self._samples(prompt, samples, checked)]
        for request in requests:
            request.group = requests[0].group if group is None else group
        return requests

    def encode(self, prompt: Any, continues: bool = False) -> list[int]:
        """The token ids of a `Prompt`. With `continues`, a chat's last message is left open."""
        if _is_chat(prompt):
            ids = self.require_tokenizer("A chat").encode_chat(prompt, True, continues, self.max_context)
        elif continues:
            raise UsageError("continue_final_message needs chat messages. Any other prompt is continued anyway.")
        elif isinstance(prompt, str):
            ids = self._tokenize(prompt) if prompt else []
        else:
            ids = self._token_ids(prompt)
        if not ids:
            raise UsageError("The prompt is empty.")
        if len(ids) > self.max_context:
            raise self._overlong(len(ids))
        self._require_known(ids)
        return ids

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise UsageError(f"{purpose} needs a tokenizer, and this model has none. Pass tokenizer= to optimize.")
        return self.tokenizer

    def _options(self, given: dict[str, Any]) -> GenerationOptions:
        options = GenerationOptions(**self.defaults | given)
        if options.stop:
            self.require_tokenizer("A stop string")
        for name in ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids"):
            if name in given:
                self._require_known(np.hstack([0, *getattr(options, name)]).tolist(), f" in {name}")
        return options

    def _samples(self, prompt: Prompt, samples: int, options: GenerationOptions) -> list[Request]:
        ids = self.encode(prompt, options.continue_final_message)
        is_reply = _is_chat(prompt) and not options.continue_final_message
        return [Request(ids, options, self.tokenizer, self.max_context, sample, is_reply) for sample in range(samples)]

    def _tokenize(self, text: str) -> list[int]:
        tokenizer = self.require_tokenizer("A text prompt")
        tokenizer.refuse_overlong(text, self.max_context)
        return tokenizer.encode(text)

    def _token_ids(self, prompt: Any) -> list[int]:
        if isinstance(prompt, bytes):
            raise UsageError("A prompt cannot be bytes. Decode it first.")
        try:
            ids = [operator.index(token) for token in itertools.islice(prompt, self.max_context + 1)]
        except TypeError:
            raise UsageError("A prompt is a string, a list of chat messages or a flat list of token ids.") from None
        if len(ids) > self.max_context:
            raise self._overlong(len(prompt) if isinstance(prompt, Sized) else f"over {self.max_context}")
        return ids

    def _overlong(self, tokens: int | str) -> ContextError:
        return ContextError(f"The prompt has {tokens} tokens, and the model's context holds {self.max_context}.")

    def _require_known(self, ids: Iterable[int], place: str = "") -> None:
        vocabulary = self._vocabulary
        if (wrong := next((token for token in ids if not 0 <= token < vocabulary), None)) is not None:
            raise UsageError(
                f"Token id {wrong}{place} is out of range: the model's ids run from 0 to {vocabulary - 1}."
            )


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)
