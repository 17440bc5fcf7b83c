"""A compiled model."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, overload

from infopt.errors import UsageError
from infopt.ir.signature import Task
from infopt.runtime.decoding.replies.pieces import Piece
from infopt.runtime.encoding.encoder import Encoder, wrong_task
from infopt.runtime.encoding.inputs import Input
from infopt.runtime.engine import Engine, texts
from infopt.runtime.executor import Floats
from infopt.runtime.generation import Generation
from infopt.runtime.inputs import Prompt
from infopt.runtime.search import Search, SearchResult, run_searches, searches, split_strategy
from infopt.runtime.speech.audio import Audio
from infopt.runtime.speech.transcript import Transcript
from infopt.runtime.speech.transcription import Transcription, TranscriptionOptions
from infopt.support.files import PathLike


class Model:
    """Made by `infopt.optimize` or `infopt.load`. Threads may share one: their requests are stepped together.

    The keyword arguments of the generating methods are the fields of `GenerationOptions`.
    """

    def __init__(self, engine: Engine | Encoder, threads: int) -> None:
        self.runner, self.threads = engine, threads
        """Its `engine`, or an encoder's counterpart of that."""
        self.backend, self.device = engine.build.backend.name, engine.build.backend.device
        self._artifact = engine.artifact
        if isinstance(engine, Engine):
            self._executor, self._spare_slot = engine.executor, engine.spare_slot

    @property
    def task(self) -> Task:
        """The name of the method that this model is for."""
        return self._artifact.manifest.signature.task

    @property
    def engine(self) -> Engine:
        if isinstance(self.runner, Encoder):
            raise wrong_task(self.task, "generate")
        return self.runner

    @property
    def max_context(self) -> int:
        """The most tokens in a prompt and its output together, or in a text for an encoder."""
        return self.runner.inputs.max_context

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
        """With `n`, a list of so many samples, for which the prompt is read once, or of the best beams."""
        results = self.generate_batch([prompt], max_new_tokens, n=1 if n is None else n, **options)
        return results[0] if n is None else results

    def generate_batch(
        self, prompts: Iterable[Prompt], max_new_tokens: int | None = None, *, n: int = 1, **options: Any
    ) -> list[Generation]:
        """The results of `generate` for each prompt, in order, computed several at a time. Each has `n` in a row."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise UsageError("generate_batch takes a list of prompts. For one, use generate.")
        options["max_new_tokens"] = max_new_tokens
        if "strategy" in options:
            raise UsageError("A strategy is for `search`, as in model.search(prompt, strategy='vote').")
        if (beams := searches(self.engine, prompts, n, options)) is None:
            return self.engine.run(self.engine.inputs.requests(prompts, n, options))
        run_searches(self.engine, beams)
        return [each.candidate() for search in beams for each in search.best(n)]

    def search(
        self, prompt: Prompt, strategy: str = "vote", *, max_new_tokens: int | None = None, **options: Any
    ) -> SearchResult:
        """Make several attempts together, and choose one: by "vote", or the "best", the "first", or by "mbr" or "beam".

        Besides those of `generate`, the options are the strategy's fields, such as `n` and `answer`.
        """
        chosen, rest = split_strategy(options | {"strategy": strategy, "max_new_tokens": max_new_tokens})
        run_searches(self.engine, [found := Search(self.engine, chosen, prompt, rest, object())])
        return found.result()

    def stream(self, prompt: Prompt, max_new_tokens: int | None = None, **options: Any) -> Iterator[str]:
        """The text of `generate` as it is made, in pieces of whole characters. With beams it all comes at the end."""
        return texts(self.stream_reply(prompt, max_new_tokens, **options))

    def stream_reply(
        self, prompt: Prompt, max_new_tokens: int | None = None, **options: Any
    ) -> Generator[Piece, None, None]:
        """As `stream`, with the reasoning and the tool calls too. Each piece has a `kind` and a `text`."""
        self.engine.inputs.require_tokenizer("Streaming")
        options["max_new_tokens"] = max_new_tokens
        if found := searches(self.engine, [prompt], 1, options):
            return self._searched_pieces(found[0])
        return self.engine.stream_reply(self.engine.request(prompt, **options))

    def _searched_pieces(self, search: Search) -> Generator[Piece, None, None]:
        run_searches(self.engine, [search])
        yield from search.ranked[0].branch.output

    def logits(
        self,
        token_ids: Sequence[int],
        last: int | None = None,
        adapter: str | None = None,
        source: Prompt | None = None,
    ) -> Floats:
        """`[tokens, vocabulary]`: after each token, or each of the `last` ones, the logits of the next.

        After `sparsify`, every token but the first is computed as a generated one is. An encoder-decoder needs the
        `source`, and its `token_ids` begin with its start token.
        """
        return self.engine.logits(token_ids, last, adapter, source)

    def embed(
        self, texts: str | Iterable[Input], *, prompt_name: str | None = None, prompt: str | None = None
    ) -> Floats:
        """`[texts, width]`, pooled and normalized as the model's own files say. A lone string gives a lone vector.

        Args:
            prompt_name: One of the model's own prompts, such as "query", to put before each text instead of its
                default one.
            prompt: Any other text to put there.
        """
        encoder = self.encoder("embed")
        chosen = encoder.inputs.prompt(prompt_name, prompt)
        return encoder.embed([texts], chosen)[0] if isinstance(texts, str) else encoder.embed(texts, chosen)

    def rerank(self, query: str, documents: Iterable[str]) -> Floats:
        """A cross-encoder's logit for each document, or a row of them if it has several labels. Higher fits better."""
        return self.encoder("rerank").rerank(query, documents)

    def transcribe(self, audio: Audio, **options: Any) -> Transcript:
        """What is said in a file of audio or video, or in mono samples at 16 kHz.

        The keyword arguments are the fields of `TranscriptionOptions`.
        """
        transcription = self.transcription(**options)
        for _ in transcription.windows(audio):
            pass
        return transcription.result()

    def transcription(self, **options: Any) -> Transcription:
        """For a caller who wants each window's segments as they come."""
        if self.task != "transcribe":
            raise wrong_task(self.task, "transcribe")
        return Transcription(self.engine, TranscriptionOptions(**options))

    def encoder(self, task: Task) -> Encoder:
        """Its `runner`, if that is an encoder for this `task`."""
        if not isinstance(self.runner, Encoder) or self.task != task:
            raise wrong_task(self.task, task)
        return self.runner

    def reset(self) -> None:
        """Forget the cached prefixes and whatever the drafters have learned, and free their memory."""
        if isinstance(self.runner, Engine):
            self.runner.reset()

    def save(self, path: PathLike, force: bool = False) -> None:
        """Write the artifact to a folder. `force` replaces an artifact that is there, but never anything else."""
        if isinstance(self.runner, Engine) and self.runner.inputs.adapters:
            raise UsageError(f"A model with adapters cannot be saved. Its artifact is {self.engine.artifact.folder}.")
        build = self.runner.build
        self.runner.artifact.copy_to(path, force, build.folder, build.backend.label)
