"""A compiled model."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from pathlib import Path
from typing import Any, overload

import numpy as np

from infopt.artifact.folder import Artifact
from infopt.errors import ContextError, UsageError
from infopt.ir.signature import MAIN
from infopt.runtime.backend import Backend
from infopt.runtime.decoding.messages import Messages
from infopt.runtime.decoding.sampling import GenerationOptions, default_options
from infopt.runtime.decoding.text import Tokenizer
from infopt.runtime.executor import Executor, Floats, Span
from infopt.runtime.locks import Lock
from infopt.runtime.request import Generation, Request
from infopt.runtime.scheduler import Scheduler
from infopt.runtime.speculation import Speculator
from infopt.runtime.speculation.drafter import Drafter
from infopt.support.files import PathLike

Prompt = str | Messages | Sequence[int]
"""Text that is used as it is, chat messages for the model's template, or token ids."""

MAX_SAMPLES = 128


class Model:
    """Made by `infopt.optimize` or `infopt.load`. Threads may share one: their requests are stepped together.

    The keyword arguments of the generating methods are the fields of `GenerationOptions`.
    """

    def __init__(
        self,
        artifact: Artifact,
        executor: Executor,
        build: Path,
        backend: Backend,
        threads: int,
        drafters: list[Drafter],
        cache_memory: int | None = None,
    ) -> None:
        self.backend, self.device, self.threads = backend.name, backend.device, threads
        self._artifact, self._executor, self._build, self._backend = artifact, executor, build, backend
        self._speculator = Speculator(executor, drafters)
        self._scheduler = Scheduler(executor, self._speculator, cache_memory)
        self._lock = Lock(in_child=self._scheduler.drop_requests, survives_fork=self.device == "cpu")
        text = artifact.text_files
        self._tokenizer = Tokenizer(text) if text.tokenizer else None
        self._defaults = default_options(artifact.manifest.generation, self._tokenizer)

    @property
    def max_context(self) -> int:
        """The most tokens in a prompt and its output together."""
        return self._scheduler.slots.max_context

    @overload
    def generate(
        self, prompt: Prompt, max_new_tokens: int | None = None, *, n: None = None, **options: Any
    ) -> Generation: ...
    @overload
    def generate(
        self, prompt: Prompt, max_new_tokens: int | None = None, *, n: int, **options: Any
    ) -> list[Generation]: ...
    def generate(
        self, prompt: Prompt, max_new_tokens: int | None = None, *, n: int | None = None, **options: Any
    ) -> Generation | list[Generation]:
        """With `n`, a list of so many samples, for which the prompt is read once."""
        results = self.generate_batch([prompt], max_new_tokens, n=1 if n is None else n, **options)
        return results[0] if n is None else results

    def generate_batch(
        self, prompts: Iterable[Prompt], max_new_tokens: int | None = None, *, n: int = 1, **options: Any
    ) -> list[Generation]:
        """The results of `generate` for each prompt, in order, computed several at a time. Each has `n` in a row."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise UsageError("generate_batch takes a list of prompts. For one, use generate.")
        options["max_new_tokens"] = max_new_tokens
        requests = self._requests(prompts, n, options)
        # In sorted order, prompts with a common prefix run while it is in the cache (BatchLLM, Zheng et al., 2024).
        with self._submitted(ordered := sorted(requests, key=lambda request: request.tokens)):
            for request in ordered:
                self._finish(request)
        return [request.result() for request in requests]

    def stream(self, prompt: Prompt, max_new_tokens: int | None = None, **options: Any) -> Iterator[str]:
        """The text of `generate` as it is made, in pieces of whole characters."""
        self._require_tokenizer("Streaming")
        return self._pieces(self._request(prompt, max_new_tokens=max_new_tokens, **options))

    def logits(self, token_ids: Sequence[int], last: int | None = None) -> Floats:
        """`[tokens, vocabulary]`: after each token, or each of the `last` ones, the logits of the next.

        After `sparsify`, every token but the first is computed as a generated one is.
        """
        ids = self._encode(token_ids)
        if last is not None and not 0 < last <= len(ids):
            raise UsageError(f"last must be 1 to {len(ids)}, the number of tokens, not {last}.")
        return self._lock.run(lambda: self._logits(ids, last or len(ids)))

    def _logits(self, ids: list[int], last: int) -> Floats:
        logits = np.empty((last, self._executor.signature.graphs[MAIN].logits), np.float32)
        first, filled = len(ids) - last, 0
        with self._scheduler.spare_slot() as slot:
            while (start := self._executor.position(slot)) < len(ids):
                chunk = ids[start : start + self._scheduler.evictor.make_room(slot)]
                wanted = range(max(first - start, 0), len(chunk))
                span = Span(slot, chunk, wanted, prompt=1 - start)
                logits[filled : filled + len(wanted)] = self._executor.step([span]).logits
                filled += len(wanted)
        return logits

    def reset(self) -> None:
        """Forget the cached prefixes and whatever the drafters have learned, and free their memory."""
        self._lock.run(self._scheduler.reset)

    def save(self, path: PathLike, force: bool = False) -> None:
        """Write the artifact to a folder. `force` replaces an artifact that is there, but never anything else."""
        self._artifact.copy_to(path, force, self._build, self._backend.label)

    def _request(self, prompt: Prompt, **given: Any) -> Request:
        return self._requests([prompt], 1, given)[0]

    def _requests(self, prompts: Iterable[Prompt], samples: int, given: Mapping[str, Any]) -> list[Request]:
        if not isinstance(samples, int) or not 1 <= samples <= MAX_SAMPLES:
            raise UsageError(f"n must be a whole number from 1 to {MAX_SAMPLES}, not {samples!r}.")
        given = {name: value for name, value in given.items() if value is not None}
        options = GenerationOptions(**self._defaults | given)
        if options.stop:
            self._require_tokenizer("A stop string")
        for name in ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids"):
            if name in given:
                self._require_known(np.hstack([0, *getattr(options, name)]).tolist(), f" in {name}")
        return [request for prompt in prompts for request in self._samples(prompt, samples, options)]

    def _samples(self, prompt: Prompt, samples: int, options: GenerationOptions) -> list[Request]:
        ids = self._encode(prompt, options.continue_final_message)
        is_reply = _is_chat(prompt) and not options.continue_final_message
        return [Request(ids, options, self._tokenizer, self.max_context, sample, is_reply) for sample in range(samples)]

    def _finish(self, request: Request) -> None:
        while not (request.has_left and request.finish_reason):
            self._step(request)

    def _pieces(self, request: Request) -> Iterator[str]:
        sent = 0
        with self._submitted([request]):
            while True:
                finished, pieces = self._step(request), request.pieces[sent:]
                sent += len(pieces)
                yield from filter(None, pieces)
                if finished:
                    return

    def _step(self, request: Request) -> bool:
        """Take a step, or wait a moment while another thread does, and say whether `request` is finished.

        The thread that is stepping tends to keep the lock, which is as well, since each has its own kernel threads.
        """
        self._lock.run_if_free(lambda: self._scheduler.step_for(request))
        has_left = request.has_left
        if has_left and request.error:
            raise request.error
        return has_left

    @contextmanager
    def _submitted(self, requests: list[Request]) -> Iterator[None]:
        """As one group, which shares the steps fairly with those of other calls."""
        for request in requests:
            request.group = requests[0].group
        try:
            self._scheduler.arrivals.extend(requests)
            yield
        finally:
            self._scheduler.departures.extend([request for request in requests if not request.has_left])

    @contextmanager
    def _spare_slot(self) -> Iterator[int]:
        """An empty slot, and the sole use of the executor."""
        with self._lock, self._scheduler.spare_slot() as slot:
            yield slot

    def _encode(self, prompt: Any, continues: bool = False) -> list[int]:
        if _is_chat(prompt):
            ids = self._require_tokenizer("A chat").encode_chat(prompt, True, continues, self.max_context)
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

    def _tokenize(self, text: str) -> list[int]:
        tokenizer = self._require_tokenizer("A text prompt")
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
        vocabulary = self._executor.signature.vocabulary
        if (wrong := next((token for token in ids if not 0 <= token < vocabulary), None)) is not None:
            raise UsageError(
                f"Token id {wrong}{place} is out of range: the model's ids run from 0 to {vocabulary - 1}."
            )

    def _require_tokenizer(self, purpose: str) -> Tokenizer:
        if self._tokenizer is None:
            raise UsageError(f"{purpose} needs a tokenizer, and this model has none. Pass tokenizer= to optimize.")
        return self._tokenizer


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)
